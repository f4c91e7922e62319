"""The caller's copy of a model, and its allocator's cache, on a real card."""

import gc

import pytest
import torch
from helpers import QUICK, all_finite, mlp, segfault, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

pytestmark = pytest.mark.gpu
ONE_CALL = {"steps": 1, "warmup": 0}
PIECE_BYTES = 2**28
X = torch.ones(1, 1)


def free_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


class Fills(nn.Module):
    """Its weights take that share of the free memory, and each row takes as much as one of them."""

    def __init__(self, share):
        super().__init__()
        count = int(share * free_bytes()) // PIECE_BYTES
        self.weights = nn.ParameterList(torch.ones(PIECE_BYTES // 4, device="cuda") for _ in range(count))

    def forward(self, x):
        return x * self.weights[0]


@pytest.fixture(autouse=True)
def leaves_the_card_free():
    yield
    free_bytes()


def test_a_model_that_fills_most_of_the_card_is_measured_in_a_worker():
    before_bytes, model = free_bytes(), Fills(0.6)
    result = bl.benchmark(model, X, devices="cuda", metrics="memory", strict=True, **ONE_CALL)
    assert result.memory["cuda"].weights_mib == 256 * len(model.weights) and result.setup["isolate"]
    del model
    assert free_bytes() > before_bytes - PIECE_BYTES


@pytest.mark.parametrize(("share", "isolate"), [(0.38, True), (0.8, True), (0.8, False)])
def test_the_largest_batch_has_all_the_room_beside_one_copy(share, isolate):
    model = Fills(share)
    rows = free_bytes() // PIECE_BYTES
    best = bl.largest_batch(model, X, isolate=isolate, **ONE_CALL)
    assert rows - 6 <= best.point["batch_size"] <= rows  # a worker's context takes up to about 1 GiB
    assert "own_copy" in map(code_of, best.memory["cuda"].notes)


def test_a_batch_sweep_beside_a_model_that_fills_the_card():
    found = bl.sweep_batch_sizes(Fills(0.8), X, [1, 2], devices="cuda", strict=True, **ONE_CALL)
    assert [result.speed["cuda"].status for result in found.results] == ["ok", "ok"]


def test_tune_needs_room_for_the_original_and_one_candidate(monkeypatch):
    from benchmark_lib.questions.tune import tune
    from benchmark_lib.questions.tune.techniques import Half

    monkeypatch.setattr(tune, "TECHNIQUES", [Half("bf16")])
    decision = bl.tune(Fills(0.35), X, max_time=900)
    assert decision.comparison.results["bf16"].speed["cuda"].status == "ok"


def test_lent_weights_are_put_back_and_can_be_freed_after_a_crash():
    before_bytes, model = free_bytes(), Fills(0.6)

    def overwrites(module, args):
        module.weights[0].data.zero_()
        torch.cuda.synchronize()
        segfault()

    model.register_forward_pre_hook(overwrites)
    result, _ = with_warnings(bl.benchmark, model, X, devices="cuda", metrics="speed", **ONE_CALL)
    assert result.speed["cuda"].status == "crashed" and model.weights[0].min().item() == 1
    del model
    assert free_bytes() > before_bytes - PIECE_BYTES


def test_the_callers_cache_is_released_for_a_worker():
    size_bytes = int(0.7 * free_bytes())
    torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() >= size_bytes
    assert all_finite(bl.measure_speed(lambda x: x.new_zeros(size_bytes // 4), X, device="cuda", **ONE_CALL))


def test_a_model_that_runs_only_on_the_card_keeps_its_result():
    result, _ = with_warnings(bl.benchmark, lambda x: x + torch.ones(1, device="cuda"), X, strict=True, **QUICK)
    assert (result.speed["cuda"].status, result.speed["cpu"].status) == ("ok", "skipped")


def test_a_torchao_model_on_the_card_runs_on_the_cpu_too():
    quantization = pytest.importorskip("torchao.quantization")
    model = mlp().cuda()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    result = bl.benchmark(model, torch.ones(2, 16), devices=["cuda", "cpu"], metrics="speed", strict=True, **QUICK)
    assert all_finite(result.speed["cpu"])
