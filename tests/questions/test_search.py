"""Which variants a search scores. Nothing is measured."""

from dataclasses import replace

import numpy as np
import pytest
from score_draws import KINDS, DrawnTrials, searched

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.questions.tune.techniques import Export

RUNTIMES = [Export(bl.OnnxRuntime, quantize="static_int8"), Export(bl.OnnxRuntime)]


def drawn(drop_of, **options):
    return DrawnTrials(KINDS["right or wrong"], 400, drop_of, np.random.default_rng(0), **options)


def int8_is_faster(variant):
    return 6 - len(variant.float_layers) if variant.rounds_to else 2.5


@pytest.fixture
def runtimes():
    pytest.importorskip("onnxruntime")
    return RUNTIMES


def test_a_slower_variant_is_not_scored_once_a_faster_has_passed(runtimes):
    trials = drawn(lambda variant: 0, speedup_of=int8_is_faster)
    assert [searched(trials, 0.05, runtimes).name] == trials.scored == ["ONNX Runtime static int8"]


def test_a_variant_that_loses_is_mended_until_it_passes(runtimes):
    trials = drawn(lambda variant: 0.3 if len(variant.float_layers) < 2 else 0, speedup_of=int8_is_faster)
    assert searched(trials, 0.05, runtimes).name == "ONNX Runtime static int8, 2 layers in float"
    assert len(trials.scored) == 3


@pytest.mark.parametrize("by", ["speed_cpu_p50_ms", "score"])
def test_no_more_are_scored_than_the_bound_allows_for(by):
    trials = drawn(lambda variant: 0.3)
    decision = searched(trials, 0.05, by=by)
    assert decision.name == "original" and 5 < len(trials.scored) <= decision.requirements.contenders


def test_a_search_that_is_short_of_time_still_ships_the_float_runtime(runtimes):
    trials = drawn(lambda variant: 0.3 if variant.rounds_to else 0, speedup_of=int8_is_faster, scoring_s=1200)
    decision = searched(trials, 0.05, runtimes, time_s=600)  # enough for either check, but not for both
    assert [decision.name] == trials.scored == ["ONNX Runtime"]
    assert code_of(trials.done["ONNX Runtime static int8"].why_unchecked) == "out_of_time"


class SameFileInTwoRuntimes(DrawnTrials):
    """A rung has the same outputs in either runtime."""

    def attempt(self, variant, least_speedup, time_s):
        trial = super().attempt(variant, least_speedup, time_s)
        agreement = replace(trial.measurement.agreement, relative_error=0.5 ** len(variant.float_layers))
        self.done[variant.name] = replace(trial, measurement=replace(trial.measurement, agreement=agreement))
        return self.done[variant.name]

    def run_off(self, rivals, time_s):
        self.raced.append({rival.variant.float_layers for rival in rivals})


def test_no_time_goes_on_a_rung_that_has_failed_in_another_runtime(runtimes):
    pytest.importorskip("openvino")

    def drop_of(variant):
        return 0.3 if len(variant.float_layers) < 3 else 0

    def speedup_of(variant):
        return (8.5 if "OpenVINO" in variant.name else 7.2) - 0.5 * len(variant.float_layers)

    trials = SameFileInTwoRuntimes(KINDS["right or wrong"], 400, drop_of, np.random.default_rng(0), speedup_of)
    trials.raced = []
    decision = searched(trials, 0.05, [runtimes[0], Export(bl.OpenVino, quantize="static_int8")])
    assert decision.name == "OpenVINO static int8, 3 layers in float"
    timed = [len(trial.variant.float_layers) for name, trial in trials.done.items() if "ONNX Runtime" in name]
    assert timed == [0, 3]
    assert trials.raced == [{()}, {("1", "2", "3")}]
