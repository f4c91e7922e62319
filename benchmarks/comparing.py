"""How often `compare` is right on this machine, beside timing one model after the other."""

import copy
import statistics

import torch
from common import header, row, target
from scipy import stats
from torch import nn

import benchmark_lib as bl

TRIALS = 20
X = torch.randn(32, 256)


def chain(blocks: int) -> nn.Module:
    """A model whose work is proportional to `blocks`."""
    torch.manual_seed(0)
    return nn.Sequential(*[nn.Sequential(nn.Linear(256, 256), nn.Tanh())] * blocks)


def interleaved(baseline, other) -> tuple[float, str]:
    speedup = bl.compare({"a": baseline, "b": other}, X, metrics="speed", devices="cpu").speedup("b")
    return speedup.value, speedup.verdict


def in_turn(baseline, other) -> tuple[float, str]:
    """The usual way: time each, and apply a t-test."""
    a, b = (bl.measure_speed(model, X).samples_ms for model in (baseline, other))
    ratio = statistics.median(a) / statistics.median(b)
    differs = stats.ttest_ind(a, b, equal_var=False).pvalue < 0.05
    return ratio, "same" if not differs else "faster" if ratio > 1 else "slower"


def verdicts() -> None:
    header(f"In {TRIALS} trials", "`compare`", "One after the other", "Target")
    model, methods = chain(20), (interleaved, in_turn)
    copies = [[method(model, copy.deepcopy(model)) for _ in range(TRIALS)] for method in methods]
    wrong = [sum(verdict in ("faster", "slower") for _, verdict in trials) for trials in copies]
    row("Identical copies called faster or slower", *wrong, target("at most 1", wrong[0] <= 1))
    slowed = [[method(model, chain(21)) for _ in range(TRIALS)] for method in methods]
    found = [sum(verdict == "slower" for _, verdict in trials) for trials in slowed]
    row("5% more work called slower", *found, target("at least 18", found[0] >= 18))
    errors = [[abs(ratio * 1.05 - 1) for ratio, _ in trials] for trials in slowed]
    close = [sum(error <= 0.02 for error in trials) for trials in errors]
    row("That ratio within 2% of the truth", *close, target("at least 18", close[0] >= 18))
    row("Its worst error", *(f"{max(trials):.1%}" for trials in errors), "")


def cuda_graphs() -> None:
    from torchvision.models import resnet18

    header(torch.cuda.get_device_name(), "Measured", "Target on an H100")
    model, x = resnet18(), torch.randn(1, 3, 224, 224)
    candidates = {"eager": model, "graph": bl.Candidate(model, backend="cuda_graph")}
    speedup = bl.compare(candidates, x, metrics="speed", devices="cuda", strict=True).speedup("graph").value
    row("ResNet-18 at batch 1 as a CUDA graph", f"{speedup:.1f}x", target("about 4x", speedup > 3))


if __name__ == "__main__":
    verdicts()
    if torch.cuda.is_available():
        cuda_graphs()
