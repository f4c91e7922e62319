"""Scores whose true drop is known, and the real `choose` and search run on them with nothing measured."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.stats import paired_drop
from benchmark_lib.data.judgements import Agreement, ScoreRecord
from benchmark_lib.data.metrics import SpeedRecord
from benchmark_lib.data.table import column
from benchmark_lib.devices.device import CPU
from benchmark_lib.engine.outcome import Outcome
from benchmark_lib.model.inputs import Inputs
from benchmark_lib.profilers.speed import Speed
from benchmark_lib.questions.compare.choosing import decide
from benchmark_lib.questions.compare.measurement import Measurement, comparison_of
from benchmark_lib.questions.compare.objections import most_lost
from benchmark_lib.questions.compare.requirements import Requirements
from benchmark_lib.questions.compare.scoring import record_of
from benchmark_lib.questions.compare.speedups import judge
from benchmark_lib.questions.tune.exploring import explore
from benchmark_lib.questions.tune.futility import Bar, StoppableScore
from benchmark_lib.questions.tune.proving import confirm
from benchmark_lib.questions.tune.search import Search
from benchmark_lib.questions.tune.sensitivity import Sensitivity
from benchmark_lib.questions.tune.techniques import TECHNIQUES
from benchmark_lib.questions.tune.trial import Trial
from benchmark_lib.questions.tune.trials import ORIGINAL, Trials
from benchmark_lib.questions.tune.variant import Case, Variant
from benchmark_lib.runtimes.int8_ladder import Rung
from benchmark_lib.runtimes.onnx_backend import Int8Study


class RightOrWrong:
    """The baseline gets four in five right. A candidate loses some of those, and gains a share `gained` of all."""

    def __init__(self, gained=0.0, unit=1):
        self.gained = gained
        self.unit = unit

    def baseline(self, rng, count):
        return self.unit * (rng.random(count) < 0.8).astype(float)

    def candidate(self, rng, baseline, drop):
        chance = np.where(baseline > 0, (drop + self.gained) / 0.8, self.gained / 0.2)
        return np.where(rng.random(len(baseline)) < chance, self.unit - baseline, baseline)


class Graded:
    """Scores between 0 and 1, such as overlaps. The drop comes from a few that collapse, or from all a little."""

    unit = 1

    def __init__(self, collapses):
        self.collapses = collapses

    def baseline(self, rng, count):
        return rng.beta(8, 2, count)

    def candidate(self, rng, baseline, drop):
        count = len(baseline)
        if self.collapses:
            return baseline * (rng.random(count) > drop / 0.8) * rng.normal(1, 0.005, count)
        return baseline - rng.normal(drop, 0.1, count)


class Losses:
    """Negated losses, which have no floor and a long tail."""

    unit = 1

    def baseline(self, rng, count):
        return -rng.exponential(1, count)

    def candidate(self, rng, baseline, drop):
        return baseline - drop * rng.lognormal(-2, 2, len(baseline))


KINDS = {
    "right or wrong": RightOrWrong(),
    "right or wrong, with gains": RightOrWrong(gained=0.05),
    "percent": RightOrWrong(gained=0.01, unit=100),
    "graded, a few collapse": Graded(collapses=True),
    "graded, all shift": Graded(collapses=False),
    "negated losses": Losses(),
}


def coverage(kind, count, drop, runs, rng):
    covered = 0
    for _ in range(runs):
        baseline = kind.baseline(rng, count)
        _, low, high = paired_drop(baseline, kind.candidate(rng, baseline, drop))
        covered += low <= drop * kind.unit <= high
    return covered / runs


def measured(name, scores, speedup):
    speed = SpeedRecord(p50_ms=10 / speedup, mean_ms=10 / speedup, calls=500)
    return Measurement(
        name,
        subject=None,
        metrics=[Speed()],
        devices=[CPU],
        outcome=Outcome({("speed", "cpu"): speed}),
        speedups={"cpu": judge(math.log(speedup), 0.001, 0.02)},
        agreement=Agreement(relative_error=0.1),
        score=ScoreRecord(value=float(scores.mean()), per_example=tuple(scores.tolist())),
    )


def choose_ships(kind, count, drop, max_drop, candidates, rng):
    baseline = kind.baseline(rng, count)
    others = [measured(f"variant {n}", kind.candidate(rng, baseline, drop), 2 + n) for n in range(candidates)]
    found: bl.Comparison = comparison_of([measured(ORIGINAL, baseline, 1), *others], 0.02)
    return found.choose(max_drop=max_drop * kind.unit).name != ORIGINAL


class DrawnTrials(Trials):
    """By default every variant is faster than the last, and closer, and has luck of its own: the worst for a search."""

    def __init__(self, kind, count, drop_of, rng, speedup_of=None, scoring_s=0):
        model = nn.Sequential(nn.Conv2d(1, 1, 1), *(nn.Linear(1, 1) for _ in range(8)))
        self.case = Case(model, [Inputs(torch.full((1, 1, 1, 1), value)) for value in (1.0, 2.0)])
        self.deadline_s = math.inf
        self.workshop = None
        self.score = self.draw
        self.kind = kind
        self.rng = rng
        self.drop_of = drop_of
        self.speedup_of = speedup_of or (lambda variant: 1.1 ** len(self.done))
        self.scoring_s = scoring_s
        self.baseline = kind.baseline(rng, count)
        self.scored = []
        self.done = {ORIGINAL: Trial(Variant(), measured(ORIGINAL, self.baseline, 1), is_checked=True)}

    def draw(self, variant):
        self.scored.append(variant.name)
        return self.kind.candidate(self.rng, self.baseline, self.drop_of(variant))

    def attempt(self, variant, least_speedup, time_s):
        agreement = Agreement(agrees=not variant.rounds_to, relative_error=0.9 ** len(self.done))
        timed = measured(variant.name, self.baseline, self.speedup_of(variant))
        unscored = replace(timed, agreement=agreement, score=ScoreRecord(status="skipped"))
        self.done[variant.name] = Trial(variant, unscored)
        return self.done[variant.name]

    def checking_s(self, trial):
        return 0 if trial.is_checked else self.scoring_s / trial.speedup.value

    def check(self, trial, requirements, time_s):
        score = record_of(self.draw(trial.variant))
        self.done[trial.name] = replace(trial, measurement=replace(trial.measurement, score=score), is_checked=True)
        return self.done[trial.name]

    def run_off(self, rivals, time_s):
        pass

    def confirm(self, trial, calls):
        self.done[trial.name] = replace(trial, is_confirmed=True)

    def find(self, task, time_s):
        layers = tuple(str(n) for n in range(1, 9))
        if task.record is Sensitivity:
            return Sensitivity(by_layer=dict.fromkeys(layers, 1.0))
        return Int8Study(ladder=tuple(Rung(layers[:count], 0, 0) for count in range(5)))


def searched(trials, max_drop, techniques=TECHNIQUES, time_s=3600, by="speed_cpu_p50_ms"):
    figures = column(by, trials.comparison()._tables().values())
    search = Search(trials, Requirements(by=by, max_drop=max_drop), figures, time.monotonic() + time_s)
    explore(search, techniques)
    confirm(search)
    unconfirmed = [name for name, trial in trials.done.items() if name != ORIGINAL and not trial.is_confirmed]
    return decide(trials.comparison(), search.requirements, "cpu", unconfirmed)


def search_ships(kind, count, drop, max_drop, rng):
    return searched(DrawnTrials(kind, count, lambda variant: drop, rng), max_drop * kind.unit).name != ORIGINAL


def stops_wrongly(kind, count, drop, max_drop, rng, is_sorted):
    baseline = kind.baseline(rng, count)
    scores = kind.candidate(rng, baseline, drop)
    order = np.argsort(scores - baseline) if is_sorted else np.arange(count)
    bar = Bar(baseline[order], max_drop * kind.unit, contenders=10)
    is_stopped = StoppableScore(lambda model: iter(scores[order]), bar=bar).taken(None).status != "ok"
    return is_stopped and most_lost(record_of(scores), record_of(baseline), bar.contenders) <= bar.max_drop
