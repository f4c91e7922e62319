"""`tune` on three pretrained models, beside an exhaustive search. Name models to run only those.

With --quick, `torch.compile` is the only variant that is tried beside it. It downloads the models.
The examples are made here, and each float model labels its own.
"""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time

import matplotlib.cbook
import timm
import torch
import transformers
from common import header, row, target
from PIL import Image
from torchvision import transforms

import benchmark_lib as bl
from benchmark_lib.base.progress import Progress
from benchmark_lib.engine.subject import Subject
from benchmark_lib.options import Options
from benchmark_lib.profilers.speed import Speed
from benchmark_lib.questions.tune.search import Search
from benchmark_lib.questions.tune.techniques import TECHNIQUES, Compiled, FewerThreads
from benchmark_lib.questions.tune.trials import Trials
from benchmark_lib.questions.tune.variant import Case, Variant

EXAMPLES, TIMED, MAX_DROP = 400, 24, 0.03
PARTS = "plot", "acting", "music", "ending", "dialogue", "pacing", "camera work"
WORDS = "dull", "superb", "a mess", "moving", "fine", "forgettable", "clever", "too long", "odd", "a delight"


def sentences(name: str, seed: int):
    rng, tokenizer = random.Random(seed), transformers.AutoTokenizer.from_pretrained(name)
    for _ in range(EXAMPLES):
        clauses = [f"the {rng.choice(PARTS)} was {rng.choice(WORDS)}" for _ in range(rng.randint(1, 6))]
        yield dict(tokenizer(rng.choice([", and ", ", but "]).join(clauses), return_tensors="pt"))


def crops(_name: str, seed: int):
    torch.manual_seed(seed)
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    for _ in range(EXAMPLES):
        yield {"x": (transforms.ToTensor()(transforms.RandomResizedCrop(224)(photo))[None] - 0.45) / 0.225}


def same_class(output, expected) -> float:
    return float(getattr(output, "logits", output).argmax() == getattr(expected, "logits", expected).argmax())


def cosine(output, expected) -> float:
    return torch.cosine_similarity(*(one.last_hidden_state.float().mean(1) for one in (output, expected))).item()


MODELS = {
    "DistilBERT": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification.from_pretrained,
        sentences,
        same_class,
    ),
    "ResNet-18": ("resnet18.a1_in1k", lambda name: timm.create_model(name, pretrained=True), crops, same_class),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel.from_pretrained, sentences, cosine),
}


def scorer(model, data, judge):
    labels = [model(**x) for x in data]
    return lambda other: [judge(other(**x), label) for x, label in zip(data, labels, strict=True)]


def plain_speedup(model, tuned, data) -> float:
    def pass_s(call) -> float:
        time.sleep(0.2)  # for the other's threads to stop spinning
        start_s, _ = time.perf_counter(), [call(**x) for x in data]
        return time.perf_counter() - start_s

    return statistics.median([pass_s(model) / pass_s(tuned) for _ in range(8)][1:])


def exhaustive(model, samples, score, requirements, is_quick: bool) -> tuple[Search, float]:
    """Every variant, scored in full. Fewer threads are tried on the best alone, which makes this search shorter."""
    start_s = time.perf_counter()
    subject = Subject.of(model, samples, Options())
    case = Case(model, subject.samples)
    trials = Trials(subject, case, [Speed()], score, Progress(False))
    search = Search(trials, requirements, figures=[], deadline_s=float("inf"))
    if is_quick:
        trials.attempt(Variant((Compiled(),)))
        return search, time.perf_counter() - start_s
    able = [technique for technique in TECHNIQUES if not technique.obstacle(case)]
    threads = [technique for technique in able if isinstance(technique, FewerThreads)]
    others = [technique for technique in able if technique not in threads]
    for group in (group for size in (1, 2, 3) for group in itertools.combinations(others, size)):
        if all(Variant(group[:index]).takes(technique) for index, technique in enumerate(group)):
            trials.attempt(Variant(group))
    trials.attempt(Variant((*threads, *search.leader().variant.techniques)))
    return search, time.perf_counter() - start_s


def report(label: str, is_quick: bool) -> None:
    name, load, make, judge = MODELS[label]
    model = load(name).eval().requires_grad_(False)
    seen, unseen = ([*make(name, seed)] for seed in (0, 1))
    samples, score = bl.Samples(seen[:TIMED]), scorer(model, seen, judge)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        start_s, decision = time.perf_counter(), bl.tune(model, samples, score=score, max_drop=MAX_DROP)
        tune_s, tuned = time.perf_counter() - start_s, decision.apply(model)
        print(decision, file=sys.stderr)
        reported, plain = decision.comparison.speedup(decision.name).value, plain_speedup(model, tuned, seen[:TIMED])
        drop = 1 - statistics.fmean(scorer(model, unseen, judge)(tuned))
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        search, all_s = exhaustive(model, samples, score, decision.requirements, is_quick)
    best, speedups = search.leader(), {name: trial.speedup.value for name, trial in search.trials.done.items()}
    print(speedups, file=sys.stderr)
    behind = 1 - speedups.get(decision.name, reported) / best.speedup.value
    header(label, "Measured", "Target")
    row("Choice", f"{decision.name}, {reported:.2f}x", "")
    row("`torch.compile` alone", f"{speedups['compile']:.2f}x", "")
    if is_quick:
        row("Time", f"{tune_s:.0f} s", "")
    else:
        row(f"Behind the best of {len(speedups) - 1}, {best.name}", f"{behind:.0%}", target("10%", behind <= 0.1))
        row("Time, and that of trying all", f"{tune_s:.0f} s, {all_s:.0f} s", target("a third", tune_s <= all_s / 3))
    row("`apply` in a plain loop", f"{plain:.2f}x", target("10%", abs(plain / reported - 1) <= 0.1))
    row("Drop on unseen examples", f"{drop:.3f}", target(f"{MAX_DROP}", drop <= MAX_DROP))


if __name__ == "__main__":
    for chosen in [name for name in sys.argv[1:] if name != "--quick"] or MODELS:
        report(chosen, "--quick" in sys.argv)
