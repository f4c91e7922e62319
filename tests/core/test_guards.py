import pytest
import torch
from helpers import HAS_TORCHSCRIPT, all_finite, all_nan, build_case, dynamic_int8, mlp, quick_benchmark
from torch import nn
from torch.ao import quantization

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.core import device_supported, ensure_device_supported, is_quantized

INT8_CASES = {"int8_static_eager", "int8_static_fx", "int8_static_scripted", "int8_dynamic_linear", "int8_dynamic_lstm"}


def test_the_zoo_is_gated_exactly_where_its_kernels_are_cpu_only(case):
    name, model, *_ = case
    assert is_quantized(model) == (name in INT8_CASES)
    assert device_supported(model, "cuda") == (name not in INT8_CASES | {"jit_optimized"})
    assert device_supported(model, "cpu")


def frozen_int8():
    frozen = torch.jit.freeze(build_case("int8_static_scripted")[0].eval())
    assert not frozen.state_dict()
    return frozen


def quantized_in_a_branch():
    class Branch(nn.Module):
        def forward(self, x):
            if bool(x.sum() > 0):
                x = torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).dequantize()
            return x

    return torch.jit.script(Branch())


def mkldnn_model():
    from torch.utils.mkldnn import to_mkldnn

    return to_mkldnn(mlp().eval())


def behind_a_function():
    int8 = dynamic_int8(mlp())
    return lambda x: int8(x).softmax(-1)


def fx_without_weights():
    return torch.fx.symbolic_trace(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).relu().dequantize())


CPU_ONLY = {
    "partly quantized": lambda: quantization.quantize_dynamic(mlp(), {"2"}),
    "dynamic fp16": lambda: dynamic_int8(mlp(), torch.float16),
    "embedding": lambda: torch.ao.nn.quantized.Embedding(10, 8),
    "behind a function": behind_a_function,
    "bound method": lambda: dynamic_int8(mlp()).forward,
    "compiled": lambda: torch.compile(dynamic_int8(mlp()), backend="eager"),
    "fx without weights": fx_without_weights,
}
if HAS_TORCHSCRIPT:
    CPU_ONLY |= {
        "frozen": frozen_int8,
        "frozen child": lambda: nn.Sequential(nn.Identity(), frozen_int8()),
        "in a branch": quantized_in_a_branch,
        "mkldnn": mkldnn_model,
    }


@pytest.mark.parametrize("name", CPU_ONLY)
def test_cpu_only_models_are_gated_on_every_accelerator(name):
    model = CPU_ONLY[name]()
    assert is_quantized(model) == (name != "mkldnn")
    assert [device_supported(model, d) for d in ("cpu", "cuda", "cuda:1", "mps", "xpu")] == [True] + [False] * 4


@pytest.mark.parametrize("name", ["MinMaxObserver", "PerChannelMinMaxObserver", "HistogramObserver", "FakeQuantize"])
def test_observers_are_not_gated(name):
    assert device_supported(getattr(quantization, name)(), "cuda")


def test_int8_resnet_is_measured_on_the_cpu_and_skipped_on_cuda():
    models = pytest.importorskip("torchvision.models")
    assert device_supported(models.resnet18(), "cuda")
    int8 = models.quantization.resnet18(quantize=True)
    result, warned = quick_benchmark(int8, torch.randn(1, 3, 64, 64), devices=["cpu", "cuda"])
    for records in (result.speed, result.memory, result.energy):
        assert all_finite(records["cpu"])
        assert all_nan(records["cuda"]) and records["cuda"].status == "unsupported"
    assert len(warned) == 1 and "cuda" in warned[0] and code_of(result.speed["cuda"].reason) == "cpu_only"
    assert all_finite(result.size) and result.compute.macs > 0


def test_size_and_compute_work_when_no_device_does():
    result, warned = quick_benchmark(dynamic_int8(mlp()), torch.ones(1, 16), devices="cuda")
    assert (result.size.num_params, result.compute.macs, len(warned)) == (340, 320, 1)


@pytest.mark.parametrize("entry", [bl.measure_speed, bl.measure_memory, bl.measure_energy, bl.profile_layers])
def test_single_entries_raise_before_any_forward_pass(entry):
    model, calls = dynamic_int8(mlp()), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(bl.UnsupportedDeviceError, match="`0`") as refusal:
        entry(model, torch.ones(1, 16), device="cuda", isolate=False)
    assert code_of(refusal.value.reason) == "cpu_only"
    with pytest.raises(RuntimeError):
        ensure_device_supported(model, torch.device("cuda"))
    assert not calls


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "mps:1"])
def test_an_absent_device_never_falls_back_to_the_cpu(device):
    calls = []
    result, warned = quick_benchmark(calls.append, torch.ones(1), devices=device, metrics="speed", isolate=False)
    assert result.speed[device].status == "unavailable" and all_nan(result.speed[device])
    assert (list(result.speed), len(warned), calls) == ([device], 1, [])


def test_a_meta_model_is_counted_but_not_timed():
    result, _ = quick_benchmark(mlp().to("meta"), torch.ones(1, 16))
    assert (result.size.num_params, result.compute.macs, result.speed["cpu"].status) == (340, 320, "unsupported")


def test_a_quantized_model_that_a_forward_pass_reaches_from_outside_is_gated():
    int8 = dynamic_int8(mlp())

    class Calls(nn.Module):
        def forward(self, x):
            return int8(x)

    assert not device_supported(Calls(), "cuda")


def test_int8_is_found_through_inherited_and_helper_methods():
    int8 = dynamic_int8(mlp())

    class Base(nn.Module):
        def forward(self, x):
            return self.helper(x)

        def helper(self, x):
            return x

        def never_called(self):
            return int8

    class Derived(Base):
        def helper(self, x):
            return int8(x)

    class Grandchild(Derived):
        pass

    assert [is_quantized(kind()) for kind in (Base, Derived, Grandchild)] == [False, True, True]


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_int8_in_another_method_of_a_script_module():
    class Codec(nn.Module):
        def forward(self, x):
            return x

        @torch.jit.export
        def encode(self, x):
            return torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).dequantize()

    assert not device_supported(nn.Sequential(torch.jit.script(Codec())), "cuda")
