"""`diagnose` inside ONNX Runtime, OpenVINO and torch.compile, and on a busy machine."""

import math
import os
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.data.recipe import InputSpec, Recipe
from benchmark_lib.extend import Backend
from benchmark_lib.ops.traffic import OpCost
from benchmark_lib.questions.diagnose.evidence import Evidence, Timed
from benchmark_lib.questions.diagnose.findings import findings_from
from benchmark_lib.questions.diagnose.rows import OUTSIDE
from benchmark_lib.runtimes.nodes import Node
from benchmark_lib.runtimes.recipes import apply_recipe
from benchmark_lib.step.trace import Site

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")

BRIEF = {"steps": 2, "warmup": 0, "threads": 1, "isolate": False}
IMAGE = torch.ones(1, 3, 32, 32)
MACS = {"stem.conv": 32 * 32 * 20 * 27, "body": 32 * 32 * 16 * 180, "head": 160}


def convnet():
    stem = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 20, 3, padding=1), norm=nn.BatchNorm2d(20), act=nn.ReLU()))
    body = nn.Conv2d(20, 16, 3, padding=1)
    parts = {
        "stem": stem,
        "body": body,
        "pool": nn.AdaptiveAvgPool2d(1),
        "flat": nn.Flatten(),
        "head": nn.Linear(16, 10),
    }
    return nn.Sequential(OrderedDict(parts)).eval()


def macs_by_module(found):
    return found.ops[found.ops["macs"] > 0].groupby("module")["macs"].sum().to_dict()


def finding(found, code):
    (text,) = [text for text in found.findings if code_of(text) == code]
    return text


@pytest.fixture(scope="module")
def foreign_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign") / "net.onnx"
    free = ({0: torch.export.Dim.AUTO},)
    torch.onnx.export(convnet(), (IMAGE.repeat(2, 1, 1, 1),), dynamic_shapes=free, dynamo=True, verbose=False).save(
        path
    )
    return path


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("is_a_file", [False, True])
def test_a_runtimes_nodes_have_their_modules_and_macs(backend, is_a_file, foreign_file, tmp_path):
    found = bl.diagnose(foreign_file if is_a_file else convnet(), IMAGE, backend=backend, **BRIEF)
    assert macs_by_module(found) == MACS
    assert set(found.ops["module"]) <= dict(convnet().named_modules()).keys()
    assert found.ops["time_ms"].sum() == pytest.approx(found.latency_ms)
    (stem,) = found.ops.query("module == 'stem.conv' and macs > 0").itertuples()
    assert "stem.norm" in stem.fused and "stem.act" in stem.fused and stem.precision == "float32"
    assert math.isnan(found.peak_mib) and "hidden_memory" in map(code_of, found.notes)
    found.save(tmp_path / "saved.json")
    found.to_html(tmp_path / "page.html")
    assert "(fused)" in repr(bl.load(tmp_path / "saved.json"))
    with pytest.raises(ValueError, match="eager"):
        found.plot("memory")


def test_layers_that_stayed_in_float_are_named(foreign_file):
    found = bl.diagnose(foreign_file, IMAGE, backend=bl.OnnxRuntime(quantize="int8"), **BRIEF)
    text = finding(found, "float_layers")
    assert "`stem.conv`" in text and "`body`" in text and "`head`" not in text
    assert found.ops.query("module == 'head' and macs > 0")["precision"].tolist() == ["int8"]


@pytest.mark.parametrize("backend", [bl.OnnxRuntime, bl.OpenVino])
def test_static_int8_keeps_the_modules(backend, foreign_file):
    samples = bl.Samples([torch.randn(1, 3, 32, 32) for _ in range(4)])
    found = bl.diagnose(foreign_file, samples, backend=backend(quantize="static_int8"), **BRIEF)
    assert macs_by_module(found) == MACS and "int8" in set(found.ops["precision"])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act = nn.Linear(8, 16), nn.Hardswish()
        self.lstm, self.gru = nn.LSTM(16, 8, bidirectional=True), nn.GRU(16, 4)

    def forward(self, x):
        x = self.gru(self.lstm(self.act(self.first(x)))[0])[0]
        return torch.einsum("tbi,tbj->bij", x, x)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_recurrent_layers_and_einsums_in_a_file_from_the_older_exporter(backend, tmp_path):
    model, x = Recurrent().eval(), torch.ones(5, 2, 8)
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no such exporter")
    torch.onnx.export(model, (x,), tmp_path / "old.onnx", dynamo=False)
    found = bl.diagnose(tmp_path / "old.onnx", x, backend=backend, **BRIEF)
    assert macs_by_module(found) == {"first": 1280, "lstm": 10 * 2 * 32 * 24, "gru": 10 * 12 * 20, "": 160}


