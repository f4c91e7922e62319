"""The caller's own copy of a model must not take the room that a job needs."""

import gc
import os
import signal
import time

import pytest
import torch
from helpers import QUICK, segfault, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.questions.fit import room

MIB = 2**20
ONE_CALL = {"steps": 1, "warmup": 0}
X = torch.ones(1, 1024)


class Widens(nn.Module):
    """Holds `mib` of weights, and takes a quarter of a MiB for each row."""

    def __init__(self, mib):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(int(mib * MIB) // 4))

    def forward(self, x):
        return x[:, :1] * self.weight[: MIB // 16]


@pytest.fixture(autouse=True)
def small_card(card):
    card.capacity_bytes = 10 * MIB
    yield
    assert card.open_handles == 0


@pytest.mark.parametrize("tells_free_memory", [True, False])
def test_a_model_that_fills_most_of_the_device_is_measured_in_a_worker(card, tells_free_memory):
    card.tells_free_memory = tells_free_memory
    model, caller = Widens(8).to("sim"), os.getpid()
    model.register_forward_pre_hook(lambda module, args: 1 / 0 if os.getpid() == caller else None)
    result = bl.benchmark(model, X, metrics=("size", "compute", "speed", "memory"), strict=True, **QUICK)
    assert result.memory["sim"].weights_mib == 8 and result.setup["isolate"]


def test_a_batch_that_fits_only_beside_one_copy_is_measured():
    memory = bl.measure_memory(Widens(4).to("sim"), X.repeat(16, 1), **ONE_CALL)
    assert memory.activations_mib == 4


@pytest.mark.parametrize(("mib", "isolate"), [(3.8, True), (8, True), (8, False)])
def test_the_largest_batch_does_not_depend_on_where_the_model_is_kept(mib, isolate):
    best = bl.largest_batch(Widens(mib).to("sim"), X, isolate=isolate, **ONE_CALL)
    row_mib = 1 / 4 + 1 / 256
    assert best.point["batch_size"] == int((10 - mib) / row_mib)
    assert code_of(best.memory["sim"].notes[1]) == "own_copy"


def test_a_batch_sweep_has_the_room_beside_one_copy():
    found, _ = with_warnings(bl.sweep_batch_sizes, Widens(8).to("sim"), X, [1, 7, 8], devices="sim", **ONE_CALL)
    assert found.to_dataframe()["speed_sim_status"].tolist() == ["ok", "ok", "out_of_memory"]


def test_tune_needs_room_for_the_original_and_one_candidate(monkeypatch):
    from benchmark_lib.questions.tune import tune
    from benchmark_lib.questions.tune.techniques import Half

    monkeypatch.setattr(tune, "TECHNIQUES", [Half("bf16")])
    monkeypatch.setattr(tune, "_diagnosis", lambda *_: None)
    decision = bl.tune(Widens(3.5).to("sim"), X, max_time=60)
    assert decision.comparison.results["bf16"].speed["sim"].status == "ok"


def test_without_sharing_no_answer_is_given_too_low(card):
    card.shares_memory = False
    model = Widens(3.8).to("sim")
    ways_out = r"3\.80 MiB.*`model\.cpu\(\)`.*`isolate=False`"
    with pytest.raises(bl.BenchmarkError, match=ways_out):
        bl.largest_batch(model, X, **ONE_CALL)
    with pytest.raises(bl.BenchmarkError, match=ways_out) as failure:
        bl.measure_speed(model, X.repeat(16, 1), **ONE_CALL)
    assert code_of(failure.value.reason) == "own_copy"
    assert bl.largest_batch(model, X, {"memory_sim_peak_mib": 5}, **ONE_CALL).point["batch_size"] == 4
    assert bl.largest_batch(model.cpu(), X, device="sim", **ONE_CALL).point["batch_size"] == 24


def interrupts(caller):
    os.kill(caller, signal.SIGINT)
    time.sleep(60)


@pytest.mark.parametrize("ending", ["returns", "crashes", "is interrupted"])
def test_lent_weights_are_put_back_and_released(card, ending):
    model, caller = Widens(8).to("sim"), os.getpid()

    def overwrites(module, args):
        module.weight.data.zero_()
        module.weight.data = torch.ones(MIB // 16, device="sim")  # and lets go of them
        gc.collect()
        if ending == "crashes":
            segfault()
        if ending == "is interrupted":
            interrupts(caller)

    model.register_forward_pre_hook(overwrites)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a run in the background ignores it
    try:
        status = (
            with_warnings(bl.benchmark, model, X, devices="sim", metrics="speed", **ONE_CALL)[0].speed["sim"].status
        )
    except KeyboardInterrupt:
        status = "interrupted"
    finally:
        signal.signal(signal.SIGINT, handler)
    assert status == {"returns": "ok", "crashes": "crashed", "is interrupted": "interrupted"}[ending]
    assert torch.equal(model.weight.cpu(), torch.ones(2 * MIB))


def test_the_callers_cache_is_released_for_a_worker(card):
    card.cached_bytes = 9 * MIB
    assert bl.measure_memory(Widens(8), X, device="sim", **ONE_CALL).weights_mib == 8


def test_a_device_whose_memory_is_the_hosts_has_the_hosts_limit(card, monkeypatch):
    card.capacity_bytes = 2**30

    def driver_bytes():
        return 2**12 * torch.sim.memory_stats()["reserved_bytes.all.peak"]  # 1 GiB a row, to dwarf the process

    def as_on_mps(x):
        torch.sim.driver_allocated_memory = driver_bytes
        return x[:, :1].repeat(1, MIB // 16)

    monkeypatch.setattr(torch.sim, "driver_allocated_memory", driver_bytes, raising=False)
    monkeypatch.setattr(room, "free_bytes", lambda: 20 * 2**30)
    best = bl.largest_batch(as_on_mps, X[:, :1], device="sim", **ONE_CALL)
    assert 10 <= best.point["batch_size"] <= 13 and "14.0 GiB" in best.memory["sim"].notes[0]
    assert not best.custom
