"""What a sweep costs for each point, beyond measuring it."""

import tempfile
from pathlib import Path

import torch
from common import header, row, seconds, target

import benchmark_lib as bl


def tiny(size: int):
    return torch.neg, torch.ones(size + 1)


def sweep_s(points: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"store": Path(folder, "store.jsonl"), "metrics": "speed", "devices": "cpu", "steps": 1, "warmup": 0}
        return seconds(lambda: bl.sweep(tiny, {"size": range(points)}, **options))


def main() -> None:
    sweep_s(1)
    small_s, large_s = sweep_s(100), sweep_s(1000)
    header("A sweep of tiny points, with a store", "Measured", "Target")
    row("Time for each of 1,000 points", f"{large_s / 1000:.3f} s", target("0.1 s", large_s / 1000 < 0.1))
    row("1,000 points over 100", f"{large_s / small_s:.1f}x", target("about 10x", large_s / small_s < 12))


if __name__ == "__main__":
    main()
