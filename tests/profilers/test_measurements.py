"""Speed, memory and energy on cases whose answer is known by construction. No test depends on a real timing."""

import math
import os
import subprocess
import sys
import time
from collections import deque
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pynvml
import pytest
import torch
from helpers import QUICK, mlp, quick_benchmark, spin
from torch import nn

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.profilers import energy
from benchmark_lib.sensors import cpu_power, nvml
from benchmark_lib.sensors.host_memory import free_bytes
from benchmark_lib.step.step import Step
from benchmark_lib.step.timing import Timer, sample_until_tight

MIB = 2**20
X = torch.ones(2, 16)


def codes(notes):
    return [note.code for note in notes]


def test_a_rare_stall_shows_in_the_p99_and_not_in_the_median():
    now, calls = [0.0], iter(range(10**6))

    def call():
        now[0] += 0.0035 if next(calls) % 25 == 0 else 0.0005

    samples = sample_until_tight(Timer(call, clock=lambda: now[0]), limit_s=2)
    assert np.percentile(samples, [50, 99]) == pytest.approx([0.0005, 0.0035])


def test_calls_are_exact_and_made_in_eval_mode_without_autograd():
    seen, model = [], mlp()
    model.register_forward_hook(lambda module, *_: seen.append((module.training, torch.is_grad_enabled())))
    speed = bl.measure_speed(model, X, warmup=4, steps=9, isolate=False, batch_size=32)
    assert seen == [(False, False)] * (1 + 4 + 9)
    assert speed.samples_per_s == pytest.approx(32_000 / speed.mean_ms) and speed.p50_ms == np.median(speed.samples_ms)


def test_throughput_counts_the_time_lost_to_stalls():
    calls = []
    speed = bl.measure_speed(lambda: calls.append(time.sleep(0.2 * (len(calls) == 5))), (), warmup=0, steps=10)
    assert speed.samples_per_s <= 10 / 0.2


@pytest.mark.parametrize("entry", [bl.measure_speed, bl.profile_layers])
def test_a_neighbour_on_the_only_core_that_is_allowed_gets_a_note(entry):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    neighbour = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        notes = entry(time.sleep, 0.05, threads=1, steps=10, warmup=0, isolate=False).notes
    finally:
        neighbour.kill(), neighbour.wait(), os.sched_setaffinity(0, allowed)
    assert "busy" in codes(notes)


def test_the_first_call_is_kept_apart():
    calls = []
    result = bl.benchmark(lambda: calls or calls.append(time.sleep(0.5)), (), devices="cpu", steps=5, warmup=0)
    assert result.speed["cpu"].first_call_ms >= 500 > result.speed["cpu"].p90_ms


def test_calls_too_short_for_the_clock_are_batched_with_a_reason():
    speed = bl.measure_speed(int, (), max_time=0.1)
    assert speed.calls > len(speed.samples_ms) and speed.reason.code == "too_short"


def test_notes_on_values_that_are_not_finite():
    assert "non_finite" in codes(bl.measure_speed(torch.log, -X, **QUICK).notes)
    assert "non_finite" not in codes(bl.measure_speed(lambda x: x.mul_(10), X, steps=50).notes)