def test_a_tuned_callable_is_diagnosed_in_a_worker_and_at_another_size():
    inputs = (InputSpec("input", "float32", [2, 3, 32, 32], [[1], [], [], []]),)
    model, batch = convnet(), torch.randn(3, 3, 32, 32)
    tuned = apply_recipe(Recipe(backend="openvino", inputs=inputs), model)
    assert not tuned.loader.compiled.inputs[0].get_partial_shape().is_dynamic
    for rows in (batch, batch[:1]):
        torch.testing.assert_close(tuned(rows), model(rows), atol=1e-4, rtol=1e-4)
    assert sum(macs_by_module(bl.diagnose(tuned, batch, **BRIEF)).values()) == 3 * sum(MACS.values())
    assert macs_by_module(bl.diagnose(tuned, IMAGE, **BRIEF | {"isolate": True})) == MACS


def test_a_file_without_names_shows_its_own_nodes(tmp_path):
    from runtimes.onnx_files import product

    found = bl.diagnose(product(tmp_path / "plain.onnx"), np.ones((4, 64), "float32"), **BRIEF)
    assert found.ops["macs"].sum() == 4 * 64 * 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(32, 48)
        self.act = nn.Tanh()
        self.second = nn.Linear(48, 32)

    def forward(self, x):
        x = self.act(self.first(x)) * 2
        if x.sum() > -1e9:  # the break
            x = self.second(x)
        return x


def line_of(comment):
    with open(__file__) as file:
        return next(number for number, line in enumerate(file, 1) if line.rstrip().endswith(f"# {comment}"))


def test_compiled_kernels_belong_to_the_block_that_runs_them():
    model = nn.Sequential(Block(), Block())
    found = bl.diagnose(model, torch.ones(8, 32), backend="compile", **BRIEF | {"isolate": True})
    assert macs_by_module(found) == {f"{block}.{layer}": 8 * 32 * 48 for block in "01" for layer in ("first", "second")}
    fused = found.ops[found.ops["fused"] != ""]
    assert set(fused["module"]) == {"0.act", "1.act"} and all(
        "tanh" in parts and "mul" in parts for parts in fused["fused"]
    )
    assert f"test_diagnose_backends.py:{line_of('the break')} in `forward`" in finding(found, "graph_breaks")
    assert not any('backend="compile"' in text for text in found.findings) and found.peak_mib > 0


class Counting(nn.Module):
    def forward(self, x, scale):  # compiled again
        return x * len(scale)


def test_a_recompilation_has_its_place_and_its_cause():
    samples = bl.Samples([(torch.ones(2), "a"), (torch.ones(2), "bb")])
    found = bl.diagnose(Counting(), samples, backend=bl.Compile(backend="eager"), **BRIEF)
    assert "test_diagnose_backends.py:" in finding(found, "recompiled")
    assert "graph_breaks" not in map(code_of, found.findings)


class Restless(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_no_kernel_is_charged_with_the_time_of_recompiling():
    found = bl.diagnose(Restless(8, 8), torch.ones(1, 8), backend=bl.Compile(backend="eager"), **BRIEF)
    assert code_of(found.findings[0]) == "recompiled" and found.lower_bounds == ()
    assert not any("compiled again" in note for note in found.notes)


def test_the_modules_around_a_compiled_part_keep_their_ops():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))
    model[1].compile(backend="eager")
    assert macs_by_module(bl.diagnose(model, torch.ones(2, 8), **BRIEF)) == {"0": 256, "1": 128}


def test_a_backend_of_the_users_own_is_seen_as_it_runs():
    class Halved(Backend):
        name = "halved"

        def prepare(self, model, samples, device):
            model[0] = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))
            return model

    found = bl.diagnose(nn.Sequential(nn.Linear(8, 8)), torch.ones(1, 8), backend=Halved(), **BRIEF)
    assert macs_by_module(found) == {"0.0": 16, "0.1": 16}


@pytest.mark.parametrize(("flag", "code"), [("converts", "conversions"), ("fell_back", "cpu_fallback")])
def test_conversions_and_fallbacks_have_findings(flag, code):
    cost = OpCost(Site("Odd", "block"), node=Node(op="Odd", **{flag: True}))
    (text,) = findings_from(Evidence([Timed(cost, 30, 29, "memory")], 100))
    assert text.code == code and "30%" in text and "`block`" in text


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes to one core")
def test_on_a_busy_machine_no_kernel_is_blamed(monkeypatch):
    monkeypatch.setattr("benchmark_lib.questions.diagnose.diagnose._CEILINGS", {})
    bl.measure_speed(int, (), steps=1)  # so that the server does not start on the one core, and stay there
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    hogs = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(2)]
    try:
        found = bl.diagnose(nn.Linear(512, 512), torch.ones(512, 512), **BRIEF | {"isolate": True})
    finally:
        os.sched_setaffinity(0, cores)
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert all(map(math.isnan, (found.ceilings.gflops, found.ceilings.gb_per_s, found.floor_ms, found.efficiency)))
    assert (found.bound, found.findings) == ("unknown", ()) and "no_floor" in map(code_of, found.notes)
    assert found.ops["macs"].sum() == 512**3 and OUTSIDE in set(found.ops["op"])
    assert "nan" not in repr(found) and found.plot()._repr_png_()
