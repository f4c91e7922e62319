"""The logic of the accelerator paths, on a machine that need not have one."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
import torch
from torch._subclasses import FakeTensorMode

import benchmark_lib as bl
from benchmark_lib.core import ensure_device_supported
from benchmark_lib.devices import device as devices
from benchmark_lib.devices.device import Device
from benchmark_lib.devices.queue import elapsed_ms, mark
from benchmark_lib.engine.isolation import worker
from benchmark_lib.ops.counting import MacCounter
from benchmark_lib.ops.formulas import formula_for
from benchmark_lib.profilers import memory, speed
from benchmark_lib.runtimes import onnx
from benchmark_lib.runtimes.backend import Target
from benchmark_lib.sensors import kineto
from benchmark_lib.step.step import Step
from benchmark_lib.step.trace import trace

MIB = 2**20


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in for torch.cuda with two cards, whose tensors are really on the CPU."""
    fake = mock.create_autospec(torch.cuda)
    fake.device = mock.MagicMock()
    fake.device_count.return_value, fake.is_initialized.return_value = 2, False
    fake.get_device_properties.return_value = SimpleNamespace(name="Fake", uuid="0", L2_cache_size=1024)
    absent = SimpleNamespace(device_count=lambda: 0)
    monkeypatch.setattr(devices, "_backend", lambda kind: fake if kind == "cuda" else absent)
    monkeypatch.setattr(Device, "torch_device", torch.device("cpu"))
    monkeypatch.setattr("pynvml.nvmlInit", mock.Mock(side_effect=pynvml.NVMLError_LibraryNotFound()))
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    return fake


def test_discovery_and_the_current_card(cuda):
    assert devices.available_devices() == ["cpu", "cuda:0", "cuda:1"]
    assert [device.name for device in devices.default_devices()] == ["cuda", "cpu"]
    assert Device.parse("cuda").index == 0 and not cuda.current_device.called
    cuda.is_initialized.return_value, cuda.current_device.return_value = True, 1
    assert Device.parse("cuda") == Device("cuda", "cuda", 1)
    held = [SimpleNamespace(device=torch.device("cuda", index)) for index in (0, 1)]
    assert [Device.of(tensor).name for tensor in held] == ["cuda:0", "cuda"]


def kernel(start_ns, duration_ns, kind="CUDA"):
    return SimpleNamespace(
        start_ns=lambda: start_ns,
        duration_ns=lambda: duration_ns,
        device_type=lambda: getattr(torch.autograd.DeviceType, kind),
        is_user_annotation=lambda: False,
    )


def speed_in_a_worker(model, sample, device, **options):
    step = Step.of(model, sample, Device.parse(device), warmup=0, steps=2, steady_malloc=False, **options)
    step = replace(step, owns_process=True)
    stages = SimpleNamespace(at=lambda stage: nullcontext(step))
    return speed.Speed().revise(stages, speed.Speed().measure(step))


def test_each_call_waits_for_the_target_card_alone_and_flushing_is_outside_it(cuda, monkeypatch):
    log = []
    cuda.synchronize.side_effect = log.append
    monkeypatch.setattr(torch.Tensor, "zero_", lambda self: log.append(f"flush {self.numel()}"))
    monkeypatch.setattr(
        kineto, "raw_events", lambda work, **_: work() and [kernel(0, 20), kernel(10, 30), kernel(0, 10**9, "CPU")]
    )
    record = speed_in_a_worker(log.append, "call", "cuda:1", flush_cache=True)
    assert log[:8] == ["flush 2048", 1, "call", 1] * 2 and log[8:] == ["call", 1] * 20
    assert record.device_ms == pytest.approx(40e-6 / 20) and record.notes[-1].code == "launch_bound"


def test_a_profiler_that_sees_no_kernel_gives_nan_and_a_note(cuda, monkeypatch):
    monkeypatch.setattr(kineto, "raw_events", lambda work, **_: [])
    record = speed_in_a_worker(int, (), "cuda")
    assert math.isnan(record.device_ms) and record.notes[-1].code == "device_time_unknown"


