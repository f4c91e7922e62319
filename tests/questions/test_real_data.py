"""`Samples`, and scores for each example."""

import itertools
import math
import time

import numpy as np
import pytest
import torch
from helpers import QUICK, quick_benchmark, with_warnings
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.step import step

MIB = 2**20
HERE = {"devices": "cpu", "isolate": False}


def coded(record):
    return {code_of(note): note for note in record.notes}


def rows(*counts, width=4):
    return bl.Samples(torch.ones(count, width) for count in counts)


class Numbered(Dataset):
    """It has a length, and does not raise past it."""

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.full((1,), float(index))


def one_buffer():
    buffer = torch.zeros(1)
    return (buffer.fill_(index) for index in range(3))


@pytest.mark.parametrize(
    "make", [Numbered, one_buffer, lambda: DataLoader(Numbered()), lambda: [*map(Numbered().__getitem__, range(3))]]
)
def test_each_kind_of_data_is_read_once_and_leaves_no_trace(make):
    state = torch.get_rng_state()
    samples = bl.Samples(make())
    assert [sample.args[0].item() for sample in samples] == [0, 1, 2] and torch.equal(torch.get_rng_state(), state)


def test_the_limit_and_mistakes():
    endless = bl.Samples(map(torch.ones, itertools.count(1)), limit=3)
    assert len(endless) == 3 and "data_cut" in coded(bl.measure_speed(torch.neg, endless, **QUICK))
    assert bl.Samples([1, 2], limit=2).notes == ()
    for items, error in (([], ValueError), (iter([]), ValueError), ({"x": 1}, TypeError), (3, TypeError)):
        with pytest.raises(error):
            bl.Samples(items)


def test_a_short_run_on_sorted_data_is_shuffled_seeded_and_says_so():
    def timed(steps):
        seen = []
        speed = bl.measure_speed(seen.append, bl.Samples(range(100)), steps=steps, warmup=0, isolate=False)
        return seen[1:], coded(speed)

    (few, note), (again, _), (every, no_note) = timed(20), timed(20), timed(100)
    assert few == again and 30 < np.mean(few) < 70 and "20 of 100" in note["unseen_samples"]
    assert sorted(every) == [*range(100)] and "unseen_samples" not in no_note


@pytest.mark.parametrize("isolate", [True, False])
def test_the_figures_are_over_all_samples(isolate):
    layer = nn.Linear(256, 256, bias=False)

    def model(x):
        time.sleep(0.02 * (len(x) > 1000))
        return layer(x)

    result, warned = quick_benchmark(model, rows(1, 1024, 1, 2, width=256), steps=8, isolate=isolate)
    speed, shapes = result.speed["cpu"], result.by_shape()
    assert (result.compute.macs, result.memory["cpu"].peak_mib, warned) == (257 * 256 * 256, 2.25, [])
    assert speed.samples_per_s == pytest.approx(2 * 1028 / (sum(speed.samples_ms) / 1e3)) and speed.p99_ms >= 20
    assert (
        shapes["calls"].tolist() == [4, 2, 2]
        and shapes["shape"][2] == "float32[1024, 256]"
        and shapes["p50_ms"][2] >= 20
    )
    assert "Latency by input size on cpu" in [axes.get_title() for axes in result.plot().axes]


def test_by_shape_survives_a_file_and_has_one_row_for_one_sample(tmp_path):
    result, _ = quick_benchmark(torch.neg, rows(1, 2), metrics="speed")
    result.save(tmp_path / "result.json")
    assert bl.load(tmp_path / "result.json").by_shape().equals(result.by_shape())
    assert quick_benchmark(torch.neg, torch.ones(2), metrics="speed")[0].by_shape()["calls"].tolist() == [3]


def test_counts_that_depend_on_the_values_and_a_survey_that_is_cut_short(monkeypatch):
    layer = nn.Linear(4, 1)
    masks = bl.Samples((torch.ones(3, 4), torch.arange(3) < kept) for kept in (0, 1, 2, 3))
    assert bl.measure_compute(lambda x, mask: layer(x[mask]), masks, isolate=False).macs == 6
    monkeypatch.setattr(step.survey, "__defaults__", (0,))
    compute = bl.measure_compute(layer, rows(1, 1, 1, 5), isolate=False)
    assert compute.macs == 8 and "2 of 4" in coded(compute)["partly_surveyed"]


def test_each_sample_is_put_back():
    def model(x):
        assert x.mul_(2).max() == 2

    assert quick_benchmark(model, rows(1, 2, 3), steps=12)[1] == []


def test_compiling_for_a_new_shape_is_preparation():
    speed = bl.measure_speed(
        nn.Linear(4, 4), rows(2, 3, 4, 3), backend=bl.Compile(backend="eager", dynamic=False), steps=8, warmup=0
    )
    assert (speed.compilations, speed.matches_eager) == (3, True) and "recompiled" not in coded(speed)


