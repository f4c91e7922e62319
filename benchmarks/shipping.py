"""Our default latency beside a plain loop in a fresh process, and the cost of more samples.

`python benchmarks/shipping.py mobilenet` runs only the two rows for MobileNetV2. The other parts are `backends` and
`samples`. `--rounds N` sets the length, and the whole takes about five minutes without it.
"""

import argparse
import resource
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import plain_loop
import torch
from common import header, in_new_process, row, target
from torch import nn

import benchmark_lib as bl

ROUNDS = 7
PARTS = ("mobilenet", "backends", "samples")
X = torch.randn(plain_loop.SHAPES["layers"])


def against_a_plain_loop(name: str, ours, loop: str, rounds: int) -> None:
    """`ours` gives a speed record, and `loop` is the arguments of plain_loop.py."""
    sides = {"ours": lambda: ours().p50_ms, "plain": lambda: in_new_process(plain_loop.__file__, loop)[0]}
    p50_ms = {"ours": [], "plain": []}
    order = list(sides)
    for _ in range(rounds):  # the two take turns, since the machine's own speed drifts
        for side in order:
            p50_ms[side].append(sides[side]())
        order.reverse()
    gaps = [own / plain - 1 for own, plain in zip(p50_ms["ours"], p50_ms["plain"], strict=True)]
    gap = statistics.median(gaps)
    medians = [f"{statistics.median(p50_ms[side]):.3g} ms" for side in sides]
    row(name, *medians, f"{gap:+.1%}", f"{min(gaps):+.0%} to {max(gaps):+.0%}", target("5%", abs(gap) <= 0.05))


def default_speed(model, x, **options):
    """The speed that `benchmark` gives with all five metrics, as a user's first call has it."""
    return bl.benchmark(model, x, devices="cpu", **options).speed["cpu"]


def mobilenet(folder: Path, rounds: int) -> None:
    model = plain_loop.mobilenet()
    x = torch.randn(plain_loop.SHAPES["mobilenet"])
    file = folder / "mobilenet.onnx"
    bl.measure_speed(model, x, backend=bl.OnnxRuntime(keep=file), steps=1)
    against_a_plain_loop("MobileNetV2, eager", partial(default_speed, model, x), "eager mobilenet", rounds)
    against_a_plain_loop(
        "MobileNetV2, its ONNX file", partial(default_speed, file, x), f"onnx mobilenet {file}", rounds
    )


def backends(folder: Path, rounds: int) -> None:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(8)))
    onnx, int8, package, graph = (folder / name for name in ("a.onnx", "int8.onnx", "a.pt2", "a.xml"))
    for backend in (bl.OnnxRuntime(keep=onnx), bl.OnnxRuntime(quantize="int8", keep=int8), bl.AotInductor(package)):
        bl.measure_speed(model, X, backend=backend, steps=1)
    bl.measure_speed(onnx, X, backend=bl.OpenVino(keep=graph), steps=1)
    cases = {
        "ONNX Runtime": (onnx, "onnxruntime", f"onnx layers {onnx}"),
        "ONNX Runtime, INT8": (int8, "onnxruntime", f"onnx layers {int8}"),
        "AOTInductor": (package, "aot_inductor", f"aot_inductor layers {package}"),
        "OpenVINO": (onnx, "openvino", f"openvino layers {graph}"),
    }
    for name, (file, backend, loop) in cases.items():
        against_a_plain_loop(f"Eight layers, {name}", partial(bl.measure_speed, file, X, backend=backend), loop, rounds)


def cost_of(count: int) -> None:
    """Prints the seconds and the KiB that `count` samples take, all of which are timed."""
    run = partial(bl.benchmark, nn.Linear(256, 256), devices="cpu", metrics=("compute", "speed", "memory"))
    run(torch.ones(1, 256), isolate=False)
    before_kib, start_s = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    run(bl.Samples(torch.randn(1 + n % 100, 256) for n in range(count)), steps=count, isolate=False, strict=True)
    print(time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib)


def more_samples() -> None:
    header("1,000 samples over 100", "Measured", "Target")
    few, many = (in_new_process(__file__, f"--cost-of={count}") for count in (100, 1000))
    for name, small, large in zip(("Time", "Memory"), few, many, strict=True):
        row(name, f"{large / small:.1f}x", target("10x", large / small <= 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="pairs of timings for each row")
    parser.add_argument("--cost-of", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.cost_of:
        return cost_of(arguments.cost_of)
    parts = arguments.parts or PARTS
    if not set(parts) <= set(PARTS) or arguments.rounds < 1:
        parser.error(f"The parts are {', '.join(PARTS)}, and --rounds is at least 1.")
    if timed := [part for part in (mobilenet, backends) if part.__name__ in parts]:
        header("Model", "Our p50", "A plain loop's", "Median difference", "Range of the rounds", "Target")
    with tempfile.TemporaryDirectory() as folder:
        for part in timed:
            part(Path(folder), arguments.rounds)
    if "samples" in parts:
        more_samples()


if __name__ == "__main__":
    main()
