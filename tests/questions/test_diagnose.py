import math
import time
from pathlib import Path

import pytest
import torch
from helpers import dynamic_int8, mlp, segfault
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.cli.commands import main
from benchmark_lib.model.naming import compiled_parts
from benchmark_lib.model.private.products import float8_product, integer_product
from benchmark_lib.ops.traffic import OpCost, take_census
from benchmark_lib.questions.diagnose.evidence import Evidence, Timed
from benchmark_lib.questions.diagnose.findings import findings_from
from benchmark_lib.questions.diagnose.rows import OUTSIDE
from benchmark_lib.runtimes.nodes import Node
from benchmark_lib.step.step import Step
from benchmark_lib.step.trace import Site

MIB = 2**20
BRIEF = {"steps": 1, "warmup": 0, "threads": 1}


def convnet():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten())


def language_model():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


IMAGES, IDS = torch.ones(4, 3, 48, 48), torch.ones(2, 24, dtype=torch.long)
CASES = {
    "inference": lambda: (convnet(), IMAGES, {}),
    "training": lambda: (convnet(), IMAGES, {"workload": bl.Training()}),
    "bf16": lambda: (mlp(), torch.ones(4, 16), {"precision": "bf16"}),
    "int8": lambda: (dynamic_int8(mlp(64)), torch.ones(4, 64), {}),
    "fused": lambda: (nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.ones(2, 9, 32), {}),
    "generation": lambda: (language_model(), IDS, {"workload": bl.Generation(4)}),
}


@pytest.fixture
def quiet(monkeypatch):
    """Other tests run beside these, and a diagnosis that they delay has no floor."""
    monkeypatch.setattr("benchmark_lib.sensors.contention.Contention.has_delayed", lambda self: False)
    monkeypatch.setattr("benchmark_lib.questions.diagnose.diagnosing._SLOWEST_MACHINE", 0)


@pytest.mark.parametrize("name", CASES)
def test_the_parts_add_up_to_what_benchmark_gives(name, quiet):
    model, sample, options = CASES[name]()
    found = bl.diagnose(model, sample, isolate=False, **options, **BRIEF)
    whole = bl.benchmark(model, sample, metrics=("compute", "memory"), devices="cpu", threads=1, **options)
    memory, kinds = whole.memory["cpu"], found.at_peak.groupby("kind")["mib"].sum()
    assert found.ops["macs"].sum() == whole.compute.macs and (found.ops["op"] == OUTSIDE).sum() == 1
    assert found.ops["time_ms"].sum() == pytest.approx(found.latency_ms) and 0 < found.efficiency <= 1
    assert kinds.sum() == pytest.approx(memory.peak_mib, rel=0.01) == found.peak_mib
    assert kinds["weights"] == pytest.approx(memory.weights_mib)
    assert ("cache" in kinds) == (name == "generation") and ("optimizer" in kinds) == (name == "training")
    if name == "training":
        assert kinds["optimizer"] == pytest.approx(memory.optimizer_mib) and kinds["saved for backward"] > 0
        macs = found.ops.groupby(["module", "phase"])["macs"].sum()
        assert (macs["0", "backward"], macs["3", "backward"]) == (macs["0", "forward"], 2 * macs["3", "forward"])


def test_gradients_belong_to_their_modules():
    model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, 256, bias=False))
    found = bl.diagnose(model, torch.ones(1, 512), workload=bl.Training(), **BRIEF)
    held = found.at_peak.set_index(["kind", "module"])["mib"]
    assert held["gradients"].to_dict() == held["weights"].to_dict() == {"0": 1, "1": 0.5}


def test_a_wait_is_outside_any_op_and_the_ceilings_are_measured_once(quiet):
    first, second = (bl.diagnose(lambda: time.sleep(0.02), (), isolate=False, **BRIEF) for _ in range(2))
    assert first.ceilings == second.ceilings and first.ceilings.gflops > 0 and first.ceilings.gb_per_s > 0
    assert (
        first.bound == "overhead" and code_of(first.findings[0]) == "time_outside_ops" and "100%" in first.findings[0]
    )
    assert first.plot()._repr_png_() and first.plot("memory")._repr_png_()


