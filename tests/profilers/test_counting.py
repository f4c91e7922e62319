import contextlib
import math

import pytest
import torch
from helpers import build_case, dynamic_int8, mlp, needs_torchscript
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization
from torch.nn import functional
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_sequence

import benchmark_lib as bl
from benchmark_lib.ops.counting import REGISTERED_MACS
from benchmark_lib.ops.formulas import formula_for
from benchmark_lib.ops.free_ops import is_free

aten, ones = torch.ops.aten, torch.ones
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


def macs(model, *args):
    record = bl.measure_compute(model, args, isolate=False)
    assert record.uncounted == ()
    return record.macs


def size(model):
    return bl.measure_size(model, isolate=False)


def test_the_zoo(case):
    name, model, inputs, true_macs, true_params = case
    result = bl.benchmark(model, inputs, metrics=("size", "compute"), isolate=name != "jit_optimized")
    records = [result.compute]
    for mode in MODES:
        with mode():
            records.append(bl.measure_compute(model, inputs, isolate=False))
    assert result.size.num_params == size(model).num_params == true_params
    assert result.size.disk_bytes > 0 and result.size.weight_bytes >= true_params and 0 <= result.size.sparsity < 1
    for record in records:
        if name == "jit_optimized":
            assert record.uncounted == ("prim::mkldnn_convolution",) and record.macs < true_macs
        else:
            assert (record.macs, record.flops, record.uncounted) == (true_macs, 2 * true_macs, ())


@pytest.mark.parametrize(
    "name",
    "resnet18 mobilenet_v2 efficientnet_b0 convnext_tiny swin_t vit_b_16".split()
    + ["quantized_resnet18", "quantized_mobilenet_v2"],
)
def test_torchvisions_published_figures(name, monkeypatch):
    models = pytest.importorskip("torchvision.models")
    monkeypatch.setattr(torch.backends.quantized, "engine", torch.backends.quantized.engine)  # its builders change it
    published = models.get_model_weights(name).DEFAULT.meta
    model = models.get_model(name, **({"quantize": True} if "quantized" in name else {}))
    result = bl.benchmark(model, torch.randn(1, 3, 224, 224), metrics=("size", "compute"))
    assert (round(result.compute.macs / 1e9, 3), result.compute.uncounted) == (published["_ops"], ())
    if "quantized" not in name:
        assert result.size.num_params == published["num_params"]


A, B, V = ones(5, 8), ones(8, 4), ones(8)
AA, BB = ones(3, 5, 8), ones(3, 8, 4)
QKV = ones(2, 4, 6, 8), ones(2, 4, 9, 8), ones(2, 4, 9, 8)


def quantize(tensor):
    return torch.quantize_per_tensor(tensor, 0.1, 0, torch.quint8)


