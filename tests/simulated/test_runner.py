"""Choosing devices, guarding them, and running out of room on one."""

import math
import time

import pytest
import torch
from helpers import QUICK, all_finite, all_nan, dynamic_int8, mlp, quick_benchmark, segfault, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.cli.commands import main
from benchmark_lib.core import available_devices, device_supported
from benchmark_lib.engine import extra_pass

MIB = 2**20
X = torch.ones(2, 16)
NO_ENERGY = {"metrics": ("size", "compute", "speed", "memory"), **QUICK}  # which takes seconds on a card


def test_a_registered_accelerator_is_found():
    assert available_devices()[:2] == ["cpu", "sim"]


def refuses_the_cpu(model):
    def check(module, args):
        assert args[0].device.type == "sim"

    model.register_forward_pre_hook(check)
    return model


@pytest.mark.parametrize("entry", [bl.measure_speed, bl.measure_memory, bl.measure_energy, bl.profile_layers])
def test_a_single_entry_uses_the_device_that_the_model_is_on(entry):
    assert entry(refuses_the_cpu(mlp().to("sim")), X, **QUICK).status == "ok"


def test_a_function_without_weights_is_measured_where_its_inputs_are(card):
    card.kernel_s = 0.05
    assert bl.measure_speed(torch.neg, X.to("sim"), **QUICK).p50_ms >= 50


def test_compare_backends_uses_the_device_that_the_model_is_on():
    found = bl.compare_backends(mlp().to("sim"), X, backends="eager", **QUICK)
    assert (found.devices, list(found.results)) == (["sim"], ["eager", "eager bf16", "eager fp16"])
    assert "'sim'" in found.recommendation


def test_compare(card):
    card.kernel_s = 0.02
    candidates = {"plain": mlp(), "longer": nn.Sequential(mlp(), *[nn.Dropout(), nn.Tanh()] * 9)}
    found = bl.compare(candidates, X, metrics="speed", steps=6, warmup=0)
    assert found.devices == ["sim", "cpu"] and found.speedup("longer") == found.speedup("longer", "sim")
    speeds = [result.speed["sim"] for result in found.results.values()]
    assert speeds[0].p50_ms >= 60 and speeds[1].p50_ms >= 240 and found.speedup("longer").verdict == "slower"
    assert speeds[0].device_ms == pytest.approx(60)


def test_a_comparison_with_int8_is_judged_where_both_ran():
    found, _ = with_warnings(bl.compare, {"float": mlp(), "int8": dynamic_int8(mlp())}, X, metrics="speed", **QUICK)
    assert found.speedup("int8") == found.speedup("int8", "cpu") and found.speedup("int8").value > 0
    assert found.agreement["int8"].agrees and math.isnan(found.speedup("int8", "sim").value)


def test_a_sweep_gates_what_is_built_in_the_worker():
    def build(kind):
        return (dynamic_int8(mlp()) if kind == "int8" else mlp()), X

    found, warned = with_warnings(bl.sweep, build, {"kind": ["float", "int8"]}, **NO_ENERGY)
    frame = found.to_dataframe()
    assert frame["speed_sim_status"].tolist() == ["ok", "unsupported"] and len(warned) == 1
    assert frame["speed_cpu_status"].tolist() == ["ok", "ok"] and frame["compute_macs"].tolist() == [640, 640]


# Guards


def test_int8_is_refused_before_any_call():
    with pytest.raises(bl.UnsupportedDeviceError) as refusal:
        bl.measure_speed(dynamic_int8(mlp()), X, device="sim")
    assert code_of(refusal.value.reason) == "cpu_only"


@pytest.mark.parametrize(
    ("model", "device"),
    [
        (lambda x: X @ X.T, "sim"),
        (lambda x: (x.cpu() @ X.T).to(x.device), "sim"),
        (lambda x: x.to("sim").sum().cpu(), "cpu"),
    ],
    ids=["ignores its input", "only copies its answer there", "moves its input"],
)
def test_work_on_one_device_is_not_filed_under_the_other(model, device):
    speed = quick_benchmark(model, X, devices=device, metrics="speed")[0].speed[device]
    assert speed.status == "unsupported" and all_nan(speed)


