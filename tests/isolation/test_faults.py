"""Whatever the model does, the caller gets a record with a reason, and the next call works."""

import ctypes
import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import QUICK, all_finite, all_nan, leave_free, mlp, quick_benchmark, segfault

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.engine.isolation import server, watch

X = torch.ones(1, 16)


def kills_the_server(x):
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


FAULTS = {
    "segfault": (segfault, "crashed", "died", ["SIGSEGV", "helpers.py", "ctypes.string_at(0)"]),
    "abort": (lambda x: os.abort(), "crashed", "died", ["SIGABRT", "os.abort()"]),
    "sigkill": (lambda x: os.kill(os.getpid(), signal.SIGKILL), "crashed", "died", ["SIGKILL"]),
    "sys.exit": (lambda x: sys.exit(3), "crashed", "exited", ["sys.exit(3)"]),
    "os._exit": (lambda x: os._exit(0), "crashed", "died", ["code 0"]),
    "sleep": (lambda x: time.sleep(600), "timeout", "overdue", ["time.sleep(600)", "`timeout`"]),
    "holds the GIL": (
        lambda x: ctypes.PyDLL(None).pause() + ctypes.PyDLL(None).pause(),
        "timeout",
        "overdue",
        ["pause()"],
    ),
    "allocation": (lambda x: torch.empty(2**55), "out_of_memory", "allocation_failed", []),
    "python allocation": (lambda x: bytearray(2**55), "out_of_memory", "allocation_failed", ["MemoryError"]),
    "reads stdin": (lambda x: input(), "failed", "raised", ["EOFError"]),
    "kills the server": (kills_the_server, "crashed", "server_died", []),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_becomes_a_record(name):
    model, status, code, says = FAULTS[name]
    result, warned = quick_benchmark(model, X, timeout=1 if status == "timeout" else None)
    assert result.size.status == "ok" and len(warned) == 1
    for record in (result.compute, result.speed["cpu"], result.memory["cpu"], result.energy["cpu"]):
        assert (record.status, code_of(record.reason)) == (status, code) and all_nan(record)
        assert all(part in record.reason for part in says), record.reason
    assert all_finite(bl.measure_speed(mlp(), X, **QUICK))


def test_finished_metrics_and_other_devices_keep_their_figures(tmp_path):
    calls = []

    def crashes_late_and_once(x):
        calls.append(1)
        if len(calls) > 10 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            segfault()
        return x @ x.T

    result, _ = quick_benchmark(
        crashes_late_and_once, X, metrics=("compute", "speed"), devices=["cpu", "cpu:0"], steps=20
    )
    assert (result.compute.macs, result.speed["cpu"].status, result.speed["cpu:0"].status) == (16, "crashed", "ok")


def test_a_model_that_eats_the_memory_is_stopped(monkeypatch):
    bl.measure_size(mlp())
    # A machine with 1.5 GiB to spare: the model really allocates, and the test machine stays safe.
    free_bytes = watch.free_bytes
    elsewhere = free_bytes() - 3 * 2**29
    monkeypatch.setattr(watch, "free_bytes", lambda: free_bytes() - elsewhere)

    def eats(x):
        kept = [torch.ones(2**24) for _ in range(48)]
        time.sleep(30)
        return kept

    result, _ = quick_benchmark(eats, X, metrics="speed")
    assert result.speed["cpu"].status == "out_of_memory"


def test_a_second_copy_that_would_not_fit_names_the_way_out(monkeypatch):
    leave_free(monkeypatch, 1000)
    result, warned = quick_benchmark(mlp(), X)
    assert result.speed["cpu"].status == "out_of_memory" and "isolate=False" in warned[0]


def test_a_full_disk_names_the_way_out(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(watch, "pack", full)
    result, warned = quick_benchmark(mlp(), X)
    assert result.size.status == "out_of_memory" and "TMPDIR" in warned[0]


def test_without_a_timeout_only_a_stall_is_cut_off(monkeypatch):
    bl.measure_speed(mlp(), X, **QUICK)
    monkeypatch.setattr(watch, "STALL_S", 3)
    hung, _ = quick_benchmark(lambda: time.sleep(600), (), metrics="speed")
    slow, _ = quick_benchmark(lambda: time.sleep(0.2), (), metrics="speed", steps=25)
    assert (hung.speed["cpu"].status, slow.speed["cpu"].status) == ("timeout", "ok")


def test_the_spawn_path(monkeypatch):
    monkeypatch.setattr(server, "START_METHOD", "spawn")

    def in_a_new_interpreter(x):
        assert "import work" in " ".join(psutil.Process().cmdline())
        return x @ x.T

    result, warned = quick_benchmark(in_a_new_interpreter, X)
    assert (result.compute.macs, warned) == (16, [])
    assert "SIGSEGV" in quick_benchmark(segfault, X)[0].speed["cpu"].reason


HANGS = """
import ctypes, os, subprocess, sys, torch
from benchmark_lib import benchmark, measure_size

def hangs():
    subprocess.Popen(["sleep", "600"])
    open("running", "w").close()
    ctypes.PyDLL(None).pause()

try:
    benchmark(hangs, (), devices="cpu")
except KeyboardInterrupt:
    print("interrupted", measure_size(torch.nn.Linear(8, 4)).num_params)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_caller(tmp_path, how):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    # A test run in the background inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + HANGS
    environment = {**os.environ, "TMPDIR": str(temporary)}
    caller = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, env=environment, stdout=subprocess.PIPE)
    try:
        eventually((tmp_path / "running").exists)
        family = psutil.Process(caller.pid).children(recursive=True)
        assert len(family) == 3 and list(temporary.iterdir())
        caller.send_signal(how)
        assert caller.communicate(timeout=60)[0] == (b"interrupted 36\n" if how == signal.SIGINT else b"")
    finally:
        caller.kill()
    eventually(lambda: all(map(is_gone, family)) and not list(temporary.iterdir()))


def test_calls_in_a_row_leak_nothing():
    def census():
        handle = server.current_server()
        processes = (psutil.Process(), psutil.Process(handle.process.pid))
        files = sorted(path.name for path in Path(handle.directory).iterdir())
        return [process.num_fds() for process in processes], len(processes[0].children(recursive=True)), files

    quick_benchmark(mlp(), X, metrics="speed")
    before = census()
    for model in [mlp(), segfault] * 10:
        quick_benchmark(model, X, metrics="speed")
    assert census() == before


@pytest.mark.parametrize("fault", [segfault, lambda: time.sleep(600)], ids=["crash", "hang"])
def test_size_and_compute_survive_the_death_of_their_job(tmp_path, fault):
    def dies_once(x):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            fault()
        return x @ x.T

    result, _ = quick_benchmark(dies_once, X, timeout=2)
    assert (result.size.status, result.compute.macs, all_nan(result.speed["cpu"])) == ("ok", 16, True)


def test_a_cleaner_that_removes_the_jobs_folder_ends_the_wait():
    def cleans(x):
        shutil.rmtree(tempfile.gettempdir())
        time.sleep(600)

    assert code_of(quick_benchmark(cleans, X, metrics="speed")[0].speed["cpu"].reason) == "folder_removed"
    assert all_finite(bl.measure_speed(mlp(), X, **QUICK))


def test_a_worker_that_never_starts_is_given_up(monkeypatch):
    monkeypatch.setattr(watch, "_START_S", 0.3)
    monkeypatch.setattr(server.Server, "submit", lambda self, folder: None)
    assert code_of(quick_benchmark(mlp(), X, metrics="speed")[0].speed["cpu"].reason) == "never_started"


@pytest.mark.parametrize("trouble", ["closed", "narrow", "absent"])
def test_a_relayed_print_cannot_raise(trouble, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    if trouble == "closed":
        stream.close()
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, None if trouble == "absent" else stream)
    assert bl.measure_speed(lambda: print("\N{CHECK MARK}"), (), progress=True, **QUICK).status == "ok"
    assert trouble != "narrow" or b"?\n" in stream.buffer.getvalue()


def test_a_timeout_names_the_stage_that_was_running():
    calls = []
    result, _ = quick_benchmark(
        lambda: calls.append(time.sleep(600 * (len(calls) > 2))), (), metrics="speed", timeout=2
    )
    assert "measuring speed" in result.speed["cpu"].reason


def test_a_death_in_one_metric_leaves_those_that_were_waiting():
    class Model(torch.nn.Linear):
        def state_dict(self):
            segfault()

    result, _ = quick_benchmark(Model(16, 1), X)
    assert [record.status for *_, record in result.records()] == ["crashed", "ok", "ok", "ok", "ok"]


@pytest.mark.skipif(sys.platform != "linux", reason="it sets another process's limits")
@pytest.mark.parametrize("whose", [[os.getpid], [os.getpid, os.getppid]], ids=["the worker", "the server too"])
def test_a_disk_that_fills_during_a_job_is_named(whose):
    def fills_the_disk(x):
        for pid_of in whose:
            process = psutil.Process(pid_of())
            process.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
        return x

    result, _ = quick_benchmark(fills_the_disk, X, metrics="speed", timeout=30)
    assert code_of(result.speed["cpu"].reason) == "disk_full"
