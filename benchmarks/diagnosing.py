"""`diagnose` on known answers, and predicted memory beside torch's MemTracker. Name parts to run only those."""

import statistics
import sys
from functools import partial

import torch
import torchvision
import transformers
from common import header, row, seconds, target
from torch import nn

import benchmark_lib as bl

TRIALS = 20


def known_answers() -> None:
    header(f"In {TRIALS} trials", "Right", "Efficiency", "Target")
    square, halves = torch.randn(1536, 1536), torch.ones(2, 2**30 // 12)
    for name, model, sample, bound in (
        ("A large matmul", torch.mm, (square, square), "compute"),
        ("An add over 1 GiB", torch.add, tuple(halves), "memory"),
        ("A large matrix-vector product", torch.mv, (torch.ones(8192, 8192), torch.ones(8192)), "memory"),
        ("A thousand tiny ops", nn.Sequential(*[nn.Tanh()] * 1000), torch.ones(4), "overhead"),
    ):
        found = [bl.diagnose(model, sample, isolate=False, max_time=0.7) for _ in range(TRIALS)]
        right = sum(one.bound == bound and (bound != "compute" or 0.8 <= one.efficiency <= 1.1) for one in found)
        efficiencies = sorted(one.efficiency for one in found)
        row(
            f"{name}: {bound}", right, f"{efficiencies[0]:.2f} to {efficiencies[-1]:.2f}", target("20", right == TRIALS)
        )


def cost() -> None:
    from benchmark_lib.devices.device import CPU
    from benchmark_lib.questions.diagnose.ceilings import measure_ceilings

    header("Cost", "Measured", "Target")
    time_s = seconds(partial(measure_ceilings, CPU, ["float32"]), 3)
    row("Measuring the ceilings", f"{time_s:.1f} s", target("3 s", time_s < 3))
    model, x = torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)
    plain_s = seconds(partial(bl.benchmark, model, x, devices="cpu", threads=2), 3)
    ratio = seconds(partial(bl.diagnose, model, x, threads=2)) / plain_s
    row("Diagnosing ResNet-50, over benchmarking it", f"{ratio:.1f}x", target("3x", ratio <= 3))


def architectures():
    images, ids = torch.randn(4, 3, 224, 224), torch.ones(2, 256, dtype=torch.long)
    for name in "resnet18 resnet50 mobilenet_v3_large efficientnet_b0 convnext_tiny vit_b_32".split():
        yield name, partial(torchvision.models.get_model, name), images
    small = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 4, "num_attention_heads": 8}
    for kind, auto, options in (
        ("distilbert", transformers.AutoModelForSequenceClassification, {}),
        ("bert", transformers.AutoModel, small),
        ("gpt2", transformers.AutoModelForCausalLM, {"n_layer": 4}),
        ("llama", transformers.AutoModelForCausalLM, small),
    ):
        yield kind, partial(auto.from_config, transformers.AutoConfig.for_model(kind, **options)), ids


def by_mem_tracker(build, x, trains: bool) -> float:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    from benchmark_lib.workloads.training import default_loss

    with torch.device("meta"):  # some initialisers need values
        model, fakes = build().train(trains), {}
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.set_grad_enabled(trains):
        for module in model.modules():
            for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                new = fakes.setdefault(old, torch.empty(old.shape, dtype=old.dtype))
                setattr(module, name, fakes.setdefault(new, nn.Parameter(new)) if old.requires_grad else new)
        x, tracker = mode.from_tensor(x), MemTracker()
        tracker.track_external(model, optimizer := torch.optim.AdamW(model.parameters()), x)
        with tracker:
            for _ in range(1 + trains):
                tracker.reset_mod_stats()
                if trains:
                    default_loss(model(x)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                else:
                    model(x)
    return max(found["Total"] for found in tracker.get_tracker_snapshot("peak").values()) / 2**20


def predictions() -> None:
    header("Error of the predicted peak", "Measured peak", "benchmark_lib", "MemTracker")
    errors = {"benchmark_lib": [], "MemTracker": []}
    for name, build, x in architectures():
        with torch.device("meta"):
            shapes = build()
        for workload in (bl.Inference(), bl.Training()):
            real, ours = (bl.measure_memory(m, x, workload=workload).peak_mib for m in (build(), shapes))
            errors["benchmark_lib"].append(ours / real - 1)
            try:
                errors["MemTracker"].append(by_mem_tracker(build, x, workload.trains) / real - 1)
                peer = f"{errors['MemTracker'][-1]:+.1%}"
            except Exception as error:
                peer = type(error).__name__
            row(f"{name}, {workload!r}", f"{real:,.0f} MiB", f"{ours / real - 1:+.1%}", peer)
    for name, summary, limit in (("Median", statistics.median, 0.05), ("Worst", max, 0.1)):
        ours, peer = (summary(map(abs, own)) for own in errors.values())
        row(name, target(f"target {limit:.0%}", ours <= limit), f"{ours:.1%}", f"{peer:.1%}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cost", "known_answers", "predictions"]:
        globals()[part]()
