"""What only a real CUDA device can show."""

import pytest
import torch
from helpers import QUICK, all_finite, build_case, mlp, quick_benchmark
from torch import nn
from torch.ao import quantization
from torch.nn.attention import SDPBackend, sdpa_kernel

import benchmark_lib as bl
from benchmark_lib.core import device_supported
from benchmark_lib.devices.device import Device
from benchmark_lib.devices.settings import changed_settings
from benchmark_lib.extend import Backend
from benchmark_lib.questions.selftest import selftest

pytestmark = pytest.mark.gpu
MIB = 2**20
X = torch.ones(2, 16)


@pytest.mark.parametrize("isolate", [True, False])
def test_all_metrics_on_both_devices_leave_the_model_where_it_was(isolate):
    for home in ("cpu", "cuda"):
        model = mlp().to(home)
        result = bl.benchmark(model, X.to(home), isolate=isolate, strict=True, **QUICK)
        assert result.devices == ["cuda", "cpu"]
        unknown = [key for key, value in result.as_dict().items() if value != value]
        assert unknown == ([] if isolate else ["speed_cuda_device_ms"])
        assert result.energy["cuda"].source == "nvml"
        assert result.environment["device.cuda"] == torch.cuda.get_device_name()
        assert {parameter.device.type for parameter in model.parameters()} == {home}


def test_the_zoo_runs_with_the_same_count_or_is_gated(case):
    name, model, inputs, macs, _ = case
    result, _ = quick_benchmark(model, inputs, devices="cuda", metrics=("compute", "speed"), isolate=False)
    if not device_supported(model, "cuda"):
        assert result.speed["cuda"].status == "unsupported"
    elif name == "jit_frozen":  # its weights are constants of the graph, and do not move
        assert result.speed["cuda"].status == "failed"
    else:
        assert (result.speed["cuda"].status, result.compute.macs) == ("ok", macs)


def test_models_that_must_not_be_gated_run_in_a_worker():
    models = pytest.importorskip("torchvision.models")
    cases = [(models.resnet18(), torch.randn(1, 3, 224, 224)), (quantization.MinMaxObserver(), X)]
    for model, sample in [*cases, build_case("qat_prepared")[:2], build_case("ao_int8_weight_only")[:2]]:
        assert all_finite(bl.measure_speed(model, sample, device="cuda", **QUICK))


@pytest.mark.parametrize("width", [20, 64])
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_each_attention_kernel_has_the_same_count(kernel, width):
    tokens = torch.ones(2, 4, 32, width, dtype=torch.half, device="cuda")
    with sdpa_kernel(kernel):
        record = bl.measure_compute(nn.functional.scaled_dot_product_attention, (tokens,) * 3, isolate=False)
    assert (record.macs, record.uncounted) == (2 * 8 * 32 * 32 * width, ())


@pytest.mark.parametrize("name", selftest.CASES)
def test_the_selftest_passes(name):
    check = selftest.run_case(name, Device.parse("cuda"))
    assert check.status == "pass", check


def test_a_model_that_fills_most_of_the_card_is_measured_in_place():
    rows = int(0.6 * torch.cuda.mem_get_info()[0]) // 4096
    model = nn.Embedding(rows, 1024, device="cuda")
    assert bl.measure_memory(model, torch.tensor([1]), isolate=False).weights_mib == rows / 256


@pytest.mark.parametrize(
    "backend",
    [bl.Compile("reduce-overhead"), bl.Compile(options={"triton.cudagraphs": True}), bl.Compile(backend="cudagraphs")],
    ids=str,
)
def test_each_way_to_a_cuda_graph_is_said_to_hide_the_peak(backend):
    assert bl.measure_memory(mlp(), X, device="cuda", backend=backend).reason.code == "hidden_memory"


def test_running_out_of_gpu_memory():
    result, _ = quick_benchmark(lambda x: x.new_empty(2**42), X, devices="cuda", metrics="speed")
    assert result.speed["cuda"].status == "out_of_memory"


