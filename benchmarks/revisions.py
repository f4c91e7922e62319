"""How often `compare_revisions` is right beside a process that is busy by fits. Pass a number for fewer trials."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import header, row, target

import benchmark_lib as bl

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 20
BLOCKS = {
    "Matmuls": ("nn.Linear(256, 256), nn.Tanh()", "32, 256"),
    "No matmuls": ("nn.LayerNorm(256), nn.GELU(), nn.Softmax(-1)", "16, 256"),
}
SCRIPT = """
import torch
from torch import nn
def build():
    return nn.Sequential(*[nn.Sequential({block})] * {count}), torch.randn({shape})
"""
NEIGHBOUR = """
import random, time, numpy
data = numpy.ones(2**23)
while True:
    end = time.monotonic() + random.uniform(0.1, 2)
    while time.monotonic() < end:
        data += 1
    time.sleep(random.uniform(0.1, 2))
"""
COMMIT = "git init -qb main && git add . && git -c user.name=test -c user.email=test@localhost commit -qm first"


def trial(block: str, shape: str, count: int) -> tuple[str, float]:
    """The verdict on `count` blocks against 20, and the seconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "bench.py")).write_text(SCRIPT.format(block=block, shape=shape, count=20))
        subprocess.run(COMMIT, shell=True, cwd=folder, check=True)
        file.write_text(SCRIPT.format(block=block, shape=shape, count=count))
        start_s, speedup = time.perf_counter(), bl.compare_revisions(f"{file}:build", devices="cpu").speedup("head")
        print(count, speedup, f"{time.perf_counter() - start_s:.0f} s", file=sys.stderr)
        return speedup.verdict, time.perf_counter() - start_s


def main() -> None:
    header(f"In {TRIALS} trials", "Called slower", "Inconclusive", "Median and longest time", "Target in 20")
    for name, (block, shape) in BLOCKS.items():
        for change, count, least, most in (("10% more", 22, 20, 20), ("5% more", 21, 16, 20), ("unchanged", 20, 0, 1)):
            verdicts, times_s = zip(*(trial(block, shape, count) for _ in range(TRIALS)), strict=True)
            is_met = least <= verdicts.count("slower") * 20 / TRIALS <= most and max(times_s) < 60
            aim = target(f"at least {least}" if least else f"at most {most}", is_met)
            times = f"{statistics.median(times_s):.0f} s, {max(times_s):.0f} s"
            row(f"{name}, {change}", verdicts.count("slower"), verdicts.count("inconclusive"), times, aim)


if __name__ == "__main__":
    neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR])
    try:
        main()
    finally:
        neighbour.kill()
