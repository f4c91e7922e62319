"""Speed, memory and energy on cases with a known answer, beside fasterbench and torch.utils.benchmark."""

import itertools
import statistics
import sys
import time
import timeit

import fasterbench
import numpy as np
import torch
from common import header, in_new_process, row, seconds, spin, target
from torch.utils.benchmark import Timer

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.questions.selftest import selftest

X = torch.ones(1)
MIB = 2**20


class Calls(torch.nn.Module):
    """The peer takes only modules."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.function()
        return x


def steady():
    return Calls(lambda: spin(0.002))


def stalling():
    count = itertools.count()
    return Calls(lambda: spin(0.0035 if next(count) % 25 == 0 else 0.0005))


def slow_at_first():
    began = []

    def call():
        began.append(time.perf_counter())
        spin(0.005 if began[-1] - began[0] < 0.15 else 0.001)

    return Calls(call)


def error(value: float, truth: float) -> str:
    return f"{value / truth - 1:+.1%}"


def known_answers() -> None:
    header("Error on a known answer", "benchmark_lib", "fasterbench", "torch.utils.benchmark", "Target")
    for name, build, percentile, truth_ms, limit in (
        ("A 2 ms spin", steady, 50, 2, 0.02),
        ("p99 with a 3 ms stall on every 25th 0.5 ms call", stalling, 99, 3.5, 0.05),
        ("1 ms after 150 ms of being slow", slow_at_first, 50, 1, 0.02),
    ):
        ours = getattr(bl.measure_speed(build(), X), f"p{percentile}_ms")
        peer = getattr(fasterbench.compute_speed(build(), X), f"p{percentile}_ms")
        times_s = Timer("model(x)", globals={"model": build(), "x": X}).blocked_autorange(min_run_time=1).times
        cells = (error(value, truth_ms) for value in (ours, peer, 1e3 * np.percentile(times_s, percentile)))
        row(name, *cells, target(f"{limit:.0%}", abs(ours / truth_ms - 1) <= limit))
    added_us = 1e3 * bl.measure_speed(int, (), steps=20_000).p50_ms - min(timeit.repeat(int, number=10**6))
    row("Time that the harness adds to a call", f"{added_us:.2f} µs", "", "", target("2 µs", added_us < 2))
    for mib in (0.25, 256, 1024):
        model = Calls(lambda mib=mib: torch.ones(int(mib * MIB), dtype=torch.int8))
        ours, peer = (
            bl.measure_memory(model, X).peak_mib,
            fasterbench.compute_memory(model, X, warmup=1, steps=5).peak_mib,
        )
        row(f"A peak of {mib:g} MiB", error(ours, mib), error(peer, mib), "", target("1%", abs(ours / mib - 1) <= 0.01))
    for name, make, figure in (("tensors", torch.ones, "growth_mib"), ("NumPy arrays", np.ones, "process_growth_mib")):
        kept, size = [], MIB // make(1).itemsize
        ours = getattr(bl.measure_memory(lambda: kept.append(make(size)), ()), figure)  # noqa: B023 (called at once)
        row(f"A leak of 1 MiB of {name}", error(ours, 1), "", "", target("5%", abs(ours - 1) <= 0.05))
    asleep, busy = Calls(lambda: time.sleep(0.01)), Calls(lambda: spin(0.01))
    ours, peer = (
        measure(asleep, X).energy_wh / measure(busy, X).energy_wh
        for measure in (bl.measure_energy, fasterbench.compute_energy)
    )
    row(
        "Energy of sleeping over that of spinning",
        f"{ours:.1%}",
        f"{peer:.1%}",
        "",
        target("far below 100%", ours < 0.2),
    )


def time_one_library(name: str) -> None:
    from torchvision.models import resnet18

    model, x = resnet18().eval(), torch.randn(1, 3, 224, 224)
    on_cpu = {f"{metric}_devices": ["cpu"] for metric in ("speed", "memory", "energy")}
    run = {
        "ours": lambda: bl.benchmark(model, x, devices="cpu"),
        "peer": lambda: fasterbench.benchmark(model, x, **on_cpu),
    }
    print(seconds(run[name]), seconds(run[name], 3))


def share_in_timed_calls() -> float:
    from torchvision.models import resnet18

    model, x, shares = resnet18().eval(), torch.randn(1, 3, 224, 224), []
    for _ in range(4):
        started_s = time.perf_counter()
        speed = bl.benchmark(model, x, devices="cpu").speed["cpu"]
        shares.append(speed.calls * speed.mean_ms / 1e3 / (time.perf_counter() - started_s))
    return statistics.median(shares[1:])


def time_to_an_answer() -> None:
    header("All five metrics for ResNet-18", "benchmark_lib", "fasterbench", "Ratio", "Target")
    times = zip(in_new_process(__file__, "ours"), in_new_process(__file__, "peer"), strict=True)
    for name, least, (ours_s, peer_s) in zip(("First call", "Later calls"), (2.5, 4.5), times, strict=True):
        row(
            name,
            f"{ours_s:.1f} s",
            f"{peer_s:.1f} s",
            f"{peer_s / ours_s:.1f}x",
            target(f"{least}x", peer_s / ours_s >= least),
        )
    share = share_in_timed_calls()
    row("Timed calls, as a share of a later call", f"{share:.0%}", "", "", target("80%", share >= 0.8))
    header("From 20,000 to 200,000 steps", "Growth", "Target")
    costs = []
    for steps in (20_000, 200_000):
        results = []
        time_s = seconds(lambda: results.append(bl.benchmark(torch.sin, X, devices="cpu", steps=steps)))  # noqa: B023
        costs.append((time_s, sys.getsizeof(results[0].speed["cpu"].samples_ms)))
    for name, small, large in zip(("Time", "Memory of the samples"), *costs, strict=True):
        row(name, f"{large / small:.1f}x", target("10x", large / small <= 10))


def on_a_gpu() -> None:
    from torchvision.models import resnet50
    from triton.testing import do_bench

    header(torch.cuda.get_device_name(), "benchmark_lib", "Reference", "do_bench", "Target")
    resnet = model, x = resnet50().eval().cuda(), torch.randn(64, 3, 224, 224, device="cuda")
    latency, energy = (case(Device.parse("cuda"), resnet) for case in (selftest.latency, selftest.energy))
    with torch.no_grad():
        triton = f"{do_bench(lambda: model(x)):.2f} ms"
    row("ResNet-50 at batch 64", latency.got, latency.expected, triton, target("2%", abs(latency.error) <= 0.02))
    row("Its energy, against 8 s", energy.got, energy.expected, "", target("3%", abs(energy.error) <= 0.03))
    tiny = torch.ones(1024, device="cuda")
    with torch.profiler.profile() as profile:
        seconds(lambda: tiny + tiny, 100)
        torch.cuda.synchronize()
    truth_us = statistics.median(e.device_time for e in profile.events() if e.device_type.name == "CUDA")
    ours = 1e3 * bl.measure_speed(torch.add, (tiny, tiny), device="cuda").device_ms
    cells = (f"{value:.2f} µs" for value in (ours, truth_us, 1e3 * do_bench(lambda: tiny + tiny)))
    row("Device time of a tiny add", *cells, target("25%", abs(ours / truth_us - 1) <= 0.25))


if __name__ == "__main__":
    if sys.argv[1:]:
        time_one_library(sys.argv[1])
    else:
        known_answers()
        time_to_an_answer()
        if torch.cuda.is_available():
            on_a_gpu()
