"""Two real processes on loopback, each of which calls `benchmark` on a DDP or FSDP2 model."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from benchmark_lib import BenchmarkError, load
from benchmark_lib.step.ranks import GroupRanks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
WEIGHTS = 8 * (256 * 256 + 256) + 256 * 10 + 10


def run_ranks(folder, device, *scenarios):
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "RANKS_DEVICE": device}
    script = Path(__file__).with_name("ranks_job.py")
    ranks = [subprocess.Popen([sys.executable, script, str(rank), folder, *scenarios], env=environ) for rank in (0, 1)]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request, tmp_path_factory):
    scenarios = ["training", "inference", "predicted", "gradients_in_buckets", "other_questions"]
    if request.param == "cpu":
        scenarios.append("failure")
    elif torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two cards")
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_ranks(folder, request.param, *scenarios)


def results_of(job, how, workload):
    return [load(job[0] / f"{how}-{workload}-{rank}.json") for rank in (0, 1)]


@pytest.mark.parametrize("workload", ["training", "inference"])
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_the_ranks_make_the_same_calls_and_leave_no_trace(job, how, workload):
    first, second = (found[workload][how] for found in job[1])
    assert first == second and first["is_restored"] and first["trains_on"]


@pytest.mark.parametrize("workload", ["Training", "Inference"])
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_whose_figures_they_are(job, how, workload):
    batches = 2 if (how, workload) == ("ddp", "Training") else 1
    results = results_of(job, how, workload)
    speeds = [speed for result in results for speed in result.speed.values()]
    assert len(speeds) == 2 and speeds[0].calls == speeds[1].calls
    together = sum(1e3 * batches * speed.batch_size / speed.mean_ms for speed in speeds)
    for rank, (result, speed) in enumerate(zip(results, speeds, strict=True)):
        (memory,) = result.memory.values()
        assert (result.size.num_params, result.size.weight_bytes) == (WEIGHTS, 4 * WEIGHTS)
        assert not result.size.lower_bounds and not result.compute.uncounted and not memory.lower_bounds
        assert speed.batch_size == 8 * (rank + 1) and speed.samples_per_s == pytest.approx(together)
        assert speed.slowest_rank == 1 and [one.rank for one in speed.by_rank] == [0, 1]
        assert memory.weights_mib * 2**20 == pytest.approx(4 * WEIGHTS / (2 if how == "fsdp" else 1), rel=0.01)
        assert memory.growth_mib == 0 and result.setup["isolate"] is False
    assert results[1].compute.macs == 2 * results[0].compute.macs


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_the_quick_rank_waits_for_the_slow_one(job, how):
    quick, slow = (speed for result in results_of(job, how, "Training") for speed in result.speed.values())
    assert quick.communication_ms > slow.communication_ms > 0


def test_a_share_is_predicted_as_it_is_measured(job):
    for predicted_mib, measured_mib in job[1][0]["predicted"].values():
        assert predicted_mib == pytest.approx(measured_mib, rel=0.1)


def test_gradients_that_ddp_keeps_in_its_buckets_are_put_back(job):
    assert all(found["gradients_in_buckets"] for found in job[1])


def test_other_questions_are_refused(job):
    assert [found["other_questions"] for found in job[1]] == ["sharded"] * 2


def test_a_failure_names_its_rank_on_all(job):
    if "failure" not in job[1][0]:
        pytest.skip("NCCL's watchdog ends a process whose collective times out")
    for found in job[1]:
        assert found["failure"]["reason"].startswith("On rank 1: ValueError: a bad batch")
        assert found["failure"]["size"] == "ok" and found["failure"]["is_restored"]


def test_a_rank_that_never_comes_is_named():
    ranks = GroupRanks(torch.distributed.HashStore(), 0, [0, 1], timedelta(seconds=0.1))
    with pytest.raises(BenchmarkError, match="Rank 1 did not") as raised:
        ranks.admit()
    assert raised.value.status == "timeout"
