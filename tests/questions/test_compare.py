import copy
import itertools
import math
import os
import time

import pytest
import torch
from helpers import all_nan, dynamic_int8, mlp, segfault, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.extend import Backend

X = torch.linspace(-1, 1, 64).view(4, 16)


def compare(candidates, sample=X, **options):
    return with_warnings(bl.compare, candidates, sample, **{"devices": "cpu", "max_time": 0.1, **options})


@pytest.fixture(scope="module")
def mixed():
    model = mlp()
    candidates = {
        "float": model,
        "crashes": segfault,
        "int8": dynamic_int8(model),
        "graph": bl.Candidate(model, backend="cuda_graph"),
        "sleeps": lambda x: time.sleep(0.02) or model(x),
        "wrong": lambda x: -model(x),
    }
    return compare(candidates, score=lambda model: (model(X).argmax(1) == mlp()(X).argmax(1)).float().mean())


def test_a_candidate_that_cannot_run_costs_only_its_own_row(mixed):
    comparison, warned = mixed
    statuses = [result.speed["cpu"].status for result in comparison.results.values()]
    assert statuses == ["ok", "crashed", "ok", "unsupported", "ok", "ok"] and len(warned) == 2
    for name in ("crashes", "graph"):
        speedup = comparison.speedup(name, "cpu")
        assert math.isnan(speedup.value) and speedup.verdict == "inconclusive" and not comparison.agreement[name].agrees
    assert comparison.speedup("sleeps").value < 1 and comparison.speedup("float").value == 1
    assert all(record.status == "ok" for *_, record in comparison.results["int8"].records())


def test_agreement_and_score(mixed):
    comparison, _ = mixed
    same, int8, wrong = (comparison.agreement[name] for name in ("sleeps", "int8", "wrong"))
    assert (same.agrees, same.max_abs_error, same.cosine, same.argmax_match) == (True, 0, 1, 1)
    assert int8.agrees and 0 < int8.relative_error < 0.05
    assert (wrong.agrees, wrong.relative_error, wrong.cosine, wrong.argmax_match) == (False, 2, pytest.approx(-1), 0)
    scores = comparison.to_dataframe().set_index("name")["score"]
    assert (scores["float"], scores["wrong"]) == (1, 0) and math.isnan(scores["crashes"])


def test_nan_is_never_ranked_or_shown_as_a_gain(mixed):
    comparison, _ = mixed
    assert comparison.results["crashes"].size.weight_bytes == 0
    front = comparison.pareto("speed_cpu_p50_ms", "size_weight_bytes")
    assert "int8" in front and not {"crashes", "graph"} & set(front)
    assert comparison.pareto(["size_weight_bytes", "relative_error"]) == ["float", "int8", "graph"][:2] + ["sleeps"]
    assert comparison.fastest() in ("float", "int8")
    assert "crashed ×" not in repr(comparison) and "DIFFER" in repr(comparison)
    for kind in ("speedup", "pareto", "radar"):
        assert comparison.plot(kind)._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="speed_cpu_p50_ms"):
        comparison.pareto("speed_cpu_p50", "score")


def test_candidates_take_turns_in_one_worker_in_random_order(tmp_path):
    def logs(name):
        def call():
            with open(tmp_path / str(os.getpid()), "a") as file:
                file.write(name)

        return call

    # With one thread no turn has to wait for torch's others, which would add untimed calls to wake the core.
    effort = {"metrics": "speed", "steps": 40, "warmup": 0}
    comparison, _ = compare({name: logs(name) for name in "abc"}, (), threads=1, **effort)
    (shared,) = (text for path in tmp_path.iterdir() if len(set(text := path.read_text())) == 3)
    turns = [name for name, _ in itertools.groupby(shared[3:])]
    assert len(turns) > 80 and len(set(zip(turns, turns[1:], turns[2:], strict=False))) > 6
    assert all(2 * 40 < shared.count(name) <= 3 * 40 for name in "abc")
    assert [result.speed["cpu"].calls for result in comparison.results.values()] == [40] * 3


