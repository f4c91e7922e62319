"""A recipe is data: what `apply` makes of it, what its code does, and what an old or an edited one does."""

import copy
import json
import os
import pickle
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from tunable import Net, fragile, net_sample

import benchmark_lib as bl
from benchmark_lib.data.recipe import Recipe
from benchmark_lib.devices.device import CPU
from benchmark_lib.devices.settings import read_settings
from benchmark_lib.engine.session import Session
from benchmark_lib.engine.subject import Subject
from benchmark_lib.options import Options, Setup
from benchmark_lib.questions.tune.sensitivity import StudyInt8
from benchmark_lib.questions.tune.techniques import TECHNIQUES
from benchmark_lib.questions.tune.variant import Case, Variant
from benchmark_lib.runtimes.recipes import apply_recipe, recipe_code
from benchmark_lib.runtimes.workshop import Workshop

FIXTURES = Path(__file__).parents[1] / "fixtures"
BY_NAME = {technique.name: technique for technique in TECHNIQUES}
CODE_V2 = json.loads((FIXTURES / "tuned_code.v2.json").read_text())


def recipe_for(name, case, float_layers=()):
    obstacle = BY_NAME[name].obstacle(case)
    if "Install" in obstacle or "does not have it" in obstacle:
        pytest.skip(obstacle)
    recipe = Variant((BY_NAME[name],), float_layers).recipe(case)
    if not BY_NAME[name].calibrates:
        return recipe
    subject = Subject.of(copy.deepcopy(case.model), bl.Samples(case.samples), Options())
    with tempfile.TemporaryDirectory() as folder:
        study = StudyInt8(recipe, Workshop(folder)).run([Session(subject, CPU)])
    return replace(recipe, calibration=study.calibration)


def net_case(**setup):
    torch.manual_seed(0)
    return Case(Net(), [net_sample(1, length) for length in (3, 5) * 16], setup=Setup(**setup))


def assert_computes(tuned, model, sample, tolerance):
    expected = model(*sample.args, **sample.kwargs)
    found = tuned(*sample.args, **sample.kwargs)
    assert found.keys() == expected.keys() and not found["logits"].requires_grad
    assert (found["logits"] - expected["logits"]).abs().max() < tolerance


