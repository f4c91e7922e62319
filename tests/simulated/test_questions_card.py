"""What goes wrong only on a card. The classes are those that run on CUDA, and the rest stand in for its own tests."""

import os
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import psutil
import pynvml
import pytest
import torch
from devices.test_any_card import Faults, Workloads
from helpers import QUICK, mlp
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.devices.device import Device
from benchmark_lib.devices.memory import free_device_bytes
from benchmark_lib.devices.settings import changed_settings, read_settings
from benchmark_lib.extend import Backend, Step
from benchmark_lib.ops.traffic import take_census
from benchmark_lib.questions.diagnose.op_times import apportion, take_rounds
from benchmark_lib.questions.diagnose.watches import Watch
from benchmark_lib.runtimes import cuda_graph

X = torch.ones(2, 16)


def launch(length_ms):
    own = torch.sim.synchronize.__globals__["own"]  # of whichever process this runs in
    own.busy_until_s = max(own.busy_until_s, time.perf_counter()) + length_ms / 1e3


@pytest.fixture
def gpu(card):
    card.capacity_bytes = 2**27  # the ceilings are measured on a share of it
    return SimpleNamespace(
        name="sim",
        kernel=lambda length_ms: partial(launch, length_ms),
        free_bytes=partial(free_device_bytes, Device.parse("sim")),
    )


class TestOnTheSimulatedDevice(Faults, Workloads):
    pass


@pytest.fixture
def ampere(monkeypatch):
    properties = SimpleNamespace(**vars(torch.sim.get_device_properties()), major=8)
    monkeypatch.setattr(torch.sim, "get_device_properties", lambda index=0: properties)
    monkeypatch.setattr("benchmark_lib.questions.diagnose.diagnose._CEILINGS", {})


def test_convolutions_are_held_against_the_tf32_ceiling(ampere, card, monkeypatch):
    def timed_product(left, right, out):
        launch(10 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 80)

    class Net(nn.Conv2d):
        def forward(self, x):
            card.kernel_s = 0.04
            output = super().forward(x)
            card.kernel_s = 0
            return output[0, :2, :2, 0] @ output[0, :2, 0, :2]

    monkeypatch.setattr(torch, "mm", timed_product)
    monkeypatch.setattr("benchmark_lib.sensors.matmul_rate._SIDES", (128,))
    card.capacity_bytes = 2**24
    before = read_settings()
    # It has the MACs of two such products, and takes as long as four in TF32, or half of one in float32.
    model, images = Net(128, 128, 1, bias=False), torch.ones(1, 128, 16, 16)
    found = bl.diagnose(model, images, device="sim", isolate=False, steps=3, warmup=0)
    rates = {dtype: gflops for dtype, _, gflops in found.ceilings.matmuls}
    assert found.ceilings.gflops == rates["tf32"] > 3 * rates["float32"]
    assert 0.2 < found.efficiency < 0.8 and read_settings() == before


@pytest.mark.parametrize(
    ("switches", "dtypes"),
    [
        ({}, ["tf32", "float32"]),
        ({"cudnn.enabled": False}, ["float32", "float32"]),
        ({"cudnn.conv.fp32_precision": "ieee", "cuda.matmul.fp32_precision": "tf32"}, ["float32", "tf32"]),
    ],
)
def test_each_kind_of_op_follows_its_own_switch(ampere, switches, dtypes):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(16, 4)).to("sim")
    with changed_settings(**switches), torch.no_grad():
        ops = take_census(Step.of(model, X.to("sim"), Device.parse("sim"))).ops
    assert [op.dtype for op in ops if op.macs] == dtypes


class OffBy(Backend):
    name = "off_by"

    def __init__(self, share):
        self.share = share

    def prepare(self, model, samples, device):
        return lambda x: model(x) * (1 + self.share)


def test_tf32_rounding_is_no_wrong_answer(ampere):
    def verdicts(share):
        options = {"devices": "sim", "metrics": "speed", "isolate": False, **QUICK}
        found = bl.compare({"eager": mlp(), "off": bl.Candidate(mlp(), backend=OffBy(share))}, X, **options)
        return found.results["off"].speed["sim"].matches_eager, found.agreement["off"].agrees

    assert verdicts(0.005) == (True, True)
    assert verdicts(0.05) == (False, False)
    with changed_settings(**{"cudnn.conv.fp32_precision": "ieee", "cudnn.rnn.fp32_precision": "ieee"}):
        assert verdicts(0.005) == (False, False)


def test_the_watchers_cost_is_not_taken_from_kernels_that_hid_it(card):
    def model(x):
        card.kernel_s = 0.04
        for _ in range(5):
            x.neg()
        card.kernel_s = 0

    step = Step.of(model, X.to("sim"), Device.parse("sim"), steps=1, warmup=0)
    rounds = take_rounds(Watch(step))
    shares = apportion(replace(rounds, empty_op_ms=10), dispatch_ms=0.01)
    assert shares.op_ms[2:] / shares.factor == pytest.approx([40] * 3, rel=0.1)
    assert shares.outside_ms < 0.1 * rounds.latency_ms


class MockGraph(Backend):
    """As a real graph does, it reads the tensors that it was captured with, and writes to one output."""

    name = "mock_graph"
    replays = True

    def prepare(self, model, samples, device):
        def capture(call, device):
            output = call()
            return SimpleNamespace(replay=lambda: output.copy_(call())), output

        with mock.patch.object(cuda_graph, "_capture", capture):
            return bl.CudaGraph().prepare(model, samples, device)


@pytest.mark.parametrize("model", [torch.neg, lambda x: x.mul_(2)], ids=["reads its input", "writes to it"])
def test_a_cuda_graph_leaves_its_samples_alone(model):
    samples = [bl.Inputs(torch.full((2, 16), value, device="sim")) for value in (1.0, 2.0)]
    replay = MockGraph().prepare(model, samples, torch.device("sim"))
    for (x,) in (sample.args for sample in samples * 2):
        assert torch.equal(replay(x).cpu(), model(x.clone()).cpu()) and x._version == 0


def test_a_cuda_graph_is_not_said_to_change_its_sample():
    speed = bl.measure_speed(mlp(), X, device="sim", backend=MockGraph(), isolate=False, **QUICK)
    assert speed.matches_eager is True and "sample_put_back" not in map(code_of, speed.notes)


def test_a_cuda_graph_is_not_captured_in_the_caller(monkeypatch):
    monkeypatch.setattr(bl.CudaGraph, "ensure_supported", lambda *_: None)
    with pytest.raises(bl.UnsupportedDeviceError, match="`isolate`"):
        bl.measure_speed(mlp(), X, device="sim", backend="cuda_graph", isolate=False)


@pytest.mark.parametrize(("id_offset", "strangers"), [(0, 0), (10**7, 0), (10**7, 1)], ids=str)
def test_replicas_are_not_strangers_on_the_card(id_offset, strangers):
    def listed(handle):
        """The workers, by the host's ids if they are in a container."""
        ids = [worker.pid + id_offset for worker in psutil.Process(os.getppid()).children()]
        return [SimpleNamespace(pid=pid) for pid in ids + [10**8] * strangers]

    def model(x):
        pynvml.nvmlDeviceGetComputeRunningProcesses = listed
        return x.neg()

    speed = bl.measure_speed(model, X, device="sim", workload=bl.Serving(100, replicas=2), steps=5, warmup=0)
    assert [note.split()[0] for note in speed.notes if code_of(note) == "shared_gpu"] == ["1"] * strangers
