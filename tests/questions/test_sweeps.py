import argparse
import collections
import enum
import functools
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import HAS_TORCHSCRIPT, mlp, segfault, with_warnings
from safetensors import safe_open
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.extend import Backend, Metric, Record, figure
from benchmark_lib.questions.sweep.identity import stable_key

FEW = {"steps": 2, "warmup": 0, "devices": "cpu"}


def test_axes_hold_anything_and_results_keep_their_order():
    caller = os.getpid()

    def build(layer, shape, dtype):
        assert os.getpid() != caller
        return bl.Candidate(layer(4, 2).to(dtype), torch.ones(shape, dtype=dtype), batch_size=7)

    grid = {"layer": [nn.Linear, nn.GRUCell], "shape": [(1, 4), (3, 4)], "dtype": [torch.float64]}
    found = bl.sweep(build, grid, metrics=("compute", "speed"), **FEW)
    frame = found.to_dataframe()
    assert frame["compute_macs"].tolist() == [8, 24, 36, 108] and set(frame["speed_cpu_batch_size"]) == {7}
    assert frame["layer"].tolist() == [nn.Linear] * 2 + [nn.GRUCell] * 2
    assert found.results[1].name == "layer=Linear, shape=(3, 4), dtype=torch.float64"
    assert found.best("compute_macs").point["shape"] == (1, 4)
    assert len(found.plot(x="shape").axes[0].lines) == 2 and "GRUCell" in repr(found)


def test_a_bad_point_is_a_row_of_nan():
    def build(kind):
        if kind == "crash while building":
            segfault()
        models = {"fine": lambda: 1, "crash": segfault, "memory": lambda: torch.empty(2**55), "not a model": 3}
        return (models[kind], ()) if kind != "wrong return" else None

    kinds = ["crash", "memory", "fine", "crash while building", "unknown", "not a model", "wrong return"]
    found, warned = with_warnings(bl.sweep, build, [{"kind": kind} for kind in kinds], metrics="speed", **FEW)
    frame = found.to_dataframe()
    assert frame["speed_cpu_status"].tolist() == ["crashed", "out_of_memory", "ok", "crashed", *["failed"] * 3]
    assert frame["speed_cpu_p50_ms"].isna().sum() == 6 and found.best().point == {"kind": "fine"}
    assert len(warned) == 5  # the two crashes are on one line, and so are one cause


def test_the_guard_holds_for_a_model_that_is_built_in_the_worker():
    found, _ = with_warnings(bl.sweep, lambda n: (nn.Linear(n, 2, device="meta"), torch.ones(n)), {"n": [4]}, **FEW)
    assert (found.results[0].compute.macs, found.results[0].speed["cpu"].status) == (8, "unsupported")


def test_a_huge_grid_is_refused_before_anything_is_built():
    with pytest.raises(ValueError):
        bl.sweep(lambda a, b: 1 / 0, {"a": range(10**12), "b": range(2)})


def linear(width, dtype=torch.float32):
    return nn.Linear(width, 1, dtype=dtype), torch.ones(width, dtype=dtype)


@pytest.fixture
def stored(tmp_path):
    """A sweep into a store, which gives the result and the widths that were really measured, and so appended."""

    def lines():
        return [line.strip() for line in run.path.read_bytes().splitlines()[1:]] if run.path.exists() else []

    def run(widths, build=linear, **options):
        before = lines()
        options = {"metrics": ("size", "speed"), "isolate": False, **FEW, **options}
        found = bl.sweep(build, {"width": widths, "dtype": [torch.float64]}, store=run.path, **options)
        assert [result.size.num_params - 1 for result in found.results] == widths
        added = [json.loads(line)["result"] for line in lines() if line not in before]
        return found, [dict(result["point"])["width"] for result in added]

    run.path = tmp_path / "store.jsonl"
    return run


def test_a_second_run_measures_only_what_is_missing(stored):
    first, _ = stored([1, 2, 3])
    second, measured = stored([4, 3, 1, 1])
    assert measured == [4, 1] and second.results[1].speed["cpu"].samples_ms == first.results[2].speed["cpu"].samples_ms
    assert second.results[1].point["dtype"] is torch.float64


@pytest.mark.parametrize(
    ("damage", "missing"),
    [
        (lambda data: data[:-40], [2]),
        (lambda data: data[:-1], []),
        (lambda data: data[:25], [1, 2]),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n", []),
    ],
    ids=["torn line", "no last newline", "torn header", "through Windows"],
)
def test_a_store_survives(stored, damage, missing):
    stored([1, 2])
    stored.path.write_bytes(damage(stored.path.read_bytes()))
    assert (stored([1, 2, 3])[1], stored([1, 2, 3])[1]) == ([*missing, 3], [])