@pytest.mark.parametrize("statistic", ["requested_bytes", "allocated_bytes"])
@pytest.mark.parametrize("leak_mib", [0, 2])
def test_what_else_is_on_the_card_is_not_counted(cuda, statistic, leak_mib):
    held = {"current": 500 * MIB, "peak": 900 * MIB}

    def call(x):
        held["peak"] = max(held["peak"], held["current"] + 8 * MIB)
        held["current"] += leak_mib * MIB

    def statistics(index):
        assert index == 1
        return {f"{statistic}.all.{name}": n for name, n in held.items()} | {
            "reserved_bytes.all.peak": held["peak"] + MIB,
            "allocated_bytes.all.current": held["current"],
        }

    cuda.memory_stats.side_effect = statistics
    cuda.reset_peak_memory_stats.side_effect = lambda index: held.update(peak=held["current"])
    record = memory.Memory().measure(Step.of(call, bl.Inputs(torch.ones(MIB // 4)), Device.parse("cuda:1")))
    assert (record.activations_mib, record.peak_mib, record.reserved_mib, record.growth_mib) == (8, 9, 10, leak_mib)


@pytest.fixture
def mps(monkeypatch):
    """torch's own module for MPS as the accelerator, and a log of its waits."""
    waits = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("waited"))
    monkeypatch.setattr(Device, "torch_device", torch.device("cpu"))
    return waits


def test_on_mps_a_mark_waits_and_reads_the_hosts_clock(mps):
    device = Device.parse("mps")
    first, second = mark(device), mark(device)
    assert len(mps) == 2 and elapsed_ms(first, first) == 0 < elapsed_ms(first, second)


def test_on_mps_the_peak_comes_from_the_generic_statistics(mps, monkeypatch):
    statistics = {f"{kind}_bytes.all.peak": 5 * MIB for kind in ("allocated", "reserved")}
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: statistics | {"allocated_bytes.all.current": MIB})
    for name in ("reset_peak_memory_stats", "empty_cache"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_: None)
    assert memory.Memory().measure(Step.of(int, bl.Inputs(), Device.parse("mps"))).peak_mib == 4


@pytest.mark.parametrize("answer", [RuntimeError("not a DeviceAllocator"), {}, {"allocated_bytes.all.current": 0}])
def test_a_device_without_a_peak_statistic_gives_nan_with_a_reason(mps, monkeypatch, answer):
    monkeypatch.setattr(torch.accelerator, "memory_stats", mock.Mock(side_effect=[answer] * 2))
    record = memory.Memory().measure(Step.of(int, bl.Inputs(), Device.parse("mps")))
    assert all(map(math.isnan, (record.peak_mib, record.activations_mib, record.growth_mib)))
    assert record.reason.code == "hidden_memory" and "mps" in record.reason and record.process_mib > 0


def test_a_forked_worker_that_cannot_start_its_device_starts_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "zeros", mock.Mock(side_effect=RuntimeError("Cannot re-initialize CUDA")))
    monkeypatch.setattr(worker.os, "execv", execv := mock.Mock())
    worker._start_device(Device.parse("cuda"), tmp_path, forked=True)
    assert execv.call_args.args[1] == worker.python_command("worker", "work", str(tmp_path))
    with pytest.raises(RuntimeError):
        worker._start_device(Device.parse("cuda"), tmp_path, forked=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working card")
def test_a_card_that_is_listed_but_does_not_start_is_unavailable(monkeypatch):
    monkeypatch.setattr(Device, "is_present", True)
    with pytest.warns(bl.BenchmarkWarning, match="cuda"):
        result = bl.benchmark(torch.nn.Linear(8, 4), torch.ones(8), devices=["cpu", "cuda"], steps=2)
    assert (result.speed["cpu"].status, result.speed["cuda"].status) == ("ok", "unavailable")
    assert result.speed["cuda"].reason.code == "device_not_started"


def test_a_model_on_two_cards_is_unsupported():
    with FakeTensorMode():
        first, second = (torch.nn.ParameterList([torch.empty(2, device=f"cuda:{index}")]) for index in (0, 1))
    for model in (torch.nn.Sequential(first, second), lambda x: second(first(x))):
        with pytest.raises(bl.UnsupportedDeviceError, match="cuda:0 and cuda:1"):
            ensure_device_supported(model, "cuda")


@pytest.mark.parametrize(
    ("kinds", "expected", "notes"), [(set(), {"use_tf32": 0}, 0), ({"conv"}, {}, 1), ({"conv", "matmul"}, {}, 0)]
)
def test_onnx_runtime_keeps_its_own_tf32_unless_torchs_is_all_off(kinds, expected, notes, monkeypatch, tmp_path):
    monkeypatch.setattr(onnx, "tf32_kinds", lambda device: kinds)
    backend, target = bl.OnnxRuntime(), Target(torch.device("cuda:1"))
    assert backend.loader(target).keywords["options"] == {"device_id": 1, **expected}
    assert [note.code for note in backend.describe(tmp_path, None, target)[1]] == ["runtime_tf32"] * notes


def plain_backward_macs(module, x):
    counter, output = MacCounter(), module(x)
    loss = (output[0] if isinstance(output, tuple) else output).sum()
    trace(loss.backward, [counter])
    return counter.macs


@pytest.mark.parametrize("needs_input_gradient", [True, False])
def test_the_backward_kernels_of_mps_count_as_the_cpus_do(needs_input_gradient):
    x, wanted = torch.ones(3, 4, 4, requires_grad=needs_input_gradient), [needs_input_gradient, True, True]
    modules = {
        "linear_backward": torch.nn.Linear(4, 5),
        "mps_convolution_backward": torch.nn.Conv1d(4, 5, 2),
        "mps_convolution_transpose_backward": torch.nn.ConvTranspose1d(4, 5, 2),
        "lstm_mps_backward": torch.nn.LSTM(4, 5, num_layers=2, bidirectional=True),
    }
    for name, module in modules.items():
        if isinstance(module, torch.nn.LSTM):
            given = {"input": x, "hx": [torch.zeros(4, 4, 5)] * 2, "params": [*module.parameters()], "bidirectional": 1}
        else:
            given = {"self": x, "grad_output": module(x), "weight": module.weight, "output_mask": wanted}
        args = [given.get(argument.name) for argument in getattr(torch.ops.aten, name).default._schema.arguments]
        assert formula_for(f"aten::{name}")(args, None) == plain_backward_macs(module, x) > 0, name
