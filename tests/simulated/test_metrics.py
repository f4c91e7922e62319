"""Each metric and workload on the simulated device. A queue only ever waits longer, so timings have lower bounds."""

import json
import math

import pytest
import simulated_device
import torch
from helpers import QUICK, all_finite, build_case, mlp, quick_benchmark
from simulated_device import BUSY_WATTS, IDLE_WATTS
from torch import nn

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.devices.device import Device
from benchmark_lib.questions.selftest import selftest

MIB = 2**20
X = torch.ones(2, 16)
KERNEL_MS = 20  # far more than the host takes to queue one


def test_resnet18_gives_all_its_figures(card):
    card.kernel_s = 0.001
    model = pytest.importorskip("torchvision.models").resnet18()
    result = bl.benchmark(model, torch.randn(1, 3, 224, 224), strict=True, **QUICK)
    assert result.devices == ["sim", "cpu"] and all(all_finite(record) for *_, record in result.records())
    assert (result.size.num_params, result.compute.macs) == (11_689_512, 1_814_073_344)
    assert result.memory["sim"].weights_mib == result.memory["cpu"].weights_mib
    assert (result.energy["sim"].source, result.environment["device.sim"]) == ("nvml", "Simulated card")
    assert "Simulated card" in repr(result) and next(model.parameters()).is_cpu


@pytest.mark.parametrize("isolate", [True, False])
def test_a_call_is_timed_until_the_device_has_done_it(card, isolate):
    card.kernel_s = KERNEL_MS / 1e3
    speed = bl.measure_speed(mlp(), X, device="sim", isolate=isolate, flush_cache=True, **QUICK)
    assert min(*speed.samples_ms, speed.first_call_ms) >= 3 * KERNEL_MS