def test_work_that_is_partly_on_the_host_gets_a_note():
    speed = bl.measure_speed(lambda x: (x @ x.T).cpu() @ X, X, device="sim", **QUICK)
    assert "partly_on_cpu" in map(code_of, speed.notes)


def test_a_model_that_is_divided_between_devices_is_counted_but_not_timed():
    class Divided(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 8), nn.Linear(8, 2).to("sim")

        def forward(self, x):
            return self.second(self.first(x).to("sim"))

    result, warned = with_warnings(bl.benchmark, Divided(), X, **QUICK)
    assert {speed.status for speed in result.speed.values()} == {"unsupported"} and "cpu and sim:0" in warned[0]
    assert (result.size.num_params, result.compute.macs) == (154, 288)


def test_data_parallel():
    model = nn.DataParallel(mlp().to("sim"))
    assert device_supported(model, "sim") and not device_supported(model, "cpu")
    model.device_ids = [0, 1]
    result, _ = with_warnings(bl.benchmark, model, X, **QUICK)
    assert result.size.num_params == 340
    assert all(r.status == "unsupported" and ".module" in r.reason for r in (result.compute, *result.speed.values()))


# Room on the device


def square(mib):
    side = int(math.sqrt(mib * MIB / 4))
    return nn.Linear(side, side, bias=False), torch.ones(1, side)


def test_a_batch_that_does_not_fit_leaves_the_other_figures(card):
    card.capacity_bytes = 8 * MIB
    result, _ = with_warnings(bl.benchmark, nn.Linear(1, 1024), torch.ones(4096, 1), **NO_ENERGY)
    assert (result.speed["sim"].status, result.speed["cpu"].status) == ("out_of_memory", "ok")
    assert result.compute.macs == 4096 * 1024


def test_a_model_that_does_not_fit_is_still_sized_and_counted(card):
    card.capacity_bytes = 8 * MIB
    result, _ = with_warnings(bl.benchmark, *square(16), devices="sim", **NO_ENERGY)
    assert result.speed["sim"].status == "out_of_memory"
    assert result.size.num_params == result.compute.macs == 4 * MIB


def test_a_batch_sweep_stops_where_the_device_is_full(card):
    card.capacity_bytes = 8 * MIB
    sizes = [1, 4096, 8192]
    found, _ = with_warnings(bl.sweep_batch_sizes, nn.Linear(1, 1024), X[:1, :1], sizes, devices="sim", **QUICK)
    assert found.to_dataframe()["speed_sim_status"].tolist() == ["ok", "out_of_memory", "out_of_memory"]
    assert code_of(found.results[2].speed["sim"].reason) == "not_tried"


# The CPU pass


def test_size_and_compute_survive_a_crash_on_the_accelerator():
    model = mlp()
    model.register_forward_pre_hook(lambda module, args: None if args[0].is_cpu else segfault())
    for devices in (None, "sim"):
        result, _ = with_warnings(bl.benchmark, model, X, devices=devices, **NO_ENERGY)
        assert (result.speed["sim"].status, result.size.num_params, result.compute.macs) == ("crashed", 340, 640)


@pytest.mark.parametrize(
    ("limit", "code"), [("MOST_BYTES", "extra_too_large"), ("MOST_MACS_PER_THREAD", "extra_too_slow")]
)
def test_the_cpu_pass_of_a_large_model_is_skipped_unless_it_is_asked_for(monkeypatch, limit, code):
    monkeypatch.setattr(extra_pass, limit, 1)
    result, warned = with_warnings(bl.benchmark, mlp(), X, strict=True, **NO_ENERGY)
    assert all_finite(result.speed["sim"]) and all_nan(result.speed["cpu"]) and result.speed["cpu"].status == "skipped"
    assert len(warned) == 1 and code_of(result.speed["cpu"].reason) == code and 'devices="cpu"' in warned[0]
    assert all_finite(bl.benchmark(mlp(), X, devices=["sim", "cpu"], **NO_ENERGY).speed["cpu"])
    assert all_finite(with_warnings(bl.benchmark, dynamic_int8(mlp()), X, **NO_ENERGY)[0].speed["cpu"])
    assert main("run torch.nn:PReLU -i 4 -m size,speed --steps 2".split()) == 0


