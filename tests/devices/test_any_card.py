"""Cases with known answers that need an accelerator. Here they run on CUDA, and in `tests/simulated` on its device.

Each takes a fixture `gpu`, which has the device's `name`, `free_bytes()`, and `kernel(ms)`. That gives a function which
queues a kernel of that length behind the dispatcher's back, as Triton does.
"""

import copy
import subprocess
import textwrap
import tracemalloc
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.devices.memory import allocator_of
from benchmark_lib.extend import Backend
from benchmark_lib.model.agreement import agreement_of
from benchmark_lib.model.outputs import outputs_of
from benchmark_lib.questions.diagnose.rows import OUTSIDE, UNSEEN

pytestmark = pytest.mark.gpu
MIB = 2**20
X = torch.ones(2, 16)
MLP_MACS = 16 * 16 + 16 * 4  # for each row


def spin_on_cuda(length_ms):
    cycles = 50_000_000
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(10):  # the first ones bring the clock up
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
    torch.cuda.synchronize()
    return partial(torch.cuda._sleep, round(cycles * length_ms / start.elapsed_time(end)))


def free_on_cuda():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


@pytest.fixture
def gpu():
    return SimpleNamespace(name="cuda", kernel=spin_on_cuda, free_bytes=free_on_cuda)


class Launches(nn.Module):
    def __init__(self, kernel, times=1):
        super().__init__()
        self.kernel = kernel
        self.times = times

    def forward(self, x):
        output = torch.zeros_like(x)
        for _ in range(self.times):
            self.kernel()
        return output + x


@dataclass
class NeedsScratch:
    bytes_per_row: int

    def __call__(self, x):
        x.new_empty(len(x) * self.bytes_per_row, dtype=torch.uint8)
        return x.relu()


class WithoutScratch(Backend):
    name = "without_scratch"

    def prepare(self, model, samples, device):
        return torch.relu