@pytest.mark.parametrize("home", ["cpu", "sim"])
@pytest.mark.parametrize("isolate", [True, False])
def test_each_figure_is_filed_under_the_device_that_did_the_work(home, isolate):
    class Tells(nn.Linear):
        def forward(self, x):
            assert x.device == self.weight.device
            return x.new_empty((8 if x.device.type == "sim" else 2) * MIB // 4)

    model = Tells(2, 2).to(home)
    result = bl.benchmark(model, X.to(home), metrics="memory", isolate=isolate, strict=True)
    assert {device: memory.activations_mib for device, memory in result.memory.items()} == {"sim": 8, "cpu": 2}
    assert model.weight.device.type == home


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("mib", [0.25, 64])
def test_the_callers_own_device_memory_is_not_counted(mib, isolate):
    assert selftest.peak_memory(Device.parse("sim"), mib, isolate).error == 0


def test_a_leak_on_the_device():
    kept = []
    assert bl.measure_memory(lambda x: kept.append(x + 1), torch.ones(MIB // 4), device="sim").growth_mib == 1


def test_a_replayed_graph_hides_the_peak_however_it_came_about():
    graph = torch.sim.SIMGraph()
    memory = bl.measure_memory(lambda x: graph.replay(), X, device="sim", isolate=False)
    assert math.isnan(memory.peak_mib) and memory.reason.code == "hidden_memory"
    assert torch.sim.SIMGraph.replay.__name__ == "replay"


def test_the_profiler_runs_after_everything_else(card):
    card.kernel_s = KERNEL_MS / 1e3

    def refuses_to_be_slowed(x):
        assert torch.sim.synchronize.__globals__["own"].slowdown == 1, "called after the profiler"
        return x.neg().neg()

    result = bl.benchmark(refuses_to_be_slowed, X, devices="sim", strict=True, **QUICK)
    assert result.speed["sim"].device_ms == pytest.approx(2 * KERNEL_MS)
    assert not any(note.code in ("not_profiled", "device_time_unknown") for note in result.speed["sim"].notes)


def test_the_profiler_never_runs_in_the_caller():
    speed = bl.measure_speed(mlp(), X, device="sim", isolate=False, **QUICK)
    assert simulated_device.own.slowdown == 1
    assert math.isnan(speed.device_ms) and speed.notes[-1].code == "device_time_unknown"


@pytest.mark.parametrize("gain", [1, 0.57])
def test_energy_reads_the_counter_twice_and_checks_it(card, gain):
    card.kernel_s, card.counter_gain = 0.1, gain
    energy = bl.measure_energy(mlp(), X, device="sim")
    assert (energy.mean_watts, energy.idle_watts) == (pytest.approx(BUSY_WATTS, rel=0.1), IDLE_WATTS)
    assert energy.joules >= 0.3 * energy.mean_watts and card.counter_reads == 2
    assert any(note.code == "counter_disagrees" for note in energy.notes) == (gain != 1)


def test_training(card):
    card.kernel_s = 0.005
    model, options = mlp(), {"workload": bl.Training(target=torch.arange(2)), "strict": True, **QUICK}
    result = bl.benchmark(model, X, devices="sim", metrics=("compute", "speed", "memory"), **options)
    speed, memory = result.speed["sim"], result.memory["sim"]
    assert result.compute.macs == 2 * (2 * 256 + 3 * 64) and memory.gradients_mib == memory.weights_mib
    assert min(speed.forward_ms, speed.backward_ms, speed.optimizer_ms) >= 3 * 5
    assert torch.equal(model[0].weight, mlp()[0].weight)


def test_generation(card):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=15, eos_token_id=15)
    card.kernel_s, model = 0.001, transformers.GPT2LMHeadModel(config)
    options = {"workload": bl.Generation(3), "metrics": ("compute", "speed", "memory"), "strict": True, **QUICK}
    on_sim, on_cpu = (bl.benchmark(model, torch.tensor([[1, 2]]), devices=d, **options) for d in ("sim", "cpu"))
    assert on_sim.compute.macs == on_cpu.compute.macs
    assert on_sim.memory["sim"].kv_cache_mib == on_cpu.memory["cpu"].kv_cache_mib
    assert min(on_sim.speed["sim"].ttft_ms, on_sim.speed["sim"].tpot_ms) >= 10  # a token takes over ten kernels


def test_a_layer_profile_charges_each_module_its_own_kernels(card):
    card.kernel_s = KERNEL_MS / 1e3
    profile = bl.profile_layers(mlp().to("sim"), X, **QUICK)
    frame = profile.to_dataframe()
    assert (profile.device, frame["macs"].tolist()) == ("sim", [0, 512, 0, 128])
    assert frame["time_ms"][1:].min() >= 0.999 * KERNEL_MS and profile.latency_ms >= 3 * KERNEL_MS


@pytest.mark.parametrize("name", ["conv_grouped", "sdpa", "ao_int8_dynamic", "ao_int8_weight_only"])
def test_the_count_is_that_of_the_cpu(name):
    model, inputs, macs, _ = build_case(name)
    result, warned = quick_benchmark(model, inputs, devices="sim", metrics=("compute", "speed"))
    assert (result.compute.macs, result.compute.uncounted, warned) == (macs, (), [])


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"backend": bl.Compile(backend="eager")}], ids=str)
def test_a_precision_or_a_backend_is_checked_against_eager(options):
    assert bl.measure_speed(mlp(), X, device="sim", **options, **QUICK).matches_eager is True


def test_the_callers_autocast_reaches_the_worker():
    def in_half(x):
        assert (x @ x.T).dtype == torch.bfloat16

    with torch.autocast("sim", torch.bfloat16):
        assert bl.measure_speed(in_half, X, device="sim", **QUICK).status == "ok"


def test_the_selftest_passes(card, capfd):
    card.kernel_s = 0.02
    code = main(["selftest", "--json"])
    report = json.loads(capfd.readouterr().out)
    not_passed = {check["name"]: check["status"] for check in report["checks"] if check["status"] != "pass"}
    only_for_cuda = {"Predicted peak": "skipped", "Device-side assert": "skipped"}
    assert (code, report["device"], not_passed) == (0, "sim", only_for_cuda), report


def test_the_selftest_notices_a_device_that_is_not_waited_for(card, monkeypatch):
    card.kernel_s = 0.02
    monkeypatch.setattr(selftest, "_JOB", {"isolate": False, "steps": 3, "warmup": 0})
    monkeypatch.setattr(selftest, "_TRIES", 1)
    monkeypatch.setattr(Device, "synchronize", lambda self: None)
    monkeypatch.setattr(selftest, "plain_loop", lambda *_: (8 * card.kernel_s, 1))
    assert selftest.run_case("Latency", Device.parse("sim")).status == "fail"
