"""Real loads. A busy machine only ever adds waiting, so timings have lower bounds."""

import itertools
import math
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import mlp, segfault, with_warnings

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.step.queueing import Traffic, simulate

X = torch.ones(1, 16)


def sleeps(seconds):
    return lambda x: time.sleep(seconds) or x


def serve(model, workload, sample=X, **options):
    options = {"metrics": "speed", "devices": "cpu", "warmup": 1, **options}
    return bl.benchmark(model, sample, workload=workload, **options)


def test_the_simulated_queue_follows_theory():
    rng = np.random.default_rng(0)
    two_valued = rng.choice([0.005, 0.02], 50_000, p=[0.8, 0.2]).tolist()
    mean_s = simulate(Traffic.poisson(70, 100_000, [0]), {1: two_valued}).mean()
    assert mean_s == pytest.approx(0.008 + 70 * 1e-4 / (2 * (1 - 70 * 0.008)), rel=0.03)  # Pollaczek and Khinchine
    mean_s = simulate(Traffic.poisson(120, 100_000, [0]), {1: rng.exponential(0.01, 99_991).tolist()}, 2).mean()
    assert mean_s == pytest.approx(0.01 / (1 - 0.6**2), rel=0.03)  # Erlang, for two servers


def test_a_stall_is_charged_to_every_request_behind_it():
    calls = itertools.count()
    result = serve(
        lambda x: time.sleep(0.3 * (next(calls) == 20)), bl.Serving(100), steps=100, metrics=("speed", "energy")
    )
    speed, energy = result.speed["cpu"], result.energy["cpu"]
    assert sum(latency_ms > 50 for latency_ms in speed.samples_ms) >= 15 and speed.wait_ms > 5 * speed.service_ms
    assert speed.mean_ms == pytest.approx(speed.wait_ms + speed.service_ms) and speed.utilisation >= 0.25
    assert speed.requests_per_s <= 100 and energy.joules / energy.mean_watts >= 0.008
    assert speed.independent_calls < speed.calls
    with pytest.raises(bl.InconclusiveError, match="speed_cpu_p99_ms"):
        bl.check(result, {"speed_cpu_p99_ms": 1e6})


def test_an_overload_ends_and_has_no_latency(tmp_path):
    result = serve(sleeps(0.01), bl.Serving(1e9))
    result.save(tmp_path / "result.json")
    speed = bl.load(tmp_path / "result.json").speed["cpu"]
    assert speed.overloaded and speed.calls <= 101 and speed.requests_per_s <= 100 and speed.service_ms >= 10
    assert all(map(math.isnan, (speed.p50_ms, speed.p99_ms, speed.mean_ms, speed.wait_ms))) and result.plot()
    assert speed.reason.code == "overloaded"
    with pytest.raises(AssertionError, match=re.escape(speed.reason)):
        bl.check(result, {"speed_cpu_p99_ms": 1e9})


def test_only_requests_of_one_shape_are_joined(tmp_path):
    def model(x, mask):
        assert (x == x.size(1)).all() and mask.shape == x.shape and len(x) <= 4
        return x + 1

    samples = bl.Samples({"x": torch.full((1, n), float(n)), "mask": torch.ones(1, n)} for n in (64, 256))
    workload = bl.Serving(200, max_batch=4, max_wait_ms=300)
    result = serve(model, workload, samples, steps=80, metrics=("speed", "memory"))
    assert result.speed["cpu"].requests_per_call == 4 and result.memory["cpu"].activations_mib * 2**20 >= 4 * 1024
    alone = serve(len, workload, "text", steps=10).speed["cpu"]
    assert alone.requests_per_call == 1 and alone.notes[0].code == "not_joined"


def test_replicas_run_at_once_share_the_threads_and_end_with_the_job(tmp_path):
    def model(x):
        start_s, _ = time.monotonic(), time.sleep(0.02)
        with open(tmp_path / str(os.getpid()), "a") as file:
            print(start_s, time.monotonic(), torch.get_num_threads(), file=file)

    def build(rate):
        return bl.Candidate(model, X, workload=bl.Serving(rate, replicas=2), threads=4)

    (result,) = bl.sweep(build, {"rate": [50]}, metrics="speed", devices="cpu", steps=40, warmup=0).results
    first, second = (np.loadtxt(path)[2:] for path in tmp_path.iterdir())
    assert result.speed["cpu"].calls == len(first) + len(second) == 40 and {*first[:, 2], *second[:, 2]} == {2}
    assert any(start_s < other_s < end_s for start_s, end_s, _ in first for other_s in second[:, 0])
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def test_a_replica_that_crashes_is_reported(tmp_path):
    def model(x):
        return segfault() if any(f.name == "follow" for f in __import__("traceback").extract_stack()) else x

    workload = bl.Serving(100, replicas=2)
    result, (warning,) = with_warnings(serve, model, workload, metrics=("compute", "speed"))
    assert result.speed["cpu"].status == "crashed" and "replicas" in warning and result.compute.macs == 0
    result, (warning,) = with_warnings(serve, abs, workload, isolate=False)
    assert result.speed["cpu"].status == "unsupported" and "isolate=True" in warning


def test_backends_take_batches_and_are_compared_under_load():
    pytest.importorskip("onnxruntime")
    backends = {"eager": "eager", "onnx": "onnxruntime", "dynamo": bl.Compile(backend="eager")}
    candidates = {name: bl.Candidate(mlp(), backend=backend) for name, backend in backends.items()}
    workload = bl.Serving(100, max_batch=5, max_wait_ms=25)
    found = bl.compare(candidates, X, workload=workload, metrics="speed", devices="cpu", steps=50, strict=True)
    assert all(result.speed["cpu"].requests_per_call > 2 for result in found.results.values())
    assert found.speedup("onnx").value > 0 and found.agreement["onnx"].agrees
    assert found.notes[0].code == "timed_apart"
    assert all(note.code != "recompiled" for note in found.results["dynamo"].speed["cpu"].notes)


def test_capacity_from_the_command_line(tmp_path, capfd):
    (script := tmp_path / "slow.py").write_text("import time\ndef model(x): time.sleep(0.01)")
    saved, page = tmp_path / "capacity.json", tmp_path / "page.html"
    assert main(f"capacity {script}:model -i 1 --p99-ms 300 --max-time 2 --save {saved} --html {page}".split()) == 0
    found = bl.load(saved)
    assert capfd.readouterr().out.strip() == repr(found) and "<img" in page.read_text()
    assert 0 < found.rate_per_s < 100 and found.low <= found.rate_per_s <= found.high
    assert set(found.to_dataframe()["source"]) == {"measured", "simulated"}
    stored = bl.load(Path(__file__).parents[1] / "fixtures/capacity.v2.json")
    assert stored.confirmed and stored.limit_ms == 50 and stored.low < stored.rate_per_s < stored.high


@pytest.mark.parametrize(
    "options", [{"rate_per_s": math.inf}, {"replicas": 0}, {"max_batch": 1.5}, {"max_wait_ms": -1}]
)
def test_a_wrong_load_is_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        bl.Serving(**{"rate_per_s": 1, **options})
