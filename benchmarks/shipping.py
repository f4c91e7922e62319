"""Each backend's latency beside a plain loop over the same file, and the cost of more samples."""

import os
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from common import header, in_new_process, row, seconds, target
from torch import nn

import benchmark_lib as bl

ROUNDS, CALLS = 21, 100
X = torch.randn(32, 512)


def plain_onnx(path: Path, spins: bool = True):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", str(int(not spins)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: X.numpy()})


def plain_aot_inductor(path: Path):
    return partial(torch._inductor.aoti_load_package(str(path)), X)


def plain_openvino(path: Path):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return partial(openvino.Core().compile_model(path, "CPU", settings), [X.numpy()])


def loop_ms(load) -> float:
    call = load()
    with torch.inference_mode():
        seconds(call, CALLS)
        return seconds(call, CALLS) * 1e3


def against_plain_loops(folder: Path) -> None:
    header("Backend", "Latency over a plain loop's", "Quartiles of the rounds", "Target")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(8)))
    onnx, int8, package, graph = (folder / name for name in ("a.onnx", "int8.onnx", "a.pt2", "a.xml"))
    for backend in (bl.OnnxRuntime(keep=onnx), bl.OnnxRuntime(quantize="int8", keep=int8), bl.AotInductor(package)):
        bl.measure_speed(model, X, backend=backend, steps=1)
    cases = {
        "ONNX Runtime": (onnx, {}, partial(plain_onnx, onnx)),
        "ONNX Runtime, the loop's threads sleeping too": (onnx, {}, partial(plain_onnx, onnx, spins=False)),
        "ONNX Runtime, INT8": (int8, {}, partial(plain_onnx, int8)),
        "AOTInductor": (package, {}, partial(plain_aot_inductor, package)),
        "OpenVINO": (onnx, {"backend": bl.OpenVino(keep=graph)}, partial(plain_openvino, graph)),
    }
    for name, (file, options, load) in cases.items():
        # The two take turns, since the machine's own speed drifts.
        ours = partial(bl.measure_speed, file, X, warmup=CALLS, steps=CALLS, steady_malloc=False, **options)
        low, ratio, high = statistics.quantiles([ours().p50_ms / loop_ms(load) for _ in range(ROUNDS)])
        row(name, f"{ratio - 1:+.1%}", f"{low - 1:+.0%} to {high - 1:+.0%}", target("5%", abs(ratio - 1) <= 0.05))


def cost_of(count: int) -> None:
    """Prints the seconds and the KiB that `count` samples take, all of which are timed."""
    run = partial(bl.benchmark, nn.Linear(256, 256), devices="cpu", metrics=("compute", "speed", "memory"))
    run(torch.ones(1, 256), isolate=False)
    before_kib, start_s = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    run(bl.Samples(torch.randn(1 + n % 100, 256) for n in range(count)), steps=count, isolate=False, strict=True)
    print(time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kib)


def more_samples() -> None:
    header("1,000 samples over 100", "Measured", "Target")
    few, many = (in_new_process(__file__, count) for count in ("100", "1000"))
    for name, small, large in zip(("Time", "Memory"), few, many, strict=True):
        row(name, f"{large / small:.1f}x", target("10x", large / small <= 10))


if __name__ == "__main__":
    if sys.argv[1:]:
        cost_of(int(sys.argv[1]))
    else:
        more_samples()
        with tempfile.TemporaryDirectory() as directory:
            against_plain_loops(Path(directory))
