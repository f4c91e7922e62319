"""Fused attention computes what the file did before, also on inputs that no sample had."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import benchmark_lib as bl
from benchmark_lib.runtimes.fused_attention import with_fused_attention
from benchmark_lib.runtimes.onnx_session import import_onnxruntime

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
QUICK = {"steps": 2, "warmup": 0, "isolate": False, "threads": 1}


class Attend(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, query, key, value, mask=None):
        return scaled_dot_product_attention(query, key, value, mask, **self.options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.attend = Attend(is_causal=True)

    def forward(self, x):
        return self.attend(*self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4))


class Guarded(nn.Module):
    def forward(self, query, key, value, mask):
        weights = (query @ key.transpose(-1, -2) + mask).softmax(-1)
        return torch.where(weights.isnan(), 0.0, weights) @ value


def operands(query_rows=2, value_size=4, dtype=torch.float32):
    shapes = [(query_rows, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, value_size)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def hiding_a_row(mask):
    mask[0, :, 0] = False if mask.dtype == torch.bool else -torch.inf
    return mask


CASES = {
    "plain": lambda: (Attend(), operands(), True),
    "causal and scaled": lambda: (Attend(is_causal=True, scale=3.0), operands(), True),
    "wider values": lambda: (Attend(), operands(value_size=6), True),
    "padding": lambda: (Attend(), [*operands(), torch.rand(2, 1, 1, 7) > 0.3], True),
    "a hidden row": lambda: (Attend(), [*operands(), hiding_a_row(torch.rand(2, 1, 5, 7) > 0.3)], True),
    "a bias for each head": lambda: (Attend(), [*operands(), torch.randn(3, 5, 7)], True),
    "one bias for all keys": lambda: (Attend(), [*operands(), torch.randn(2, 3, 5, 1)], False),
    "a shared query": lambda: (Attend(), operands(query_rows=1), False),
    "float64": lambda: (Attend(), operands(dtype=torch.float64), False),
    "infinities and a guard": lambda: (Guarded(), [*operands(), hiding_a_row(torch.zeros(2, 1, 5, 7))], False),
}


def output_of(graph, tensors):
    session = import_onnxruntime().InferenceSession(graph.SerializeToString())
    return session.run(None, {node.name: x.numpy() for node, x in zip(session.get_inputs(), tensors, strict=True)})[0]


def ops_of(graph):
    return [node.op_type for node in graph.graph.node]


@pytest.mark.parametrize("case", CASES)
def test_it_is_fused_only_where_the_answer_stays(case):
    model, tensors, is_fused = CASES[case]()
    written = torch.onnx.export(model.eval(), tuple(tensors), verbose=False).model_proto
    expected = output_of(written, tensors)
    fused = with_fused_attention(written)
    assert ("MultiHeadAttention" in ops_of(fused)) == is_fused
    assert np.allclose(output_of(fused, tensors), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{"fuse": "attention"}, {"quantize": "int8"}, {"quantize": "static_int8"}], ids=str)
def test_the_kernel_keeps_its_module_and_its_macs(options, tmp_path):
    samples = bl.Samples([torch.randn(2, length, 16) for length in (9, 9, 9)])
    backend = bl.OnnxRuntime(keep=tmp_path / "kept.onnx", **options)
    ops = bl.diagnose(Block().eval(), samples, backend=backend, device="cpu", **QUICK).ops
    (kernel,) = ops[ops["op"] == "MultiHeadAttention"].itertuples()
    assert (kernel.module, kernel.macs) == ("attend", 2 * 2 * 9 * 9 * 16)
    assert "Softmax" not in ops_of(onnx.load(tmp_path / "kept.onnx"))


def test_a_model_without_attention_is_not_passed_off_as_fused():
    backend = bl.OnnxRuntime(fuse="attention")
    with pytest.warns(bl.BenchmarkWarning):
        result = bl.benchmark(
            nn.Linear(4, 2), torch.ones(1, 4), metrics="speed", backend=backend, devices="cpu", **QUICK
        )
    assert result.speed["cpu"].status == "unsupported"
    assert "no attention" in result.speed["cpu"].reason


@pytest.mark.parametrize("backend", [bl.OnnxRuntime(), bl.OnnxRuntime(fuse="attention"), bl.OpenVino()], ids=str)
def test_a_query_that_sees_no_key_gives_zeros_though_no_sample_had_one(backend):
    pytest.importorskip(backend.name)
    tensors = operands()
    mask = torch.ones(2, 1, 5, 7, dtype=torch.bool)
    artifact = backend.prepare(Attend(), [bl.Inputs(*tensors, mask)], torch.device("cpu"))
    hidden = hiding_a_row(mask.clone())
    torch.testing.assert_close(artifact(*tensors, hidden), Attend()(*tensors, hidden))
