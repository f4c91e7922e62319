"""What a figure leaves out under the default settings is in it, or marks it."""

import math
import platform
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import mlp

import benchmark_lib as bl


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x * torch.ones(2**20).sum()).result()


@pytest.mark.parametrize(
    "model",
    [lambda x: x * float(np.ones(2**20).sum()), lambda x: x * len(bytearray(2**23)), in_a_thread],
    ids=["numpy", "python", "thread"],
)
def test_a_peak_that_misses_memory_outside_the_allocator_is_a_bound(model):
    result = bl.benchmark(model, torch.ones(1, 4), metrics="memory", devices="cpu", isolate=False)
    assert "peak_mib" in result.memory["cpu"].lower_bounds
    with pytest.raises(bl.InconclusiveError, match="peak_mib"):
        bl.check(result, {"memory_cpu_peak_mib": 1})


def test_the_peak_of_a_plain_model_that_gives_a_list_is_exact():
    model = mlp()
    assert bl.measure_memory(lambda x: model(x).tolist(), torch.ones(2, 16), isolate=False).lower_bounds == ()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_default_timing_has_the_page_faults_of_an_ordinary_process(capsys):
    def churning():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [bytearray(b"x") * 2**21 for _ in range(48)]
        del blocks
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before > 10_000)

    assert not bl.measure_speed(churning, (), steps=3, warmup=1).steady_malloc
    assert "False" not in capsys.readouterr().out


def test_calls_that_are_timed_many_at_a_time_have_no_tail(monkeypatch):
    monkeypatch.setattr("time.get_clock_info", lambda name: SimpleNamespace(resolution=1e-3))
    speed = bl.measure_speed(int, (), max_time=0.05, isolate=False)
    assert speed.p50_ms > 0 and math.isnan(speed.p99_ms) and speed.reason.code == "too_short"


def test_no_file_names_the_host(tmp_path, run_script):
    run_script("""
        import platform
        platform.node = lambda: "alices-laptop"
        import torch, benchmark_lib as bl
        build = lambda n: (torch.nn.Linear(n, n), ())
        found = bl.sweep(build, {"n": [1]}, store="store.out", metrics="size", isolate=False)
        found.save("json.out"), found.to_csv("csv.out"), found.to_html("html.out")
        open("markdown.out", "w").write(found.to_markdown())
    """)
    texts = [path.read_text() for path in tmp_path.glob("*.out")]
    assert len(texts) == 5 and not any("alice" in text for text in texts)
