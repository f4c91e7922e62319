"""Why a candidate differs."""

import copy
import time
from collections import OrderedDict

import pytest
import torch
from helpers import dynamic_int8, segfault
from torch import nn

import benchmark_lib as bl
from benchmark_lib.questions.compare.changes import Change, where
from benchmark_lib.questions.compare.matching import matched
from benchmark_lib.questions.diagnose.breakdown import ModuleFacts
from benchmark_lib.questions.diagnose.rows import OUTSIDE

X = torch.ones(4, 16)
BRIEF = {"devices": "cpu", "isolate": False, "threads": 1, "max_time": 0.3, "explain": True}


class Waits(nn.Module):
    def __init__(self, length_s):
        super().__init__()
        self.length_s = length_s

    def forward(self, x):
        time.sleep(self.length_s)
        return x


def net(**changes):
    parts = {"stem": nn.Linear(16, 32), "wait": Waits(0.001), "head": nn.Linear(32, 8)} | changes
    return nn.Sequential(OrderedDict((name, part) for name, part in parts.items() if part is not None))


def test_a_slowdown_in_python_is_found_said_and_saved(tmp_path):
    base = net()
    slower = copy.deepcopy(base)
    slower.wait.length_s = 0.02
    found = bl.compare({"base": base, "slower": slower}, X, metrics="speed", **BRIEF)
    first = found.changes("slower").iloc[0]
    assert (first.module, first.op) == ("wait", OUTSIDE) and first.time_ms > 3 * first.base_ms
    assert "`wait`" in repr(found) and found.changes("base").empty
    found.save(tmp_path / "saved.json")
    loaded = bl.load(tmp_path / "saved.json")
    assert loaded.changes("slower").equals(found.changes("slower"))
    with pytest.raises(AssertionError, match="`wait`"):
        bl.check(loaded)


def test_identical_models_get_no_explanation():
    model = net()
    found = bl.compare(
        {"a": model, "b": copy.deepcopy(model)}, X, tolerance=5, metrics=("size", "speed", "memory"), **BRIEF
    )
    assert found.changes("b").empty and "module" in found.changes("b") and not found._report().lead


def test_renamed_added_and_removed_modules_are_shown_as_such():
    other = net(wait=None, head=None, extra=nn.Linear(32, 32), classifier=nn.Linear(32, 8))
    found = bl.compare({"base": net(), "other": other}, X, metrics=("size", "compute", "memory"), **BRIEF)
    changes = found.changes("other")
    assert (
        dict(zip(changes["module"], changes["status"], strict=True)).items()
        >= {
            "extra": "added",
            "classifier": "renamed",
            "wait": "removed",
        }.items()
    )
    assert changes.query("status == 'renamed'")["base_module"].tolist() == ["head"]
    assert (changes["macs"] - changes["base_macs"]).sum() == 4 * 32 * 32 and changes.iloc[0].module == "extra"
    assert (changes["weight_bytes"] - changes["base_weight_bytes"]).sum() == 4 * 33 * 32
    peaks_mib = [found.results[name].memory["cpu"].peak_mib for name in found.results]
    assert (changes["peak_mib"] - changes["base_peak_mib"]).sum() == pytest.approx(peaks_mib[1] - peaks_mib[0])
    assert "`extra`, which was added" in repr(found).replace("\n", " ")


def test_quantized_weights_stay_with_their_layer():
    found = bl.compare({"float": net(), "int8": dynamic_int8(net())}, X, metrics="size", **BRIEF)
    changes = found.changes("int8", by="weight_bytes")
    assert changes.iloc[0].module == "stem" and set(changes["status"]) == {""}


def test_a_candidate_that_cannot_run_costs_no_other_its_explanation():
    candidates = {"base": net(), "crashes": bl.Candidate(segfault, ()), "slower": net(wait=Waits(0.02))}
    with pytest.warns(bl.BenchmarkWarning):
        found = bl.compare(candidates, X, metrics="speed", **BRIEF | {"isolate": True})
    assert found.changes("crashes").empty and found.changes("slower").iloc[0].module == "wait"


def test_mistakes():
    found = bl.compare({"a": net(), "b": net()}, X, metrics="size", **BRIEF | {"explain": False})
    with pytest.raises(ValueError, match="explain=True"):
        found.changes("b")
    with pytest.raises(ValueError, match="'a', 'b'"):
        found.changes("c")
    with pytest.raises(ValueError, match="'time_ms', 'macs'"):
        bl.compare({"a": net(), "b": net()}, X, metrics="size", **BRIEF).changes("b", by="time")
    with pytest.raises(ValueError, match="Serving"):
        bl.compare({"a": net(), "b": net()}, X, workload=bl.Serving(10), **BRIEF)


def test_pruned_layers_keep_their_names_though_one_has_anothers_old_shape():
    before = [ModuleFacts(name, "Conv", ((width,),)) for name, width in (("a", 128), ("b", 256))]
    after = [ModuleFacts(name, "Conv", ((width,),)) for name, width in (("a", 64), ("b", 128))]
    assert matched(before, after) == {"a": "a", "b": "b"}


def test_changes_that_cancel_are_both_named_and_a_new_block_is_named_as_a_whole():
    cancelling = [Change(module="a", op="mm", base_macs=4, macs=17), Change(module="c", op="mm", base_macs=16, macs=4)]
    assert all(name in where(cancelling, "macs", 20, 21) for name in ("`a`", "`c`"))
    rest = [Change(module=f"{n}.a", op="mm", base_macs=4, macs=4) for n in range(4)]
    added = [Change(module=f"4.{name}", op="mm", macs=2) for name in "ab"]
    assert where(rest + added, "macs", 16, 20).startswith("all of that is in `4`")
    assert where(rest, "macs", 16, 20) == "its ops do not show where"


def test_a_large_module_that_slowed_with_all_the_rest_is_not_blamed():
    changes = [
        Change(module="body", op="mm", base_ms=7, time_ms=14),
        Change(module="head", op="add", base_ms=3, time_ms=6),
    ]
    assert where(changes, "time_ms", 10, 20).startswith("that is spread")
