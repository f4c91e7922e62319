"""How often `check` raises a false alarm, and how often it catches a real slowdown."""

import torch
from common import header, row, target
from comparing import TRIALS, X, chain

import benchmark_lib as bl


def measure(model: torch.nn.Module) -> bl.BenchmarkResult:
    return bl.benchmark(model, X, metrics="speed", devices="cpu")


def breaches(result: bl.BenchmarkResult, baseline: bl.BenchmarkResult) -> bool:
    try:
        bl.check(result, baseline=baseline)
    except AssertionError:
        return True
    return False


def main() -> None:
    # All the baselines come first, so that each is well apart in time from the runs that are held to it.
    baselines = [measure(chain(20)) for _ in range(TRIALS)]
    alarms, caught = (sum(breaches(measure(chain(blocks)), baseline) for baseline in baselines) for blocks in (20, 30))
    header(f"In {TRIALS} trials", "Measured", "Target")
    row("False alarms on unchanged code", alarms, target("at most 1", alarms <= 1))
    row("A 1.5x slowdown caught", caught, target("20", caught == TRIALS))


if __name__ == "__main__":
    main()