@pytest.mark.parametrize("isolate", [True, False])
def test_a_slow_cpu_pass_is_stopped(monkeypatch, isolate):
    monkeypatch.setattr(extra_pass, "EXTRA_PASS_S", 0.5)
    model = mlp()
    model.register_forward_pre_hook(lambda module, args: time.sleep(0.2 * args[0].is_cpu))
    result, _ = with_warnings(bl.benchmark, model, X, metrics=("compute", "speed"), steps=500, isolate=isolate)
    assert (result.speed["sim"].status, result.speed["cpu"].status, result.compute.macs) == ("ok", "skipped", 640)
    assert 'devices="cpu"' in result.speed["cpu"].reason and model.training


@pytest.mark.parametrize("fault", [lambda: 1 / 0, segfault], ids=["raises", "crashes"])
def test_a_cpu_pass_that_fails_is_skipped_unless_it_is_asked_for(fault):
    model = mlp()
    model.register_forward_pre_hook(lambda module, args: fault() if args[0].is_cpu else None)
    result, warned = with_warnings(bl.benchmark, model, X, strict=True, **NO_ENERGY)
    assert (result.speed["sim"].status, result.speed["cpu"].status, result.compute.macs) == ("ok", "skipped", 640)
    assert all_nan(result.speed["cpu"]) and code_of(result.speed["cpu"].reason) == "extra_failed" and len(warned) == 1
    with pytest.raises(bl.BenchmarkError):
        bl.benchmark(model, X, devices=["sim", "cpu"], strict=True, **NO_ENERGY)


def test_a_wrapper_arrives_on_the_device_of_its_inner_tensors():
    quantization = pytest.importorskip("torchao.quantization")
    model = mlp()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    result = bl.benchmark(model.to("sim"), X, devices=["sim", "cpu"], metrics=("size", "speed"), strict=True, **QUICK)
    assert all_finite(result.speed["cpu"]) and result.size.num_params == 340


def test_a_store_measures_a_skipped_pass_once_it_is_asked_for(monkeypatch, tmp_path):
    monkeypatch.setattr(extra_pass, "MOST_BYTES", 1)

    def statuses(devices):
        options = {"store": tmp_path / "store.jsonl", "devices": devices, **QUICK}
        found, _ = with_warnings(bl.sweep_batch_sizes, mlp(), X, [1], **options)
        return {device: speed.status for device, speed in found.results[0].speed.items()}

    assert statuses(None) == statuses(None) == {"sim": "ok", "cpu": "skipped"}
    assert statuses(["cpu", "sim"]) == {"sim": "ok", "cpu": "ok"}


def test_samples_and_a_score_on_the_device(card):
    card.kernel_s = 0.01

    def score(model):
        output = model(X)  # the user's own tensors are on the CPU
        return [output.is_cpu, next(model.parameters()).device.type == "sim"]

    data = bl.Samples(torch.ones(rows, 16) for rows in (1, 64))
    found = bl.compare({"a": mlp(), "b": mlp()}, data, metrics=("speed", "memory"), score=score, **QUICK)
    result = found.results["b"]
    assert found.scores["b"].per_example == (1, 1) and min(result.speed["sim"].samples_ms) >= 30
    assert result.memory["sim"].peak_mib * MIB == 4 * (340 + 3 * 64 * 16)
    inside = bl.compare({"a": mlp()}, X, metrics="speed", score=lambda model: model[0](X).numel(), **QUICK).scores["a"]
    assert (inside.value, inside.notes) == (32, ())
