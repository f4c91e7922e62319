"""Every call sees the sample as the user gave it, through every entry."""

import io
import time
from argparse import Namespace
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, all_nan, quick_benchmark, spin
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.step.step import Step


class Cursor:
    __slots__ = ("place",)

    def __init__(self):
        self.place = 0

    def __call__(self):
        self.place += 1
        return self.place


EDITS = {  # the sample, and a change that is only possible, or only passes, on a fresh one
    "scaled": (lambda: torch.ones(2), lambda x: x.mul_(2).sum() == 4),
    "through .data": (lambda: torch.ones(2), lambda x: x.data.add_(1).sum() == 4),
    "through numpy": (lambda: torch.ones(2), lambda x: np.negative(x.numpy(), out=x.numpy()).sum() == -2),
    "reshaped": (lambda: torch.ones(2), lambda x: x.unsqueeze_(0).dim() == 2),
    "sparse": (lambda: torch.eye(2).to_sparse(), lambda x: x.mul_(2).sum() == 4),
    "array": (lambda: np.ones(2), lambda x: np.add(x, 1, out=x).sum() == 4),
    "callable with slots": (Cursor, lambda x: x() == 1),
    "file": (lambda: io.BytesIO(b"ab"), lambda x: x.read() == b"ab"),
    "expanded": (lambda: torch.ones(1).expand(3), lambda x: x.all() and not x.fill_(0).any()),
    "data frame": (lambda: pd.DataFrame({"a": [1], "b": [2]}), lambda x: x.pop("a").item() == 1),
    "list": (lambda: [1, 2], lambda x: x.pop() == 2),
    "set": (lambda: {1}, lambda x: x.pop() == 1),
    "deque in a dict": (lambda: {"queue": deque([1])}, lambda x: x["queue"].popleft() == 1),
    "namespace": (lambda: Namespace(step=0), lambda x: setattr(x, "step", x.step + 1) or x.step == 1),
}


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_undone_before_each_call(name, isolate):
    make, edit = EDITS[name]

    def model(x):
        assert edit(x), "not the sample"

    result, warned = quick_benchmark(model, bl.Inputs(sample := make()), isolate=isolate)
    assert warned == [] and "sample_put_back" in map(code_of, result.speed["cpu"].notes) and edit(sample)
    assert bl.profile_layers(model, bl.Inputs(make()), isolate=isolate, **QUICK).status == "ok"


def test_a_model_that_leaves_its_sample_alone_pays_nothing():
    step = Step.of(lambda x, scales: x * scales[0], (torch.ones(2), [1, 2]))
    step.call()
    assert step.timer().before_each is None and step.feed.watched == step.feed.edited == []


@pytest.mark.parametrize("isolate", [True, False])
def test_an_iterator_that_is_used_up_gives_no_figures(isolate):
    result, _ = quick_benchmark(sum, iter([1, 2]), isolate=isolate)
    for record in (result.compute, result.speed["cpu"], result.memory["cpu"], result.energy["cpu"]):
        assert all_nan(record) and code_of(record.reason) == "sample_used_up" and "list_iterator" in record.reason


def test_an_edit_that_begins_late_gives_no_figures():
    calls = []
    with pytest.raises(bl.BenchmarkError) as refusal:
        bl.measure_speed(lambda x: calls.append(1) or len(calls) < 5 or x.add_(1), torch.ones(1), steps=9)
    assert code_of(refusal.value.reason) == "sample_changed"


@pytest.mark.parametrize("name", ["scaled", "through .data", "through numpy", "array"])
def test_an_edit_is_undone_in_each_of_many_samples(name):
    make, edit = EDITS[name]

    def model(x):
        assert edit(x), "not the sample"

    assert bl.measure_speed(model, bl.Samples([make() for _ in range(3)]), steps=9, isolate=False).calls == 9


def test_a_hidden_edit_to_some_samples_gives_no_figures():
    samples = bl.Samples([torch.ones(1), torch.ones(2)])
    with pytest.raises(bl.BenchmarkError) as refusal:
        bl.measure_speed(lambda x: x.data[1:].add_(1), samples, steps=9, isolate=False, batch_size=1)
    assert code_of(refusal.value.reason) == "sample_changed"


def test_no_sample_is_compared_between_timed_calls(monkeypatch):
    step = Step.of(torch.neg, bl.Samples([torch.ones(2) for _ in range(5)]))
    step.call()
    timer = step.timer()
    monkeypatch.setattr(torch, "equal", lambda *_: pytest.fail("compared"))
    assert len(timer.exactly(15)) == 15


def test_the_energy_leaves_out_putting_the_sample_back():
    class SlowToRefill(list):
        def extend(self, items):
            spin(0.01)
            super().extend(items)

    def joules(kind):
        return bl.measure_energy(lambda x: (spin(0.002), x.pop()), kind([1]), isolate=False, threads=1).joules

    assert joules(SlowToRefill) < 4 * joules(list)  # it would be six times


def test_using_up_the_input_changes_neither_the_count_nor_the_race():
    layer = nn.Linear(8, 4)

    def clears(x, pending):
        time.sleep(0.01 * bool(pending.any()))
        return layer(x[pending]), pending.fill_(False)

    candidates = {"keeps": lambda x, pending: clears(x, pending.clone()), "clears": clears}
    found = bl.compare(candidates, (torch.ones(6, 8), torch.ones(6, dtype=torch.bool)), devices="cpu", **QUICK)
    assert found.results["clears"].compute.macs == 192 and min(found.results["clears"].speed["cpu"].samples_ms) >= 10


@pytest.mark.parametrize("kind", ["StaticCache", "DynamicCache"])
def test_a_cache_is_empty_on_every_call(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=8, num_attention_heads=2)
    cache = getattr(transformers, kind)(config=config, **{"max_cache_len": 4} if kind == "StaticCache" else {})

    def model(kv, cache):
        assert cache.get_seq_length() == 0
        return cache.update(kv, kv, 0)

    result, warned = quick_benchmark(model, (torch.ones(1, 2, 2, 4), cache))
    assert (warned, result.memory["cpu"].growth_mib, cache.get_seq_length()) == ([], 0, 0)


def test_sparse_and_nested_inputs_are_checked_against_eager():
    layer, ragged = nn.Linear(8, 4), torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)])
    options = {"isolate": False, **QUICK}
    assert bl.measure_speed(
        lambda x: layer(x.to_dense()), torch.eye(8).to_sparse_csr(), precision="bf16", **options
    ).matches_eager
    assert bl.measure_speed(layer, ragged, backend=bl.Compile(backend="eager"), **options).matches_eager
