"""`tune` on six pretrained models, beside NNCF, Olive and variants made by hand. Name models to run only those.

It needs the `tuning-peers` extra, and downloads the models. All get the same samples, examples and `max_drop`. A peer
is represented by its fastest variant that keeps `max_drop` on as many other examples, as `tune` must. What `tune` chose
is exported, and is loaded from that folder.
"""

import argparse
import contextlib
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pretrained
import tuning_peers as peers
from common import header, row, target

import benchmark_lib as bl

EXAMPLES = 600
SAMPLES = 64
MAX_DROP = 0.03
NOISE = 1.05  # within which two latencies count as the same
TRANSFORMERS = ("ViT-tiny", "DistilBERT", "MiniLM")


def latencies_ms(calls: dict, inputs: list, rounds: int) -> dict[str, np.ndarray]:
    """The mean call of each round. The candidates take turns."""
    passes = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            time.sleep(0.1)  # for the last one's threads to stop spinning
            calls[name](**inputs[0])
            start_s = time.perf_counter()
            for arrays in inputs:
                calls[name](**arrays)
            passes[name].append(1e3 * (time.perf_counter() - start_s) / len(inputs))
        order = order[1:] + order[:1]
    return {name: np.array(times) for name, times in passes.items()}


def mean_score(call, examples: pretrained.Examples) -> float:
    return statistics.fmean(examples.score(lambda **inputs: call(**peers.arrays_of(inputs))))


def best_of(variants: dict, timed: list, exact, drop_of) -> tuple[str, object] | None:
    times = {name: np.median(one) for name, one in latencies_ms(variants, timed, rounds=5).items()}
    for name in sorted(times, key=times.get):
        is_exact = all(np.allclose(variants[name](**arrays), exact(**arrays), atol=1e-3) for arrays in timed)
        if is_exact or drop_of(variants[name]) <= MAX_DROP:
            return name, variants[name]
        print(f"{name} loses too much, at {times[name]:.3g} ms", file=sys.stderr)
    return None


def tuned(model, seen, folder: Path, max_time: float):
    start_s = time.perf_counter()
    samples = bl.Samples(seen.inputs[:SAMPLES])
    decision = bl.tune(model, samples, score=seen.score, max_drop=MAX_DROP, max_time=max_time, progress=False)
    length_s = time.perf_counter() - start_s
    print(decision, file=sys.stderr)
    decision.export(folder)
    return decision, runpy.run_path(str(folder / "load.py"))["load"](), length_s


def report(label: str, folder: Path, max_time: float) -> None:
    model, seen, unseen = pretrained.load(label, EXAMPLES)
    samples = [peers.arrays_of(inputs) for inputs in seen.inputs[:SAMPLES]]
    timed = samples[:24]
    is_transformer = label in TRANSFORMERS
    path = folder / "float.onnx"
    with contextlib.redirect_stdout(sys.stderr):
        start_s = time.perf_counter()
        peers.export(model, seen, path)
        groups = {"NNCF": peers.by_nncf(path, samples, seen, MAX_DROP, is_transformer)}
        nncf_s = time.perf_counter() - start_s
        groups["Olive"] = peers.by_olive(path, samples, is_transformer)
        groups["By hand"] = peers.by_hand(path, samples, is_transformer)
    exact = peers.in_onnxruntime(path)
    baseline = mean_score(exact, unseen)

    def drop_of(call) -> float:
        return baseline - mean_score(call, unseen)

    best = {peer: best_of(variants, timed, exact, drop_of) for peer, variants in groups.items()}
    del groups

    decision, ours, tune_s = tuned(model, seen, folder / "tuned", max_time)
    calls = {"`tune`": ours} | {peer: found[1] for peer, found in best.items() if found}
    rounds = latencies_ms(calls, timed, rounds=30)
    times = {name: np.median(one) for name, one in rounds.items()}
    ours_ms = times.pop("`tune`")
    # The machine's speed drifts, so the ratio is taken within each round.
    lead, fastest = min((np.median(rounds[peer] / rounds["`tune`"]), peer) for peer in times)
    drop = drop_of(ours)

    header(label, "Measured", "Target")
    row(
        "`tune`",
        f"{decision.name}: {ours_ms:.3g} ms, {decision.comparison.speedup(decision.name).value:.2f}x eager",
        "",
    )
    for peer, found in best.items():
        row(peer, f"{found[0]}: {times[peer]:.3g} ms" if found else "nothing keeps `max_drop`", "")
    row("Speed over the best of those", f"{lead:.2f}x {fastest}", target("no slower", lead * NOISE >= 1))
    row("Drop on unseen examples", f"{drop:.3f}", target(f"{MAX_DROP}", drop <= MAX_DROP))
    time_target = target("twice", tune_s <= 2 * nncf_s) if label == "ResNet-18" else ""
    row("Time to search, and NNCF's", f"{tune_s:.0f} s, {nncf_s:.0f} s", time_target)
    if label == "ResNet-18":
        hurried, _, hurried_s = tuned(model, seen, folder / "hurried", 2 * nncf_s)
        speedup = hurried.comparison.speedup(hurried.name).value
        row("With `max_time` at twice NNCF's", f"{hurried.name}: {speedup:.2f}x eager, in {hurried_s:.0f} s", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(pretrained.MODELS)}; by default all")
    parser.add_argument("--max-time", type=float, default=300, help="seconds for each search")
    arguments = parser.parse_args()
    for label in arguments.models or pretrained.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            report(label, Path(folder), arguments.max_time)


if __name__ == "__main__":
    main()
