"""Planted slowdowns, a backend's profile, layer times and a busy machine. Name parts to run only those.

The models are published architectures with random weights. Each fault is repeated until it adds 6% to the latency.
"""

import copy
import math
import subprocess
import sys
import time

import timm
import torch
import torchvision
import transformers
from common import header, row, seconds, spin, target
from torch import nn

import benchmark_lib as bl
from benchmark_lib.questions.diagnose.rows import OUTSIDE

PLANTED = 0.06
IMAGE = torch.randn(1, 3, 224, 224)
TOKENS = torch.randint(1000, (1, 32))


def bert():
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return transformers.BertModel(config, add_pooling_layer=False)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=256, n_layer=4, n_head=4, use_cache=False))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 6)


MODELS = {
    "ResNet-18": (torchvision.models.resnet18, IMAGE),
    "MobileNetV2": (torchvision.models.mobilenet_v2, IMAGE),
    "ViT-tiny": (lambda: timm.create_model("vit_tiny_patch16_224"), IMAGE),
    "BERT, 6 layers": (bert, TOKENS),
    "GPT-2, 4 layers": (gpt2, TOKENS),
    "torch's encoder": (encoder, torch.randn(1, 32, 256)),
}
FAULTS = {  # each gets the module's own forward, and its input
    "runs again": lambda forward, x: forward(x),
    "goes through float64": lambda forward, x: x.double().float(),
    "changes the layout": lambda forward, x: x.transpose(1, -1).contiguous(),
    "goes through NumPy": lambda forward, x: x.numpy().round(3),
    "checks for NaN": lambda forward, x: bool(x.isnan().any()),
    "loops in Python": lambda forward, x: spin(1e-4),
}
CASES = [
    ("ResNet-18", "layer2.0.conv2", "runs again"),
    ("ResNet-18", "layer3.1.bn1", "goes through float64"),
    ("MobileNetV2", "features.4.conv.1.0", "changes the layout"),
    ("MobileNetV2", "features.15.conv.3", "loops in Python"),
    ("ViT-tiny", "blocks.5.mlp.act", "runs again"),
    ("ViT-tiny", "blocks.9.norm2", "checks for NaN"),
    ("BERT, 6 layers", "encoder.layer.3.attention.self.key", "runs again"),
    ("BERT, 6 layers", "encoder.layer.1.output.LayerNorm", "goes through NumPy"),
    ("GPT-2, 4 layers", "transformer.h.2.ln_1", "goes through float64"),
    ("GPT-2, 4 layers", "transformer.h.0.mlp.c_fc", "runs again"),
]


def planted(model: nn.Module, sample, name: str, fault) -> nn.Module:
    slow = copy.deepcopy(model)
    module = slow.get_submodule(name)
    inputs = []
    with torch.no_grad():
        with module.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            slow(sample)
        fault_s = seconds(lambda: fault(module.forward, inputs[0]), 30)
        repeats = math.ceil(PLANTED * seconds(lambda: slow(sample), 20) / fault_s)

    class Slow(type(module)):
        def forward(self, x):
            for _ in range(repeats):
                fault(super().forward, x)
            return super().forward(x)

    Slow.__name__ = type(module).__name__
    module.__class__ = Slow
    return slow


def slowdowns() -> None:
    header("Model", "Fault", "Slower by", "Verdict", "First row")
    right = 0
    explained_twins = 0
    for label, name, fault in CASES:
        build, sample = MODELS[label]
        model = build().eval()
        candidates = {"base": model, "slow": planted(model, sample, name, FAULTS[fault]), "twin": copy.deepcopy(model)}
        found = bl.compare(candidates, sample, metrics="speed", devices="cpu", explain=True, max_time=6)
        print(*found._report().lead, sep="\n", file=sys.stderr)
        first = next(iter(found.changes("slow")["module"]), "none")
        speedup = found.speedup("slow")
        row(label, f"`{name}` {fault}", f"{1 / speedup.value - 1:.0%}", speedup.verdict, f"`{first}`")
        right += first == name
        explained_twins += not found.changes("twin").empty
    row("Right", "", "", "", target(f"{right} of 10", right >= 9))
    row("Identical copies that got an explanation", "", "", "", target(f"{explained_twins} of 10", not explained_twins))


def backends() -> None:
    names = ("onnxruntime", "openvino", "compile")
    header("Share of the latency in named ops", *names)
    for label in ("ResNet-18", "ViT-tiny", "BERT, 6 layers"):
        build, sample = MODELS[label]
        shares = []
        for backend in names:
            found = bl.diagnose(build().eval(), sample, backend=backend)
            shares.append(found.ops.query(f"op != {OUTSIDE!r}")["time_ms"].sum() / found.latency_ms)
        row(label, *(target(f"{share:.0%}", share >= 0.9) for share in shares))


def layers() -> None:
    header("Layer times over the median of a plain loop", "Measured", "Target")
    for label in ("ResNet-18", "BERT, 6 layers", "torch's encoder"):
        build, sample = MODELS[label]
        model = build().eval()
        ratios = []
        for _ in range(5):
            profile = bl.profile_layers(model, sample, isolate=False, max_time=0.7)
            with torch.no_grad():
                plain_ms = 1e3 * seconds(lambda: model(sample), 25)  # noqa: B023 (called at once)
            ratios.append(profile.to_dataframe()["time_ms"].sum() / plain_ms)
        ratio = sorted(ratios)[2]
        row(label, f"{ratio:.0%}", target("90% to 110%", abs(ratio - 1) <= 0.1))


def equal_layers() -> None:
    header("Five equal layers of 10 µs", "The first one's share", "Due")
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
    times_ms = bl.diagnose(model, torch.ones(8, 64), threads=1).ops.query("module != ''").groupby("module")["time_ms"]
    row("`diagnose`", f"{times_ms.sum()['0'] / times_ms.sum().sum():.0%}", "20%")


def busy() -> None:
    header("Busy processes", "GFLOP/s", "Findings")
    model = torchvision.models.resnet18().eval()
    for count in (6, 1, 0):  # ceilings that were measured are kept, so the quiet run is last
        hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
        try:
            time.sleep(0.5)
            found = bl.diagnose(model, IMAGE)
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()
        row(count, f"{found.ceilings.gflops:.0f}", ", ".join(finding.code for finding in found.findings) or "none")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (busy, slowdowns, backends, layers, equal_layers)}
    for name in sys.argv[1:] or parts:
        parts[name]()