def faults_per_call(calls=[]):  # noqa: B006 (it counts its calls)
    """The first call sets malloc's history so that it gives every block back. The last says what most calls met."""
    import ctypes
    import resource

    if not calls:
        ctypes.CDLL(None).mallopt(-3, 4096)  # M_MMAP_THRESHOLD
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [torch.ones(8 * MIB, dtype=torch.int8) for _ in range(16)]
    calls.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    faulted = sorted(calls)[len(calls) // 2] > 20  # the median, since a heap that fragments grows now and then
    if len(calls) in (1, 20):
        print("steady" if not faulted else "faults" if len(calls) == 1 else "again")


@pytest.mark.parametrize("steady", [True, False])
def test_steady_malloc_stops_the_page_faults_and_is_shown(steady, capsys):
    result = bl.benchmark(faults_per_call, (), metrics="speed", devices="cpu", steps=20, steady_malloc=steady)
    assert result.speed["cpu"].steady_malloc == ("kept for reuse" in result.to_markdown()) == steady
    assert capsys.readouterr().out.split()[:2] == ["faults", "steady" if steady else "again"]
    assert not bl.measure_speed(mlp(), X, isolate=False, **QUICK).steady_malloc


@pytest.mark.parametrize("mib", [0.25, 3, 1024])
def test_a_constructed_peak_is_exact_and_repeats(mib):
    def allocates(x):
        torch.empty(int(mib * MIB), dtype=torch.int8)

    for isolate in (True, False):
        memory = bl.measure_memory(allocates, torch.ones(MIB // 4), isolate=isolate)
        assert (memory.activations_mib, memory.peak_mib, memory.growth_mib, memory.notes) == (mib, mib + 1, 0, ())


def test_the_peak_has_the_weights_and_no_autograd():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    memory = bl.measure_memory(model, torch.ones(512, 512))
    assert (memory.weights_mib, memory.activations_mib, memory.peak_mib) == (8, 2, 11)


def test_the_process_figure_sees_numpy():
    small, large = (bl.measure_memory(lambda n: np.ones(n, np.int8).sum(), size) for size in (1, 256 * MIB))
    assert large.activations_mib == 0 and large.process_mib - small.process_mib == pytest.approx(256, rel=0.05)


class Keeps(nn.Module):
    def __init__(self, store, make=torch.ones):
        super().__init__()
        self.store, self.make = store, make

    def forward(self):
        self.store.append(self.make(MIB // 4, dtype=np.float32 if self.make is np.ones else torch.float32))


def leaves_a_cycle():
    cycle = [torch.ones(MIB // 4)]
    cycle.append(cycle)


def test_a_leak_is_found():
    memory = bl.measure_memory(Keeps([]), ())
    assert memory.growth_mib == 1 and codes(memory.notes) == ["tensor_leak"] and "1.00 MiB" in memory.notes[0]


@pytest.mark.parametrize("model", [Keeps(deque(maxlen=1)), Keeps(deque(maxlen=5)), leaves_a_cycle, mlp()[1:2].cpu])
def test_a_replaced_cache_or_garbage_is_no_leak(model):
    memory = bl.measure_memory(model, ())
    assert (memory.growth_mib, memory.process_growth_mib) == (0, 0)
    assert set(codes(memory.notes)) <= {"partial_peak"}


def test_a_leak_outside_the_allocator_is_found():
    memory = bl.measure_memory(Keeps([], np.ones), ())
    assert memory.growth_mib == 0 and memory.process_growth_mib == pytest.approx(1, rel=0.05)
    assert memory.notes[0].code == "process_leak"


def test_the_callers_profiler_is_not_wiped():
    with torch.profiler.profile() as profile:
        X.sin()
        result, _ = quick_benchmark(mlp(), X, metrics="memory", isolate=False)
    assert result.memory["cpu"].status == "unavailable" and "aten::sin" in {event.name for event in profile.events()}


def test_a_containers_limit_counts(tmp_path):
    for name, text in {"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 50\n"}.items():
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == 150
    (tmp_path / "memory.max").write_text("max\n")
    assert free_bytes(tmp_path) > MIB


def test_the_estimate_charges_cpu_time_and_is_marked(monkeypatch):
    monkeypatch.setattr(cpu_power, "RAPL_DIRECTORY", "/no/such/directory")
    asleep, busy = (bl.benchmark(f, 0.02, metrics="energy", devices="cpu", isolate=False) for f in (time.sleep, spin))
    assert asleep.energy["cpu"].joules < busy.energy["cpu"].joules / 2
    assert busy.as_dict()["energy_cpu_source"] == "estimate" and "(est.)" in repr(busy)
    assert codes(busy.energy["cpu"].notes) == ["energy_estimated", "co2_grid"]


def test_rapl_counts_each_package_once_and_survives_a_wrap(tmp_path, monkeypatch):
    domains = {  # name, and joules for each call
        "intel-rapl/intel-rapl:0": ("package-0", 3),
        "intel-rapl/intel-rapl:1": ("package-1", 2),
        "intel-rapl/intel-rapl:0:0": ("core", 1),
        "intel-rapl/intel-rapl:2": ("psys", 9),
        "intel-rapl-mmio/intel-rapl-mmio:0": ("package-0", 3),
    }
    for path, (name, _) in domains.items():
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "name").write_text(name)
        (tmp_path / path / "max_energy_range_uj").write_text(str(40 * 10**6))
    calls = []

    def burns():
        calls.append(time.sleep(0.01))
        for path, (_, joules) in domains.items():
            (tmp_path / path / "energy_uj").write_text(str((7 + len(calls)) * joules % 40 * 10**6))

    burns()
    monkeypatch.setattr(cpu_power, "RAPL_DIRECTORY", str(tmp_path))
    result = bl.benchmark(burns, (), metrics=("speed", "energy"), devices="cpu", steps=40, warmup=0, isolate=False)
    record = result.energy["cpu"]
    assert (record.source, record.joules, record.idle_watts) == ("rapl", pytest.approx(5, rel=1e-4), 0)
    assert len(calls) == 2 + 40  # the timed calls served for both


def test_no_network_and_no_files_whatever_codecarbon_is_told(run_script, tmp_path):
    settings = "save_to_api=true\nsave_to_file=true\napi_endpoint=http://127.0.0.1:9\noutput_methods=csv,api"
    (tmp_path / ".codecarbon.config").write_text(f"[codecarbon]\n{settings}")
    done = run_script(
        """
        import sys
        def no_network(event, args):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.gethostbyname"):
                print(event, args)
                raise OSError("no network")
        sys.addaudithook(no_network)
        import torch, benchmark_lib
        print(benchmark_lib.measure_energy(torch.sin, torch.ones(8), country="de", isolate=False).status)
        """,
        env={**os.environ, "CODECARBON_SAVE_TO_API": "true", "CODECARBON_SAVE_TO_PROMETHEUS": "true"},
    )
    assert (done.stdout, done.stderr, sorted(os.listdir(tmp_path))) == ("ok\n", "", [".codecarbon.config", "script.py"])


@pytest.fixture
def card(monkeypatch):
    """NVML's functions, mocked, and a CUDA device whose UUID is "second"."""
    functions = [name for name in dir(pynvml) if name.startswith(("nvmlInit", "nvmlShutdown", "nvmlDeviceGet"))]
    fake = SimpleNamespace(properties=SimpleNamespace(name="NVIDIA H100", uuid="second"))
    for name in functions:
        if any(word in name for word in ("Init", "Shutdown", "UUID", "Energy", "PowerUsage", "Reasons", "Running")):
            setattr(fake, name, mock.create_autospec(getattr(pynvml, name)))
            monkeypatch.setattr(pynvml, name, getattr(fake, name))
    monkeypatch.setattr(Device, "properties", lambda self: fake.properties)
    monkeypatch.setattr(Device, "synchronize", lambda self: None)
    return fake


def card_energy(card, monkeypatch, counter_watts, read_watts):
    """The energy of a 20 ms call, on a clock that only calls and sleeps move. None is a sensor that the card lacks."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    def sensor(watts, read):
        return pynvml.NVMLError_NotSupported() if watts is None else lambda handle: int(1000 * watts * read())

    card.nvmlDeviceGetTotalEnergyConsumption.side_effect = sensor(counter_watts, lambda: int(now[0] * 10) / 10)
    card.nvmlDeviceGetPowerUsage.side_effect = sensor(read_watts, lambda: 1)
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return energy.Energy().measure(Step.of(sleep, 0.02, Device.parse("cuda:0")))


@pytest.mark.parametrize(
    ("counter_watts", "read_watts", "extra"),
    [
        (100, 106, []),
        (None, 100, []),
        (100, None, ["counter_unchecked"]),
        (57, 100, ["counter_disagrees"]),
        (0, 100, ["counter_disagrees"]),
    ],
)
def test_gpu_energy_from_the_counter_or_from_power(card, monkeypatch, counter_watts, read_watts, extra):
    record = card_energy(card, monkeypatch, counter_watts, read_watts)
    assert (record.joules, record.mean_watts) == pytest.approx((2, 100), rel=0.04)
    assert record.idle_watts == pytest.approx(read_watts or math.nan, nan_ok=True)
    assert record.source == "nvml" and record.energy_wh == record.joules / 3600
    assert codes(record.notes) == ["energy_measured", *extra, "co2_grid"]
    card.nvmlDeviceGetHandleByUUID.assert_called_once_with("GPU-second")
    assert card.nvmlInit.call_count == card.nvmlShutdown.call_count == 1


@pytest.mark.parametrize("trouble", ["mig", "no driver", "stuck counter"])
def test_a_card_that_cannot_be_read_is_unavailable(card, monkeypatch, trouble):
    if trouble == "mig":
        card.properties.name += " MIG 1g.10gb"
    if trouble == "no driver":
        card.nvmlInit.side_effect = pynvml.NVMLError_LibraryNotFound()
    with pytest.raises(bl.BenchmarkError) as raised:
        card_energy(card, monkeypatch, *((0, None) if trouble == "stuck counter" else (100, 100)))
    assert raised.value.status == "unavailable"


def test_a_throttled_or_shared_card_gets_notes(card):
    ours = [SimpleNamespace(pid=pid) for pid in (os.getpid(), psutil.Process().ppid())]
    card.nvmlDeviceGetComputeRunningProcesses.return_value = ours
    card.nvmlDeviceGetCurrentClocksEventReasons.return_value = pynvml.nvmlClocksEventReasonGpuIdle
    assert nvml.card_notes(Device.parse("cuda")) == []
    ours.append(SimpleNamespace(pid=math.inf))
    card.nvmlDeviceGetCurrentClocksEventReasons.return_value = pynvml.nvmlClocksEventReasonSwPowerCap
    shared, throttled = nvml.card_notes(Device.parse("cuda"))
    assert codes([shared, throttled]) == ["shared_gpu", "throttled"]
    assert shared.startswith("1 ") and "power cap" in throttled
