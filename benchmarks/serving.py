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


def loadgen() -> None:
    from torchvision.models import resnet18

    model, x, limit_ms = resnet18().eval().requires_grad_(False), torch.randn(1, 3, 224, 224), 300
    low, high = 0, 1e3 / bl.measure_speed(model, x).mean_ms
    found, ours_s = timed_capacity(model, x, p99_ms=limit_ms)
    start_s = time.perf_counter()
    for _ in range(5):
        middle = (low + high) / 2
        low, high = (middle, high) if loadgen_p99_ms(lambda: model(x), middle) <= limit_ms else (low, middle)
    peer, peer_s = (low + high) / 2, time.perf_counter() - start_s
    header(f"ResNet-18, for a p99 of {limit_ms} ms", "`capacity`", "LoadGen, halving five times", "Target")
    row("Rate", f"{found.rate_per_s:.1f}/s", f"{peer:.1f}/s", target("10%", abs(found.rate_per_s / peer - 1) <= 0.1))
    row("Time", f"{ours_s:.0f} s", f"{peer_s:.0f} s", target("a fifth", ours_s <= peer_s / 5))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["theory", "loadgen"]:
        globals()[part]()