class Faults:
    def test_large_outputs_are_compared_in_little_memory(self, gpu):
        logits = torch.randn(4, 128, 32_000, generator=torch.Generator().manual_seed(0)).to(gpu.name).transpose(0, 1)
        size_bytes = logits.numel() * 4
        place = Device.parse(gpu.name)
        allocator = allocator_of(place)
        allocator.reset_peak_memory_stats(place.index)
        held_bytes = allocator.memory_stats(place.index)["allocated_bytes.all.current"]
        tracemalloc.start()
        try:
            expected = outputs_of(logits, samples=64)
            logits[77, 2, 12_345] += 3
            found = agreement_of(expected, outputs_of(logits, samples=64))
            host_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert not found.agrees and found.argmax_match >= 511 / 512
        assert host_bytes < size_bytes / 2
        assert allocator.memory_stats(place.index)["allocated_bytes.all.peak"] - held_bytes < size_bytes / 2

    def test_a_kernel_that_no_op_queued_has_a_row_of_its_own(self, gpu):
        model = nn.Sequential(nn.ReLU(), Launches(gpu.kernel(100)))
        found = bl.diagnose(model, X, device=gpu.name, steps=3, warmup=0)
        first = found.op_rows[0]
        assert (first.op, first.module, found.bound) == (UNSEEN, "1", "unknown")
        assert first.time_ms > 0.7 * found.latency_ms > 50
        assert found.findings[0].code == "unknown_kernels"
        assert {"floor_ms", "efficiency"} <= set(found.lower_bounds)
        assert "at least" in repr(found)

    def test_a_longer_kernel_is_explained_by_its_module(self, gpu):
        models = {name: nn.Sequential(nn.ReLU(), Launches(gpu.kernel(ms))) for name, ms in (("old", 2), ("new", 30))}
        options = {"metrics": "speed", "devices": gpu.name, "max_time": 0.5, "isolate": False}
        first = bl.compare(models, X, explain=True, **options).changes("new").iloc[0]
        assert first.module == "1" and first.time_ms > 3 * first.base_ms

    def test_tune_takes_a_score_whose_data_is_on_the_host(self, gpu):
        model = mlp()
        rows = torch.randn(50, 16)
        labels = model(rows).argmax(1)
        decision = bl.tune(model, X, device=gpu.name, score=lambda m: m(rows).argmax(1) == labels, max_time=0.1)
        assert decision.comparison.scores["original"].value == 1

    def test_a_score_may_go_past_forward(self, gpu):
        model = mlp()
        expected = model[0](X).sum().item()

        def score(model):
            total = torch.zeros(2, 16)
            total += model[0].bias
            total += X @ model[0].weight.T
            return [model[0](X).numpy().sum(), total.sum().item(), not model[0].weight.is_cpu]

        found = bl.compare({"a": model}, X, devices=gpu.name, metrics="speed", score=score, **QUICK).scores["a"]
        assert found.per_example == pytest.approx((expected, expected, 1), abs=1e-4)
        assert found.notes == ()

    def test_a_backend_may_take_a_batch_that_eager_cannot(self, gpu):
        model = NeedsScratch(gpu.free_bytes() // 4)
        options = {"device": gpu.name, "backend": WithoutScratch(), "isolate": False, "steps": 1, "warmup": 0}
        best = bl.largest_batch(model, torch.ones(1, 2**13), {f"memory_{gpu.name}_peak_mib": 1}, **options)
        speed = best.speed[gpu.name]
        assert best.point["batch_size"] == 16  # a row takes 32 KiB in the input, and as much in the output
        assert speed.matches_eager is None and "unchecked" in [note.code for note in speed.notes]
        assert bl.measure_speed(model, X[:1], **options).matches_eager is True

    @pytest.mark.parametrize("part", ["DEVICE", "HOST"])
    def test_an_allocation_that_fails_in_cudnn_is_out_of_memory(self, gpu, part):
        def model(x):
            raise RuntimeError(f"cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_{part}_ALLOCATION_FAILED")

        result, _ = quick_benchmark(model, X, devices=gpu.name, metrics="speed", isolate=False)
        assert result.speed[gpu.name].status == "out_of_memory"


class Workloads:
    def test_samples_give_the_mean_count_and_the_highest_peak(self, gpu):
        data = bl.Samples(torch.ones(rows, 16) for rows in (8, 1024, 24))
        options = {"devices": gpu.name, "strict": True, **QUICK}
        result = bl.benchmark(mlp(), data, metrics=("compute", "speed", "memory"), **options)
        largest = bl.benchmark(mlp(), torch.ones(1024, 16), metrics="memory", **options)
        assert result.compute.macs == MLP_MACS * (8 + 1024 + 24) / 3
        assert result.memory[gpu.name].peak_mib == largest.memory[gpu.name].peak_mib
        assert len(result.by_shape()) == 3
        assert not any(note.code == "sample_put_back" for note in result.speed[gpu.name].notes)

    @pytest.mark.parametrize("precision", ["bf16", "fp16"])
    def test_mixed_precision_training_keeps_float32_state_and_halves_the_activations(self, gpu, precision):
        torch.manual_seed(0)
        model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32, bias=False), nn.Tanh())))
        before = copy.deepcopy(model.state_dict())
        rows = torch.randn(512, 32)
        workload = bl.Training(lambda output: output.float().sum() + 1e4)  # a sum alone could cancel to zero
        options = {"workload": workload, "devices": gpu.name, "isolate": False, "strict": True, **QUICK}
        mixed = bl.benchmark(model, rows, precision=precision, metrics=("compute", "speed", "memory"), **options)
        full = bl.benchmark(model, rows, metrics="memory", **options).memory[gpu.name]
        speed, memory = mixed.speed[gpu.name], mixed.memory[gpu.name]
        assert mixed.compute.macs == 512 * 32 * 32 * (3 * 8 - 1)  # the first layer's input needs no gradient
        assert speed.matches_eager is True and min(speed.forward_ms, speed.backward_ms, speed.optimizer_ms) > 0
        assert memory.gradients_mib == memory.weights_mib == 8 * 32 * 32 * 4 / MIB
        assert memory.optimizer_mib == 2 * memory.weights_mib
        assert 0.4 < memory.activations_mib / full.activations_mib < 0.85
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    def test_a_comparison_finds_the_ratio_of_the_kernels_and_a_wrong_output(self, gpu):
        kernel = gpu.kernel(10)
        models = {"long": Launches(kernel, 4), "short": Launches(kernel), "wrong": nn.Tanh()}
        found, _ = with_warnings(bl.compare, models, X, devices=gpu.name, metrics="speed", max_time=1.5)
        speedup = found.speedups["short"][gpu.name]
        assert speedup.verdict == "faster" and 2 < speedup.value < 4.4
        assert [found.agreement[name].agrees for name in models] == [True, True, False]


BENCH = """
    import torch

    def build():
        weight = torch.nn.Linear({side}, {side}, bias=False).requires_grad_(False)
        weight.weight.copy_(torch.eye({side}))
        return torch.nn.Sequential(*[weight] * {layers}), torch.ones({side}, {side})
"""


