"""The search on a simulated clock, where each real load's outcome is known."""

import math

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib.questions.serve.search import search_capacity
from benchmark_lib.step.queueing import Queue, Traffic
from benchmark_lib.step.served import Served, serve
from benchmark_lib.workloads.arrivals import example_batches


def searched(stall_s, limit_s=20):
    "A 1 ms model that stalls once a second under a real load, for as long as `stall_s` says at that rate."

    def run(load, deadline_s):
        now_s, due_s = 0.0, 0.5

        def wait(seconds):
            nonlocal now_s
            now_s += seconds or 1e-4

        def call():
            nonlocal due_s
            if load.span_s and now_s > due_s:
                wait(stall_s(len(load.samples) / load.span_s))
                due_s = now_s + 1
            wait(0.001)

        return Served(load, serve(Queue(load).claim, lambda _: call, deadline_s or 99, lambda: now_s, wait))

    return search_capacity(run, lambda rate, count, seed: Traffic.poisson(rate, count, [0], seed), 1, 20, limit_s)


@pytest.mark.parametrize("stall_s", [lambda rate: 0.05 + 0.00005 * rate, lambda rate: 0.1 * (rate > 500)])
def test_no_rate_is_given_that_a_real_load_refuted(stall_s, tmp_path):
    found = searched(stall_s)
    loads = [point for point in found.points if point.source == "measured"]
    missed = [point.rate_per_s for point in loads if not point.p99_ms <= 20]
    if len(missed) == len(loads):
        assert not found.rate_per_s > 0 and found.reason and not found.confirmed
    else:
        assert 0 < found.rate_per_s < min(missed)
    found.to_html(tmp_path / "page.html")
    found.save(tmp_path / "found.json")
    assert bl.load(tmp_path / "found.json").rate_per_s == pytest.approx(found.rate_per_s, nan_ok=True)


def test_a_search_that_ends_on_a_miss_gives_no_rate():
    found = searched(lambda rate: 0.04 + 0.00001 * rate, limit_s=4)
    assert math.isnan(found.rate_per_s) and found.reason.code == "limit_never_kept"


@pytest.mark.parametrize(
    ("call_s", "row_s", "max_batch", "limit_s"), [(0.2, 0, 64, 2), (0.01, 0.01, 64, 3), (0.05, 0.001, 256, 10)]
)
def test_a_slow_batched_model_keeps_to_the_time_and_gets_its_rate(call_s, row_s, max_batch, limit_s):
    lengths_s = []

    def run(load, deadline_s):
        now_s = 0.0

        def wait(seconds):
            nonlocal now_s
            now_s += seconds or 1e-4

        def ready(members):
            return lambda: wait(call_s + row_s * len(members))

        calls = serve(Queue(load).claim, ready, deadline_s or 99, lambda: now_s, wait)
        lengths_s.append(now_s)
        return Served(load, calls)

    def traffic(rate, count, seed):
        return Traffic.poisson(rate, count, [0], seed, max_batch)

    found = search_capacity(run, traffic, 1, 3000, limit_s)
    assert sum(lengths_s) <= 1.2 * limit_s
    assert found.saturation_per_s == pytest.approx(max_batch / (call_s + row_s * max_batch), rel=0.02)
    assert 0.8 * found.saturation_per_s < found.rate_per_s < found.saturation_per_s


def test_the_full_batches_that_are_kept_fit_a_limit_and_include_the_longest():
    samples = [bl.Inputs(torch.ones(1, length)) for length in range(100, 150)]
    shapes = [batch.args[0].shape for batch in example_batches(samples, range(50), 64, most_bytes=2**18)]
    full = [length for rows, length in shapes if rows == 64]
    assert 149 in full and min(full) < 110 and 4 * 64 * sum(full) < 1.2 * 2**18
    assert len(shapes) == 50 + len(full)


def test_a_load_of_a_few_requests_confirms_nothing():
    brief, long = (searched(lambda rate: 0.0, limit_s) for limit_s in (0.08, 20))
    assert any(point.source == "measured" for point in brief.points)
    assert (brief.confirmed, long.confirmed) == (False, True)