def test_candidates_that_do_not_fit_together_are_timed_in_turn():
    def takes_the_memory(name):
        def call(x):
            if os.environ.setdefault("HOLDER", name) != name:
                raise MemoryError
            time.sleep(0.02 if name == "slow" else 0)

        return call

    comparison, warned = compare({name: takes_the_memory(name) for name in ("slow", "fast")}, metrics="speed")
    assert not warned and code_of(comparison.notes[0]) == "timed_apart" and "memory" in comparison.notes[0]
    assert comparison.speedup("fast").value > 1


def test_without_a_baseline_there_is_no_speed_up():
    comparison, _ = compare({"bad": segfault, "a": mlp(), "b": mlp()}, metrics="speed")
    assert math.isnan(comparison.speedup("b").value) and comparison.results["b"].speed["cpu"].p50_ms > 0
    assert comparison.fastest() is None and list(map(code_of, comparison.notes)) == ["baseline_not_timed"]


@pytest.mark.parametrize("isolate", [True, False])
def test_a_candidate_has_its_own_sample_and_options(isolate):
    def needs_threads(count):
        return lambda x: x if torch.get_num_threads() == count else 1 / 0

    model = mlp()
    candidates = {
        "float": model,
        "double": bl.Candidate(copy.deepcopy(model).double(), X.double()),
        "one": bl.Candidate(needs_threads(1), threads=1),
        "three": bl.Candidate(needs_threads(3), threads=3, devices="cpu"),
    }
    comparison, warned = compare(candidates, metrics="speed", isolate=isolate, rtol=0, atol=1e-5)
    assert not warned and not comparison.notes and comparison.agreement["double"].agrees and model.training
    assert "shape" in comparison.agreement["one"].reason


@pytest.mark.parametrize(
    ("candidates", "options", "error"),
    [
        ([mlp()], {}, TypeError),
        ({}, {}, ValueError),
        ({"a": 3}, {}, TypeError),
        ({"a": mlp()}, {"tolerance": -1}, ValueError),
        ({"a": mlp()}, {"score": 0.9}, TypeError),
        ({"a": mlp()}, {"step": 3}, TypeError),
        ({"a": mlp(), "b": segfault}, {"strict": True}, bl.BenchmarkError),
    ],
)
def test_mistakes_raise(candidates, options, error):
    with pytest.raises(error):
        compare(candidates, **options)


def test_a_comparison_of_sizes_alone():
    comparison, warned = compare({"a": nn.Linear(16, 4), "b": nn.Linear(16, 2)}, metrics=("size", "compute"))
    assert not warned and "34 ×0.50" in repr(comparison) and all_nan(comparison.agreement["b"])
    with pytest.raises(ValueError):
        comparison.speedup("b")


@pytest.mark.parametrize(
    ("option", "values"), [("steps", (3, 9)), ("isolate", (False, True)), ("steady_malloc", (True, False))]
)
def test_what_cannot_differ_inside_a_race_is_named(option, values):
    candidates = {str(value): bl.Candidate(torch.abs, **{"steps": 3, option: value}) for value in values}
    found = bl.compare(candidates, torch.ones(2), metrics="speed", devices="cpu")
    assert f"`{option}`" in found.notes[0]
    assert code_of(found.notes[0]) == ("shared_effort" if option == "steps" else "timed_apart")


def test_text_is_compared_and_one_prediction_is_called_one():
    options = {"metrics": "size", "isolate": False}
    texts = bl.compare(
        {word + str(i): lambda word=word: word for i, word in enumerate(["cat", "cat", "dog"])}, **options
    )
    assert [agreement.agrees for agreement in texts.agreement.values()] == [True, True, False]
    for rows in (1, 2):
        found = bl.compare({"a": torch.abs, "b": torch.abs}, torch.ones(rows, 3), **options)
        assert [note in repr(found).replace("\n  ", " ") for note in found.agreement["b"].notes] == [True] * (rows == 1)