PRODUCTS = {
    "mm out": (lambda: torch.mm(A, B, out=torch.empty(5, 4)), 160),
    "addmm_": (lambda: ones(5, 4).addmm_(A, B), 160),
    "addmv_": (lambda: ones(5).addmv_(A, V), 40),
    "addbmm_": (lambda: ones(5, 4).addbmm_(AA, BB), 480),
    "baddbmm_": (lambda: ones(3, 5, 4).baddbmm_(AA, BB), 480),
    "addr": (lambda: torch.addr(A, ones(5), V), 40),
    "dot": (lambda: V @ V + torch.vdot(V, V), 16),
    "vector by matrix": (lambda: V @ B, 32),
    "broadcast": (lambda: ones(2, 1, 5, 8) @ BB, 960),
    "tensordot": (lambda: torch.tensordot(AA, B, 1), 480),
    "multi_dot": (lambda: torch.linalg.multi_dot([A, B]), 160),
    "addmm with relu": (lambda: torch._addmm_activation(ones(4), A, B), 160),
    "int8": (lambda: torch._int_mm(A.to(torch.int8), B.to(torch.int8)), 160),
    "int8 weights": (lambda: torch._weight_int8pack_mm(ones(5, 32), ones(4, 32, dtype=torch.int8), ones(4)), 640),
    "sparse": (lambda: torch.sparse.mm(A.to_sparse(), B) + A.to_sparse_csr() @ B, 320),
    "quantized": (lambda: torch.ops.quantized.matmul(quantize(A), quantize(B), 1.0, 0), 160),
    "mkldnn": (lambda: functional.linear(A.to_mkldnn(), B.T.contiguous().to_mkldnn()), 160),
    "conv_tbc": (lambda: torch.conv_tbc(ones(7, 2, 3), ones(3, 3, 4), ones(4)), 5 * 2 * 36),
    "unbatched conv": (lambda: functional.conv2d(ones(3, 5, 5), ones(4, 3, 3, 3)), 9 * 108),
    "cross attention": (lambda: functional.scaled_dot_product_attention(*QKV), 2 * 8 * 6 * 9 * 8),
    "causal attention": (lambda: functional.scaled_dot_product_attention(*QKV, is_causal=True), 2 * 8 * 6 * 9 * 8),
    "cond": (lambda: torch.cond(V.sum() > 0, lambda: A @ B, lambda: A[:, :4].clone()), 160),
}


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_kind_of_product(name, mode):
    function, expected = PRODUCTS[name]
    with mode():
        assert macs(function) == expected


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    assert macs(flex_attention, *QKV) == 2 * 8 * 6 * 9 * 8


def test_the_faults_of_other_counters():
    tokens = ones(10, 1, 16)
    assert macs(nn.MultiheadAttention(16, 2), tokens, tokens, tokens) == 13_440
    assert macs(nn.ConvTranspose2d(8, 2, 3, stride=2), ones(1, 8, 4, 4)) == 2_304
    assert macs(nn.LSTM(4, 8), pack_sequence([ones(5, 4), ones(2, 4)])) == 2_688


def test_a_padding_mask_does_not_change_an_encoders_count():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    x, mask = ones(2, 10, 16), torch.arange(10).expand(2, 10) >= torch.tensor([[10], [4]])
    assert macs(encoder, x, None, mask) == macs(encoder, x) == 2 * (13_440 + 10 * 2 * 16 * 32)
    ragged = torch.nested.nested_tensor([ones(10, 16), ones(4, 16)])
    assert macs(encoder.layers[0], ragged) == 14 * (4 * 256 + 2 * 16 * 32) + 2 * 16 * (100 + 16)


def meta(*shape, dtype=torch.half):
    return torch.ones(shape, dtype=dtype, device="meta")


def cudnn_lstm():
    weights = [meta(*p.shape) for p in nn.LSTM(4, 8).parameters()]
    state = meta(1, 2, 8)
    return aten._cudnn_rnn(
        meta(5, 2, 4), weights, 4, None, state, state, 2, 8, 0, 1, False, 0.0, False, False, [], None
    )


def flash_with_padded_heads():
    return aten._scaled_dot_product_flash_attention(*(functional.pad(meta(2, 4, 6, 5), (0, 3)) for _ in range(3)))


META_QKV = [meta(*tensor.shape) for tensor in QKV]
TOKENS_FIRST = [tensor.transpose(1, 2) for tensor in META_QKV]
CUDA_KERNELS = {
    "flash": (lambda: aten._scaled_dot_product_flash_attention(*META_QKV), 6912),
    "padded flash": (flash_with_padded_heads, 2 * 8 * 6 * 6 * 5),
    "efficient": (lambda: aten._scaled_dot_product_efficient_attention(*META_QKV, None, False), 6912),
    "cudnn": (lambda: aten._scaled_dot_product_cudnn_attention(*META_QKV, None, False), 6912),
    "raw flash": (lambda: aten._flash_attention_forward(*TOKENS_FIRST, None, None, 6, 9, 0.0, False, False), 6912),
    "cudnn lstm": (cudnn_lstm, 10 * 32 * 12),
}


