"""A predicted peak follows the kernels that the CPU really runs, and leaves torch as it was."""

import cProfile
import pstats

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.ops.allocator import usages_of
from benchmark_lib.ops.prediction import predict_memory
from benchmark_lib.step.step import Step

WIDTH = 32
on_x86 = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="follows oneDNN")


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call

    def forward(self, x):
        return self.call(self.layer, x)


def attention(layer, x, **options):
    heads = layer(x).unflatten(-1, (4, -1)).transpose(1, 2)
    return attend(heads, heads, heads, **options)


def under_inference_mode(layer, x):
    with torch.inference_mode(not layer.training):
        return attention(layer, x)


def padding(x):
    lengths = torch.tensor([x.size(1) // 2, x.size(1) // 5], device=x.device)
    return torch.arange(x.size(1), device=x.device) >= lengths[:, None]


def linear():
    return nn.Linear(WIDTH, WIDTH)


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(WIDTH, 4, 64, **{"batch_first": True} | options)


ATTENTION = {
    "fused": (linear, attention),
    "dropout": (linear, lambda layer, x: attention(layer, x, dropout_p=0.1)),
    "inference mode": (linear, under_inference_mode),
    "checkpointed": (linear, lambda layer, x: checkpoint(attention, layer, x, use_reentrant=False)),
    "with its weights": (lambda: nn.MultiheadAttention(WIDTH, 4, batch_first=True), lambda layer, x: layer(x, x, x)[0]),
    "encoder layer": (encoder_layer, lambda layer, x: layer(x)),
    "length first": (lambda: encoder_layer(batch_first=False), lambda layer, x: layer(x.transpose(0, 1))),
    "masked": (lambda: encoder_layer(norm_first=True), lambda layer, x: layer(x, src_key_padding_mask=padding(x))),
    "packed": (
        lambda: nn.TransformerEncoder(encoder_layer(), 1),
        lambda layer, x: layer(x, src_key_padding_mask=padding(x)),
    ),
}
RECURRENT = {
    "lstm": (lambda: nn.LSTM(WIDTH, 64, batch_first=True), lambda layer, x: layer(x)[0]),
    "last state": (lambda: nn.LSTM(WIDTH, 100, 2, bidirectional=True), lambda layer, x: layer(x)[1][0]),
    "projected": (lambda: nn.LSTM(WIDTH, 64, proj_size=8, batch_first=True), lambda layer, x: layer(x)[0]),
    "packed": (
        lambda: nn.LSTM(WIDTH, 64),
        lambda layer, x: layer(pack_padded_sequence(x, [6] * 32 + [3] * 32, batch_first=True))[0].data,
    ),
    "gru": (lambda: nn.GRU(WIDTH, 64, batch_first=True), lambda layer, x: layer(x)[0]),
}
WORKLOADS = pytest.mark.parametrize("workload", [bl.Inference(), bl.Training()], ids=["inference", "training"])


def assert_predicted(build, call, shape, workload):
    "Hold the prediction for a call to the allocator, without the weights, which would hide an error."
    model = Calling(build(), call)
    real = Step.of(model, torch.randn(shape), workload=workload)
    with real.work.active():
        (usage,) = usages_of(real, calls=1)
    step = Step.of(model.to("meta"), torch.empty(shape, device="meta"), Device("meta", "meta"), workload=workload)
    with step.work.active():
        predicted = predict_memory(step)
    call_mib = predicted.activations_mib + (predicted.gradients_mib if workload.trains else 0)
    assert call_mib == pytest.approx(usage.peak_bytes / 2**20, rel=0.1)


@WORKLOADS
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, workload):
    assert_predicted(*ATTENTION[name], (2, 200, WIDTH), workload)


@on_x86
@WORKLOADS
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name, workload):
    assert_predicted(*RECURRENT[name], (64, 6, WIDTH), workload)


def test_torch_is_as_it_was_after_a_prediction_that_failed():
    def fails(layer, x):
        attention(layer, x)
        raise RuntimeError

    x = torch.empty(1, 4, WIDTH, device="meta")
    with pytest.raises(bl.BenchmarkError):
        bl.measure_memory(Calling(linear().to("meta"), fails), x, isolate=False)
    with torch.inference_mode():
        assert torch.is_inference_mode_enabled()
    assert attend(x, x, x).is_meta


def test_ten_times_the_layers_are_about_ten_times_the_work():
    def calls(layers):
        model = nn.Sequential(*[nn.Linear(4, 4, device="meta") for _ in range(layers)])
        profile = cProfile.Profile()
        profile.runcall(bl.measure_memory, model, torch.empty(1, 4, device="meta"), isolate=False)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(100) < 11 * calls(10)
