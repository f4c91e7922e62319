"""Every published architecture of the tests, held to plain torch. Arguments choose those whose names contain one."""

import sys
from collections import Counter
from pathlib import Path

import torch
from common import header, row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/architectures"))
from plain_torch import checks_for
from published import BUILDERS

CHECKS = ("inference", "training", "generation", "meta")


def failures_of(name: str, tried: Counter) -> dict[str, str]:
    failures = {}
    for kind, check in checks_for(name).items():
        tried[kind] += 1
        try:
            check(name)
        except Exception as error:
            failures[kind] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return failures


def main() -> int:
    torch.set_num_threads(1)
    names = [name for name in BUILDERS if any(part in name for part in sys.argv[1:] or [""])]
    tried = {name.partition("/")[0]: Counter() for name in names}
    failed = Counter()
    header("Architecture", "Check", "Failure")
    for name in names:
        library = name.partition("/")[0]
        for kind, failure in failures_of(name, tried[library]).items():
            failed[library, kind] += 1
            row(name, kind, failure)
    header("Library", *(kind.capitalize() for kind in CHECKS))
    for library, counts in tried.items():
        row(library, *(f"{counts[kind] - failed[library, kind]} of {counts[kind]}" for kind in CHECKS))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
