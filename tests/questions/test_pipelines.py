"""Tuning the modules inside a pipeline."""

import functools
import math
import time
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.data.recipe import InputSpec, Recipe
from benchmark_lib.model.holders import with_parts
from benchmark_lib.model.naming import modules_by_name
from benchmark_lib.questions.tune.finding import find_parts
from benchmark_lib.questions.tune.techniques import Export, Half
from benchmark_lib.runtimes.parts import split_call, tuned_parts
from benchmark_lib.runtimes.recipes import apply_recipe
from benchmark_lib.step.step import Step

TEXTS = ["a cat", "two dogs", "the third text", "four"]


def try_only(monkeypatch, *techniques):
    monkeypatch.setattr("benchmark_lib.questions.tune.tune.TECHNIQUES", techniques)
    monkeypatch.setattr("benchmark_lib.questions.tune.trials.Trials.race_s", lambda *_, **__: 0.15)


class Net(nn.Module):
    """Slow in eager float32, whatever the machine. A fragile one is wrong in bf16."""

    def __init__(self, wait_s=0.004, is_fragile=False):
        super().__init__()
        self.table = nn.Embedding(128, 8)
        self.wait_s = wait_s
        self.is_fragile = is_fragile

    def forward(self, features, scale=1.0):
        hidden = scale * self.table(features["ids"]).mean(1)
        if hidden.dtype == torch.float32:
            time.sleep(self.wait_s)
        elif self.is_fragile:
            hidden = -hidden
        return OrderedDict(hidden=hidden)


def features_of(text):
    return {"ids": torch.tensor([list(text.encode())])}


class Retriever:
    def __init__(self, **ranker):
        torch.manual_seed(0)
        self.encoder = Net().requires_grad_(False)
        self.heads = {"ranker": Net(**ranker).requires_grad_(False)}
        self.spare = nn.Linear(2, 2)

    def encode(self, text, scale=2.0):
        return self.encoder(features_of(text), scale=scale)["hidden"].numpy()

    def rank(self, text):
        return self.heads["ranker"].forward(features=features_of(text))["hidden"].numpy()

    def __call__(self, text):
        return {"text": text.upper(), "vectors": [self.encode(text), self.rank(text)]}


def closeness_to(reference, *methods):
    expected = [(method, text, getattr(reference, method)(text)) for method in methods for text in TEXTS]
    return lambda p: 200 * [np.allclose(getattr(p, name)(text), wanted, atol=0.05) for name, text, wanted in expected]


def quick_reference():
    reference = Retriever(wait_s=0)
    reference.encoder.wait_s = 0
    return reference


@pytest.fixture(scope="module")
def exported():
    with pytest.MonkeyPatch.context() as monkeypatch:
        try_only(monkeypatch, Export(bl.OnnxRuntime))
        pipeline = Retriever(wait_s=0.001)
        pipeline.encoder.wait_s = 0.02  # so that a short race shows the gain beside other tests too
        return pipeline, bl.tune(pipeline, bl.Samples(TEXTS), parts="encoder", threads=1, isolate=False)


def test_the_tuned_pipeline_is_used_like_the_original_and_leaves_it_alone(exported):
    pipeline, decision = exported
    tuned = decision.apply(pipeline)
    assert type(tuned) is Retriever and type(tuned.encoder) is Net and tuned.encoder.wait_s == pipeline.encoder.wait_s
    np.testing.assert_allclose(tuned.encode("unseen and longer"), pipeline.encode("unseen and longer"), atol=1e-5)
    np.testing.assert_array_equal(tuned.encode("other scale", scale=3.0), pipeline.encode("other scale", scale=3.0))
    (part,) = tuned_parts(tuned)
    assert (part.calls, part.fallbacks) == (1, 1)
    assert not tuned_parts(pipeline) and pipeline.encoder.training and not tuned.encoder.training
    assert list(decision.measured) == ["encoder"]
    speed = bl.measure_speed(tuned, "a cat", steps=5)
    assert speed.status == "ok"


def test_a_layer_profile_has_the_macs_of_a_tuned_part_and_none_for_a_bare_export():
    encoder, head, x = nn.Sequential(nn.Linear(8, 16)), nn.Linear(16, 2), torch.ones(1, 8)
    inputs = (InputSpec("input", "float32", [1, 8], [[], []]),)
    call, _ = split_call(["input"], [x], {})
    part = Recipe(backend="onnxruntime", inputs=inputs, call=call)
    tuned = apply_recipe(Recipe(parts={"encoder": part}), lambda x: head(encoder(x)))
    macs = bl.profile_layers(tuned, x, steps=3, isolate=False).to_dataframe().set_index("name")["total_macs"]
    assert macs.to_dict() == {"": 160, "encoder": 128, "encoder.0": 128, "head": 32}
    (used,) = tuned_parts(tuned)
    assert used.calls and not used.fallbacks
    whole = bl.measure_compute(tuned, x, isolate=False)
    assert (whole.macs, whole.uncounted) == (160, ())

    export = apply_recipe(Recipe(backend="onnxruntime", inputs=inputs), encoder)
    beside = bl.measure_compute(lambda x: head(export(x)), x, isolate=False)
    assert (beside.macs, beside.uncounted) == (32, ("work outside torch",))

    bare = bl.profile_layers(apply_recipe(Recipe(backend="onnxruntime", inputs=inputs), encoder), x, steps=3)
    assert math.isnan(bare.layers[0].total_macs) and "nan" not in repr(bare) and bare.plot()._repr_png_()


