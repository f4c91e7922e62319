"""Scores and races that end early."""

import time

import numpy as np
import pytest
import torch
from score_draws import KINDS, stops_wrongly
from torch import nn

from benchmark_lib.base.errors import BenchmarkError
from benchmark_lib.base.notes import code_of
from benchmark_lib.devices.device import CPU
from benchmark_lib.engine.session import Session
from benchmark_lib.engine.subject import Subject
from benchmark_lib.model.samples import Samples
from benchmark_lib.options import Options
from benchmark_lib.questions.compare.race import Race
from benchmark_lib.questions.compare.scoring import Score
from benchmark_lib.questions.tune.futility import Bar, StoppableScore
from benchmark_lib.questions.tune.previews import Preview, RecordedScore

X = torch.arange(1.0, 401)[:, None]


class Wrong(nn.Module):
    """It flips the sign of the inputs up to `below`."""

    def __init__(self, below=0):
        super().__init__()
        self.below = below
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return torch.where(x <= self.below, -x, x)


def session_of(model, sample=X[:1], **options):
    return Session(Subject.of(model, sample, Options().updated(**options)), CPU)


def listed(rows):
    return lambda model: [model(batch) > 0 for batch in X.split(rows)]


def previewed(function, candidate):
    recording = RecordedScore(function).run([session_of(Wrong())])
    bar = Bar(np.array(recording.per_example), 0.05, 8)
    return Preview(function, bar=bar, calls=recording.calls).run([session_of(candidate)])


@pytest.mark.parametrize("rows", [1, 16])
def test_a_hopeless_candidate_is_stopped_and_has_no_score(rows):
    yielding, listing = Wrong(400), Wrong(400)
    task = StoppableScore(lambda model: (model(batch) > 0 for batch in X.split(rows)), bar=Bar(np.ones(400), 0.05, 8))
    for record in (task.run([session_of(yielding)]), previewed(listed(rows), listing)):
        assert code_of(record.reason) == "hopeless" and np.isnan(record.value) and not record.per_example
    assert max(yielding.calls, listing.calls) <= 400 / rows / 6


@pytest.mark.parametrize("rows", [1, 16])
def test_a_good_candidate_whose_losses_come_first_is_not_stopped(rows):
    assert previewed(listed(rows), Wrong(8)).status == "ok"
    rng = np.random.default_rng(rows)
    assert not any(stops_wrongly(kind, 1000, 0.015, 0.05, rng, is_sorted=True) for kind in KINDS.values())


def test_losses_on_one_class_may_be_won_back_on_the_next():
    baseline = np.array([1.0] * 900 + [0.0] * 100)
    scores = np.array([0.0] * 80 + [1.0] * 900 + [0.0] * 20)
    record = StoppableScore(lambda model: iter(scores), bar=Bar(baseline, 0.05, 8)).taken(None)
    assert record.per_example == tuple(scores)


def test_a_preview_is_void_if_examples_depend_on_other_calls():
    def all_or_nothing(model):
        return [all([model(x) > 0 for x in X])] * len(X)  # noqa: C419 (every call is made)

    assert previewed(all_or_nothing, Wrong(400)).status == "ok"


def test_a_preview_is_void_if_the_examples_are_shuffled():
    rng = np.random.default_rng(0)
    with pytest.raises(BenchmarkError):
        previewed(lambda model: [model(X[index]) > 0 for index in rng.permutation(400)], Wrong(400))


def test_what_cannot_be_replayed_is_scored_all_the_same():
    class Remembering(Wrong):
        def forward(self, x):
            return super().forward(x) + self.calls

    cases = [
        (listed(1), Remembering()),
        (lambda model: torch.cat(listed(1)(model)).float().mean(), Wrong()),
        (lambda model: [model(x)() for x in X], lambda x: lambda: 1),
    ]
    for function, model in cases:
        recording = RecordedScore(function).run([session_of(model)])
        assert (recording.value, recording.calls) == (1, ())


def test_a_recorded_score_gets_the_model_itself():
    def with_threshold(model):
        model.below = 100
        return listed(1)(model)

    model = Wrong()
    assert RecordedScore(with_threshold).run([session_of(model)]).value == 0.75 and "forward" not in vars(model)


def test_an_error_inside_a_generator_is_not_taken_for_a_wrong_result():
    with pytest.raises(ValueError, match="invalid literal"):
        Score(lambda model: (int(text) for text in "1x")).taken(None)


def raced(length_of_call_s):
    calls = []

    def candidate(_):
        calls.append(None)
        time.sleep(length_of_call_s(len(calls)))

    samples = Samples(list(X[:4]))
    race = Race(0.02, least_speedup=1, is_rough=True)
    race.run([session_of(lambda _: time.sleep(0.005), samples, max_time=60), session_of(candidate, samples)])
    return race.dropped, len(calls)


def test_a_far_slower_candidate_loses_in_a_few_calls():
    dropped, calls = raced(lambda call: 0.15)
    assert dropped == {1} and calls <= 5


def test_slow_first_calls_lose_no_race():
    dropped, _ = raced(lambda call: 0.15 if call <= 3 else 0.001)
    assert not dropped