def test_a_store_from_other_conditions_is_never_mixed_in(stored):
    def closing_over(outputs):
        return lambda width, dtype: (nn.Linear(width, outputs), torch.ones(width))

    stored([1], closing_over(1))
    before = stored.path.read_text()
    assert stored([1], closing_over(1))[1] == []
    for build, options, says in [
        (linear, {}, "build"),
        (closing_over(2), {}, "build"),
        (closing_over(1), {"precision": "bf16"}, "precision.*None.*bf16"),
        (closing_over(1), {"metrics": "size"}, "metrics"),
    ]:
        with pytest.raises(ValueError, match=says):
            stored([1], build, **options)
    assert stored.path.read_text() == before
    header, rest = before.split("\n", 1)
    (header := json.loads(header))["identity"]["the machine's cpu"] = "Z80"
    stored.path.write_text(f"{json.dumps(header)}\n{rest}")
    with pytest.raises(ValueError, match="cpu = 'Z80'"):
        stored([1], closing_over(1))


@pytest.mark.parametrize("text", ["my notes", '{"format": "other"}\n'])
def test_a_foreign_file_is_left_alone(stored, text):
    stored.path.write_text(text)
    with pytest.raises(ValueError, match=stored.path.name):
        stored([1])
    assert stored.path.read_text() == text


def test_effort_and_policy_are_no_part_of_a_store_but_more_steps_are_measured(stored):
    stored([1, 2])
    assert stored([1, 2], max_time=9, strict=True, warmup=1, steps=1)[1] == []
    found, measured = stored([1], steps=5)
    assert (measured, found.results[0].speed["cpu"].calls, stored([1, 2], steps=5)[1]) == ([1], 5, [2])


def test_damage_in_the_middle_is_named(stored):
    stored([1, 2])
    stored.path.write_text(stored.path.read_text().replace('"result"', "result", 1))
    with pytest.raises(ValueError, match=f"Line 2 .*{stored.path.name}"):
        stored([1])


