"""What `decision.export` writes, what it refuses, and a tuned callable as a model to measure."""

import copy
import gc
import math
import os
import pickle
import runpy
import shutil
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.data.recipe import InputSpec, Recipe
from benchmark_lib.model.holders import with_parts
from benchmark_lib.runtimes.as_applied import made_in
from benchmark_lib.runtimes.parts import TunedPart, split_call
from benchmark_lib.runtimes.workshop import Workshop, taken_out
from benchmark_lib.shipping.folder import write_folder
from benchmark_lib.shipping.original import original_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
Pair = namedtuple("Pair", "rows size")
INPUTS = (InputSpec("x", "float32", [4, 16], [[4], []]), InputSpec("ids", "int64", [4], [[4]]))
RECIPES = {
    "onnxruntime": Recipe(backend="onnxruntime", inputs=INPUTS),
    "int8": Recipe(backend="onnxruntime", options={"quantize": "int8"}, inputs=INPUTS, threads=1),
    "openvino": Recipe(backend="openvino", inputs=INPUTS, threads=1),
}


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 8)

    def forward(self, x, unused=None, ids=None):
        y = self.head(x if x.shape[0] < 64 else -x) + ids[:, None]
        return {"y": y, "more": [None, Pair(x.shape[0], y.shape)]}


def sample(rows):
    return bl.Inputs(torch.rand(rows, 16), ids=torch.arange(rows))


@pytest.fixture(autouse=True)
def quick_page(monkeypatch):
    monkeypatch.setattr(bl.Decision, "_figures", lambda self: [])


@pytest.fixture(scope="module")
def model():
    return Nested().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    workshop = Workshop(str(tmp_path_factory.mktemp("workshop")))
    return {name: made_in(workshop, recipe, model).exported for name, recipe in RECIPES.items()}


def decided(recipe, model, file=None):
    measured = taken_out(file) if file else None
    saved = bl.load(FIXTURES / "tuned.v3.json")
    return replace(saved, recipe=recipe, measured=measured, original=original_of(model, measured))


def loaded(folder, *pipeline):
    return runpy.run_path(str(folder / "load.py"))["load"](*pipeline)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_moved_folder_needs_only_its_runtime(model, files, tmp_path, run_script):
    for name, file in files.items():
        folder = decided(RECIPES[name], model, file).export(tmp_path / "new" / name)
        written = contents(folder)
        assert contents(Path(file.path).parent).items() <= written.items()
        for place in (tmp_path, FIXTURES.parent, sys.prefix):
            assert [file for file, content in written.items() if os.fsencode(place) in content] == []
    shutil.move(tmp_path / "new", tmp_path / "moved")
    x = torch.rand(3, 16)
    run_script(f"""
        import os, runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "onnx", "ml_dtypes"]))
        from benchmark_lib import load
        assert load("moved/int8/decision.json").recipe.options == {{"quantize": "int8"}}
        sys.modules["benchmark_lib"] = None
        for name in {list(files)}:
            tuned = runpy.run_path(f"moved/{{name}}/load.py")["load"]()
            found = tuned({x.tolist()}, ids=[0, 1, 2])
            assert abs(found["y"] - {model(x, ids=torch.arange(3))["y"].tolist()}).max() < 0.05
            assert repr(found["more"]) == "[None, (3, (3, 8))]"
    """)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_the_loader_takes_any_strides_and_threads_and_enforces_the_contract(name, model, files, tmp_path):
    tuned = loaded(decided(RECIPES[name], model, files[name]).export(tmp_path))
    x = np.random.rand(16, 40).astype("float32").T[::-1]
    x.flags.writeable = False
    ids = np.arange(40)
    expected = model(torch.tensor(x.copy()), ids=torch.tensor(ids))["y"].numpy()
    counts = [*range(1, 41)] * 10
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda rows: tuned(x[:rows], None, ids[:rows])["y"], counts))
    assert all(np.allclose(y, expected[:rows], atol=1e-4) for rows, y in zip(counts, answers, strict=True))

    other_path = {"x": np.ones((64, 16), "float32"), "ids": np.arange(64)}
    changes = [{"x": x.astype("float64")}, {"ids": ids[:5]}, {"ids": None}, {"ids": [0.5] * 40}, {"mask": ids}]
    for change in (*changes, other_path):
        with pytest.raises(ValueError):
            tuned(**{"x": x, "ids": ids} | change)


OWN_MODULE = """
import torch, own_helper
class Own(torch.nn.Linear):
    def forward(self, x):
        return own_helper.twice(super().forward(x))
"""


def test_a_choice_that_is_no_file_ships_the_model_with_its_own_code(tmp_path, monkeypatch):
    (tmp_path / "own_net.py").write_text(OWN_MODULE)
    (tmp_path / "own_helper.py").write_text("def twice(x): return 2 * x")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        model = __import__("own_net").Own(4, 2)
    decision = decided(Recipe(conversions=("bf16",)), model)
    folder = copy.deepcopy(decision).export(tmp_path / "out")
    assert not any(os.fsencode(tmp_path) in content for content in contents(folder).values())
    for name in ("own_net", "own_helper", "benchmark_lib"):
        monkeypatch.setitem(sys.modules, name, None)
    found = loaded(folder)(torch.ones(4))
    monkeypatch.undo()
    assert torch.equal(found, decision.apply(model)(torch.ones(4)))

    model.bias.data += 1
    with pytest.raises(ValueError, match="weights"):
        decision.export(tmp_path / "trained on")
    assert not (tmp_path / "trained on").exists()


