import pytest
import torch
from helpers import mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.step.trace import ModuleStack, Observer, trace

BRIEF = {"steps": 1, "warmup": 0, "threads": 1, "isolate": False}


class Sites(Observer):
    def __init__(self):
        self.seen = []

    def after_op(self, op):
        self.seen.append(op.site)


class Busy(Observer):
    def after_op(self, op):
        torch.ones(2).sin()


def test_observers_share_a_call_and_do_not_hear_each_other():
    model, x, first, last = mlp(), torch.ones(1, 16), Sites(), Sites()
    output = trace(lambda: model(x), [first, Busy(), last], modules=ModuleStack(model))
    assert torch.equal(output, model(x)) and first.seen == last.seen
    assert {site.module for site in first.seen} == {"0", "1", "2"}
    assert "aten::sin" not in {site.name for site in first.seen}


@pytest.mark.parametrize("hooks", [False, True])
def test_a_call_that_raises_leaves_the_model_as_it_was(hooks):
    model = mlp()
    if hooks:
        model[0].register_forward_hook(lambda *_: None)
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError):
        trace(lambda: model(torch.ones(3)), [Sites()], modules=ModuleStack(model))
    assert [set(vars(module)) for module in model.modules()] == before
    assert sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules()) == hooks


def test_a_checkpoint_runs_its_module_again_in_the_backward_phase():
    model, x, sites = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.ones(2, requires_grad=True), Sites()
    stack = ModuleStack(model, trains=True)
    trace(lambda: checkpoint(model, x, use_reentrant=False).sum().backward(), [sites], modules=stack)
    assert [site[1:] for site in sites.seen if site.name == "aten::tanh"] == [("0", "forward"), ("0", "backward")]


def test_a_diagnosis_counts_what_compute_counts_under_inference_mode_and_in_written_products():
    class Written(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(-1)

    conv = torch.inference_mode()(nn.Conv1d(2, 4, 3).forward)
    cases = [
        (conv, torch.ones(1, 2, 7), {}),
        (Written(8, 4, bias=False), torch.ones(5, 8), {"workload": bl.Training()}),
    ]
    for (model, x, options), macs in zip(cases, (120, 2 * 5 * 4 * 8), strict=True):
        assert bl.diagnose(model, x, **options, **BRIEF).ops["macs"].sum() == macs
        assert bl.measure_compute(model, x, isolate=False, **options).macs == macs


def test_time_outside_the_ops_is_pointed_out():
    def mostly_python(x):
        return x.neg() if sum(range(1_000_000)) else x

    notes = bl.measure_compute(mostly_python, torch.ones(2), isolate=False).notes
    assert list(map(code_of, notes)) == ["time_outside_ops"]
