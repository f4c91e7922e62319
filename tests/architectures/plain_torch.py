"""Checks that hold `benchmark` on a published architecture to what plain torch gives."""

import copy
import math
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from published import BATCH, build
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmark_lib import Generation, Inference, Inputs, Training, benchmark
from benchmark_lib.extend import Metric, Record, figure

NEW_TOKENS = 3
BRIEFLY = {"devices": "cpu", "threads": 1, "steps": 2, "warmup": 0, "strict": True}
aten = torch.ops.aten


def seeded(call):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return call()


def some_values(output):
    first = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)).detach().flatten()
    return tuple(first[:: math.ceil(len(first) / 64)].tolist())


@dataclass(frozen=True)
class Values(Record):
    total: float = figure("Total", unit="")
    values: tuple = ()


class Output(Metric):
    """What the step that is measured gives: its output, its loss or its tokens."""

    name, record = "output", Values

    def measure(self, step):
        values = some_values(seeded(step.call))
        return Values(total=sum(values), values=values)


# The oracle is torch's own counter. It lacks a few ops, and overcounts the backward pass of a grouped convolution.


def convolution_backward_flops(grad_shape, image_shape, weight_shape, *args, **kwargs):
    assert not args[4], "no architecture here has a transposed convolution"
    return 2 * math.prod(grad_shape) * math.prod(weight_shape[1:]) * sum(args[7][:2])


def grouped_flops(left_shape, right_shape, *args, **kwargs):
    return 2 * math.prod(left_shape) * right_shape[-1]


FORMULAS = {
    aten.convolution_backward: convolution_backward_flops,
    aten._grouped_mm: grouped_flops,
    aten.mv: lambda matrix_shape, *args, **kwargs: 2 * math.prod(matrix_shape),
}


def oracle_macs(call):
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=FORMULAS) as counter:
            seeded(call)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    return counter.get_total_flops() // 2


def parameters_of(model):
    """A weight that is computed from others, as under weight normalisation, counts in place of them."""
    stored = [parameter for key, parameter in model.named_parameters() if ".parametrizations." not in key]
    computed = [getattr(module, key) for module in model.modules() for key in getattr(module, "parametrizations", ())]
    return sum(weight.numel() for weight in stored + computed)


def assert_same_state(model, before):
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)


def assert_as_in_plain_torch(built, sample, workload, call):
    """`call` makes the same step on a copy of the model."""
    before = copy.deepcopy(built.model)
    metrics = ["size", "compute", "speed", "memory", Output()]
    result = benchmark(built.model, sample, workload=workload, metrics=metrics, **BRIEFLY)
    assert [record.status for *_, record in result.records()] == ["ok"] * len(metrics)
    assert result.size.num_params == parameters_of(before), "parameters"
    assert result.speed["cpu"].batch_size == BATCH, f"batch size {result.speed['cpu'].batch_size}"
    assert not result.compute.uncounted, result.compute.uncounted
    assert not result.memory["cpu"].lower_bounds, result.memory["cpu"].notes

    plain = partial(call, copy.deepcopy(before).train(workload.trains).requires_grad_(workload.trains))
    with torch.set_grad_enabled(workload.trains):
        values, macs = some_values(seeded(plain)), oracle_macs(plain)
    measured = list(result.custom["output"]["cpu"].values)
    assert measured == pytest.approx(values, rel=1e-3, abs=1e-5), f"output {measured[:3]}, not {values[:3]}"
    written_out = result.compute.by_op.get("aten::mul", 0)  # products that torch's counter does not see
    assert result.compute.macs - written_out == macs, f"MACs {result.compute.by_op}, not {macs}"
    assert_same_state(built.model, before)


def check_inference(name):
    built = build(name)
    sample = built.sample
    assert_as_in_plain_torch(built, sample, Inference(), lambda model: model(*sample.args, **sample.kwargs))


def labelled(built):
    return Inputs(*built.sample.args, **built.sample.kwargs, **built.labels or {})


def check_training(name):
    built = build(name)
    sample = labelled(built)
    trainable = {key for key, parameter in built.model.named_parameters() if parameter.requires_grad}

    def train(model):
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(key in trainable)
        output = model(*sample.args, **sample.kwargs)
        loss = output.loss if built.labels else torch.nn.functional.cross_entropy(output, built.target)
        loss.backward()
        return loss

    # Without learning, the loss is the same after any number of steps.
    unlearning = Training(optimizer=partial(torch.optim.SGD, lr=0), target=built.target)
    assert_as_in_plain_torch(built, sample, unlearning, train)

    before = copy.deepcopy(built.model)
    benchmark(built.model, sample, workload=Training(target=built.target), metrics="compute", isolate=False, **BRIEFLY)
    assert_same_state(built.model, before)


def check_generation(name):
    built = build(name)
    prompt = {key: value for key, value in built.sample.kwargs.items() if key != "decoder_input_ids"}

    def generate(model):
        return model.generate(**prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)[:, -NEW_TOKENS:]

    assert_as_in_plain_torch(built, Inputs(**prompt), Generation(NEW_TOKENS), generate)


def check_meta(name):
    real, on_meta = build(name), build(name, "meta")
    training = Training(optimizer=torch.optim.SGD, target=real.target)  # AdamW's many ops are slow on the meta device
    for workload, sample in ((Inference(), real.sample), (training, labelled(real))):
        options = {"workload": workload, "isolate": False, **BRIEFLY}
        counted = benchmark(real.model, sample, metrics=("size", "compute"), **options)
        predicted = benchmark(on_meta.model, sample, metrics=("size", "compute", "memory"), **options)
        assert predicted.size.num_params == counted.size.num_params, "parameters"
        assert not predicted.compute.uncounted, predicted.compute.uncounted
        assert predicted.compute.macs == counted.compute.macs, f"{predicted.compute.by_op}, not {counted.compute.by_op}"
        assert predicted.memory["cpu"].predicted
        assert predicted.memory["cpu"].peak_mib > counted.size.weight_bytes / 2**20


def checks_for(name):
    checks = {"inference": check_inference, "training": check_training, "meta": check_meta}
    return checks | {"generation": check_generation} if build(name).generates else checks