def test_a_failure_names_the_sample_and_a_label_gets_a_hint():
    odd = bl.Samples([torch.ones(1, 4)] * 7 + [torch.ones(1, 5)])
    result, _ = quick_benchmark(nn.Linear(4, 1), odd, steps=8)
    assert all("sample 7" in r.reason and "float32[1, 5]" in r.reason for r in (result.compute, result.speed["cpu"]))
    labelled = TensorDataset(torch.ones(4, 4), torch.arange(4))
    for data in (labelled, DataLoader(labelled, batch_size=2)):
        assert "with_targets=True" in quick_benchmark(nn.Linear(4, 1), bl.Samples(data))[1][0]


def test_training_generation_layers_and_sweeps_take_samples():
    trained = bl.benchmark(nn.Linear(4, 2), rows(1, 3), workload=bl.Training(), strict=True, devices="cpu", **QUICK)
    assert trained.compute.macs == 2 * 16 and trained.speed["cpu"].backward_ms > 0
    assert "sample 2 (float32[2, 4])" in bl.profile_layers(nn.Linear(4, 2), rows(1, 9, 2), **QUICK).notes[0]
    batches = bl.sweep_batch_sizes(nn.Linear(4, 2), rows(2, 1), [5], metrics="compute")
    assert batches.results[0].compute.macs == 40 and "2 samples" in batches.results[0].setup["inputs"]
    transformers = pytest.importorskip("transformers")
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2))
    prompts = bl.Samples(torch.ones(1, length, dtype=torch.long) for length in (6, 2))
    memory = bl.benchmark(gpt, prompts, workload=bl.Generation(3), strict=True, **HERE, **QUICK).memory["cpu"]
    assert memory.kv_cache_mib * MIB == 2 * (6 + 2) * 8 * 4


@pytest.mark.parametrize("effort", [{"steps": 30}, {"max_time": 0.3}], ids=str)
def test_every_candidate_is_timed_on_the_same_samples(effort):
    candidates = {"fast": torch.neg, "slow": lambda x: time.sleep(0.003) or -x}
    found = bl.compare(candidates, rows(*range(1, 20)), metrics="speed", devices="cpu", **effort)
    fast, slow = (result.by_shape()[["shape", "calls"]] for result in found.results.values())
    assert fast.equals(slow) and found.agreement["slow"].agrees


def test_agreement_covers_every_sample_and_names_the_worst():
    data = bl.Samples(torch.tensor([[1.0, index + 2]]) for index in range(20))
    found = bl.compare({"base": torch.abs, "odd": lambda x: x.flip(1) if x[0, 1] == 15 else x}, data, metrics="size")
    odd = found.agreement["odd"]
    assert (odd.agrees, odd.worst_sample, odd.argmax_match) == (False, 13, 0.95)
    assert "sample 13" in coded(odd)["samples_differ"]


def test_the_heading_rounds_a_mean_batch():
    samples = bl.Samples([torch.ones(rows, 2) for rows in (1, 1, 3)])
    shown = repr(bl.benchmark(torch.nn.Linear(2, 2), samples, metrics="speed", steps=3, warmup=0, isolate=False))
    assert "batch of 1.7 " in shown


def test_scores_for_each_example_give_a_paired_drop(tmp_path):
    labels = torch.arange(200) % 2
    candidates = {
        "right": torch.abs,
        "one off": lambda y: y.index_fill(0, torch.tensor([1]), 0),
        "bad": torch.zeros_like,
    }
    found = bl.compare(candidates, labels, metrics="size", score=lambda model: model(labels) == labels, isolate=False)
    right, close, bad = found.scores.values()
    assert (right.value, right.drop, close.drop, bad.drop) == (1, 0, 0.005, 0.5)
    assert close.drop_low < 0 < close.drop_high < 0.03 and 0.4 < bad.drop_low < 0.5 < bad.drop_high < 0.6
    found.save(tmp_path / "found.json")
    assert bl.load(tmp_path / "found.json").scores == found.scores and "0.005" in repr(found)
    assert found.to_dataframe()["score_drop_high"][2] == bad.drop_high and found.pareto("score_drop") == ["right"]


@pytest.mark.parametrize("given", ["good", [], None, {0: 0.5}, {1.0}, math.nan, -math.inf])
def test_a_score_that_is_no_number_gets_a_reason(given):
    found, warned = with_warnings(bl.compare, {"a": torch.abs}, torch.ones(1), metrics="size", score=lambda _: given)
    assert math.isnan(found.scores["a"].value) and found.scores["a"].status == "failed"
    assert "`score`" in warned[0] and repr(given) in warned[0]