@pytest.mark.parametrize("name", CUDA_KERNELS)
def test_cuda_kernels_by_their_meta_versions(name):
    function, expected = CUDA_KERNELS[name]
    assert macs(function) == expected


def test_no_contraction_is_taken_for_free():
    words = ("mm", "mv", "matmul", "conv", "convolution", "linear", "attention", "rnn", "lstm", "gru", "dot", "fft")
    harmless = ("pack", "reorder", "flatten_weight", "_thnn_fused", "quantize_weight")
    checked = 0
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        space, _, short = name.partition("::")
        if (
            space in ("aten", "quantized")
            and set(short.split("_")) & set(words)
            and not any(h in short for h in harmless)
        ):
            op = getattr(getattr(getattr(torch.ops, space), short), overload or "default")
            assert formula_for(name) or not is_free(op), name
            checked += 1
    assert checked > 150


@st.composite
def convolutions(draw):
    dims, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.booleans())
    into, out, kernel, stride, batch = (draw(st.integers(1, 3)) for _ in range(5))
    dilation = 1 if transposed else draw(st.integers(1, 2))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(
        into * groups, out * groups, kernel, stride, groups=groups, dilation=dilation, bias=draw(st.booleans())
    )
    side = 6 if transposed else (6 - dilation * (kernel - 1) - 1) // stride + 1
    return layer, torch.randn(batch, into * groups, *[6] * dims), batch * (side * kernel) ** dims * into * out * groups


def static_int8(layer, x):
    model = quantization.QuantWrapper(layer).eval()
    model.qconfig = quantization.default_qconfig
    prepared = quantization.prepare(model)
    prepared(x)
    return quantization.convert(prepared)


@given(convolutions())
def test_generated_convolutions_and_their_int8_versions(drawn):
    layer, x, expected = drawn
    assert macs(layer, x) == expected
    if not (layer.transposed and layer.groups > 1):  # which torch cannot quantize faithfully
        int8 = static_int8(layer, x)
        assert (macs(int8, x), size(int8).num_params) == (expected, size(layer).num_params)


@given(
    kind=st.sampled_from(["RNN", "GRU", "LSTM"]),
    sizes=st.tuples(*[st.integers(1, 6)] * 4),
    layers=st.integers(0, 2),  # none is the cell
    directions=st.integers(1, 2),
    dtype=st.sampled_from([torch.qint8, torch.float16]),
)
def test_generated_recurrent_layers_and_their_quantized_versions(kind, sizes, layers, directions, dtype):
    width, hidden, batch, length = sizes
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * hidden
    if layers:
        layer, x = getattr(nn, kind)(width, hidden, layers, bidirectional=directions == 2), ones(length, batch, width)
        widths = [width] + [hidden * directions] * (layers - 1)
        expected = length * batch * directions * sum(gates * (inner + hidden) for inner in widths)
    else:
        layer, x, expected = (
            getattr(nn, f"{kind}Cell")(width, hidden),
            ones(batch, width),
            batch * gates * (width + hidden),
        )
    quantized = dynamic_int8(nn.Sequential(layer), dtype)
    assert macs(layer, x) == macs(quantized, x) == expected
    assert size(quantized).num_params == sum(parameter.numel() for parameter in layer.parameters())


@given(shape=st.lists(st.integers(1, 5), min_size=2, max_size=4), out=st.integers(1, 5), bias=st.booleans())
def test_generated_linear_layers_in_every_form(shape, out, bias):
    layer, x = nn.Sequential(nn.Linear(shape[-1], out, bias)), torch.randn(shape)
    for model in (layer, dynamic_int8(layer), dynamic_int8(layer, torch.float16), static_int8(layer, x)):
        assert (macs(model, x), size(model).num_params) == (math.prod(shape) * out, (shape[-1] + bias) * out)


