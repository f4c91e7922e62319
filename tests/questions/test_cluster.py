import os
import platform
import signal
import time
from unittest import mock

import psutil
import pytest
import torch
from helpers import segfault, with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.devices.environment import describe_machine
from benchmark_lib.engine.metrics import parse_metrics
from benchmark_lib.options import Options
from benchmark_lib.questions.sweep import cluster
from benchmark_lib.questions.sweep.cluster import Workers
from benchmark_lib.questions.sweep.plan import Plan

dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
FEW = {"steps": 2, "warmup": 0, "devices": "cpu", "metrics": ("size", "speed")}


@pytest.fixture(scope="module")
def client():
    # A lost worker's lock is released when its lease runs out.
    leases = {
        "distributed.scheduler.locks.lease-timeout": "10s",
        "distributed.scheduler.locks.lease-validation-interval": "1s",
    }
    with (
        mock.patch.dict(os.environ),  # Dask sets its workers' variables in this process too
        dask.config.set(leases),
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as local,
        distributed.Client(local) as client,
    ):
        yield client


def test_points_take_turns_on_a_host_and_a_crash_spares_the_dask_worker(client, tmp_path):
    def build(width):
        def alone(x):
            (tmp_path / "busy").mkdir()
            time.sleep(0.05)
            (tmp_path / "busy").rmdir()
            return layer(x)

        layer = nn.Linear(width, 1)
        return alone if width != 3 else segfault, torch.ones(width)

    pids, options = client.run(os.getpid), {"client": client, "store": tmp_path / "store.jsonl", **FEW}
    found, warned = with_warnings(bl.sweep, build, {"width": range(1, 8)}, **options)
    frame = found.to_dataframe()
    assert frame["speed_cpu_status"].tolist() == ["ok", "ok", "crashed", "ok", "ok", "ok", "ok"] and len(warned) == 1
    assert frame["size_num_params"].tolist() == [2, 3, 0, 5, 6, 7, 8] and set(frame["host"]) == {
        describe_machine()["host"]
    }
    assert f'"{platform.node()}"' not in (tmp_path / "store.jsonl").read_text()
    assert str(tmp_path) not in (tmp_path / "store.jsonl").read_text()
    assert client.run(os.getpid) == pids and found.results[0].environment["threads"] == torch.get_num_threads()
    again, _ = with_warnings(bl.sweep, build, {"width": range(1, 8)}, **options)
    assert again.to_dataframe().equals(frame)


def test_a_model_travels_with_its_weights(client):
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.eye(4)
    found = bl.sweep_batch_sizes(layer, torch.ones(1, 4), [2], client=client, **FEW)
    assert (found.results[0].size.sparsity, found.results[0].speed["cpu"].batch_size) == (0.75, 2)


def test_gpu_jobs_go_only_to_workers_that_have_one(client):
    def pretend(count):
        torch.cuda.device_count = lambda: count

    without, with_one = client.nthreads()
    client.run(pretend, 0, workers=[without])
    client.run(pretend, 1, workers=[with_one])
    on_gpu, on_cpu = (
        Workers(client, Plan(print, parse_metrics("speed"), [Device.parse(d)], Options())) for d in ("cuda", "cpu")
    )
    assert (on_gpu.restriction, on_cpu.restriction) == ([with_one], None)


def test_a_lost_workers_points_are_run_again(client, tmp_path):
    pids = set(client.run(os.getpid).values())

    def build(width):
        if width == 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            (dask_worker,) = pids & {parent.pid for parent in psutil.Process().parents()}
            os.kill(dask_worker, signal.SIGKILL)
            time.sleep(60)
        return nn.Linear(width, 1), torch.ones(width)

    found = bl.sweep(build, {"width": [1, 2, 3, 4]}, client=client, **FEW)
    assert [result.size.num_params for result in found.results] == [2, 3, 4, 5]
    assert len(pids - set(client.run(os.getpid).values())) == 1


def test_a_sweep_for_a_gpu_goes_on_when_its_worker_comes_back_under_another_address(client, tmp_path, monkeypatch):
    with_card, _ = pids = list(client.run(os.getpid).values())

    def has_a_card(parcel):
        return int(os.getpid() == with_card or os.getpid() not in pids)

    def build(width):
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(with_card, signal.SIGKILL)
            time.sleep(60)
        return nn.Linear(width, 1), torch.ones(width)

    monkeypatch.setattr(cluster, "_count_present", lambda parcel, count=has_a_card: count(parcel))
    found = bl.sweep(build, {"width": [1, 2]}, client=client, metrics="size", devices="cuda")
    assert [result.size.num_params for result in found.results] == [2, 3]


def test_dasks_own_variables_do_not_reach_a_measurement(client):
    def build(width):
        leaked = {"MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS"} & {*os.environ, *psutil.Process().environ()}
        assert not leaked, leaked
        return nn.Linear(width, 1), ()

    assert bl.sweep(build, {"width": [1]}, client=client, metrics="size", strict=True).results[0].size.num_params == 2


def test_mistakes_raise(client):
    with pytest.raises(TypeError, match="Client"):
        bl.sweep(lambda n: None, {"n": [1]}, client="tcp://127.0.0.1:8786")
    with pytest.raises(ValueError, match="isolate=False"):
        bl.sweep(lambda n: None, {"n": [1]}, client=client, isolate=False)


def test_a_sweep_that_ends_early_stops_its_running_point(client, tmp_path, monkeypatch):
    def build(width):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(60)

    def interrupt_once_it_runs(self, *_):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    monkeypatch.setattr(cluster.Progress, "update", interrupt_once_it_runs)
    with pytest.raises(KeyboardInterrupt):
        bl.sweep(build, {"width": [1, 2, 3]}, client=client, **FEW)
    monkeypatch.undo()
    after = bl.sweep(lambda width: (nn.Linear(width, 1), ()), {"width": [1]}, client=client, metrics="size")
    (pid,) = (int(mark.name) for mark in tmp_path.iterdir())
    assert after.results[0].size.num_params == 2
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
