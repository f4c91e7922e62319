"""How often `check` raises a false alarm, and how often it catches a real slowdown."""

import torch
from common import header, row, target
from comparing import TRIALS, X, chain

import benchmark_lib as bl


def measure(model: torch.nn.Module) -> bl.BenchmarkResult:
    return bl.benchmark(model, X, metrics="speed", devices="cpu")


def outcome(result: bl.BenchmarkResult, baseline: bl.BenchmarkResult) -> str:
    try:
        bl.check(result, baseline=baseline)
    except bl.InconclusiveError:
        return "inconclusive"
    except AssertionError:
        return "failed"
    return "passed"


def main() -> None:
    # All the baselines come first, so that each is well apart in time from the runs that are held to it.
    baselines = [measure(chain(20)) for _ in range(TRIALS)]
    same, slower = ([outcome(measure(chain(blocks)), baseline) for baseline in baselines] for blocks in (20, 30))
    kinds = ("passed", "inconclusive", "failed")
    header(f"In {TRIALS} trials", *kinds, "Target")
    row("Unchanged code", *map(same.count, kinds), target("at most 1 fails", same.count("failed") <= 1))
    row("A 1.5x slowdown", *map(slower.count, kinds), target("all fail", slower.count("failed") == TRIALS))


if __name__ == "__main__":
    main()
