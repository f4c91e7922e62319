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
from benchmark_lib.devices.device import CPU
from benchmark_lib.engine.outcome import Outcome
from benchmark_lib.model.inputs import Inputs
from benchmark_lib.profilers.speed import Speed
from benchmark_lib.questions.compare.choosing import decide
from benchmark_lib.questions.compare.measurement import Measurement, comparison_of
from benchmark_lib.questions.compare.requirements import Requirements
from benchmark_lib.questions.compare.speedups import judge
from benchmark_lib.questions.tune.search import Search, confirm, explore
from benchmark_lib.questions.tune.techniques import TECHNIQUES
from benchmark_lib.questions.tune.trials import ORIGINAL, Trial, Trials
from benchmark_lib.questions.tune.variant import Case, Variant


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
    """Every variant is faster than the last, and has luck of its own, which is the worst for a search."""

    def __init__(self, kind, count, drop, rng):
        model = nn.Sequential(nn.Conv2d(1, 1, 1), *(nn.Linear(1, 1) for _ in range(8)))
        self.case = Case(model, [Inputs(torch.ones(1, 1, 1, 1))])
        self.deadline_s = math.inf
        baseline = kind.baseline(rng, count)
        self.draw = lambda: kind.candidate(rng, baseline, drop)
        self.done = {ORIGINAL: Trial(Variant(), measured(ORIGINAL, baseline, 1), 0)}

    def attempt(self, variant, least_speedup, time_s):
        self.done[variant.name] = Trial(variant, measured(variant.name, self.draw(), 1 + len(self.done)), 0)
        return self.done[variant.name]

    def confirm(self, trial, calls):
        self.done[trial.name] = replace(trial, is_confirmed=True)

    def sensitive_layers(self, time_s):
        return [str(n) for n in range(1, 9)]


def search_ships(kind, count, drop, max_drop, rng):
    trials = DrawnTrials(kind, count, drop, rng)
    requirements = Requirements(by="speed_cpu_p50_ms", max_drop=max_drop * kind.unit)
    search = Search(trials, requirements, [], time.monotonic() + 3600)
    explore(search, TECHNIQUES)
    confirm(search)
    return decide(trials.comparison(), search.requirements, "cpu").name != ORIGINAL
