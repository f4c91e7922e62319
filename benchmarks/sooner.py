"""How long the large jobs take, and where their time goes. Name parts to run only those."""

import compileall
import random
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import plain_loop
import shipping
import torch
from common import header, row, seconds, target
from comparing import X, chain
from torch import nn

import benchmark_lib as bl
from benchmark_lib.extend import Step
from benchmark_lib.questions.compare.turns import Turns
from benchmark_lib.sensors.spinning import Pools
from benchmark_lib.step.closed_loop import ClosedLoop


def timed(work):
    found = []
    return seconds(lambda: found.append(work())), found[0]


def slow_model() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "calls")).touch()

        def model(x):
            log.write_text(log.read_text() + "x")
            return sum((x @ x).sum() for _ in range(12))

        speed = bl.benchmark(model, torch.randn(2048, 2048), devices="cpu", batch_size=1).speed["cpu"]
        untimed = len(log.read_text()) - speed.calls
    row(
        f"Untimed calls of a {speed.p50_ms / 1e3:.1f} s model, for all five metrics", untimed, target("3", untimed <= 3)
    )


def many_candidates() -> None:
    candidates = {str(n): chain(11 if n == 17 else 10) for n in range(30)}
    time_s, found = timed(partial(bl.compare, candidates, X, devices="cpu"))
    verdicts = [found.speedup(name).verdict for name in candidates]
    row(f"30 candidates of {found.results['0'].speed['cpu'].p50_ms:.1f} ms", f"{time_s:.0f} s", "")
    odd, unsure = verdicts.pop(17), verdicts.count("inconclusive")
    row("The one with 10% more work", odd, target("slower", odd == "slower"))
    row("Others inconclusive", unsure, target("at most 8", unsure <= 8))
    row("Others called faster or slower", verdicts.count("faster") + verdicts.count("slower"), "")


def five_variants() -> None:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model, ids = DistilBertForSequenceClassification(DistilBertConfig()).eval(), torch.randint(1000, (1, 64))
    candidates = {"float": model, "int8": torch.ao.quantization.quantize_dynamic(model)}
    candidates |= {"bf16": bl.Candidate(model, precision="bf16")}
    candidates |= {name: bl.Candidate(model, backend=name) for name in ("compile", "onnxruntime")}
    time_s, found = timed(partial(bl.compare, candidates, ids, devices="cpu"))
    speeds = [result.speed["cpu"] for result in found.results.values()]
    preparing_s = sum(speed.prepare_ms for speed in speeds if speed.prepare_ms > 0) / 1e3
    calls_s = sum(speed.mean_ms * speed.calls for speed in speeds) / 1e3
    share = calls_s / (time_s - preparing_s)
    row("Five variants of DistilBERT", f"{time_s:.0f} s: {preparing_s:.0f} preparing, {calls_s:.0f} in timed calls", "")
    row("Timed calls, as a share of all but the preparing", f"{share:.0%}", target("50%", share >= 0.5))


EARLIER_RELEASE = "3ae2b32"
MANY_MODULES = """
import time, torch, benchmark_lib as bl
from torch import nn
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(5000)))
bl.benchmark(nn.ReLU(), torch.ones(1), devices="cpu", max_time=0.1)
started_s = time.perf_counter()
bl.benchmark(model, torch.randn(2, 8), devices="cpu")
print(time.perf_counter() - started_s)
"""


def many_modules() -> None:
    """Three turns each for this checkout and for the release before it."""
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", EARLIER_RELEASE], cwd=root)
        subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)
        compileall.compile_dir(Path(earlier, "benchmark_lib"), quiet=2)
        times_s = {root: [], earlier: []}
        for folder in [root, earlier] * 3:
            times_s[folder].append(float(subprocess.check_output([sys.executable, "-c", MANY_MODULES], cwd=folder)))
    now_s, before_s = map(statistics.median, times_s.values())
    measured = f"{now_s:.1f} s, against {before_s:.1f} s in 0.1.0"
    row("All five metrics for 20,000 modules", measured, target("half", now_s <= before_s / 2))


def spinning() -> None:
    """Each runtime's latency in the turn after the other's, over that in the turn after its own."""
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        bl.measure_speed(model, shipping.X, backend=bl.OnnxRuntime(keep=(file := Path(folder, "model.onnx"))))
        calls = {"Eager": partial(model, shipping.X), "ONNX Runtime": plain_loop.onnx(shipping.X.shape, file)}
    for how, turn in (("without", lambda _: nullcontext(False)), ("with", Pools().turn)):
        loops = [ClosedLoop(Step.of(call)) for call in calls.values()]
        for loop in loops:
            loop.start()
        candidates = [Turns(loop.turn, expected_s=0.002) for loop in loops]
        lots = random.Random()
        for index in [0, 0, 1, 1] * 100:
            with turn(index) as has_waited:
                candidates[index].take(3, lots, has_waited)
        for name, turns in zip(calls, candidates, strict=True):
            bias = statistics.median(np.divide(turns.typical_s[::2], turns.typical_s[1::2])) - 1
            row(f"{name} after the other runtime, {how} waiting for its threads", f"{bias:+.0%}", "")


if __name__ == "__main__":
    header("Case", "Measured", "Target")
    bl.benchmark(nn.ReLU(), X, devices="cpu", max_time=0.1)  # which starts the server
    for part in (slow_model, many_candidates, five_variants, many_modules, spinning):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
