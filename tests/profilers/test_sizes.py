"""A size that leaves weights out is a lower bound, and one that leaves none out is exact."""

import io
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import needs_torchscript
from torch import nn

import benchmark_lib as bl


def size(model):
    return bl.measure_size(model, isolate=False)


def noise(dtype, *shape):
    return torch.randint(100, shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def holding(name, tensor, how="buffer"):
    layer = nn.Linear(4, 4)
    if how == "buffer":
        layer.register_buffer(name, tensor)
    else:
        setattr(layer, name, nn.Parameter(tensor, requires_grad=False) if how == "parameter" else tensor)
    return layer


@pytest.mark.parametrize("how", ["buffer", "parameter", "attribute"])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("w", noise(torch.uint8, 16, 8)),
        ("w", noise(torch.uint8, 1024)),
        ("w", noise(torch.uint8, 16, 16) % 2),
        ("B", noise(torch.int32, 2, 16)),
        ("qweight", torch.zeros(2, 16, dtype=torch.int64)),
    ],
)
def test_packed_weights_make_the_count_a_bound_and_leave_the_bytes_exact(name, tensor, how):
    found = size(holding(name, tensor, how))
    assert found.lower_bounds == ("num_params",) and math.isnan(found.sparsity)
    assert found.weight_bytes == 80 + tensor.nbytes


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("relative_position_index", noise(torch.int64, 49, 49)),
        ("relative_position_index", noise(torch.int32, 49, 49)),
        ("table", noise(torch.int64, 2401)),
        ("causal", torch.ones(1, 1, 32, 32, dtype=torch.uint8).tril()),
        ("window", torch.ones(32, 32, dtype=torch.uint8).tril().triu(-4)),
        ("attn_mask", noise(torch.uint8, 16, 16) % 2),
    ],
)
def test_an_index_or_a_mask_leaves_the_count_exact(name, tensor):
    found = size(holding(name, tensor))
    assert (found.num_params, found.lower_bounds, found.notes) == (20, (), ())


def test_a_bound_passes_no_limit():
    result = bl.benchmark(holding("w", noise(torch.uint8, 64, 64)), (), metrics="size", isolate=False)
    bl.check(result, {"size_weight_bytes": 5000})
    assert result.size.num_params < 1000 and result.size.lower_bounds == ("num_params",)
    with pytest.raises((AssertionError, bl.BenchmarkError), match="size_num_params"):
        bl.check(result, {"size_num_params": 1000})


@pytest.mark.parametrize("isolate", [True, False])
def test_scales_that_hang_on_a_parameter_are_stored_bytes_and_its_shape_is_the_count(isolate):
    layer = nn.Module()
    layer.weight = nn.Parameter(noise(torch.uint8, 2048, 1), requires_grad=False)
    nested = SimpleNamespace(absmax=torch.ones(1), code=torch.ones(256))
    layer.weight.quant_state = SimpleNamespace(shape=(64, 64), absmax=noise(torch.uint8, 64), state2=nested)
    layer.quant_state = layer.weight.quant_state
    found = bl.measure_size(layer, isolate=isolate)
    assert (found.num_params, found.weight_bytes, found.lower_bounds) == (4096, 2048 + 64 + 4 * 257, ())


def test_scales_on_the_layer_of_an_int8_parameter_are_stored_bytes():
    layer = holding("w", noise(torch.int8, 16, 16), "parameter")
    layer.state = SimpleNamespace(scales=torch.ones(16), same=layer.w.data)
    found = size(layer)
    assert (found.num_params, found.weight_bytes, found.lower_bounds) == (20 + 256, 80 + 256 + 64, ())


def test_parameters_in_a_hook_count_once_a_call_has_used_them():
    hooked, adapter = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda module, args, output: adapter(output))
    called = bl.benchmark(hooked, torch.ones(4), metrics="size", isolate=False).size
    assert (called.num_params, called.weight_bytes, called.lower_bounds, called.notes) == (40, 160, (), ())
    assert size(hooked).num_params == 20 and "num_params" in size(hooked).lower_bounds


@pytest.mark.parametrize("spare", [lambda: nn.LazyLinear(2), lambda: [nn.Linear(4, 4)]], ids=["lazy", "in a list"])
def test_parameters_that_no_call_reached_make_every_size_a_bound(spare):
    model = nn.Linear(4, 4)
    model.spare = spare()
    found = bl.benchmark(model, torch.ones(4), metrics="size", isolate=False).size
    assert found.num_params == 20 and {"num_params", "weight_bytes", "disk_bytes"} <= set(found.lower_bounds)


def test_a_meta_models_size_on_disk_is_a_close_lower_bound():
    model = nn.Linear(256, 256)
    model.register_buffer("cache", torch.ones(256, 256), persistent=False)
    torch.save(model.state_dict(), file := io.BytesIO())
    found = size(model.to("meta"))
    assert found.lower_bounds == ("disk_bytes",) and 0.99 < found.disk_bytes / file.tell() <= 1


@needs_torchscript
def test_a_frozen_graph_is_a_bound_only_if_weights_may_have_been_merged():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).eval()
    distinct = size(torch.jit.freeze(torch.jit.script(model)))
    model[1].load_state_dict(model[0].state_dict())
    merged = size(torch.jit.freeze(torch.jit.script(model)))
    assert (distinct.num_params, distinct.lower_bounds) == (40, ())
    assert (merged.num_params, merged.lower_bounds) == (20, ("num_params",))
