"""How soon the command line answers, beside the time that torch takes to import."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from common import header, row, seconds, target

SAVED = Path(__file__).parent.parent / "tests/fixtures/result.v1.json"


def python_s(*arguments: object) -> float:
    return seconds(partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True), 7)


if __name__ == "__main__":
    header("Command", "Share of `import torch`", "Target")
    torch_s = python_s("-c", "import torch")
    share = python_s("-m", "benchmark_lib", "--help") / torch_s
    row("`benchmark-lib --help`", f"{share:.0%}", target("20%", share < 0.2))
    row("`benchmark-lib show`", f"{python_s('-m', 'benchmark_lib', 'show', SAVED) / torch_s:.0%}", "")
