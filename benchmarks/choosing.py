"""Does the interval of a drop cover it, and does choosing among many flatter the winner? All by simulation."""

import sys
from pathlib import Path

import numpy as np
from common import header, row, target

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from score_draws import KINDS, choose_ships, coverage, search_ships, stops_wrongly

COUNTS = (2, 5, 20, 100, 1000)
DROPS = (0.002, 0.02, 0.1, 0.3)
RUNS = 2000
CHOICES = 300
SEARCHES = 100
EXAMPLES = 400
MAX_DROP = 0.05

rng = np.random.default_rng(0)
header("Least coverage over four true drops", *(f"{count} examples" for count in COUNTS), "Target")
for name, kind in KINDS.items():
    least = [min(coverage(kind, count, drop, RUNS, rng) for drop in DROPS) for count in COUNTS]
    row(name, *(f"{share:.1%}" for share in least), target("95%", min(least) >= 0.95))

header(
    "Ships one that loses 0.0505 of 0.05", "`choose` of 2", "`choose` of 20", "`tune`", "Target", "Loses 0.01: ships"
)
for name, kind in KINDS.items():
    drawn = (kind, EXAMPLES, 1.01 * MAX_DROP, MAX_DROP)
    shares = [np.mean([choose_ships(*drawn, among, rng) for _ in range(CHOICES)]) for among in (2, 20)]
    shares.append(np.mean([search_ships(*drawn, rng) for _ in range(SEARCHES)]))
    power = np.mean([choose_ships(kind, EXAMPLES, 0.01, MAX_DROP, 2, rng) for _ in range(CHOICES)])
    row(name, *(f"{share:.1%}" for share in shares), target("5%", max(shares) <= 0.05), f"{power:.0%}")

header("Stops the score of one that would pass", "Examples at random", "Losses first", "Target")
for name, kind in KINDS.items():
    drawn = (kind, 1000, 0.015, MAX_DROP, rng)
    shares = [np.mean([stops_wrongly(*drawn, is_sorted) for _ in range(SEARCHES)]) for is_sorted in (False, True)]
    row(name, *(f"{share:.1%}" for share in shares), target("0.1%", max(shares) <= 0.001))