def test_a_saved_decision_has_the_parts_and_its_code_makes_them(exported, tmp_path):
    pipeline, decision = exported
    decision.save(tmp_path / "decision.json")
    loaded = bl.load(tmp_path / "decision.json")
    assert loaded.recipe == decision.recipe and str(loaded) == str(decision)
    (gain,) = loaded.parts
    assert gain.name == "encoder" and gain.speedup > 1 and gain.tuned_share < gain.share < 1 and not gain.fallback_share
    scope = {"model": pipeline, "__name__": __name__}
    exec(decision.code, scope)
    np.testing.assert_allclose(scope["model"].encode("a text"), pipeline.encode("a text"), atol=1e-5)
    assert scope["model"].encoder.forward.calls == 1


def test_a_pipeline_that_stays_as_it_is_keeps_its_methods(monkeypatch):
    try_only(monkeypatch)
    pipeline = quick_reference()
    decision = bl.tune(pipeline, bl.Samples(TEXTS), threads=torch.get_num_threads() + 1, isolate=False)
    assert decision.name == "original" and type(decision.apply(pipeline)) is Retriever


def test_a_part_that_spoils_the_score_is_left_alone(monkeypatch):
    try_only(monkeypatch, Half("bf16"))
    pipeline = Retriever(wait_s=0.01, is_fragile=True)
    pipeline.encoder.wait_s = 0.02
    score = closeness_to(quick_reference(), "encode", "rank")
    decision = bl.tune(pipeline, bl.Samples(TEXTS), score=score, max_drop=0.05, threads=1, isolate=False)
    assert list(decision.recipe.parts) == ["encoder"]
    assert decision.apply(pipeline).encode("a cat").dtype == np.float32


def test_a_part_that_the_score_does_not_run_may_not_round(monkeypatch):
    try_only(monkeypatch, Half("bf16"))
    pipeline = Retriever(wait_s=0.03, is_fragile=True)
    pipeline.encoder.wait_s = 0.02  # so that a short race shows the gain beside other tests too
    score = closeness_to(quick_reference(), "encode")
    decision = bl.tune(pipeline, bl.Samples(TEXTS), score=score, max_drop=0.05, threads=1, isolate=False)
    assert list(decision.recipe.parts) == ["encoder"]


def test_calls_that_fall_back_are_reported(monkeypatch):
    try_only(monkeypatch, Half("bf16"))
    retriever = Retriever()
    retriever.encoder.wait_s = 0.02  # so that a short race shows the gain beside other tests too

    def encode(text):
        return retriever.encode(text, scale=3.0 if text == "four" else 2.0)

    names = ["retriever.encoder", "retriever.spare"]
    decision = bl.tune(encode, bl.Samples(TEXTS), parts=names, threads=1, isolate=False)
    assert math.isclose(decision.parts[0].fallback_share, 0.25)
    assert "part_fell_back" in map(code_of, decision.notes)
    assert "not_called" in map(code_of, decision.not_tried.values())


@pytest.mark.parametrize(
    ("parts", "error", "listed"),
    [
        (["encodr"], ValueError, "heads.ranker"),
        (["encoder", "encoder.table"], ValueError, "encoder.table"),
        ([], ValueError, "parts"),
        ([nn.ReLU()], TypeError, "parts"),
    ],
)
def test_wrong_parts_raise_before_anything_runs(parts, error, listed):
    with pytest.raises(error, match=listed):
        bl.tune(Retriever(), object(), parts=parts)


GLOBAL_NET = nn.Identity()
Pair = namedtuple("Pair", "first second")


def through_a_helper(x):
    return helper(x)


@torch.no_grad()
def helper(x):
    return GLOBAL_NET(x)


@dataclass(frozen=True, slots=True)
class Slotted:
    net: nn.Module

    def __call__(self, x):
        return self.net(x)


class Circular:
    def __init__(self, net):
        self.net = net
        self.run = self.method

    def method(self, x):
        return self.net(x)

    def __call__(self, x):
        return self.run(x)


