import json

import pytest
import torch
from helpers import build_case, mlp, segfault, spin
from torch import nn
from torch.nn.utils import prune
from torch.utils.hooks import RemovableHandle

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

FEW = {"steps": 3, "warmup": 0}


def test_own_figures_add_up_to_the_models(case):
    name, model, inputs, true_macs, true_params = case
    profile = bl.profile_layers(model, inputs, isolate=False, **FEW)
    frame = profile.to_dataframe()
    assert frame["params"].sum() == frame["total_params"][0] == true_params
    assert frame["time_ms"].sum() == pytest.approx(frame["total_time_ms"][0])
    if name != "jit_optimized":
        assert frame["macs"].sum() == frame["total_macs"][0] == true_macs


def test_a_tied_head_reads_the_weight_that_it_does_not_own():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Sequential(nn.Linear(8, 100, bias=False)))
    model[1][0].weight = model[0].weight
    whole, _, block, head = bl.profile_layers(model, torch.ones(1).long(), isolate=False, **FEW).layers
    assert head.weight_bytes == 0 and head.macs_per_byte == block.macs_per_byte == 800 / (4 * (8 + 800 + 100))
    assert whole.macs_per_byte == 800 / (8 + 4 * (800 + 100))


def test_a_note_says_when_profiling_changed_the_path():
    def changed(name):
        model, inputs, *_ = build_case(name)
        return {"hooks_changed_path", "ran_eagerly"} & set(map(code_of, bl.profile_layers(model, inputs, **FEW).notes))

    assert not changed("encoder_fastpath")
    assert changed("compiled") == {"ran_eagerly"}
    assert not changed("mlp")


def test_a_fused_layer_stays_fused_and_the_times_add_up_to_the_latency():
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True))
    profile = bl.profile_layers(model, torch.ones(2, 9, 32), isolate=False, **FEW)
    frame = profile.to_dataframe().set_index("name")
    assert frame["time_ms"].sum() == pytest.approx(profile.latency_ms)
    assert frame.loc["0.linear1", "time_ms"] == 0 and frame.loc["0.linear1", "macs"] == 18 * 32 * 64
    assert "fused_layer" in map(code_of, profile.notes)


def test_each_module_has_its_bytes_sparsity_and_trainable_parameters():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU()), nn.Linear(8, 8, bias=False))
    prune.l1_unstructured(model[0][0], "weight", 0.75)
    model[1].requires_grad_(False)
    profile = bl.profile_layers(model, torch.ones(1, 8), isolate=False, **FEW)
    columns = ["weight_bytes", "sparsity", "trainable_params"]
    assert profile.to_dataframe().set_index("name").loc[["0.0", "1"], columns].values.tolist() == [
        [512, 0.75, 64],
        [256, 0, 0],
    ]
    assert profile.at_depth(0).to_dataframe()[columns].values.tolist() == [[768, 0.375, 64]]


class Slow(nn.Module):
    def forward(self, x):
        spin(0.02)
        return x


@pytest.fixture(scope="module")
def profile():
    return bl.profile_layers(nn.Sequential(mlp(), nn.Sequential(Slow())), torch.ones(2, 16), **FEW)


def test_rows(profile):
    first = profile.to_dataframe().set_index("name").loc["0.0"]
    assert (first.macs, first.params, first.output_shape, first.activation_bytes) == (512, 272, "float32[2, 16]", 128)
    assert first.macs_per_byte == 512 / (128 + 128 + 4 * 272)
    assert profile.top(1, by="macs")["name"].tolist() == ["0.0"]
    assert profile.to_dataframe().set_index("name").loc["1.0", "time_ms"] >= 0.9 * profile.latency_ms >= 18


def test_a_depth_limit_keeps_the_sums(profile):
    frame = profile.at_depth(1).to_dataframe()
    assert (frame["name"].tolist(), frame["macs"].tolist()) == (["", "0", "1"], [0, 640, 0])
    assert len(bl.profile_layers(mlp(), torch.ones(16), depth=0, **FEW).layers) == 1


def test_views(profile, tmp_path):
    assert "└ 0 (Slow)" in repr(profile) and "└ 0 (Slow)" in profile._repr_html_()
    assert "1.0 (Slow)" in [label.get_text() for label in profile.plot().axes[0].get_yticklabels()]
    profile.save_trace(tmp_path / "trace.json")
    whole, *inner = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(inner) == 6 and all(0 <= event["ts"] <= whole["dur"] - event["dur"] for event in inner)


def test_the_cost_of_watching_is_in_no_modules_time():
    model = nn.Sequential(*[nn.Sequential(*[nn.Identity() for _ in range(8)]) for _ in range(2)])
    profile = bl.profile_layers(model, torch.ones(1), isolate=False, steps=25, warmup=1)
    times_ms = profile.to_dataframe()["time_ms"]
    assert times_ms.min() >= 0 and times_ms.sum() < 2 * profile.latency_ms


@pytest.mark.parametrize("wrap", [lambda body: body, lambda body: nn.Sequential(body, nn.Tanh())])
def test_the_costliest_of_many_children_has_a_row(wrap):
    body = nn.Sequential(*[kind() for _ in range(60) for kind in (nn.ReLU, nn.Tanh)])
    body.add_module("head", nn.Linear(4, 10_000))
    shown = repr(bl.profile_layers(wrap(body), torch.ones(4), isolate=False, **FEW))
    assert "head (Linear)" in shown and len(shown.splitlines()) < 60


def test_it_runs_in_the_worker():
    with pytest.raises(bl.BenchmarkError, match="SIGSEGV") as raised:
        bl.profile_layers(segfault, ())
    assert raised.value.status == "crashed"


@pytest.mark.parametrize("isolate", [True, False])
def test_a_hook_from_another_process_is_not_replaced_by_ours(isolate, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8))
    monkeypatch.setattr(RemovableHandle, "next_id", 0)
    for _ in range(20):
        model[0].register_forward_hook(lambda module, inputs, output: output @ module.weight)
    RemovableHandle.next_id = 0  # as after `torch.load`
    profile = bl.profile_layers(model, torch.ones(1, 8), steps=3, isolate=isolate)
    assert profile.to_dataframe()["macs"].sum() == 21 * 64 and len(model[0]._forward_hooks) == 20