def test_a_value_without_a_stable_key_is_refused_only_with_a_store(tmp_path):
    arguments = (lambda model: (model, ()), {"model": [mlp()]})
    assert bl.sweep(*arguments, metrics="size").results[0].size.num_params == 340
    with pytest.raises(ValueError, match="Sequential"):
        bl.sweep(*arguments, metrics="size", store=tmp_path / "store.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_killed_sweep_resumes_in_a_new_process(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, signal, torch, benchmark_lib
class Net(torch.nn.Linear):
    def forward(self, x): return x if x.ndim in {1, 2} else None
def build(width, layer):
    print(width, flush=True)
    if width == 3 and not os.path.exists("killed"):
        os.mkdir("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    return layer(width, 1), ()
benchmark_lib.sweep(build, {"width": [1, 2, 3, 4], "layer": [Net]}, store="store.jsonl", metrics="size", isolate=False)
""")
    runs = [
        subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True) for _ in range(2)
    ]
    assert [run.stdout.split() for run in runs] == [["1", "2", "3"], ["3", "4"]], runs[1].stderr


class Limited(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, batch, table):
        images = batch["images"]
        assert images.is_contiguous(memory_format=torch.channels_last) and len(batch["ids"]) == len(images)
        assert table.shape == (5,)
        return self.conv(images).mean((2, 3)) if len(images) < 10 else torch.empty(2**55)


def test_batch_sizes_resize_a_nested_sample_and_stop_after_running_out_of_memory(tmp_path):
    images = torch.ones(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    sample = ({"images": images, "ids": torch.arange(2)}, torch.ones(5))
    options = {"workload": bl.Training(target=torch.arange(2)), "store": tmp_path / "store.jsonl", **FEW}
    options["steps"] = 300  # enough for a p99
    found, _ = with_warnings(bl.sweep_batch_sizes, Limited(), sample, [1, 5, 16, 32, 3], **options)
    speeds = [result.speed["cpu"] for result in found.results]
    assert [speed.batch_size for speed in speeds if speed.status == "ok"] == [1, 5, 3]
    assert [speed.status for speed in speeds[2:4]] == ["out_of_memory"] * 2
    assert [code_of(speed.reason) == "not_tried" for speed in speeds[2:4]] == [False, True]
    slowest_ms = max(speed.p99_ms for speed in speeds if not math.isnan(speed.p99_ms))
    best = found.best(limits={"speed_cpu_p99_ms": slowest_ms}).speed["cpu"]
    assert best.samples_per_s == found.to_dataframe()["speed_cpu_samples_per_s"].max()


@pytest.mark.parametrize("isolate", [True, False])
def test_thread_counts_really_change_and_are_restored(isolate):
    before = torch.get_num_threads()
    found = bl.sweep_threads(
        lambda: torch.ones(torch.get_num_threads()) @ torch.ones(torch.get_num_threads()),
        (),
        [1, 5],
        metrics=("compute", "speed"),
        isolate=isolate,
        **FEW,
    )
    assert [result.compute.macs for result in found.results] == [1, 5] and torch.get_num_threads() == before


def test_a_changed_config_or_a_pruned_model_is_another_build(stored):
    config, model = argparse.Namespace(outputs=1), nn.Linear(1, 1)

    def build(width, dtype):
        return (model if config.outputs == 1 else None), torch.ones(1)

    stored([1], build)
    config.outputs = 2
    with pytest.raises(ValueError, match="build"):
        stored([1], build)
    config.outputs = 1
    assert stored([1], build)[1] == []
    model.weight.data.zero_()
    with pytest.raises(ValueError, match="build"):
        stored([1], build)


def test_a_point_that_timed_out_is_tried_again(tmp_path):
    def run(timeout):
        options = {"store": tmp_path / "store.jsonl", "metrics": "speed", "timeout": timeout, **FEW}
        return with_warnings(bl.sweep, lambda s: (time.sleep, s), {"s": [0.3]}, **options)[0].results[0].speed["cpu"]

    assert [run(timeout).status for timeout in (0.1, 60)] == ["timeout", "ok"]


class Settings:
    __slots__ = ("depth",)

    def __init__(self, depth):
        self.depth = depth


def holding(value):
    model = nn.Linear(1, 1)
    model.held = value
    return model


def cached_factory(n):
    class Net(nn.Linear):
        width = functools.cached_property(lambda self: n)

    return functools.lru_cache(lambda: Net(1, 1))


def tied(n):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[n - 1].weight
    return model


def own_dataclass(default):
    return make_dataclass("Settings", [("depth", int, default)], namespace={"__module__": __name__}, frozen=True)


VARIANTS = {
    "a field's default": own_dataclass,
    "a field's factory": lambda n: own_dataclass(field(default_factory=lambda: n)),
    "samples": lambda n: bl.Samples([torch.ones(n)]),
    "a backend's option": lambda n: bl.Compile(fullgraph=n > 1),
    "repeated layer": lambda n: nn.Sequential(*[nn.Linear(2, 2)] * n),
    "tied": tied,
    "behind a cache": cached_factory,
    "order": lambda n: holding(dict(sorted({"a": 4, "b": 8}.items(), reverse=n > 1))),
    "small buffer": lambda n: holding(torch.full((2,), float(n))),
    "enum": lambda n: enum.Enum("Size", {"WIDE": n}).WIDE,
    "deque": lambda n: collections.deque(maxlen=n),
    "traced": lambda n: torch.jit.trace(nn.Conv1d(1, 1, 1, stride=n), torch.ones(1, 1, 4)),
    "compiled": lambda n: torch.compile(holding(n), backend="eager"),
    "attribute": holding,
    "dict": lambda n: holding({"layers": [n]}),
    "namespace": lambda n: holding(argparse.Namespace(head={"outputs": n})),
    "slots": lambda n: holding(Settings(n)),
    "scalar tensor": lambda n: holding(torch.tensor(float(n))),
    "mask": lambda n: holding(torch.arange(1000) < n),
    "array": lambda n: holding(np.array([n, 5])),
    "class attribute": lambda n: type("Net", (nn.Linear,), {"repeats": n})(1, 1),
    "library's flag": lambda n: nn.TransformerEncoderLayer(8, 2, 8, batch_first=n > 1),
    "hook": lambda n: (model := nn.ReLU(), model.register_forward_hook(lambda *_: time.sleep(n)))[0],
    "memory format": lambda n: nn.Conv2d(2, 2, 2).to(
        memory_format=torch.channels_last if n > 1 else torch.contiguous_format
    ),
    "config": lambda n: pytest.importorskip("transformers").GPT2Config(attn_implementation=["eager", "sdpa"][n > 1]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_store_tells_builds_apart_by_whatever_they_hold(name):
    if name == "traced" and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    first, again, other = (stable_key(VARIANTS[name](n), loose=True) for n in (1, 1, 2))
    assert first == again != other


def test_a_field_that_a_later_release_adds_to_a_base_class_changes_no_key():
    def key(*added):
        ours = {"__module__": "benchmark_lib.extend"}
        own = {"__module__": __name__, "__annotations__": {"level": int}, "level": 1}
        base = dataclass(frozen=True)(type("Base", (), ours | {"__annotations__": dict(added), "extra": 0}))
        mine = dataclass(frozen=True)(type("Mine", (base,), own))
        return stable_key(mine(level=2))

    assert key() == key(("extra", int))


def test_an_unchanged_model_has_the_same_key_in_a_new_process(run_script):
    pytest.importorskip("transformers")
    source = """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel
        from benchmark_lib.questions.sweep.identity import stable_key

        layer, gpt = torch.nn.Linear(4, 4), GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2))
        for model in (gpt, torch.compile(layer), torch.export.export(layer, (torch.randn(4),)).module()):
            print(stable_key(model, loose=True))
    """
    assert run_script(source).stdout == run_script(source).stdout


def test_a_batch_sweep_is_refused_for_another_model_and_kept_for_another_timeout(tmp_path):
    def run(held, **options):
        found = bl.sweep_batch_sizes(holding(held), torch.ones(1, 1), [1], store=tmp_path / "s.jsonl", **FEW, **options)
        return found.results[0].speed["cpu"].samples_ms

    assert run(1, timeout=60) == run(1, timeout=120, progress=False)
    with pytest.raises(ValueError, match="build"):
        run(2)


def test_a_point_is_measured_again_when_its_libraries_have_changed_or_its_worker_was_lost(stored):
    stored([1, 2, 3])
    header, *lines = map(json.loads, stored.path.read_text().splitlines())
    lines[0]["result"]["environment"]["version.numpy"] = "0.1"
    lost = {"code": "workers_lost", "severity": "advice", "figure": ""}
    lines[2]["result"]["records"][1] |= {"status": "crashed", "reason": "Lost.", "note_codes": {"reason": lost}}
    stored.path.write_text("".join(json.dumps(line) + "\n" for line in (header, *lines)))
    assert stored([1, 2, 3])[1] == [1, 3]


class Negating(Backend):
    name = "negating"

    def prepare(self, model, samples, device):
        return lambda x: -model(x)


def test_wrong_outputs_keep_no_limit_in_a_sweep_or_in_a_search():
    options = {"backend": Negating(), "steps": 2, "warmup": 0, "isolate": False}
    found = bl.sweep_batch_sizes(nn.ReLU(), torch.ones(2, 256), [1], metrics="speed", devices="cpu", **options)
    assert found.results[0].speed["cpu"].matches_eager is False
    with pytest.raises(ValueError, match="speed_cpu_samples_per_s"):
        found.best()
    with pytest.raises(ValueError, match="speed_cpu"):
        bl.largest_batch(nn.ReLU(), torch.ones(2, 256), {"memory_cpu_peak_mib": 0.02}, **options)


def test_points_with_one_label_each_get_their_warning():
    grid = {"ids": [torch.tensor([99]), torch.tensor([1])]}
    _, warned = with_warnings(bl.sweep, lambda ids: (nn.Embedding(4, 2), ids), grid, metrics="speed", **FEW)
    assert len(warned) == 1 and "IndexError" in warned[0]


def test_a_very_fast_model_saves_small(tmp_path):
    found = bl.sweep(lambda n: (nn.Identity(), n), {"n": [1]}, metrics="speed", devices="cpu")
    found.save(tmp_path / "sweep.json")
    assert (tmp_path / "sweep.json").stat().st_size < 100_000 and found.results[0].speed["cpu"].calls > 4000


def width_from_a_file():
    return int(Path("width.txt").read_text())


def width_from_native_code():
    from safetensors.torch import load_file

    return len(load_file("weights.safetensors")["weight"])


def width_straight_from_native_code():
    with safe_open("weights.safetensors", "pt") as file:
        return len(file.get_tensor("weight"))


def width_of_a_checkpoint():
    from transformers import GPT2Model

    return int(GPT2Model.from_pretrained("checkpoint").ln_f.weight[0].item())


def save_a_checkpoint(width):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=4, n_embd=2, n_layer=1, n_head=1))
    model.ln_f.weight.data.fill_(width)
    model.save_pretrained("checkpoint")


def save_natively(width):
    pytest.importorskip("safetensors.torch").save_file({"weight": torch.ones(width)}, "weights.safetensors")


def fill_a_folder(width):
    Path("shards").mkdir(exist_ok=True)
    for index in range(width):
        Path("shards", str(index)).touch()


SOURCES = {
    "file": (width_from_a_file, lambda width: Path("width.txt").write_text(str(width))),
    "absolute path": (
        lambda: int(Path("width.txt").resolve().read_text()),
        lambda width: Path("width.txt").write_text(str(width)),
    ),
    "native reader": (width_from_native_code, save_natively),
    "native class": (width_straight_from_native_code, save_natively),
    "checkpoint": (width_of_a_checkpoint, save_a_checkpoint),
    "folder": (lambda: len(os.listdir("shards")), fill_a_folder),
    "file that appears": (lambda: 5 if Path("wide").exists() else 2, lambda width: width == 5 and Path("wide").touch()),
    "variable": (lambda: int(os.getenv("NET_WIDTH")), lambda width: os.environ.update(NET_WIDTH=str(width))),
}


@pytest.mark.parametrize(
    ("source", "isolate"),
    [*((name, False) for name in SOURCES), ("file", True), ("native class", True), ("variable", True)],
)
def test_a_point_is_measured_again_when_what_it_read_has_changed(source, isolate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NET_WIDTH", "0")
    read, write = SOURCES[source]

    def build(reads):
        return linear(read() if reads else 1)

    def run():
        found = bl.sweep(build, {"reads": [False, True]}, store="s.jsonl", metrics="size", isolate=isolate)
        points_measured = len(Path("s.jsonl").read_text().splitlines()) - 1
        return found.results[1].size.num_params - 1, points_measured

    write(2)
    assert run() == (2, 2)
    write(2)
    assert run() == (2, 2)
    write(5)
    assert run() == (5, 3) and len(bl.load("s.jsonl").results) == 2
    assert str(tmp_path) not in Path("s.jsonl").read_text()
    assert type(os.environ) is os._Environ and sys.gettrace() is None


def test_a_point_that_crashed_on_its_config_is_tried_again_once_that_is_mended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def model():
        return width_from_a_file() or segfault()

    statuses = []
    for width in "01":
        Path("width.txt").write_text(width)
        found, _ = with_warnings(bl.sweep, lambda n: (model, ()), {"n": [1]}, store="s.jsonl", metrics="speed", **FEW)
        statuses.append(found.results[0].speed["cpu"].status)
    assert statuses == ["crashed", "ok"]


@dataclass(frozen=True)
class Total(Record):
    value: float = figure("Total", unit="", better="lower")


class OutputTotal(Metric):
    name, record = "total", Total

    def measure(self, step):
        return Total(value=step.call().sum().item())


def test_a_metric_of_the_users_own_is_measured_again_for_other_weights(tmp_path):
    model = nn.Linear(32, 1, bias=False)
    options = {"store": tmp_path / "s.jsonl", "metrics": [OutputTotal()], "isolate": False, **FEW}
    totals = []
    for weight in (1, 1, 2):
        nn.init.constant_(model.weight, weight)
        found = bl.sweep(lambda n: (model, torch.ones(32)), {"n": [1]}, **options)
        totals.append(found.results[0].custom["total"]["cpu"].value)
    assert totals == [32, 32, 64] and len(options["store"].read_text().splitlines()) == 3


def test_a_store_keeps_its_allocator_unless_another_is_named(stored):
    stored([1], steady_malloc=True, isolate=True)
    found, measured = stored([1, 2], isolate=True)
    assert measured == [2] and [result.setup["steady_malloc"] for result in found.results] == [True, True]
    with pytest.raises(ValueError, match="steady_malloc"):
        stored([1], steady_malloc=False)


def test_recording_what_a_point_reads_breaks_no_compiled_graph(tmp_path):
    def build(n):
        model = torch.compile(lambda x: x * int(os.environ.get("SCALE", "2")), backend="eager", fullgraph=True)
        assert model(torch.ones(n)).sum() == 2 * n
        return model, torch.ones(n)

    found = bl.sweep(build, {"n": [3]}, store=tmp_path / "s.jsonl", metrics="speed", **FEW)
    assert found.results[0].speed["cpu"].status == "ok"


def test_the_audit_hook_is_silent_while_python_exits():
    code = """
import sys
from benchmark_lib.questions.sweep import accesses

class Late:
    def __del__(self, audit=sys.audit):
        audit("late")

accesses._install_audit_hook()
accesses._late = Late()
sys.kept = accesses
"""
    assert (
        "audit hook"
        not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    )
