"""What the manual of each release shows: its README, its pages and its tutorials.

`fixtures/released.*.json` lists the names, arguments, attributes, columns and flags that those use. An entry may be
removed only together with a line in CHANGELOG.md. What no page shows is free to change, and is not listed.
"""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.cli.commands import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module", params=["v1", "v2"])
def manual(request):
    return json.loads((FIXTURES / f"released.{request.param}.json").read_text())


@pytest.fixture(scope="module")
def objects():
    """One of each thing that a user gets back."""
    model, x = nn.Linear(4, 2), torch.ones(2, 4)
    few = {"steps": 3, "max_time": 0.05, "isolate": False}
    result = bl.benchmark(model, x, devices="cpu", **few)
    candidates = {"a": model, "b": bl.Candidate(model, precision="bf16")}
    comparison = bl.compare(candidates, x, score=lambda model: 1, devices="cpu", **few)
    return {
        "result": result,
        "size": result.size,
        "compute": result.compute,
        "speed": result.speed["cpu"],
        "memory": result.memory["cpu"],
        "energy": result.energy["cpu"],
        "comparison": comparison,
        "speedup": comparison.speedup("b"),
        "agreement": comparison.agreement["b"],
        "score": comparison.scores["b"],
        "decision": comparison.choose(),
        "sweep": bl.sweep(lambda n: (model, x), {"n": [1]}, workload=bl.Training(), devices="cpu", **few),
        "profile": bl.profile_layers(model, x, **few),
        "diagnosis": bl.load(FIXTURES / "diagnosis.v2.json"),
        "capacity": bl.load(FIXTURES / "capacity.v2.json"),
    }


def find(name, objects=()):
    owner, _, member = name.rpartition(".")
    if owner in objects:
        return getattr(objects[owner], member)
    return getattr(import_module(f"benchmark_lib.{owner}") if owner else bl, member)


def test_each_name_is_there(manual):
    assert all(callable(find(name)) for name in manual["names"])
    assert {name for name in manual["names"] if "." not in name} <= set(bl.__all__)


def test_each_attribute_is_there(manual, objects):
    shown = [(owner, name) for owner, names in manual["attributes"].items() for name in names]
    assert [(owner, name) for owner, name in shown if not hasattr(objects[owner], name)] == []


def binds(signature, *args, **kwargs):
    try:
        return list(signature.bind(*args, **kwargs).arguments)
    except TypeError:
        return None


def test_each_call_takes_what_it_took(manual, objects):
    """`positional` has the optional arguments in their order, with null for one whose name no page shows."""
    broken = []
    for name, call in manual["calls"].items():
        signature = inspect.signature(find(name, objects))
        required = [None] * call["required"]
        needed = dict.fromkeys(call.get("required_keywords", ()))
        by_position = binds(signature, *required, *call["positional"], **needed)
        if binds(signature, *required, **needed) is None or by_position is None:
            broken.append(name)
            continue
        for shown, bound in zip(call["positional"], by_position[len(required) :], strict=False):
            if shown not in (None, bound):
                broken.append(f"{name}: the position of {shown}")
        broken += [f"{name}: {keyword}" for keyword in call["keywords"] if keyword not in signature.parameters]
    assert broken == []


def test_each_default_that_a_page_states(manual):
    for name, defaults in manual["defaults"].items():
        parameters = inspect.signature(find(name)).parameters
        assert {keyword: parameters[keyword].default for keyword in defaults} == defaults, name


def test_each_flat_key_and_column_is_there(manual, objects):
    now = {
        "result": objects["result"].as_dict(),
        "tidy": objects["result"].to_dataframe(),
        "by_shape": objects["result"].by_shape(),
        "training": objects["sweep"].to_dataframe(),
        "comparison": objects["comparison"].to_dataframe(),
        "profile": objects["profile"].to_dataframe(),
        "ops": objects["diagnosis"].ops,
        "at_peak": objects["diagnosis"].at_peak,
    }
    assert [(frame, key) for frame, keys in manual["columns"].items() for key in keys if key not in now[frame]] == []


def test_each_command_takes_its_flags(manual, capfd):
    for command, flags in manual["commands"].items():
        with pytest.raises(SystemExit) as stop:
            main([command, "--help"])
        offered = set(re.findall(r"--[\w-]+", capfd.readouterr().out))
        assert (stop.value.code, set(flags) - offered) == (0, set()), command
