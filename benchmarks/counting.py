"""How many models of the test zoo each counter gets exactly right, and what counting costs."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import torch
from common import header, in_new_process, row, seconds, target
from torch import nn

import benchmark_lib as bl
from benchmark_lib.profilers.compute import Compute
from benchmark_lib.sensors.host_memory import peak_resident_bytes
from benchmark_lib.step.step import Step

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))


class OneArgument(nn.Module):
    """Most peers can pass only one tensor."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call, self.training = model, call, False

    def forward(self, x):
        return self.call(self.model, x)


def for_a_peer(model, args, kwargs):
    if kwargs:
        return OneArgument(model, lambda m, x: m(features=x, mask=kwargs["mask"])), kwargs["features"]
    if isinstance(args[0], dict):
        return OneArgument(model, lambda m, x: m({**args[0], "a": x})), args[0]["a"]
    return model, args[0]


def ours(model, x):
    record = bl.measure_compute(model, x, isolate=False)
    return None if record.uncounted else record.macs


def flop_counter_mode(model, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() / 2


def fvcore(model, x):
    from fvcore.nn import FlopCountAnalysis

    return FlopCountAnalysis(model, x).total()


def ptflops(model, x):
    from ptflops import get_model_complexity_info

    options = {"as_strings": False, "print_per_layer_stat": False, "backend": "aten"}
    return get_model_complexity_info(model, (1,), input_constructor=lambda _: x, **options)[0]


def thop(model, x):
    from thop import profile

    return profile(model, (x,), verbose=False)[0]


def fasterbench(model, x):
    from fasterbench import compute_compute

    return compute_compute(model, x).macs_m * 1e6


def score() -> None:
    import zoo

    logging.disable(logging.CRITICAL)
    header("Counter", "Exact", "Within 2%", "Wrong", "Raised, or said it could not count")
    for counter in (ours, flop_counter_mode, fvcore, ptflops, thop, fasterbench):
        errors = []
        for build in zoo.CASES.values():
            model, args, kwargs, macs, _ = build()
            quiet = io.StringIO()
            with suppress(Exception), redirect_stdout(quiet), redirect_stderr(quiet), torch.no_grad():
                errors.append(abs(counter(*for_a_peer(model, args, kwargs)) / macs - 1))
        exact, close = sum(error < 1e-9 for error in errors), sum(error <= 0.02 for error in errors)
        row(counter.__name__, exact, close - exact, len(errors) - close, len(zoo.CASES) - len(errors))


def count_70b() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=80, **sizes))
    ids, times = torch.zeros(1, 2048, dtype=torch.long), []

    def count():
        times.append(seconds(lambda: bl.benchmark(llama, ids, metrics=("size", "compute"), isolate=False, strict=True)))

    peak = peak_resident_bytes(count, may_reset=False)
    print(times[0], peak / 2**30)


def cost() -> None:
    from torchvision import models

    header("Cost of counting", "Measured", "Target")
    resnet, x = models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    step = Step.of(resnet, x)
    with step.work.active():
        forward_s = seconds(step.call, 15)
        ratio = seconds(lambda: Compute().measure(step), 15) / forward_s
    row("Counting ResNet-50, in forward passes", f"{ratio:.1f}", target("3", ratio <= 3))
    bl.measure_compute(resnet, x)
    ratio = seconds(lambda: bl.measure_compute(resnet, x), 7) / forward_s
    row("The same as a whole `measure_compute` call, with its worker", f"{ratio:.1f}", target("3", ratio <= 3))

    def count_s(modules):
        chain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(modules)))
        return seconds(lambda: bl.benchmark(chain, torch.ones(4), metrics=("size", "compute")), 3)

    ratio = count_s(10_000) / count_s(1_000)
    row("Size and compute of 10,000 modules over those of 1,000", f"{ratio:.1f}x", target("about 10x", ratio < 13))
    time_s, gib = in_new_process(__file__, "70b")
    row(
        "A 70B Llama on the meta device",
        f"{time_s:.1f} s, {gib:.2f} GiB",
        target("seconds, 2 GiB", time_s < 60 and gib < 2),
    )
    profile = bl.profile_layers(models.resnet18(), x)
    ratio = profile.to_dataframe()["time_ms"].sum() / profile.latency_ms
    row("ResNet-18's layer times over its latency", f"{ratio:.1%}", target("85% to 115%", abs(ratio - 1) <= 0.15))


if __name__ == "__main__":
    count_70b() if sys.argv[1:] == ["70b"] else (cost(), score())