def test_a_loaded_decision_needs_the_model_and_a_copied_one_does_not(model, files, tmp_path):
    decision = decided(RECIPES["onnxruntime"], model, files["onnxruntime"])
    decision.save(tmp_path / "saved.json")
    with pytest.raises(ValueError, match="weights"):
        decision.export(tmp_path / "out", Nested())
    pickled = pickle.dumps(decision)
    copies = [copy.deepcopy(decision), copy.copy(decision)]
    del decision
    gc.collect()
    for one in (*copies, pickle.loads(pickled)):
        assert contents(one.export(tmp_path / "out"))["model.onnx"] == Path(files["onnxruntime"].path).read_bytes()

    saved = bl.load(tmp_path / "saved.json")
    for unfit in (saved, replace(saved, recipe=None), replace(saved, name=None)):
        with pytest.raises(ValueError):
            unfit.export(tmp_path / "again")
    x = sample(2)
    found = loaded(saved.export(tmp_path / "again", model))(*x.args, **x.kwargs)
    assert np.allclose(found["y"], model(*x.args, **x.kwargs)["y"], atol=1e-5)


@pytest.mark.parametrize("name", ["load.py", "model.onnx", "export.json"])
@pytest.mark.parametrize("how", ["own", "edited", "linked"])
def test_a_file_of_the_users_is_never_replaced(name, how, model, files, tmp_path):
    decision = decided(RECIPES["onnxruntime"], model, files["onnxruntime"])
    folder = tmp_path / "out"
    folder.mkdir()
    if how != "own":
        decision.export(folder)
    if how == "linked":
        (folder / name).rename(tmp_path / "elsewhere")
        (folder / name).symlink_to(tmp_path / "elsewhere")
    else:
        with open(folder / name, "ab") as file:
            file.write(b"# mine")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=name):
        decision.export(folder)
    assert contents(tmp_path) == before


def test_exporting_again_removes_what_is_stale_and_nothing_else(model, files, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for name in ("openvino", "onnxruntime"):
        decided(RECIPES[name], model, files[name]).export(tmp_path)
    ours = {"decision.html", "decision.json", "export.json", "load.py", "model.onnx"}
    assert set(os.listdir(tmp_path)) == ours | {"notes.txt"}


@pytest.mark.parametrize("renames", range(5))
def test_an_interrupted_export_leaves_the_earlier_one(renames, tmp_path, monkeypatch):
    write_folder(tmp_path, {"a": Path(__file__)})
    before = contents(tmp_path)
    rename = Path.rename
    calls = []

    def interrupted(source, target):
        calls.append(rename(source, target))
        if len(calls) == renames + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path, {"a": FIXTURES / "tuned.v3.json", "part/b": Path(__file__)})
    assert contents(tmp_path) == before and set(os.listdir(tmp_path)) == set(before)


@pytest.mark.parametrize("name", ["int8", "openvino"])
def test_a_tuned_callable_is_measured_as_the_file_that_it_is(name, files):
    metrics = ("size", "compute", "speed", "memory")
    options = {"steps": 2, "warmup": 0, "isolate": False, "threads": 2}
    with pytest.warns(bl.BenchmarkWarning):
        result = bl.benchmark(files[name], sample(2), metrics=metrics, devices=["cuda", "cpu"], **options)
    on_disk = sum(map(len, contents(Path(files[name].path).parent).values()))
    assert (result.size.num_params, result.size.disk_bytes) == (136, on_disk)
    assert math.isnan(result.compute.macs) and math.isnan(result.memory["cpu"].peak_mib)
    assert result.memory["cpu"].weights_mib * 2**20 == result.size.weight_bytes > 0
    assert code_of(result.speed["cuda"].reason) == "other_device"
    assert "own_threads" in map(code_of, result.speed["cpu"].notes)


class Pipeline:
    def __init__(self, model):
        self.encoder = model
        self.heads = {"a/b": nn.Linear(8, 2)}

    def __call__(self, rows):
        found = self.encoder(torch.ones(rows, 16), ids=torch.arange(rows))
        return self.heads["a/b"](found["y"]).sum().item() / found["more"][1].rows


def test_a_pipeline_ships_its_parts_and_takes_them_back(model, files, tmp_path, monkeypatch):
    pipeline = Pipeline(model)
    encoder = replace(RECIPES["int8"], call=split_call(["x"], sample(2).args, sample(2).kwargs)[0])
    head = Recipe(conversions=("bf16",), call=split_call(["input"], [torch.ones(2, 8)], {})[0])
    decision = replace(decided(Recipe(parts={"encoder": encoder}), pipeline), measured={"encoder": files["int8"]})
    with monkeypatch.context() as patch:
        folder = decision.export(tmp_path)
        patch.setitem(sys.modules, "torch", None)
        assert loaded(folder)["encoder"](x=[[1] * 16], ids=[0])["y"].shape == (1, 8)

    replace(decision, recipe=Recipe(parts={"encoder": encoder, "heads.a/b": head})).export(tmp_path)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "benchmark_lib", None)
        assert loaded(tmp_path)["heads.a/b"](input=torch.ones(8)).dtype == torch.bfloat16
        tuned = loaded(tmp_path, pipeline)
    assert [tuned(rows) for rows in (3, 70)] == pytest.approx([pipeline(3), pipeline(70)], rel=0.05, abs=0.5)
    assert (tuned.encoder.forward.calls, tuned.encoder.forward.fallbacks) == (1, 1)


def test_the_size_of_a_tuned_pipeline_has_its_files_and_the_modules_that_it_falls_back_to(model, files):
    tuned = with_parts(Pipeline(model), {"encoder": partial(TunedPart, files["onnxruntime"], call="")})
    size = bl.benchmark(tuned, (), metrics="size", isolate=False).size
    assert (size.num_params, size.bytes_by_dtype["float32"]) == (136 + 18, 4 * (2 * 136 + 18))
