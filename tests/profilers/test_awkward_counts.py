"""Counts and sizes where the obvious formula is wrong, and work that torch does not see."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

EYE, DENSE = torch.eye(64), torch.ones(64, 8)
ENDS = torch.tensor([4, 12], dtype=torch.int32)


def ragged(*shapes, **options):
    return torch.nested.nested_tensor([torch.ones(shape) for shape in shapes], **options)


def attend(tokens):
    return functional.scaled_dot_product_attention(*[tokens.transpose(1, 2)] * 3)


def complex_ones(*shape):
    return torch.ones(shape, dtype=torch.cfloat)


PRODUCTS = {
    "coo": lambda: (torch.sparse.mm, (EYE.to_sparse(), DENSE), 64 * 8),
    "csr": lambda: (torch.matmul, (EYE.to_sparse_csr(), DENSE), 64 * 8),
    "sparse weight": lambda: (functional.linear, (DENSE.T, EYE.to_sparse_csr()), 64 * 8),
    "sparse by vector": lambda: (torch.mv, (EYE.to_sparse_csr(), torch.ones(64)), 64),
    "spare rows": lambda: (torch._grouped_mm, (torch.ones(32, 16), torch.ones(2, 16, 8), ENDS), 12 * 16 * 8),
    "spare sum": lambda: (torch._grouped_mm, (torch.ones(8, 32), torch.ones(32, 16), ENDS), 8 * 12 * 16),
    "complex": lambda: (nn.Linear(8, 4, dtype=torch.cfloat), complex_ones(2, 8), 4 * 64),
    "complex batch": lambda: (torch.bmm, (complex_ones(2, 3, 4), complex_ones(2, 4, 5)), 4 * 120),
    "jagged attention": lambda: (attend, ragged((3, 2, 8), (5, 2, 8), layout=torch.jagged), 2 * 34 * 16),
    "jagged linear": lambda: (nn.Linear(8, 4), ragged((3, 8), (5, 8), layout=torch.jagged), 8 * 32),
    "nested": lambda: (torch.bmm, (ragged((2, 3), (4, 5)), ragged((3, 2), (5, 1))), 12 + 20),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_counts_the_work_that_is_done(name):
    model, sample, macs = PRODUCTS[name]()
    compute = bl.measure_compute(model, sample, isolate=False)
    assert (compute.macs, compute.uncounted) == (macs, ())


def test_two_sparse_operands_give_a_lower_bound():
    assert bl.measure_compute(torch.sparse.mm, (EYE.to_sparse(), EYE.to_sparse()), isolate=False).uncounted


def test_a_deformable_convolution():
    layer = pytest.importorskip("torchvision.ops").DeformConv2d(2, 4, 3)
    assert bl.measure_compute(layer, (torch.ones(1, 2, 6, 6), torch.zeros(1, 18, 4, 4))).macs == 16 * 72


WRITTEN_OUT = {
    "matrix product": (lambda a, b: (a[:, None] * b).sum(-1), 4 * 4 * 8),
    "matrix by vector": (lambda a, b: (a[0] * b).sum(1), 4 * 8),
    "dot products": (lambda a, b: (a * b).double().sum(-1), 4 * 8),
    "mean of a matrix product": (lambda a, b: (a[:, None] * b).mean(-1), 4 * 4 * 8),
    "norm": (lambda a, b: (a * a).sum(-1), 0),
    "gate and pooling": (lambda a, b: (a * b).mean(-1), 0),
    "scale": (lambda a, b: (a * b[0]).sum(0), 0),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_multiplication_and_a_sum_count_if_they_contract(name):
    model, macs = WRITTEN_OUT[name]
    compute = bl.measure_compute(model, (torch.ones(4, 8), torch.ones(4, 8)), isolate=False)
    assert (compute.macs, compute.uncounted) == (macs, ())


def test_a_written_out_layer_trains_at_the_cost_of_a_linear_one():
    class WrittenOut(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(-1)

    counts = [
        bl.measure_compute(
            nn.Sequential(kind(8, 4), kind(4, 2)), torch.ones(3, 8), workload=bl.Training(), isolate=False
        )
        for kind in (nn.Linear, WrittenOut)
    ]
    assert [count.macs for count in counts] == [2 * 96 + 3 * 24] * 2


@pytest.mark.parametrize(
    "model",
    [lambda a: sum(a[:, k] * a[:, k + 1] for k in range(7)), lambda a: (a[..., None] * a.T).flatten(1).sum(-1)],
)
def test_products_that_are_added_up_in_another_way_give_a_lower_bound(model):
    assert bl.measure_compute(model, torch.ones(4, 8), isolate=False).uncounted == ("elementwise products",)


@pytest.mark.parametrize("back", [torch.from_numpy, np.asarray, np.ndarray.tolist, torch.from_dlpack])
def test_work_outside_torch_is_not_free(back):
    weights = np.ones((1024, 1024), np.float32)
    result = bl.benchmark(lambda x: back(x.numpy() @ weights), torch.ones(256, 1024), metrics=("compute", "memory"))
    assert "peak_mib" in result.memory["cpu"].lower_bounds
    assert result.compute.uncounted == ("work outside torch",)


@pytest.mark.parametrize("before", [torch.Tensor.detach, lambda x: (x / 255).clamp(0, 1)])
def test_work_outside_torch_that_is_too_quick_to_time_is_not_free(before):
    weights = np.ones((2, 2), np.float32)
    result = bl.benchmark(
        lambda x: torch.from_numpy(before(x).numpy() @ weights), torch.ones(1, 2), metrics=("compute", "memory")
    )
    assert "peak_mib" in result.memory["cpu"].lower_bounds
    assert result.compute.uncounted == ("work outside torch",)


@pytest.mark.parametrize("mask_device", ["cpu", "meta"])
@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_a_transformer_with_a_mask_is_counted_on_the_meta_device(family, mask_device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model, ones = getattr(transformers, f"{family}ForCausalLM")(config), torch.ones(2, 6, dtype=torch.long)
    real = bl.measure_compute(model, {"input_ids": ones, "attention_mask": ones}, isolate=False)
    sample = {"input_ids": ones.to(mask_device), "attention_mask": ones.to(mask_device)}
    on_meta = bl.measure_compute(model.to("meta"), sample, isolate=False)
    assert (on_meta.macs, on_meta.uncounted) == (real.macs, ())
    assert ("assumed_mask" in map(code_of, on_meta.notes)) == (mask_device == "meta")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_weights_in_an_integer_buffer_get_a_note(dtype):
    layer = nn.Module()
    layer.register_buffer("qweight", torch.ones(16, 32, dtype=dtype))
    assert code_of(bl.measure_size(layer, isolate=False).notes[-1]) == "packed_weights"


def test_a_matrix_that_two_adapters_share_is_trainable_once():
    class LowRank(nn.Module):
        def __init__(self, down):
            super().__init__()
            self.down, self.up = down, nn.Parameter(torch.zeros(16, 2))

        def forward(self, weight):
            return weight + self.up @ self.down

    model, down = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).requires_grad_(False), torch.ones(2, 16)
    down = nn.Parameter(down)
    for layer in model:
        parametrize.register_parametrization(layer, "weight", LowRank(down))
    size = bl.measure_size(model, isolate=False)
    assert (size.num_params, size.trainable_params) == (2 * 272, 3 * 32)


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize(
    ("cuts", "elements"),
    [((np.s_[:], np.s_[:10]), 800), ((np.s_[:6], np.s_[4:10]), 80), ((np.s_[:, :3], np.s_[:, 2:5], np.s_[:, 7:]), 600)],
)
def test_overlapping_parameters_count_each_element_once(cuts, elements, isolate):
    table = torch.ones(100, 8)
    size = bl.measure_size(nn.ParameterList(nn.Parameter(table[cut]) for cut in cuts), isolate=isolate)
    assert (size.num_params, size.trainable_params, size.weight_bytes) == (elements, elements, 4 * elements)


def test_a_lazy_layer_that_is_never_called_is_left_out():
    model = nn.Linear(8, 4)
    model.spare = nn.LazyLinear(2)
    size = bl.benchmark(model, torch.ones(8), metrics="size").size
    assert (size.num_params, size.weight_bytes) == (36, 144) and code_of(size.notes[-1]) == "lazy_layer"


class Pause(nn.Module):
    def __init__(self, seconds, only_on_call=None):
        super().__init__()
        self.seconds, self.only_on_call, self.calls = seconds, only_on_call, 0

    def forward(self, x):
        self.calls += 1
        time.sleep(self.seconds * (self.only_on_call in (None, self.calls)))
        return x


def test_a_child_whose_forward_is_called_directly_gets_its_row():
    class Direct(nn.Sequential):
        def forward(self, x):
            return self[1].forward(self[0].forward(self[0](x)))

    profile = bl.profile_layers(Direct(nn.Linear(8, 8), Pause(0.005)), torch.ones(8), steps=3, warmup=0)
    _, linear, pause = profile.layers
    assert (linear.calls, linear.macs) == (2, 128) and pause.time_ms >= 5


@pytest.mark.parametrize("call", range(3, 9))
def test_one_stall_does_not_reorder_the_layers(call):
    model = nn.Sequential(Pause(0.03), Pause(0.3, only_on_call=call))
    _, slow, stalled = bl.profile_layers(model, torch.ones(2), warmup=0, steps=3, isolate=False).layers
    assert slow.time_ms > stalled.time_ms