def test_work_on_one_device_is_not_filed_under_the_other():
    on_cpu, _ = quick_benchmark(lambda: X @ X.T, (), devices="cuda", metrics="speed")
    on_gpu, _ = quick_benchmark(lambda x: x.cuda().sum(), X, devices="cpu", metrics="speed")
    assert on_cpu.speed["cuda"].status == on_gpu.speed["cpu"].status == "unsupported"


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize("mib", [0.25, 3, 1024])
def test_a_constructed_peak_is_exact_whatever_else_is_on_the_card(mib, isolate):
    assert selftest.peak_memory(Device.parse("cuda"), mib, isolate).error == 0


def test_a_leak_on_the_card():
    kept = []
    assert bl.measure_memory(lambda x: kept.append(x + 1), torch.ones(MIB // 4), device="cuda").growth_mib == 1


def test_a_tiny_op_is_launch_bound():
    speed = bl.measure_speed(torch.add, (X, X), device="cuda", flush_cache=True)
    assert 0 < speed.device_ms < speed.p50_ms and any(note.code == "launch_bound" for note in speed.notes)


def test_layers():
    frame = bl.profile_layers(mlp(), X, device="cuda", steps=5).to_dataframe()
    assert frame["macs"].sum() == 640 and (frame["time_ms"] > 0).all()


def test_a_cuda_graph_reads_its_inputs():
    for precision in (None, "fp16"):
        speed = bl.measure_speed(mlp(), X, device="cuda", backend="cuda_graph", precision=precision, **QUICK)
        assert speed.matches_eager is True and speed.prepare_ms > 0


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("model", [nn.Identity(), lambda x: X @ X.T], ids=["identity", "on the cpu"])
def test_an_empty_cuda_graph_is_unsupported(model):
    result, warned = quick_benchmark(model, X, devices="cuda", metrics="speed", backend="cuda_graph")
    assert result.speed["cuda"].status == "unsupported" and len(warned) == 1 and "empty" in warned[0]


def test_a_model_that_cannot_be_captured():
    with pytest.raises(bl.UnsupportedDeviceError, match="cannot be captured"):
        bl.measure_speed(lambda x: x * x.sum().item(), X, device="cuda", backend="cuda_graph")


def test_compile_and_onnxruntime():
    assert bl.measure_speed(mlp(), X, device="cuda", backend="compile", **QUICK).matches_eager
    if "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        assert bl.measure_speed(mlp(), X, device="cuda", backend="onnxruntime", **QUICK).matches_eager
    else:
        assert quick_benchmark(mlp(), X, devices="cuda", backend="onnxruntime")[0].speed["cuda"].status == "unavailable"


@pytest.mark.parametrize("name", ["qat_prepared", "lstm_bidir_2layer", "gru", "sdpa", "conv_grouped"])
def test_training_has_the_cpus_count(name):
    model, inputs, *_ = build_case(name)
    result = bl.benchmark(model, inputs, workload=bl.Training(), devices="cuda", strict=True, **QUICK)
    assert result.compute.macs == bl.measure_compute(model, inputs, workload=bl.Training()).macs
    assert result.speed["cuda"].backward_ms > 0 and result.memory["cuda"].gradients_mib > 0


def test_a_sweep_gates_an_int8_model_that_is_built_in_the_worker():
    with pytest.warns(bl.BenchmarkWarning, match="CPU-only"):
        found = bl.sweep(lambda name: build_case(name)[:2], {"name": ["int8_static_eager"]}, devices="cuda", **QUICK)
    assert found.results[0].speed["cuda"].status == "unsupported" and found.results[0].compute.macs > 0


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_cuda_graph_leaves_its_samples_alone(precision):
    data = bl.Samples(torch.randn(2, 16) for _ in range(3))
    speed = bl.measure_speed(mlp(), data, device="cuda", backend="cuda_graph", precision=precision, steps=10)
    assert speed.matches_eager is True and not any(note.code == "sample_put_back" for note in speed.notes)


def test_a_cuda_graph_is_not_captured_in_the_caller():
    with pytest.raises(bl.UnsupportedDeviceError, match="isolate"):
        bl.measure_speed(lambda x: x * x.sum().item(), X, device="cuda", backend="cuda_graph", isolate=False)
    assert torch.rand(100, device="cuda").std() > 0


def test_replicas_are_not_strangers_on_the_card():
    def strangers(replicas):
        speed = bl.measure_speed(mlp(), X, device="cuda", workload=bl.Serving(50, replicas), steps=20)
        return [note for note in speed.notes if note.code == "shared_gpu"]

    assert strangers(3) == strangers(1)


@pytest.fixture
def convolutions():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a card with TF32")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1, bias=False) for _ in range(8)))
    return model, torch.randn(32, 256, 56, 56)


def test_convolutions_are_held_against_the_tf32_ceiling(convolutions):
    found = bl.diagnose(*convolutions, device="cuda")
    rates = {dtype: gflops for dtype, _, gflops in found.ceilings.matmuls}
    arithmetic_ms = 2 * found.ops["macs"].sum() / rates["tf32"] / 1e6
    assert found.ceilings.gflops == rates["tf32"] and found.bound == "compute"
    assert found.floor_ms == pytest.approx(min(arithmetic_ms, found.latency_ms), rel=0.25)
    assert arithmetic_ms < 1.5 * found.latency_ms  # at the float32 ceiling it is several times the latency


def test_compiled_kernels_are_timed_on_the_card():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.LayerNorm(4096))
    found = bl.diagnose(model, torch.randn(4096, 4096), device="cuda", backend="compile")
    first = found.op_rows[0]
    assert (first.module, first.macs) == ("0", 4096**3) and first.time_ms > 0.5 * found.latency_ms
    assert any("gelu" in row.fused for row in found.op_rows)


def test_an_op_that_onnxruntime_leaves_to_the_cpu_is_found():
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    layer = nn.Linear(8, 8).cuda()
    found = bl.diagnose(lambda x: layer(x).det(), torch.randn(8, 8), device="cuda", backend="onnxruntime")
    assert "cpu_fallback" in [text.code for text in found.findings] and "Det" in set(found.ops["op"])
    assert "no_floor" in [note.code for note in found.notes]


class TrueFloat32(Backend):
    name = "true_float32"

    def prepare(self, model, samples, device):
        def forward(x):
            with changed_settings(**{"cudnn.conv.fp32_precision": "ieee"}):
                return model(x)

        return forward


def test_tf32_rounding_is_no_wrong_answer(convolutions):
    model, images = convolutions
    options = {"device": "cuda", "backend": TrueFloat32(), **QUICK}
    assert bl.measure_speed(model, images[:4], **options).matches_eager is True
    assert bl.measure_speed(model, images[:4], rtol=1e-5, **options).matches_eager is False


def test_many_short_kernels_behind_a_full_queue_are_not_dispatch():
    values = torch.ones(2**26)  # 0.1 ms or more for each op, which is longer than watching one takes
    found = bl.diagnose(nn.Sequential(*(nn.ReLU() for _ in range(200))), values, device="cuda")
    assert found.bound == "memory" and not any(said.startswith("Dispatch") for said in found.findings)


def test_the_logits_of_a_language_model_are_checked_without_filling_the_host():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB on the card")
    head, hidden = nn.Linear(64, 128_000), torch.randn(4, 2048, 64)  # 3.9 GiB of logits
    result = bl.benchmark(head, hidden, devices="cuda", precision="bf16", metrics=("speed", "memory"), **QUICK)
    assert result.speed["cuda"].matches_eager is True and result.memory["cuda"].process_mib < 6 * 1024
