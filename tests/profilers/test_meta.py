"""A model on the meta device has the count and the peak that it has with real weights."""

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of


class Steered(nn.Linear):
    def __init__(self, choose):
        super().__init__(8, 8)
        self.choose = choose

    def forward(self, x, mask):
        return super().forward(self.choose(x, mask))


def by_a_written_mask(x, mask):
    keep = x.new_zeros(len(x))
    keep[1:][[0, 2]] = 1
    return x[keep > 0]


CHOICES = {
    "float constant": lambda x, mask: x[: int(torch.full((3,), 0.5, device=x.device).sum() * 2)],
    "literal": lambda x, mask: x.split(torch.tensor([2, 4], device=x.device).tolist())[0],
    "moved to the mask": lambda x, mask: x * (mask.bool() & (x[:, 0] > 0).to(mask.device))[:, None],
    "given mask": lambda x, mask: x[mask.bool()],
    "written mask": by_a_written_mask,
    "nonzero": lambda x, mask: x.index_select(0, mask.nonzero()[:, 0]),
    "repeats": lambda x, mask: x[: len(torch.repeat_interleave(mask.long() + 1))],
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("name", CHOICES)
def test_a_path_that_depends_on_no_weight_is_followed(name, dtype):
    model, sample = Steered(CHOICES[name]), (torch.randn(6, 8), torch.tensor([1, 1, 0, 1, 0, 1], dtype=dtype))
    real = bl.measure_compute(model, sample, isolate=False)
    sample = (sample[0].to("meta"), sample[1])
    on_meta = bl.measure_compute(model.to("meta"), sample, isolate=False)
    assert (on_meta.macs, on_meta.uncounted) == (real.macs, ())
    assert bl.measure_memory(model, sample, isolate=False).predicted


def test_a_constant_that_was_overwritten_by_activations_is_not_read():
    def choose(x, mask):
        flags = torch.ones(6, device=x.device)
        flags[:3] = x[:3, 0]
        return x if flags.all() else x[:1]

    with pytest.raises(bl.BenchmarkError) as raised:
        bl.measure_compute(Steered(choose).to("meta"), (torch.empty(6, 8, device="meta"), None), isolate=False)
    assert (raised.value.status, code_of(raised.value.reason)) == ("unsupported", "needs_values")


@pytest.mark.parametrize("workload", [bl.Inference(), bl.Training()])
def test_a_parameter_that_stayed_on_the_cpu_is_part_of_the_meta_model(workload):
    class Shifted(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(256, 4))
            self.shift = nn.Parameter(torch.Tensor(256).zero_())

        def forward(self, x):
            return super().forward(x + self.shift)

    with torch.device("meta"):
        model = Shifted()
    options = {"workload": workload, "metrics": ("compute", "memory"), "devices": "cpu", "isolate": False}
    real, on_meta = (bl.benchmark(one, torch.ones(2, 256), **options) for one in (Shifted(), model))
    assert (on_meta.compute.macs, on_meta.compute.uncounted) == (real.compute.macs, ())
    assert on_meta.memory["cpu"].predicted
    assert on_meta.memory["cpu"].weights_mib == real.memory["cpu"].weights_mib


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="follows oneDNN on x86")
@pytest.mark.parametrize(("channels", "groups"), [(4, 4), (20, 20), (32, 32), (3, 1), (20, 1)])
def test_the_predicted_peak_of_a_convolution_has_its_padded_channels(channels, groups):
    model, x = nn.Conv2d(channels, channels, 3, padding=1, groups=groups), torch.randn(2, channels, 64, 64)
    measured = bl.measure_memory(model, x, isolate=False).peak_mib
    assert bl.measure_memory(model.to("meta"), x, isolate=False).peak_mib == pytest.approx(measured, rel=0.1)


def by_a_copy_of_the_mask(x, mask):
    flags = torch.zeros(len(x), device=x.device)
    flags[:] = mask
    return x if flags.all() else x.repeat(9, 1)


USES_OF_A_MASK = {  # and whether the path depends on it
    "tested": (lambda x, mask: x if (mask == 1).all() else x.repeat(9, 1), True),
    "listed": (lambda x, mask: x.repeat(7 - sum(mask.tolist()), 1), True),
    "index": (lambda x, mask: x[mask == 0], True),
    "copied": (by_a_copy_of_the_mask, True),
    "multiplied": (lambda x, mask: x * mask[:, None], False),
    "only its shape": (lambda x, mask: x[: int(torch.ones_like(mask).sum())], False),
}


@pytest.mark.parametrize("name", USES_OF_A_MASK)
def test_a_peak_is_a_bound_if_its_path_depended_on_a_mask_without_values(name):
    choose, is_read = USES_OF_A_MASK[name]
    model, x = Steered(choose).to("meta"), torch.empty(6, 8, device="meta")
    mask = torch.tensor([1, 1, 1, 0, 0, 0])
    known, assumed = (bl.measure_memory(model, (x, one), isolate=False) for one in (mask, mask.to("meta")))
    assert not known.lower_bounds
    assert ("peak_mib" in assumed.lower_bounds) == ("assumed_path" in map(code_of, assumed.notes)) == is_read
    assert assumed.peak_mib < known.peak_mib if is_read else assumed.peak_mib == known.peak_mib


@pytest.mark.parametrize(("lengths", "workload"), [([5, 3], bl.Inference()), ([2, 5], bl.Training())])
def test_the_lengths_of_a_packed_sequence_stay_on_the_cpu(lengths, workload):
    class Packing(nn.LSTM):
        def forward(self, x, given):
            packed = nn.utils.rnn.pack_padded_sequence(x, given, enforce_sorted=lengths[0] > lengths[1])
            return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])[0]

    model, sample = Packing(8, 8), (torch.ones(5, 2, 8), torch.tensor(lengths))
    real = bl.measure_compute(model, sample, workload=workload, isolate=False)
    sample = (sample[0].to("meta"), sample[1])
    assert bl.measure_compute(model.to("meta"), sample, workload=workload, isolate=False).macs == real.macs
    memory = bl.measure_memory(model, sample, workload=workload, isolate=False)
    assert memory.peak_mib > 0 and not memory.lower_bounds
