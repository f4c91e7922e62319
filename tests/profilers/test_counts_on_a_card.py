"""Counts of MACs that only a real CUDA device can show."""

import pytest
import torch
from torch import nn

import benchmark_lib as bl

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("buffer", [torch.empty_like, torch.zeros_like, torch.ones_like])
def test_a_raw_triton_kernel_makes_the_count_a_bound(buffer):
    triton = pytest.importorskip("triton")
    global tl  # Triton looks up a kernel's names in its module
    import triton.language as tl

    @triton.jit
    def square(source, target):
        offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        block = tl.load(source + offsets)
        tl.store(target + offsets, tl.dot(block, block))

    layer = nn.Linear(32, 32).cuda()

    def model(x):
        output = buffer(x)
        square[(1,)](x, output)
        return layer(output)

    compute = bl.measure_compute(model, torch.randn(32, 32, device="cuda"), isolate=False)
    assert (compute.macs, compute.uncounted) == (32**3, ("kernels outside the dispatcher",))


@pytest.mark.parametrize("rows", [4, 32])  # cuBLAS refuses an integer product of 16 rows or fewer
def test_dynamic_int8_counts_as_the_float_model_does(rows):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32)).cuda()
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    compute = bl.measure_compute(model, torch.randn(rows, 64, device="cuda"), isolate=False)
    assert (compute.macs, compute.uncounted) == (rows * 64 * 32, ())
