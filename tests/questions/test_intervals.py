"""The stopping rules, on seeded timings that are as unkind as a shared machine's."""

import math
import random

import numpy as np
import pytest
from scipy.signal import lfilter
from score_draws import KINDS, choose_ships, coverage, search_ships

from benchmark_lib.base.stats import interval_over_runs, median_half_width, paired_drop
from benchmark_lib.questions.compare.speedups import settle
from benchmark_lib.questions.compare.turns import Rounds, Turns
from benchmark_lib.step.timing import Timer, sample_until_tight

TRIALS, TOLERANCE, CALL_S = 400, 0.02, 0.01


def correlated(rng, memory, count=2000):
    return lfilter([math.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=count))


NOISES = {
    "plain": lambda rng: 0.05 * rng.normal(size=2000),
    "correlated": lambda rng: 0.05 * correlated(rng, 0.8),
    "heavy tails": lambda rng: 0.02 * rng.standard_t(1.5, size=2000).clip(-150, 150),
    "stalls": lambda rng: 0.03 * rng.normal(size=2000) + (rng.random(2000) < 0.15) * rng.exponential(1, 2000),
}


def timers(rng, noise, factors, drifts):
    """Each has noise of its own, on a machine whose speed wanders for all of them."""
    now_s, phase = [0.0], rng.uniform(0, 7)

    def timer(factor):
        own = iter(np.exp(noise(rng)).tolist())

        def call():
            now_s[0] += (
                CALL_S
                * factor
                * next(own)
                * math.exp(drifts * (0.3 * math.sin(now_s[0] + phase) + min(now_s[0], 10) / 50))
            )

        return Timer(call, clock=lambda: now_s[0])

    return [timer(factor) for factor in factors]


def turns_of(timer):
    return Turns(lambda calls, untimed: timer.exactly(untimed + calls)[untimed:], expected_s=CALL_S)


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("ratio", "rounds"), [(1, 20), (1 + TOLERANCE, None), (1.06, None)])
def test_a_speed_up_is_covered_however_often_it_is_looked_at(noise, ratio, rounds):
    rng, lots, covered, wrong = np.random.default_rng(0), random.Random(0), 0, 0
    for _ in range(TRIALS):
        pair = timers(rng, NOISES[noise], (1, ratio), drifts=True)
        turns = Rounds([*map(turns_of, pair)], limit_s=10, steps=rounds, clock=pair[0].clock, lots=lots)
        _, found = settle(turns, candidates=2, tolerance=TOLERANCE)
        covered += found.low <= 1 / ratio <= found.high
        wrong += found.verdict not in ("inconclusive", "slower" if ratio > 1.05 else "same" if ratio == 1 else "")
    assert covered >= 0.93 * TRIALS and wrong <= 0.05 * TRIALS


@pytest.mark.parametrize("noise", ["plain", "correlated", "heavy tails"])
def test_a_latency_is_covered_when_timing_stops_on_a_tight_interval(noise):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        samples = sample_until_tight(*timers(rng, NOISES[noise], (1,), drifts=False), limit_s=10)
        covered += abs(np.median(samples) - CALL_S) <= median_half_width(samples)
    assert covered >= 0.93 * TRIALS


@pytest.mark.parametrize("pairs", [4, 15])
def test_a_ratio_is_covered_when_each_process_has_its_own_bias_and_noise(pairs):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        noises = [rng.lognormal(-3, 0.7) * rng.standard_t(2, size=rng.integers(4, 80)) for _ in range(pairs)]
        centre, half_width = interval_over_runs([noise + rng.normal(0, 0.015) for noise in noises])
        covered += abs(centre) <= half_width
    assert covered >= 0.93 * TRIALS


@pytest.mark.parametrize("count", [50, 200, 1000])
@pytest.mark.parametrize(("lost", "gained"), [(0.005, 0), (0.01, 0), (0.03, 0.01), (0.2, 0.2), (0.5, 0.1)])
def test_the_interval_of_a_drop_in_accuracy_holds_even_where_few_examples_differ(count, lost, gained):
    outcomes = np.random.default_rng(0).choice(3, (400, count), p=[lost, gained, 1 - lost - gained])
    intervals = [paired_drop(one != 1, one != 0)[1:] for one in outcomes]
    assert np.mean([low <= lost - gained <= high for low, high in intervals]) >= 0.93


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [3, 20, 200])
def test_the_interval_of_a_drop_holds_for_any_kind_of_score(kind, count):
    assert coverage(KINDS[kind], count, drop=0.02, runs=150, rng=np.random.default_rng(0)) >= 0.93


def test_the_interval_of_a_drop_follows_the_unit_and_narrows_with_examples():
    baseline, other = np.random.default_rng(0).random((2, 50))
    assert paired_drop(100 * baseline, 100 * other) == pytest.approx(100 * np.array(paired_drop(baseline, other)))
    many = np.tile(baseline, 100)
    assert 0.01 < paired_drop(many, many - 0.01)[2] < 0.011
    assert paired_drop([0, 0], [0, 0])[2] == math.inf


def test_one_of_many_that_lose_too_much_is_seldom_shipped():
    rng, kind = np.random.default_rng(0), KINDS["percent"]
    assert sum(choose_ships(kind, 200, 0.101, 0.1, 20, rng) for _ in range(30)) <= 2
    assert sum(search_ships(kind, 200, 0.101, 0.1, rng) for _ in range(15)) <= 1
    assert choose_ships(kind, 200, 0.01, 0.1, 20, rng) and search_ships(kind, 200, 0.01, 0.1, rng)
