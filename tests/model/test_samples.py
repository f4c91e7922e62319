"""Samples that are no plain tensors, and models that meet each of their shapes."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import distributed, nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.model.inputs import map_tensors
from benchmark_lib.step.step import Step, survey, typical_step

BRIEF = {"devices": "cpu", "steps": 2, "warmup": 0, "isolate": False}


@dataclass
class Request:
    text: str


OF_SIZE = {
    "text": lambda size: "a" * size,
    "late in a list": lambda size: ["a"] * 8 + ["a" * size],
    "ids": lambda size: [1] * size,
    "array": lambda size: np.ones((2, size)),
    "keyword": lambda size: {"chat": [{"role": "user", "content": "a" * size}]},
    "dataclass": lambda size: Request("a" * size),
    "late tensor": lambda size: [torch.ones(1) for _ in range(8)] + [torch.ones(size)],
}


@pytest.mark.parametrize("kind", OF_SIZE)
def test_each_size_is_a_shape_and_the_median_is_typical(kind):
    step = Step.of(print, bl.Samples([OF_SIZE[kind](size) for size in (30, 10, 900, 40, 20, 10, 900)]))
    assert typical_step(step)[0].feed.index == 0
    assert len(list(survey(step, limit_s=0))) == 5


def test_a_copy_of_a_tree_that_links_back_does_so_too():
    root = {"x": torch.ones(1), "children": []}
    root["children"].append(({"parent": root}, root["children"]))
    doubled = map_tensors(lambda x: 2 * x, root)
    child, siblings = doubled["children"][0]
    assert child["parent"] is doubled and siblings is doubled["children"] and doubled["x"] == 2
    result = bl.benchmark(lambda tree: -tree["x"], bl.Samples([(root,)] * 2), metrics="speed", **BRIEF)
    assert result.speed["cpu"].status == "ok"


def test_a_sample_that_is_too_deep_to_copy_is_refused():
    chain = []
    for _ in range(5000):
        chain = [chain]
    with pytest.raises(ValueError):
        bl.benchmark(len, chain, **BRIEF)


def test_a_compiled_function_meets_each_shape_before_it_is_timed():
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    samples = bl.Samples([torch.ones(size) for size in (2, 3, 4)])
    speed = bl.benchmark(lambda x: compiled(x), samples, metrics="speed", **BRIEF | {"steps": 3}).speed["cpu"]
    assert speed.compilations == 3 and speed.prepare_ms > 0
    assert "recompiled" not in map(code_of, speed.notes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_a_sharded_model_has_a_size_and_is_not_called():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        model = fully_shard(nn.Linear(8, 8), mesh=distributed.init_device_mesh("cpu", (4,)))
        result = bl.benchmark(model, torch.ones(8), **BRIEF)
    finally:
        distributed.destroy_process_group()
    assert (result.size.num_params, result.size.weight_bytes) == (72, 72 * 4) and not result.size.lower_bounds
    assert code_of(result.speed["cpu"].reason) == code_of(result.compute.reason) == "sharded"