@torch.library.custom_op("counting::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


@pytest.mark.parametrize("op", [gram, torch.ops.counting.gram, torch.ops.counting.gram.default, "counting::gram"])
def test_a_custom_op_is_a_lower_bound_until_it_has_a_formula(op):
    result = bl.benchmark(lambda x: gram(x @ B), A, metrics="compute")
    assert (result.compute.macs, result.compute.uncounted) == (160, ("counting::gram",)) and "≥ 160" in repr(result)
    try:
        bl.register_macs(op, lambda x, output: output.numel() * x.shape[1])
        record = bl.measure_compute(lambda x: gram(x @ B), A)
    finally:
        REGISTERED_MACS.clear()
    assert (record.by_op, record.uncounted) == ({"aten::mm": 160, "counting::gram": 100}, ())


def test_a_70b_configuration_on_the_meta_device():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=80, **sizes))
    result = bl.benchmark(llama, torch.zeros(1, 128, dtype=torch.long), metrics=("size", "compute"))
    matrices = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) + 32000 * 8192
    assert result.size.num_params == 68_976_648_192 and result.size.weight_bytes >= 4 * result.size.num_params
    rotary = result.compute.macs - 128 * matrices - 80 * 2 * 128 * 128 * 8192
    assert rotary in (0, 64 * 128) and result.compute.uncounted == ()  # some versions make its angles by a product


def test_stored_bytes_by_dtype():
    assert size(dynamic_int8(mlp())).bytes_by_dtype == {"qint8": 320, "float32": 80}
    assert size(dynamic_int8(mlp(), torch.float16)).bytes_by_dtype == {"float16": 640, "float32": 80}
    assert size(nn.BatchNorm1d(4)).bytes_by_dtype == {"float32": 64, "int64": 8}
    assert size(build_case("ao_int8_weight_only")[0]).bytes_by_dtype["int8"] >= 128 * 256 + 256 * 64


@pytest.mark.parametrize(("dtype", "stored"), [(torch.quint8, 160), (torch.quint4x2, 80)])
def test_packed_embeddings(dtype, stored):
    embedding = nn.EmbeddingBag(10, 16)
    suffix = "" if dtype == torch.quint8 else "_4bit"
    embedding.qconfig = getattr(quantization, f"float_qparams_weight_only_qconfig{suffix}")
    record = size(torch.ao.nn.quantized.EmbeddingBag.from_float(embedding))
    assert (record.num_params, record.bytes_by_dtype[str(dtype).removeprefix("torch.")]) == (160, stored)


def test_sparsity_sees_masks_and_survives_quantization():
    model = nn.Sequential(prune.l1_unstructured(nn.Linear(16, 16, bias=False), "weight", 0.75))
    assert size(model).sparsity == 0.75
    prune.remove(model[0], "weight")
    assert size(dynamic_int8(model)).sparsity == 0.75
    assert size(build_case("parametrized_mask")[0]).sparsity == pytest.approx(0.5, abs=0.02)


def test_frozen_parameters_count_but_do_not_train():
    record = size(build_case("frozen_params")[0])
    assert record.num_params - record.trainable_params == 128 * 256 + 256


def test_a_function_has_the_size_of_what_it_holds():
    first, second, extra = mlp(), nn.Linear(4, 2), nn.Parameter(ones(3))
    assert size(lambda x: second(first(x)) * first[0](x).sum() + extra.sum()).num_params == 340 + 10 + 3


@needs_torchscript
def test_a_frozen_int8_graph(tmp_path):
    traced, inputs, true_macs, true_params = build_case("int8_static_scripted")
    frozen = torch.jit.freeze(traced.eval())
    frozen.save(tmp_path / "model.pt")
    record = size(frozen)
    assert (macs(frozen, *inputs.args), record.num_params) == (true_macs, true_params)
    assert record.disk_bytes == (tmp_path / "model.pt").stat().st_size
