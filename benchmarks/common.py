"""What the scripts here share. Each prints a Markdown table of figures beside their targets."""

import statistics
import subprocess
import sys
import time
import warnings

from benchmark_lib.devices.environment import describe_environment

warnings.simplefilter("ignore")


def header(*columns: str) -> None:
    machine = describe_environment()
    print(f"\n{machine['cpu']}, {machine['logical_cpus']} logical CPUs, torch {machine['torch']}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def target(text: str, met: bool) -> str:
    return text if met else f"{text}: **missed**"


def seconds(work, repeats: int = 1) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def spin(duration_s: float) -> None:
    end = time.perf_counter() + duration_s
    while time.perf_counter() < end:
        pass


def in_new_process(script: str, part: str) -> list[float]:
    """The numbers on the last line that `python script part` prints."""
    output = subprocess.run([sys.executable, script, part], check=True, capture_output=True, text=True).stdout
    return [float(word) for word in output.splitlines()[-1].split()]