def test_eval_mode_reaches_past_an_exported_child():
    layer, x = torch.nn.Linear(8, 64), torch.ones(2, 8)
    exported = torch.nn.Sequential(torch.export.export(layer, (x,)).module(), torch.nn.Dropout())
    assert (
        bl.compare({"plain": layer, "exported": exported}, x, metrics="size", isolate=False)
        .agreement["exported"]
        .agrees
    )


def logging_backend(log, fault=None):
    class Logs(Backend):
        name = "logs"

        def prepare(self, model, samples, device):
            with open(log, "a") as file:
                file.write("x")
            return fault() if fault else model

    return Logs()


@pytest.mark.parametrize(("fault", "status"), [(None, "ok"), (lambda: 1 / 0, "failed"), (segfault, "crashed")])
def test_a_backend_is_prepared_once_and_its_fault_is_its_own(tmp_path, fault, status):
    backends = {"good": logging_backend(tmp_path / "good"), "other": logging_backend(tmp_path / "other", fault)}
    found, _ = compare({"eager": mlp()} | {name: bl.Candidate(mlp(), backend=b) for name, b in backends.items()})
    assert [result.speed["cpu"].status for result in found.results.values()] == ["ok", "ok", status]
    good = found.results["good"]
    assert all(record.status == "ok" for *_, record in good.records()) and found.agreement["good"].agrees
    assert good.speed["cpu"].prepare_ms > 0 and found.speedup("good").value > 0
    assert status == "crashed" or (tmp_path / "good").read_text() == (tmp_path / "other").read_text() == "x"


def test_the_default_budget_grows_with_the_cost_and_a_given_one_does_not():
    candidates = {name: lambda: time.sleep(0.02) for name in "abcdef"}
    for options, grows in ({}, True), ({"max_time": 10}, False):
        found = bl.compare(candidates, metrics="speed", devices="cpu", isolate=False, warmup=1, steps=1, **options)
        assert (found.results["a"].setup["max_time"] > 14) == grows


def test_a_long_call_is_made_only_three_times_untimed(tmp_path):
    def slow(x):
        with open(tmp_path / "calls", "a") as file:
            file.write(str(len(x)))
        time.sleep(0.55 * (len(x) == len(X)))
        return x @ x.T

    result = bl.benchmark(slow, X, devices="cpu", max_time=0.1)
    # The batch is found by three more calls, on two of its examples.
    assert (tmp_path / "calls").read_text() == "4" * (3 + result.speed["cpu"].calls) + "222"
    assert result.compute.macs == 256 and result.memory["cpu"].activations_mib * 2**20 == 64
    assert result.energy["cpu"].status == "ok"


def chosen_by(score, large, small):
    found = bl.compare({"large": large, "small": small}, X, score=score, metrics="size", devices="cpu", isolate=False)
    return found.choose(by="size_weight_bytes", max_drop=100).name


def test_no_score_lets_outputs_of_nan_qualify():
    small = torch.nn.Linear(16, 4, bias=False)
    torch.nn.init.constant_(small.weight, math.nan)
    assert chosen_by(lambda model: model(X).shape[0], torch.nn.Linear(16, 4), small) == "large"


def test_a_score_is_evidence_only_if_it_uses_its_argument():
    small = torch.nn.Sequential(torch.nn.Linear(16, 4))
    large = torch.nn.Sequential(small[0], torch.nn.Linear(4, 4))
    for score in (lambda _: large(X).mean(), lambda model: model.eval().training + large(X).mean()):
        assert chosen_by(score, large, small) == "large"
    for score in (lambda model: model[0](X).mean(), lambda model: model[0].weight.mean()):
        assert chosen_by(score, large, small) == "small"
    assert chosen_by(lambda model: model(X).mean(), large, lambda x: small(x)) == "small"
    assert chosen_by(lambda _: large(X).mean(), large, lambda x: small(x)) == "large"
