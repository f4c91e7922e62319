"""A model that is not held in the usual way has its right size, or a bound."""

import functools
import logging

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark
from torch import nn

import benchmark_lib as bl

X = torch.ones(2, 16)
PARAMS = 340
MIB = 2**20


def in_a_class(form):
    class Service:
        model = mlp()

        @classmethod
        def of_the_class(cls, x):
            return cls.model(x)

        def of_an_object(self, x):
            return self.model(x)

    forms = {
        "class": Service.of_the_class,
        "object": Service().of_an_object,
        "lambda": lambda x: Service.of_the_class(x),
    }
    return forms[form]


def in_a_cache(decorator):
    load = decorator(lambda: mlp())
    return lambda x: load()(x)


class LoadsLate(nn.Module):
    def forward(self, x):
        if not hasattr(self, "inner"):
            self.inner = mlp()
        return self.inner(x)


MODELS = {
    **{form: functools.partial(in_a_class, form) for form in ("class", "object", "lambda")},
    "cache": lambda: in_a_cache(functools.cache),
    "bounded cache": lambda: in_a_cache(functools.lru_cache(2)),
    "first call": LoadsLate,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_size_and_the_weights_in_memory_are_exact(name):
    result = bl.benchmark(MODELS[name](), X, metrics=("size", "memory"), devices="cpu", isolate=name == "cache")
    alone = bl.benchmark(MODELS[name](), X, metrics="size", isolate=False)
    assert result.size.num_params == alone.size.num_params == PARAMS
    assert result.memory["cpu"].weights_mib * MIB == 4 * PARAMS
    assert result.size.lower_bounds == alone.size.lower_bounds == result.memory["cpu"].lower_bounds == ()


def test_parameters_that_cannot_be_found_make_bounds(monkeypatch):
    monkeypatch.setattr(logging, "a_model", mlp(), raising=False)
    result, _ = quick_benchmark(lambda x: logging.a_model(x), X, metrics=("size", "memory"), isolate=False)
    assert "weight_bytes" in result.size.lower_bounds
    assert {"peak_mib", "weights_mib"} <= set(result.memory["cpu"].lower_bounds)


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(16, 16, bias=False)]
        self.matrix = torch.ones(16, 2)
        self.last = torch.ones(9, 9)

    def forward(self, x):
        self.last = self.layers[0](x) @ self.matrix
        return self.last


def test_weights_outside_the_modules_tables_count_once_used():
    result, _ = quick_benchmark(Unregistered(), X, metrics=("size", "memory"), isolate=False)
    assert result.size.weight_bytes == 4 * (256 + 32) and result.memory["cpu"].weights_mib * MIB >= 4 * 256


def test_sizing_a_model_that_cannot_be_sent_does_not_call_it_here():
    calls, rows = [], (row for row in range(99))

    class Reads(Unregistered):
        def forward(self, x):
            calls.append(next(rows))
            return super().forward(x)

    result, _ = quick_benchmark(Reads(), X, metrics=("size", "speed"))
    assert calls == [] and result.speed["cpu"].status == "unsupported" and result.size.lower_bounds


def test_a_wrapper_that_forwards_its_attributes_is_sent():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapped = Wrapper(mlp())
    assert bl.measure_speed(lambda x: wrapped.forward(x), X, **QUICK).calls == 3


def test_a_setting_holds_in_a_library_that_is_imported_inside_the_call(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/repeats.py").write_text("TIMES = 1")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    __import__("repeats").TIMES = 3

    def model(x):
        import repeats

        return [x @ x.T for _ in range(repeats.TIMES)]

    assert bl.measure_compute(model, X).macs == 3 * 64
