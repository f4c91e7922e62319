"""Counts of MACs on the simulated device."""

import sys

import pytest
import simulated_device
import torch
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype

import benchmark_lib as bl


def count(model, sample):
    return bl.benchmark(model, sample, metrics="compute", devices="sim", isolate=False).compute


class Launching(nn.Linear):
    """Queues a kernel as Triton does, behind the dispatcher's back."""

    def forward(self, x):
        output = torch.empty_like(x)
        simulated_device._enqueue()
        return super().forward(output)


class Replaying(nn.Linear):
    def forward(self, x):
        torch.sim.SIMGraph().replay()
        return super().forward(x)


@pytest.mark.parametrize("kind", [Launching, Replaying])
def test_a_kernel_that_bypasses_the_dispatcher_makes_the_count_a_bound(kind):
    compute = count(kind(4, 4).to("sim"), torch.ones(2, 4, device="sim"))
    assert (compute.macs, compute.uncounted) == (32, ("kernels outside the dispatcher",))


def test_taking_an_address_alone_leaves_the_count_exact():
    layer = nn.Linear(4, 4).to("sim")
    compute = count(lambda x: layer(x) if x.data_ptr() else x, torch.ones(2, 4, device="sim"))
    assert (compute.macs, compute.uncounted) == (32, ())


def test_an_integer_product_that_the_device_refuses_is_not_counted_beside_its_retry(monkeypatch):
    def refuse(*args):
        raise RuntimeError("self.size(0) needs to be greater than 16")

    def model(left, right):
        try:
            return out_dtype(torch.ops.aten.mm.default, torch.int32, left, right)
        except RuntimeError:
            return left.float() @ right.float()

    monkeypatch.setattr(sys.modules["torch._higher_order_ops.out_dtype"], "out_dtype_fallback", refuse)
    sample = tuple(torch.ones(shape, dtype=torch.int8, device="sim") for shape in ((4, 8), (8, 16)))
    assert count(model, sample).by_op == {"aten::mm": 4 * 8 * 16}