def holders(net):
    space = SimpleNamespace(net=net)
    nested = {"nets": [Pair(None, net)]}
    forward = net.forward
    return [
        (through_a_helper, "GLOBAL_NET"),
        (lambda x: net(x), "net"),
        (lambda x, model=net: model(x), "model"),
        (lambda x: space.net(x), "space.net"),
        (lambda x: nested["nets"][0].second(x), "nested.nets.0.second"),
        (lambda x: forward(x), "forward"),
        (functools.partial(lambda model, x: model(x), net), "model"),
        (Slotted(net), "net"),
        (Circular(net), "net"),
        (Circular(net).method, "net"),
        (nn.Sequential(nn.Sequential(net)), "0.0"),
        (net, "self"),
    ]


@pytest.mark.parametrize(("pipeline", "name"), holders(nn.Identity()))
def test_every_kind_of_holder_is_named_and_rebuilt(pipeline, name):
    assert name in modules_by_name(pipeline)
    changed = with_parts(pipeline, {name: lambda forward: lambda x: forward(x) + 1})
    assert type(changed) is type(pipeline)
    assert (changed(1), pipeline(1)) == (2, 1)


def test_a_copy_has_its_own_lists_and_one_that_closes_things_is_refused():
    pipeline = Circular(nn.Identity())
    pipeline.documents = ["one"]
    with_parts(pipeline, {"net": lambda forward: forward}).documents.append("two")
    assert pipeline.documents == ["one"]
    closing = type("Closing", (Circular,), {"__del__": lambda self: None})(nn.Identity())
    with pytest.raises(ValueError, match="Closing"):
        with_parts(closing, {"net": lambda forward: forward})


def test_a_recipe_says_which_part_another_pipeline_lacks():
    call, _ = split_call(["input"], [torch.ones(1)], {})
    with pytest.raises(ValueError, match=r"heads\.ranker"):
        apply_recipe(Recipe(parts={"decoder": Recipe(call=call)}), Retriever())


class Outer(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.layers = nn.ModuleList([Net(0.001)])
        self.run = run

    def forward(self, features, *others):
        return self.run(self.layers[0](features), features)


@pytest.mark.parametrize(
    ("run", "other", "expected"),
    [
        (lambda output, features: output, lambda text: None, "outer"),
        (lambda output, features: str(output), lambda text: None, "outer.layers.0"),
        (lambda output, features: features.update(output), lambda text: None, "outer.layers.0"),
        (lambda output, features: output, lambda text: text, "outer.layers.0"),
        (lambda output, features: output, len, "outer.layers.0"),
    ],
    ids=["plain", "gives text", "edits its argument", "takes text", "takes a number that varies"],
)
def test_the_outermost_module_that_a_file_could_replace_is_found(run, other, expected):
    outer = Outer(run)
    found = find_parts(Step.of(lambda text: outer(features_of(text), other(text)), bl.Samples([*TEXTS[:3], "a b"])))
    (part,) = found.parts
    assert part.name == expected
    assert {ids.shape[1] for sample in part.inputs for ids in sample.kwargs.values()} == {3, 5, 8, 14}


def test_a_module_that_cannot_be_replaced_is_named_with_the_reason():
    class Shared:
        net = Net(0)

        def __call__(self, text):
            return self.net(features_of(text))

    found = find_parts(Step.of(Shared(), "a cat"))
    assert not found.parts and list(map(code_of, found.passed_over.values())) == ["out_of_reach"]


def test_a_module_whose_export_is_refused_gives_way_to_its_layers(monkeypatch):
    try_only(monkeypatch, Export(bl.OnnxRuntime))

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = Net()

        def forward(self, ids):
            scores = self.backbone({"ids": ids})["hidden"]
            return scores[:, :2] if scores.sum() > 0 else scores

    decision = bl.tune(Detector(), torch.ones(1, 3, dtype=torch.int64), threads=1, isolate=False)
    assert list(decision.recipe.parts) == ["backbone"]


class Tempered(nn.Sequential):
    temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.load_state_dict({name: 2 * weight for name, weight in net.state_dict().items()}),
        lambda net: setattr(net, "temperature", 0.1),
        lambda net: net.__setitem__(0, nn.Linear(4, 4)),
    ],
)
def test_a_part_that_is_changed_afterwards_follows_the_change_and_the_original_does_not(change):
    net = Tempered(nn.Linear(4, 4)).eval()
    net.temperature = 1.0
    pipeline = nn.Sequential(net).eval()
    x = torch.ones(1, 4)
    before = pipeline(x)
    call, _ = split_call(["x"], [x], {})
    tuned = apply_recipe(Recipe(parts={"0": Recipe(conversions=("bf16",), call=call)}), pipeline)
    assert not torch.equal(tuned(x), before) and tuned[0].forward.calls == 1
    change(tuned[0])
    assert torch.equal(tuned(x), Tempered.forward(tuned[0], x)) and torch.equal(pipeline(x), before)
