"""The batch size is the one that the model shows, or else NaN."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import QUICK, dynamic_int8, mlp
from torch import nn

import benchmark_lib as bl

HERE = {"isolate": False, **QUICK}


class Tagger(nn.Module):
    def __init__(self, batch_first=False):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.gru = nn.GRU(4, 4, batch_first=batch_first)

    def forward(self, ids):
        return self.gru(self.table(ids))[0]


class OwnLoop(nn.Linear):
    def forward(self, x):
        state = torch.zeros_like(x[0])
        for step in x:
            state = torch.tanh(super().forward(step) + state)
        return state


def through(model, after):
    return lambda x: after(model(x))


def per_item(items):
    return torch.tensor([[float(len(item))] for item in items])


class BlurredRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.int8 = dynamic_int8(mlp())

    def forward(self, x):
        return self.int8(x) + 50 * x.std()


def encoder(batch_first):
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)


CASES = {
    "rows": (mlp, lambda: torch.randn(6, 16), 6),
    "zeros": (mlp, lambda: torch.zeros(6, 16), 6),
    "images with batch norm": (lambda: nn.BatchNorm2d(3), lambda: torch.randn(5, 3, 4, 4), 5),
    "length first": (lambda: nn.LSTM(4, 4), lambda: torch.ones(30, 2, 4), 2),
    "length first, one sequence": (Tagger, lambda: torch.ones(30, 1, dtype=torch.long), 1),
    "length first, one step": (lambda: nn.GRU(4, 4), lambda: torch.ones(1, 7, 4), 7),
    "length first, behind a table": (Tagger, lambda: torch.randint(9, (30, 3)), 3),
    "batch first, behind a table": (lambda: Tagger(True), lambda: torch.zeros(30, 3, dtype=torch.long), 30),
    "attention, length first": (lambda: encoder(False), lambda: torch.randn(64, 3, 8), 3),
    "attention, batch first": (lambda: encoder(True), lambda: torch.randn(64, 3, 8), 64),
    "flattened": (lambda: through(mlp(), torch.flatten), lambda: torch.randn(6, 16), 6),
    "a loss alone": (lambda: through(mlp(), torch.mean), lambda: torch.randn(6, 16), 6),
    "classes alone": (lambda: through(mlp(), lambda y: y.argmax(1).tolist()), lambda: torch.randn(6, 16), 6),
    "noise": (lambda: through(mlp(), lambda y: y + torch.randn_like(y)), lambda: torch.randn(6, 16), 6),
    "int8": (lambda: dynamic_int8(mlp()), lambda: torch.randn(6, 16), 6),
    "numpy": (lambda: np.tanh, lambda: np.ones((6, 2)), 6),
    "after a time step": (lambda: torch.mul, lambda: (torch.ones(1), torch.ones(6, 2)), 6),
    "an image without a batch": (lambda: nn.Conv2d(3, 4, 1), lambda: torch.ones(3, 8, 8), math.nan),
    "a row without a batch": (mlp, lambda: torch.ones(16), math.nan),
    "a sequence without a batch": (lambda: encoder(True), lambda: torch.randn(64, 8), math.nan),
    "a loop over the length": (lambda: OwnLoop(4, 4), lambda: torch.ones(30, 2, 4), math.nan),
    "a list of images": (lambda: per_item, lambda: [torch.ones(3, 8, 8 + n) for n in range(5)], 5),
    "a list of rows": (lambda: torch.stack, lambda: [torch.ones(3)] * 5, 5),
    "texts": (lambda: per_item, lambda: [*"abcde"], 5),
    "pairs of texts": (lambda: lambda pairs: {"scores": per_item(pairs)}, lambda: [("a", "b")] * 4, 4),
    "records": (lambda: lambda rows: [{"label": "a"} for _ in rows], lambda: [{"text": "a"}] * 4, 4),
    "a table": (lambda: lambda rows: rows.to_numpy() * 2, lambda: pd.DataFrame({"a": [1.0, 2, 3]}), 3),
    "labels before the images": (
        lambda: lambda labels, x: x[:, : len(labels)],
        lambda: ([*"abc"], torch.ones(8, 4)),
        8,
    ),
    "two inputs in a list": (lambda: lambda pair: pair[0] + pair[1], lambda: [torch.ones(6, 2), torch.ones(6, 2)], 6),
    "int8 that blurs the rows": (BlurredRows, lambda: torch.randn(6, 16), 6),
    "the words of one text": (lambda: lambda words: per_item(words)[None], lambda: [*"abcde"], math.nan),
    "no output": (lambda: lambda x: None, lambda: torch.ones(6, 1), math.nan),
}


@pytest.mark.parametrize("name", CASES)
def test_the_batch_size_is_right_or_nan_with_the_way_out(name):
    build, make, size = CASES[name]
    torch.manual_seed(0)
    speed = bl.measure_speed(build(), make(), **HERE)
    assert speed.samples_per_s * speed.mean_ms / 1e3 == pytest.approx(size, nan_ok=True)
    assert speed.p50_ms > 0 and ("batch_size=" in speed.reason) == math.isnan(size)


def test_training_is_asked_in_eval_mode_and_goes_on_in_train_mode():
    class Checked(nn.BatchNorm1d):
        def forward(self, x):
            assert self.training == torch.is_grad_enabled()
            return super().forward(x)

    options = {"workload": bl.Training(), "devices": "cpu", "strict": True, **HERE}
    assert bl.benchmark(Checked(4), torch.randn(6, 4), **options).speed["cpu"].batch_size == 6


@pytest.mark.parametrize("old", [1, 2])
def test_a_sweep_resizes_the_batch_and_not_the_length(old):
    found = bl.sweep_batch_sizes(Tagger(), torch.ones(35, old, dtype=torch.long), [16], devices="cpu", **HERE)
    assert found.results[0].setup["inputs"] == "int64[35, 16]" and found.results[0].speed["cpu"].batch_size == 16


@pytest.mark.parametrize(("model", "shape"), [(OwnLoop(4, 4), (1, 2, 4)), (nn.Conv2d(1, 2, 1), (1, 8, 8))])
def test_what_has_no_batch_first_is_neither_resized_nor_joined(model, shape):
    with pytest.raises(ValueError, match="batch_size=1"):
        bl.sweep_batch_sizes(model, torch.ones(shape), [4], devices="cpu", **HERE)
    served = bl.measure_speed(model, torch.ones(shape), workload=bl.Serving(500, max_batch=4, max_wait_ms=20), **HERE)
    assert served.requests_per_call == 1
