"""The search on a simulated clock, where each real load's outcome is known."""

import math

import pytest

import benchmark_lib as bl
from benchmark_lib.questions.serve.search import search_capacity
from benchmark_lib.step.queueing import Queue, Traffic
from benchmark_lib.step.served import Served, serve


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