@pytest.mark.parametrize("name", BY_NAME)
def test_each_technique_applies_and_leaves_no_trace(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = net_case()
    if "TensorRT" in name or "no bf16" in BY_NAME[name].obstacle(case):
        pytest.skip("it needs other hardware")
    recipe = recipe_for(name, case)
    state = copy.deepcopy(case.model.state_dict())
    telemetry = {key for key in os.environ if "TELEMETRY" in key}
    settings = read_settings()

    tuned = apply_recipe(recipe, case.model)
    tolerance = 0.05 if BY_NAME[name].rounds_to else 1e-4
    assert_computes(tuned, case.model, case.samples[0], tolerance)
    if recipe.backend != "compile":
        assert_computes(tuned, case.model, net_sample(3, 7), tolerance)
    if recipe.inputs:  # a worker loads the runtime's files again
        assert bl.measure_speed(tuned, case.samples[0], steps=1, warmup=0).calls == 1
        with pytest.raises(ValueError, match="`image`"):
            tuned(torch.rand(1, 2, 5, 5), **case.samples[0].kwargs)

    assert read_settings() == settings and not os.listdir() and case.model.training
    assert all(torch.equal(old, case.model.state_dict()[key]) for key, old in state.items())
    assert {key for key in os.environ if "TELEMETRY" in key} == telemetry


@pytest.mark.parametrize("name", BY_NAME)
def test_the_code_of_each_technique_defines_all_that_it_uses_and_needs_no_part_of_us(name, tmp_path):
    ruff = pytest.importorskip("ruff.__main__").find_ruff_bin()
    code = recipe_code(recipe_for(name, net_case(threads=1)))
    lint = [ruff, "check", "--isolated", "--select", "F821,F811", "--config", "builtins=['model']", "-"]
    assert subprocess.run(lint, input=code, text=True, capture_output=True).returncode == 0
    assert "benchmark_lib" not in code and "from ." not in code


def test_the_code_runs_in_a_program_that_lacks_this_library(run_script):
    case = Case(nn.Sequential(nn.Linear(8, 8)), [bl.Inputs(torch.ones(1, 8))])
    codes = [recipe_code(recipe_for(name, case)) for name in ("bf16", "ONNX Runtime int8", "OpenVINO")]
    run_script(f"""
        import sys, torch
        sys.modules["benchmark_lib"] = None
        original = torch.nn.Sequential(torch.nn.Linear(8, 8))
        x = torch.rand(5, 8)
        for code in {codes!r}:
            model = original
            exec(code)
            assert model is not original and (model(x) - original(x)).abs().max() < 0.05
    """)


@pytest.mark.parametrize(
    "name", [name for name, one in BY_NAME.items() if one.rounds_to == "int8" and not one.calibrates]
)
def test_each_dynamic_int8_technique_can_leave_a_layer_in_float(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model: model)
    model, x = fragile(32, features=32)  # some releases of torchao pass over narrower layers
    case = Case(model, [bl.Inputs(x)])
    whole, mixed = (apply_recipe(recipe_for(name, case, kept), model)(x) - model(x) for kept in ((), ("0",)))
    assert 0 < mixed.norm() < whole.norm() / 10


@pytest.mark.parametrize("threads", [None, 3])
def test_a_runtime_gets_a_count_of_threads_only_when_asked(threads):
    case = Case(nn.Sequential(nn.Linear(2, 2)), [bl.Inputs(torch.ones(1, 2))], setup=Setup(threads=threads))
    tuned = apply_recipe(recipe_for("ONNX Runtime", case), case.model)
    assert tuned.loader.session.get_session_options().intra_op_num_threads == (threads or 0)


class Talker(nn.Linear):
    def forward(self, fails=False):
        assert not fails
        return torch.get_num_threads()

    def generate(self):
        return self()


def test_a_count_of_threads_holds_during_a_call_and_leaves_a_module_its_methods():
    usual = torch.get_num_threads()
    tuned = apply_recipe(Recipe(threads=usual + 1), Talker(1, 1))
    with pytest.raises(AssertionError):
        tuned(fails=True)
    function = apply_recipe(Recipe(threads=usual + 1), torch.get_num_threads)
    assert tuned.generate() == pickle.loads(pickle.dumps(tuned))() == function() == usual + 1
    assert torch.get_num_threads() == usual


class Listener(nn.Linear):
    def generate(self, clips):
        return super().forward(torch.cat(clips["all"]))


def test_half_precision_casts_what_generate_is_given_and_can_be_pickled():
    tuned = pickle.loads(pickle.dumps(apply_recipe(Recipe(conversions=("bf16",)), Listener(2, 2))))
    assert tuned.generate({"all": [torch.ones(1, 2)]}).dtype == tuned(torch.ones(2)).dtype == torch.bfloat16


def test_a_model_with_pruning_masks_can_be_copied():
    model = nn.Sequential(nn.Linear(8, 8))
    prune.l1_unstructured(model[0], "weight", amount=0.5)
    x = torch.rand(2, 8)
    assert torch.equal(apply_recipe(Recipe(), model)(x), model(x))


def saved(tmp_path, **changes):
    """The decision that version 2 saved, with other fields."""
    data = json.loads((FIXTURES / "decision.v2.json").read_text())
    old = data["decision"]["name"]
    new = changes.get("name", old)
    for candidate in data["comparison"]["candidates"]:
        name = candidate["result"]["name"]
        candidate["result"]["name"] = {old: new, new: old}.get(name, name)
    data["decision"] |= changes
    (tmp_path / "decision.json").write_text(json.dumps(data))
    return bl.load(tmp_path / "decision.json")


@pytest.mark.parametrize("name", CODE_V2)
def test_every_variant_that_version_2_could_choose_has_the_recipe_that_it_has_now(name, tmp_path):
    found = saved(tmp_path, name=name, code=CODE_V2[name]).recipe
    techniques = [BY_NAME[part] for part in name.partition(",")[0].split(" + ") if part != "original"]
    float_layers = {"1 layer in float": {"head.0"}, "2 layers in float": {"head.0", "head.1"}}
    expected = Variant(tuple(techniques)).recipe(net_case())
    assert set(found.float_layers) == float_layers.get(name.partition(", ")[2], set())
    assert (found.threads == 1) == ("fewer threads" in name)
    assert replace(found, inputs=(), float_layers=(), threads=None) == replace(expected, inputs=(), threads=None)

    def outline(spec):
        return spec.name, spec.dtype, spec.shape, [bool(seen) for seen in spec.free]

    assert list(map(outline, found.inputs)) == list(map(outline, expected.inputs))


def test_a_decision_of_version_2_applies_and_a_line_added_to_its_code_is_not_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    name = "ONNX Runtime int8, 1 layer in float"
    decision = saved(tmp_path, name=name, code=CODE_V2[name] + "\nopen('marker', 'w').close()")
    model = net_case().model
    assert_computes(decision.apply(model), model, net_sample(1, 6), 0.05)
    assert not Path("marker").exists()


def test_a_decision_of_version_3_applies():
    pytest.importorskip("onnxruntime")
    decision = bl.load(FIXTURES / "tuned.v3.json")
    model = net_case().model
    tuned = decision.apply(model)
    assert (decision.recipe.backend, tuned.loader.session.get_session_options().intra_op_num_threads) == (
        "onnxruntime",
        1,
    )
    assert_computes(tuned, model, net_sample(2, 6), 0.05)


@pytest.mark.parametrize(
    "recipe",
    [
        {"conversions": ["open('marker', 'w')"]},
        {"backend": "os.system"},
        {"backend": "onnxruntime", "options": {"keep": "marker.onnx"}},
        {"backend": "compile", "options": {"options": {"cpp.cxx": "marker"}}},
    ],
)
def test_a_recipe_that_was_edited_can_name_only_our_own_steps(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError):
        saved(tmp_path, requirements={}, recipe=recipe).apply(nn.Linear(2, 2))
    assert os.listdir() == ["decision.json"]
