"""The closed loop on a clock that only the model moves."""

import itertools
import pickle

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib.profilers.speed import described, speed_from
from benchmark_lib.step.closed_loop import ClosedLoop
from benchmark_lib.step.step import Step
from benchmark_lib.step.timeline import pooled


def started_loop(latency_s, sample, position=0, **options):
    now = 0.0

    def model(x):
        nonlocal now
        now += latency_s(x)

    loop = ClosedLoop(Step.of(model, sample, batch_size=2, **options), clock=lambda: now)
    loop.start(position=position)
    return loop


def sent_timeline(loop):
    return pickle.loads(pickle.dumps(described(loop.step, loop.timeline())))


@pytest.mark.parametrize("steps", [None, 30])
def test_untimed_calls_do_not_hide_a_regular_stall(steps):
    calls = itertools.count()
    loop = started_loop(lambda x: 0.1 if next(calls) % 4 == 0 else 0.001, torch.ones(1), steps=steps)
    for _ in range(10):
        assert loop.turn(3, untimed=1) == pytest.approx([0.001] * 3)
    speed = speed_from(sent_timeline(loop))
    assert (speed.calls, speed.samples_per_s) == (steps or 40, pytest.approx(2 * 4 / 0.103))


def test_energy_is_measured_after_a_call_that_failed_once_while_it_was_timed():
    calls = itertools.count()
    options = {"metrics": ("speed", "energy"), "devices": "cpu", "isolate": False, "warmup": 0, "max_time": 0.05}
    with pytest.warns(bl.BenchmarkWarning):
        result = bl.benchmark(lambda: 1 / (next(calls) - 3), (), steps=5, **options)
    assert result.speed["cpu"].status == "failed" and result.energy["cpu"].joules >= 0


def test_runs_that_take_up_where_the_last_left_off_pool_into_one_record():
    samples = bl.Samples([torch.ones(n) for n in (1, 2, 3, 4)])
    timelines = []
    for position in (0, 2):
        loop = started_loop(lambda x: len(x) / 1000, samples, position)
        loop.turn(2, untimed=1)
        timelines.append(sent_timeline(loop))
    assert "unseen_samples" in [note.code for note in speed_from(timelines[0]).notes]
    speed = speed_from(pooled(timelines))
    assert [(shape.calls, shape.p50_ms) for shape in speed.shapes] == [(1, 1), (1, 2), (1, 3), (1, 4)]
    assert (speed.calls, speed.mean_ms, speed.samples_per_s) == (4, 2.5, 800)
    assert not {"unseen_samples", "noisy"} & {note.code for note in speed.notes}
