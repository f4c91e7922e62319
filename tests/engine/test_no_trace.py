import inspect
import os
import random
from collections.abc import MutableMapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import leave_free, mlp, quick_benchmark
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization

import benchmark_lib as bl
from benchmark_lib.devices.settings import read_settings
from benchmark_lib.model import storages
from benchmark_lib.model.inputs import tensors_in


class Meddles(nn.Module):
    """Changes everything that a model can."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls, self.seen = nn.Parameter(torch.ones(8)), 0, []
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        self.cache = x.mul_(0.5).clone()
        self.weight.data.add_(1)
        self.total = self.total + 1
        if self.calls == 1:
            self.register_forward_pre_hook(lambda *_: None)
        torch.rand(1), random.random(), np.random.rand()
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
        os.chdir("/")
        return x


class Fails(nn.Module):
    def forward(self, x):
        raise ValueError("as planned")


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "dropout": nn.Dropout,
    "in-place relu": lambda: nn.ReLU(inplace=True),
    "observer": quantization.PerChannelMinMaxObserver,
    "fake quantize": quantization.FakeQuantize,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "meddles": Meddles,
    "fails": Fails,
}


def state_of(model, x):
    def values(tensor):
        return None if tensor is None else (id(tensor), tensor.device, tensor.requires_grad, repr(tensor.tolist()))

    return {
        "tensors": [values(tensor) for tensor in (*model.parameters(), *model.buffers(), x)],
        "gradients": [values(parameter.grad) for parameter in model.parameters()],
        "attributes": [{k: repr(v) for k, v in vars(module).items()} for module in model.modules()],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "process": (read_settings(), torch.is_grad_enabled(), os.getcwd(), os.listdir(), dict(os.environ)),
    }


@given(
    layers=st.lists(st.tuples(st.sampled_from(sorted(LAYERS)), st.booleans()), min_size=1, max_size=5),
    isolate=st.booleans(),
    entry=st.sampled_from(["benchmark", "function", "layers"]),
)
def test_nothing_changes(layers, isolate, entry):
    model = nn.Sequential(*(LAYERS[name]().train(training) for name, training in layers))
    model.register_forward_hook(lambda *_: None)
    for parameter in list(model.parameters())[::2]:
        parameter.grad = torch.ones_like(parameter)
    x = torch.randn(4, 8)
    fails = "fails" in dict(layers)
    before = state_of(model, x)
    if entry == "layers":
        try:
            status = bl.profile_layers(model, x, steps=2, warmup=0, isolate=isolate).status
        except bl.BenchmarkError as error:
            status = error.status
    else:
        target = model if entry == "benchmark" else lambda x: model(x)
        status = quick_benchmark(target, x, isolate=isolate, threads=3)[0].speed["cpu"].status
    assert status == ("failed" if fails else "ok")
    assert state_of(model, x) == before


def test_the_zoo_is_unchanged_by_a_run_in_this_process(case):
    _, model, inputs, *_ = case

    def snapshot():
        parts = [part for tensor in tensors_in(dict(model.state_dict())) for part in storages.plain_parts(tensor)]
        state = [part.dequantize() if part.is_quantized else part.clone() for part in parts]
        return state, [id(parameter) for parameter in model.parameters()]

    before = snapshot()
    _, warned = quick_benchmark(model, inputs, isolate=False, metrics=("size", "compute", "speed", "memory"))
    assert not warned
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


def test_a_graph_that_the_caller_holds_stays_valid():
    model, x = mlp(), torch.ones(2, 16, requires_grad=True)
    loss = model(x).sum()
    quick_benchmark(model, x, isolate=False)
    loss.backward()
    assert x.grad.shape == x.shape


def test_ctrl_c_in_this_process_restores_the_model():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = mlp()
    model.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        bl.benchmark(model, torch.ones(16), isolate=False)
    assert model.training and torch.is_grad_enabled()


def test_weights_too_large_to_back_up_are_watched(monkeypatch):
    leave_free(monkeypatch, 0)
    assert quick_benchmark(mlp(), torch.ones(16), isolate=False)[1] == []
    model = nn.Embedding(4, 64, max_norm=0.1)
    before = model.weight.detach().clone()
    _, warned = quick_benchmark(model, torch.arange(4), isolate=False)
    assert len(warned) == 1 and not torch.equal(model.weight, before)


class Wrapping(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
    __setitem__ = lambda self, key, value: self.inner.update({key: value})  # noqa: E731
    __delitem__ = lambda self, key: self.inner.pop(key)  # noqa: E731
    __iter__, __len__ = (lambda self: iter(self.inner)), (lambda self: len(self.inner))


@dataclass(slots=True)
class Slotted:
    x: torch.Tensor


@pytest.mark.parametrize("isolate", [True, False])
def test_whatever_the_sample_or_a_hook_holds_is_unchanged(isolate):
    def edits(mapping, slotted, array, norm, generator):
        mapping["x"] = mapping["x"].add_(1)
        array += 1
        return norm(slotted.x.add_(1)) + model(torch.rand(4, 2, generator=generator))

    model, adapter = nn.Identity(), nn.BatchNorm1d(2)
    model.register_forward_hook(lambda module, args, output: adapter(output))
    view, generator = torch.zeros(8)[:2], torch.Generator()
    sample, state = (
        (Wrapping(x=view), Slotted(torch.zeros(4, 2)), np.zeros(2), nn.BatchNorm1d(2), generator),
        generator.get_state(),
    )
    assert quick_benchmark(edits, sample, isolate=isolate)[1] == []
    assert sample[0]["x"] is view and not (view.any() or sample[1].x.any() or sample[2].any())
    assert sample[3].num_batches_tracked == adapter.num_batches_tracked == 0 and torch.equal(
        generator.get_state(), state
    )


def test_a_hugging_face_cache_is_the_same_for_every_call():
    transformers = pytest.importorskip("transformers")
    gpt = transformers.GPT2Model(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))
    name = "past_key_values" if "past_key_values" in inspect.signature(gpt.forward).parameters else "cache"
    sample = {"input_ids": torch.arange(4)[None], name: transformers.DynamicCache()}
    result, _ = quick_benchmark(gpt, sample, isolate=False)
    assert (result.compute.macs, sample[name].get_seq_length()) == (4 * 12 * 64 + 2 * 16 * 8, 0)


def test_ctrl_c_waits_until_the_weights_are_back(run_script):
    """In a process of its own, so that the signal meets nothing that other tests have left in this one."""
    run_script("""
        import signal
        import pytest, torch
        import benchmark_lib as bl
        from benchmark_lib.engine import preserve

        model, restore = torch.nn.Linear(8, 8), preserve._restore_tensor
        before = [parameter.detach().clone() for parameter in model.parameters()]
        preserve._restore_tensor = lambda *given: (signal.raise_signal(signal.SIGINT), restore(*given))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            bl.measure_speed(model, torch.ones(8), workload=bl.Training(), isolate=False, steps=2)
        assert all(map(torch.equal, model.parameters(), before))
    """)
