"""Diagnosis, the largest batch and serving on the simulated device."""

import time

import pytest
import torch
from helpers import mlp
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

MIB = 2**20
X = torch.ones(2, 16)


def test_ops_are_timed_on_the_device_and_its_memory_adds_up(card):
    card.kernel_s, card.capacity_bytes = 0.002, 16 * MIB
    found = bl.diagnose(mlp(), X, device="sim", workload=bl.Training(), steps=1, warmup=0)
    memory = bl.measure_memory(mlp(), X, device="sim", workload=bl.Training())
    assert found.at_peak["mib"].sum() == pytest.approx(memory.peak_mib, rel=0.01)
    assert found.latency_ms > 40 and found.ops.groupby("phase")["macs"].sum()["backward"] == 2 * (256 + 2 * 64)
    assert found.device == "sim" and found.ops["time_ms"].sum() == pytest.approx(found.latency_ms)


def test_a_wait_for_the_device_is_found(card):
    def model(x):
        for _ in range(5):
            time.sleep(0.005 * bool(x.sum().item()))

    card.kernel_s, card.capacity_bytes = 0.001, 16 * MIB
    assert "waits for the device 5 times" in bl.diagnose(model, X, device="sim", steps=3).findings[0]


def test_the_largest_batch_is_the_one_that_fills_the_device(card):
    card.capacity_bytes = 10 * MIB + 1000
    best = bl.largest_batch(nn.ReLU(), torch.ones(1, 2**14), device="sim", steps=1, warmup=0)
    assert best.point["batch_size"] == 80 and code_of(best.memory["sim"].notes[0]) == "next_batch"
    assert "out of memory" in best.memory["sim"].notes[0]  # the status of that batch


def test_a_request_ends_when_the_device_has_done_it(card):
    card.kernel_s = 0.003
    workload = bl.Serving(20, max_batch=2)
    result = bl.benchmark(mlp(), X, devices="sim", workload=workload, metrics=("speed", "energy"), steps=10)
    energy = result.energy["sim"]
    assert min(result.speed["sim"].samples_ms) >= 9 and energy.source == "nvml"
    assert energy.joules / energy.mean_watts >= 0.04