def test_an_op_without_a_formula_makes_the_floor_a_bound(quiet):
    @torch.library.custom_op("diagnose_test::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.05)
        return x.clone()

    found = bl.diagnose(lambda x: slow(x.relu()), torch.ones(8), isolate=False, **BRIEF | {"steps": 3, "warmup": 1})
    assert (found.bound, found.lower_bounds) == ("unknown", ("floor_ms", "efficiency"))
    assert "diagnose_test::slow" in found.findings[0] and "slow_kernel" not in map(code_of, found.findings)
    assert found.plot()._repr_png_()


@pytest.mark.parametrize(("name", "product"), [("plain int8", integer_product), ("float8", float8_product)])
def test_products_in_eight_bits_have_ceilings_of_their_own(name, product, quiet):
    found = bl.diagnose(lambda x: product(x, x)(), torch.ones(32, 32), isolate=False, **BRIEF)
    rates = {dtype: gflops for dtype, _, gflops in found.ceilings.matmuls}
    assert found.ops["macs"].sum() == 32**3 and found.ceilings.gflops == rates[name]


def timed(name, time_ms, floor_ms, bound, phase="forward", **figures):
    return Timed(OpCost(Site(f"aten::{name}", "block", phase), **figures), time_ms, floor_ms, bound)


@pytest.mark.parametrize(
    ("op", "evidence", "code", "names"),
    [
        (timed("clone", 50, 30, "memory"), {}, "copies", ["50%", "aten::clone"]),
        (timed("mv", 50, 40, "memory", macs=1), {}, "thin_products", ["aten::mv"]),
        (timed("add", 50, 40, "memory"), {}, "unfused_ops", ["aten::add"]),
        (timed("sqrt", 50, 40, "memory", "optimizer"), {}, "unfused_optimizer", ["fused=True"]),
        (timed("max_pool2d", 50, 5, "memory"), {}, "slow_kernel", ["10 times", "channels-last"]),
        (timed("add", 50, 10, "memory"), {"faults": 9000, "fault_ms": 38}, "page_faults", ["38%"]),
        (timed("nonzero", 1, 0, "overhead", waits=True), {"outside_ms": 49}, "host_waits", ["aten::nonzero"]),
        (timed("mm", 50, 50, "compute"), {"fewer_threads": (2, 0.4)}, "too_many_threads", ["threads=2"]),
    ],
)
def test_each_cause_has_its_finding(op, evidence, code, names):
    first = findings_from(Evidence([timed("mm", 50, 35, "compute"), op], 100, **evidence))[0]
    assert first.code == code and all(name in first for name in names)


@pytest.mark.parametrize("bound", ["overhead", "memory"])
@pytest.mark.parametrize("node", [None, Node(op="add")])
def test_compiling_is_advised_only_for_what_no_backend_runs(bound, node):
    (finding,) = findings_from(Evidence([timed("add", 100, 50, bound, node=node)], 100))
    assert ('backend="compile"' in finding) == (node is None)


def test_compiled_parts_are_found_wherever_they_are():
    function = torch.compile(torch.neg, backend="eager")
    in_place = mlp()
    in_place[0].compile(backend="eager")
    whole = torch.compile(mlp(), backend="eager")
    found = [compiled_parts(model) for model in (mlp(), whole, in_place, lambda x: function(x))]
    assert found == [(), ("",), ("0",), ("",)]


def test_nothing_that_the_model_does_already_is_advised():
    fused = timed("_fused_adamw_", 100, 10, "memory", "optimizer")
    channels_last = timed("max_pool2d", 100, 5, "memory", is_channels_last=True)
    quantized = timed("mv", 100, 50, "memory", macs=1, dtype="int8")
    for op, advice in ((fused, "fused=True"), (channels_last, "channels-last"), (quantized, "INT8")):
        assert advice not in " ".join(findings_from(Evidence([op], 100)))


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize(("indices", "rows"), [(torch.arange(400), 400), (torch.arange(3000) % 1000, 1000)])
def test_a_bag_moves_the_rows_that_it_adds_up(mode, indices, rows):
    census = take_census(Step.of(nn.EmbeddingBag(1000, 512, mode=mode), indices.view(2, -1)))
    assert sum(op.moved_bytes for op in census.ops) == pytest.approx(rows * 512 * 4, rel=0.05)


def test_a_diagnosis_is_saved_shown_and_given_by_the_command(tmp_path, capfd):
    saved, page = tmp_path / "diagnosis.json", tmp_path / "page.html"
    command = f"diagnose torch.nn:GELU -i 4x8 --steps 1 --threads 1 --save {saved} --html {page}"
    assert main(command.split()) == 0 and capfd.readouterr().out.strip() == repr(found := bl.load(saved))
    assert page.read_text().count("<img") == 2 and found.findings[0][:20] in found.to_markdown()
    assert "dispatch" in map(code_of, found.findings)
    stored = bl.load(Path(__file__).parents[1] / "fixtures/diagnosis.v2.json")
    assert stored.ops["macs"].sum() == 1280 and stored.at_peak["mib"].sum() == pytest.approx(stored.peak_mib)


def test_what_cannot_be_diagnosed_says_why():
    with pytest.raises(ValueError, match="'onnxruntime'"):
        bl.diagnose(mlp(), torch.ones(1, 16), backend="onnx")
    with pytest.raises(bl.BenchmarkError, match="SIGSEGV"):
        bl.diagnose(segfault, ())


@pytest.mark.parametrize("workload", [bl.Inference(), bl.Training()], ids=repr)
@pytest.mark.parametrize("kind", ["convolutions", "attention"])
def test_memory_is_predicted_on_the_meta_device(kind, workload):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
    model, sample = (convnet(), IMAGES) if kind == "convolutions" else (layer, torch.ones(256, 2, 32))
    real = bl.measure_memory(model, sample, workload=workload, threads=1)
    predicted = bl.measure_memory(model.to("meta"), sample, workload=workload)
    assert predicted.peak_mib == pytest.approx(real.peak_mib, rel=0.2) and predicted.weights_mib == real.weights_mib
    assert predicted.predicted and not real.predicted and math.isnan(predicted.process_mib)


def test_a_prediction_is_called_one_wherever_it_is_shown(tmp_path):
    result = bl.benchmark(mlp().to("meta"), torch.ones(1, 16), metrics=("size", "memory"), devices="cpu")
    result.save(tmp_path / "result.json")
    with pytest.warns(bl.BenchmarkWarning, match="size_disk_bytes of Sequential") as caught:
        result.to_github_benchmark(tmp_path / "feed.json")
    assert "memory" not in str(caught[0].message) and "disk" not in (tmp_path / "feed.json").read_text()
    loaded = bl.load(tmp_path / "result.json")
    shown = [repr(loaded), loaded.memory["cpu"]._repr_html_(), loaded.plot().axes[0].get_title()]
    assert all("(predicted)" in text for text in [*shown, (tmp_path / "feed.json").read_text()])
    assert loaded.as_dict()["memory_cpu_source"] == "prediction"


def squares(x):
    return x @ x.T


def slow_above_three(x):
    if len(x) > 3:
        time.sleep(0.11)
    return x


def runs_out(x):
    if len(x) > 5:
        raise torch.OutOfMemoryError("out of memory")
    return x


def test_the_largest_batch_is_exact_where_memory_is_not_linear():
    best = bl.largest_batch(squares, torch.ones(3, 8), {"memory_cpu_peak_mib": 1}, batch_size=3, isolate=False, **BRIEF)
    assert 4 * 508 * (508 + 8) <= MIB < 4 * 509 * (509 + 8) and best.point == {"batch_size": 508}
    assert best.speed["cpu"].batch_size == 508 and "A batch of 509 does not fit" in repr(best)


def test_the_largest_batch_without_limits_or_within_a_latency(monkeypatch):
    assert bl.largest_batch(runs_out, torch.ones(1, 8), isolate=False, **BRIEF).point["batch_size"] == 5
    limits = {"speed_cpu_p50_ms": 100}
    best = bl.largest_batch(slow_above_three, torch.ones(1), limits, isolate=False, **BRIEF)
    assert best.point["batch_size"] == 3
    monkeypatch.setattr("benchmark_lib.questions.fit.room.free_bytes", lambda: MIB)
    with pytest.raises(ValueError, match="Even a batch of 1 does not fit. The process took .* is safe"):
        bl.largest_batch(abs, torch.ones(1), isolate=False)


def test_mistakes_in_a_search_for_the_largest_batch():
    with pytest.raises(ValueError, match="memory_cpu_peak_mib"):
        bl.largest_batch(abs, torch.ones(1), {"memory_cpu_peak": 1})
    with pytest.raises(bl.BenchmarkError, match="shapes cannot be multiplied"):
        bl.largest_batch(mlp(), torch.ones(1, 3), isolate=False)
    with pytest.raises(ValueError, match="No batch meets every limit"):
        bl.largest_batch(runs_out, torch.ones(1), {"speed_cpu_samples_per_s": 1e12}, isolate=False, **BRIEF)


def test_each_batch_of_an_update_has_its_own_backward_pass_at_the_peak():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
    training = bl.Training(optimizer=torch.optim.SGD, accumulate=3)
    found = bl.diagnose(model, torch.ones(512, 64), workload=training, steps=2, warmup=0, isolate=False)
    kinds = found.at_peak.groupby("kind")["mib"].sum()
    assert kinds["gradients"] == pytest.approx(kinds["weights"]) and kinds["activations"] > kinds["weights"]