class LongQuestions:
    """Too long for every run on the simulated device, which has shorter tests of the same calls."""

    side = 4096  # of a product that keeps the device busy for far longer than its launch takes

    def test_a_chain_of_products_is_bound_by_the_device(self, gpu):
        model = nn.Sequential(*[nn.Linear(self.side, self.side, bias=False)] * 8)
        rows = torch.ones(self.side, self.side)
        found = bl.diagnose(model, rows, device=gpu.name)
        outside_ms = sum(row.time_ms for row in found.op_rows if row.op in (OUTSIDE, UNSEEN))
        assert found.ops["macs"].sum() == 8 * self.side**3 and found.lower_bounds == ()
        assert found.op_rows[0].op == "aten::mm" and outside_ms < 0.05 * found.latency_ms
        assert found.latency_ms == pytest.approx(bl.measure_speed(model, rows, device=gpu.name).p50_ms, rel=0.2)
        assert found.peak_mib == pytest.approx(4 * self.side**2 * 4 / MIB, rel=0.05)  # weight, input, two outputs

    def test_the_largest_batch_fills_the_device(self, gpu):
        model = NeedsScratch(int(gpu.free_bytes() / 3.8))  # what is over three rows leaves room for a worker's context
        best = bl.largest_batch(model, X, device=gpu.name, **QUICK)
        assert best.point["batch_size"] == 3 and best.memory[gpu.name].notes[0].code == "next_batch"

    def test_capacity_is_below_what_the_kernel_allows(self, gpu):
        found = bl.capacity(Launches(gpu.kernel(10)), X, p99_ms=100, device=gpu.name, max_time=20)
        assert found.service_ms == pytest.approx(10, rel=0.3)
        assert found.saturation_per_s == pytest.approx(1e3 / found.service_ms, rel=0.1)
        # With a fixed service time, the p99 is ten times that at a utilisation of 0.78.
        assert 0.55 < found.rate_per_s / found.saturation_per_s < 0.9

    def test_a_revision_with_four_times_the_work_is_slower(self, gpu, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        bench = tmp_path / "bench.py"
        bench.write_text(textwrap.dedent(BENCH).format(side=self.side, layers=2))
        for command in ("init -b main", "add -A", "-c user.name=test -c user.email=test@localhost commit -m base"):
            subprocess.run(["git", *command.split()], check=True, capture_output=True)
        bench.write_text(textwrap.dedent(BENCH).format(side=self.side, layers=8))
        found, _ = with_warnings(bl.compare_revisions, "bench.py:build", devices=gpu.name, max_time=20)
        speedup = found.speedups["head"][gpu.name]
        assert speedup.verdict == "slower" and speedup.value == pytest.approx(1 / 4, rel=0.25)
        assert [result.compute.macs for result in found.results.values()] == [2 * self.side**3, 8 * self.side**3]
        assert found.agreement["head"].agrees

    def test_generation_has_the_cpus_count_and_a_cache_of_known_size(self, gpu):
        transformers = pytest.importorskip("transformers")
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
        prompt = torch.arange(1, 11).view(2, 5)
        options = {"workload": bl.Generation(8), "metrics": ("compute", "speed", "memory"), "strict": True, **QUICK}
        result = bl.benchmark(model, prompt, devices=gpu.name, **options)
        speed = result.speed[gpu.name]
        assert result.compute.macs == bl.measure_compute(model, prompt, workload=bl.Generation(8)).macs
        # Keys and values, layers, rows, the tokens that were fed, the width, and float32.
        assert result.memory[gpu.name].kv_cache_mib * MIB == 2 * 2 * 2 * (5 + 7) * 32 * 4
        assert speed.ttft_ms + 7 * speed.tpot_ms == pytest.approx(speed.p50_ms, rel=0.3)

    def test_tune_gives_a_model_that_runs_on_the_device_and_keeps_its_answers(self, gpu):
        model = mlp(64)
        rows = torch.randn(200, 64)
        labels = model(rows).argmax(1)

        def score(model):
            return model(rows).argmax(1) == labels

        decision = bl.tune(model, rows, device=gpu.name, score=score, max_drop=0.05, max_time=120)
        tuned = decision.apply(copy.deepcopy(model).to(gpu.name).eval())
        with torch.no_grad():
            assert (tuned(rows.to(gpu.name)).argmax(1).cpu() == labels).float().mean() >= 0.95
        assert len(decision.comparison.results) > 1 and next(model.parameters()).is_cpu


class TestOnCuda(Faults, Workloads, LongQuestions):
    pass
