import ctypes
import math
import time
import warnings

import psutil
import pytest
import torch
import zoo
from torch import nn

from benchmark_lib import BenchmarkWarning, Inputs, benchmark

QUICK = {"steps": 3, "warmup": 1, "max_time": 0.05}
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


def build_case(name):
    if name in zoo.NEEDS:
        pytest.importorskip(zoo.NEEDS[name])
    if not HAS_TORCHSCRIPT and (name.startswith("jit_") or name.endswith("_scripted")):
        pytest.skip("this torch has no TorchScript")
    model, args, kwargs, macs, params = zoo.CASES[name]()
    return model, Inputs(*args, **kwargs), macs, params


def with_warnings(function, *args, **kwargs):
    """The function's result, and the texts of the BenchmarkWarnings that it raised."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, [str(warning.message) for warning in caught if warning.category is BenchmarkWarning]


def quick_benchmark(model, sample, **options):
    return with_warnings(benchmark, model, sample, **{"devices": "cpu", **QUICK, **options})


def all_nan(record):
    figures = record.figures().values()
    return len(figures) > 0 and all(map(math.isnan, figures))


def all_finite(record):
    return record.status == "ok" and all(map(math.isfinite, record.figures().values()))


def leave_free(monkeypatch, size_bytes):
    """Have the system say that so much of its memory is free."""
    memory = psutil.virtual_memory()._replace(available=size_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def segfault(*_):
    ctypes.string_at(0)


def mlp(width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4))


def dynamic_int8(model, dtype=torch.qint8):
    return torch.ao.quantization.quantize_dynamic(model, dtype=dtype)
