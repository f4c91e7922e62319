"""Training loops: the wait for data, our step beside a plain loop, and `tune` beside the changes made by hand.

Name the parts to run, or none for all: waits, loops, tuning.
"""

import copy
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from common import header, row, target
from torch.utils.data import DataLoader, Dataset

from benchmark_lib import Samples, Stream, Training, measure_speed, tune
from benchmark_lib.model.private.products import has_native_bf16


class Delayed(Dataset):
    """Each item is a batch, and takes a known time."""

    def __init__(self, delay_s):
        self.delay_s = delay_s

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return torch.ones(1, 4)


def takes_20_ms(x):
    time.sleep(0.02)
    return x + 1


def waits():
    header("A batch takes 120 ms, and the model 20 ms", "Wait", "Expected", "Target")
    for workers, expected_ms in ((0, 120), (1, 100), (3, 20), (8, 0)):
        stream = Stream(DataLoader(Delayed(0.12), batch_size=None, num_workers=workers))
        wait_ms = measure_speed(takes_20_ms, stream, max_time=4).data_wait_ms
        if expected_ms:
            verdict = target("within 5%", abs(wait_ms / expected_ms - 1) <= 0.05)
        else:
            verdict = target("near 0", wait_ms < 2)
        row(f"{workers} workers", f"{wait_ms:.1f} ms", f"{expected_ms} ms", verdict)


def resnet_on_jpegs(folder):
    import timm
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from torchvision import datasets, transforms

    portrait = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    for number in range(256):
        path = Path(folder, str(number % 2), f"{number}.jpg")
        path.parent.mkdir(exist_ok=True)
        transforms.RandomResizedCrop(500)(portrait).save(path)
    augment = transforms.Compose([transforms.RandomResizedCrop(112), transforms.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(folder, augment), 8, shuffle=True, num_workers=1)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    return (
        model,
        Stream(loader, with_targets=True),
        lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )


def texts(count, length, **labels):
    ids = torch.randint(1000, 20_000, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": one, "labels": labels.get("label", one)} for one in ids]


def lora_on_a_language_model(folder):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    return model, Stream(DataLoader(texts(256, 32), 2)), lambda model, batch: model(**batch).loss


_STEPS = 8
_ROUNDS = 5


def plain_loop_ms(model, loader, compute_loss):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    ends_s = []
    for batch in islice(loader, _STEPS + 3):
        compute_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends_s.append(time.perf_counter())
    return 1e3 * statistics.median(after - before for before, after in zip(ends_s[2:], ends_s[3:], strict=False))


def loops():
    header("Step", "Ours", "A plain loop", "Ratio, and its range", "Target")
    for build in (resnet_on_jpegs, lora_on_a_language_model):
        with tempfile.TemporaryDirectory() as folder:
            model, stream, compute_loss = build(folder)
            pairs = []
            for _ in range(_ROUNDS):
                ours_ms = measure_speed(model, stream, workload=Training(), steps=_STEPS, warmup=1).p50_ms
                pairs.append((ours_ms, plain_loop_ms(model, stream.loader, compute_loss)))
        ratios = [ours / plain for ours, plain in pairs]
        ratio = statistics.median(ratios)
        times = [f"{statistics.median(side):.0f} ms" for side in zip(*pairs, strict=True)]
        spread = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        row(build.__name__.replace("_", " "), *times, spread, target("within 5%", abs(ratio - 1) <= 0.05))


def tuning():
    import transformers

    from benchmark_lib import Candidate, compare

    model = transformers.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    data = Samples(DataLoader(texts(32, 64, label=1), 8))
    started_s = time.perf_counter()
    decision = tune(model, data, workload=Training(), max_time=120)
    search_s = time.perf_counter() - started_s
    print(decision, file=sys.stderr)

    fused = Training(optimizer=lambda weights: torch.optim.AdamW(weights, fused=True))
    by_hand = Candidate(copy.deepcopy(model), workload=fused, precision="bf16" if has_native_bf16() else None)
    found = compare({"plain": model, "by hand": by_hand}, data, workload=Training(), metrics="speed", devices="cpu")
    ours = decision.comparison.speedups[decision.name]["cpu"].value
    header("MiniLM", "Speed-up", "Search", "Target")
    verdict = target("1.9x", ours >= 1.9) if has_native_bf16() else "1.9x needs a CPU with bf16: not run"
    row(f"tune: {decision.name}", f"{ours:.2f}x", f"{search_s:.0f} s", verdict)
    hand = "fused AdamW and bf16" if has_native_bf16() else "fused AdamW"
    row(f"by hand: {hand}", f"{found.speedups['by hand']['cpu'].value:.2f}x", "", "")


if __name__ == "__main__":
    parts = {"waits": waits, "loops": loops, "tuning": tuning}
    for name in sys.argv[1:] or parts:
        parts[name]()
