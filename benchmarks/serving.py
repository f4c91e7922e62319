"""`capacity` beside queueing theory, and beside a search with MLPerf's LoadGen. Name parts to run only those."""

import queue
import random
import re
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
from common import header, row, spin, target
from scipy.optimize import brentq

import benchmark_lib as bl

CELL_S = 2e-5


def exact_rate(services: dict[float, float], limit_s: float) -> float:
    """The rate at which 99% of an M/G/1 queue's requests take `limit_s` or less, by the formula of Beneš."""
    grid = (np.arange(int(limit_s / CELL_S)) + 0.5) * CELL_S
    mean_s = sum(time_s * share for time_s, share in services.items())
    residual = np.fft.rfft(sum(share * (grid < time_s) for time_s, share in services.items()) * CELL_S / mean_s, 2**20)

    def within(rate: float) -> float:
        waits = np.fft.irfft((1 - rate * mean_s) / (1 - rate * mean_s * residual)).cumsum()
        return sum(share * waits[int((limit_s - time_s) / CELL_S)] for time_s, share in services.items())

    return brentq(lambda rate: within(rate) - 0.99, 1e-3, 0.95 / mean_s)


def timed_capacity(*arguments, **options):
    start_s, found = time.perf_counter(), bl.capacity(*arguments, **options)
    return found, time.perf_counter() - start_s


def theory() -> None:
    header("Service, for a p99 of 50 ms", "Theory", "`capacity`", "Error", "Time", "Target")
    for name, services in (("10 ms", {0.01: 1.0}), ("5 ms, or one time in five 20", {0.005: 0.8, 0.02: 0.2})):
        model = lambda: spin(random.choices([*services], [*services.values()])[0])  # noqa: B023, E731
        (found, time_s), exact = timed_capacity(model, (), p99_ms=50), exact_rate(services, 0.05)
        error, ours = found.rate_per_s / exact - 1, f"{found.rate_per_s:.1f}/s ({found.low:.1f} to {found.high:.1f})"
        aim = target("5%, 60 s", abs(error) <= 0.05 and time_s < 60)
        row(name, f"{exact:.1f}/s", ours, f"{error:+.1%}", f"{time_s:.0f} s", aim)


def loadgen_p99_ms(call, rate_per_s: float) -> float:
    """One run of the server scenario, with the 662 queries that MLPerf asks of a p99."""
    import mlperf_loadgen as lg

    waiting = queue.Queue()

    def work() -> None:
        while queries := waiting.get():
            for query in queries:
                call()
                lg.QuerySamplesComplete([lg.QuerySampleResponse(query.id, 0, 0)])

    settings, logs = lg.TestSettings(), lg.LogSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps, settings.min_query_count, settings.min_duration_ms = rate_per_s, 662, 0
    (worker := threading.Thread(target=work)).start()
    system, data = lg.ConstructSUT(waiting.put, lambda: None), lg.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    with tempfile.TemporaryDirectory() as logs.log_output.outdir:
        lg.StartTestWithLogSettings(system, data, settings, logs)
        summary = Path(logs.log_output.outdir, "mlperf_log_summary.txt").read_text()
    waiting.put(None)
    worker.join()
    return int(re.search(r"99.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6


def search_with_loadgen(call, limit_ms: float, high: float) -> tuple[float, float]:
    """The rate that five halvings find, and the time that they take."""
    low, start_s = 0.0, time.perf_counter()
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (middle, high) if loadgen_p99_ms(call, middle) <= limit_ms else (low, middle)
    return (low + high) / 2, time.perf_counter() - start_s


def known_answer() -> None:
    """Both searches on a model that is like ResNet-18 here, and whose time does not drift with the machine's speed."""
    service_s, limit_ms = 0.025, 300
    exact = exact_rate({service_s: 1.0}, limit_ms / 1e3)
    found, ours_s = timed_capacity(lambda: spin(service_s), (), p99_ms=limit_ms)
    peer, peer_s = search_with_loadgen(lambda: spin(service_s), limit_ms, 1 / service_s)
    header("25 ms a call, for a p99 of 300 ms", "Rate", "Error", "Time", "Target")
    row("Theory", f"{exact:.1f}/s", "", "", "")
    error = found.rate_per_s / exact - 1
    row("`capacity`", f"{found.rate_per_s:.1f}/s", f"{error:+.1%}", f"{ours_s:.0f} s", target("10%", abs(error) <= 0.1))
    row("LoadGen, halving five times", f"{peer:.1f}/s", f"{peer / exact - 1:+.1%}", f"{peer_s:.0f} s", "")


def loadgen() -> None:
    from torchvision.models import resnet18

    model, x, limit_ms = resnet18().eval().requires_grad_(False), torch.randn(1, 3, 224, 224), 300
    high = 1e3 / bl.measure_speed(model, x).mean_ms
    found, ours_s = timed_capacity(model, x, p99_ms=limit_ms)
    peer, peer_s = search_with_loadgen(lambda: model(x), limit_ms, high)
    header(f"ResNet-18, for a p99 of {limit_ms} ms", "`capacity`", "LoadGen, halving five times", "Target")
    row("Rate", f"{found.rate_per_s:.1f}/s", f"{peer:.1f}/s", target("10%", abs(found.rate_per_s / peer - 1) <= 0.1))
    row("Time", f"{ours_s:.0f} s", f"{peer_s:.0f} s", target("a fifth", ours_s <= peer_s / 5))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["theory", "known_answer", "loadgen"]:
        globals()[part]()
