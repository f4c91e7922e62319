"""The logic of the accelerator paths, on a machine that need not have one."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib import devices
from benchmark_lib.devices import Device
from benchmark_lib.execution import worker
from benchmark_lib.options import Options
from benchmark_lib.profilers import memory, speed
from benchmark_lib.sensors import kineto
from benchmark_lib.step import Step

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
    monkeypatch.setattr(speed, "card_doubts", lambda device: [])
    return fake


def test_discovery_and_the_current_card(cuda):
    assert (devices.available_devices(), devices.default_devices()) == (["cpu", "cuda:0", "cuda:1"], ["cpu", "cuda"])
    assert Device.parse("cuda").index == 0 and not cuda.current_device.called
    cuda.is_initialized.return_value, cuda.current_device.return_value = True, 1
    assert Device.parse("cuda") == Device("cuda", "cuda", 1)


def kernel(start_ns, duration_ns, kind="CUDA"):
    return SimpleNamespace(
        start_ns=lambda: start_ns,
        duration_ns=lambda: duration_ns,
        device_type=lambda: getattr(torch.autograd.DeviceType, kind),
        is_user_annotation=lambda: False,
    )


def test_each_call_waits_for_the_target_card_alone_and_flushing_is_outside_it(cuda, monkeypatch):
    log = []
    cuda.synchronize.side_effect = log.append
    monkeypatch.setattr(torch.Tensor, "zero_", lambda self: log.append(f"flush {self.numel()}"))
    monkeypatch.setattr(
        kineto, "raw_events", lambda work, **_: [kernel(0, 20), kernel(10, 30), kernel(0, 10**9, "CPU")]
    )
    step = Step(log.append, bl.Inputs("call"), Device.parse("cuda:1"))
    record = speed.profile_speed(step, Options(warmup=0, steps=2, flush_cache=True))
    assert log == ["flush 2048", 1, "call", 1] * 2
    assert record.device_ms == pytest.approx(40e-6 / 20) and "Launch-bound" in record.notes[-1]


def test_a_profiler_that_sees_no_kernel_gives_nan_and_a_note(cuda, monkeypatch):
    monkeypatch.setattr(kineto, "raw_events", lambda work, **_: [])
    record = speed.profile_speed(Step(int, bl.Inputs(), Device.parse("cuda")), Options(warmup=0, steps=2))
    assert record.device_ms != record.device_ms and "saw no kernel" in record.notes[-1]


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
            "reserved_bytes.all.peak": held["peak"] + MIB
        }

    cuda.memory_stats.side_effect = statistics
    cuda.reset_peak_memory_stats.side_effect = lambda index: held.update(peak=held["current"])
    record = memory.profile_memory(Step(call, bl.Inputs(torch.ones(MIB // 4)), Device.parse("cuda:1")))
    assert (record.activations_mib, record.peak_mib, record.reserved_mib, record.growth_mib) == (8, 9, 10, leak_mib)


def test_a_device_without_a_peak_statistic_gives_nan_with_a_reason(cuda, monkeypatch):
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
    record = memory.profile_memory(Step(int, bl.Inputs(), Device.parse("mps")))
    assert all(map(math.isnan, (record.peak_mib, record.activations_mib, record.growth_mib)))
    assert "no peak memory statistic for mps" in record.reason and record.process_mib > 0


def test_a_forked_worker_that_cannot_start_its_device_starts_afresh(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "zeros", mock.Mock(side_effect=RuntimeError("Cannot re-initialize CUDA")))
    monkeypatch.setattr(worker.os, "execv", execv := mock.Mock())
    worker._start_device(Device.parse("cuda"), tmp_path, forked=True)
    assert execv.call_args.args[1] == worker.python_command("worker", "work", str(tmp_path))
    with pytest.raises(RuntimeError):
        worker._start_device(Device.parse("cuda"), tmp_path, forked=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working card")
def test_a_card_that_is_listed_but_does_not_start_is_unavailable(monkeypatch):
    monkeypatch.setattr(Device, "ensure_present", lambda self: None)
    with pytest.warns(bl.BenchmarkWarning, match="could not be started"):
        result = bl.benchmark(torch.nn.Linear(8, 4), torch.ones(8), devices=["cpu", "cuda"], steps=2)
    assert (result.speed["cpu"].status, result.speed["cuda"].status) == ("ok", "unavailable")
