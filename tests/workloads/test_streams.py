"""Data that is read while the model is timed."""

import math
import multiprocessing
import os
import time

import loaders
import numpy as np
import psutil
import pytest
import torch
from helpers import QUICK, all_nan, quick_benchmark, segfault
from torch import nn
from torch.utils.data import DataLoader

from benchmark_lib import (
    OnnxRuntime,
    Samples,
    Serving,
    Stream,
    Training,
    benchmark,
    compare,
    diagnose,
    largest_batch,
    load,
    measure_speed,
)


def stream_of(dataset, batch_size=4, **settings):
    return Stream(DataLoader(dataset, batch_size, **settings), with_targets=True)


def codes(record):
    return [note.code for note in record.notes]


def assert_ended(folder):
    readers = {int(path.name) for path in folder.iterdir()} - {os.getpid()}
    assert readers
    deadline = time.monotonic() + 20
    while living := [pid for pid in readers if is_alive(pid)]:
        assert time.monotonic() < deadline, living
        time.sleep(0.05)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("workload", [None, Training(), Training(accumulate=3)], ids=repr)
def test_a_step_holds_the_wait_for_each_of_its_batches(workload, tmp_path):
    options = {"workload": workload} if workload else {}
    batches = workload.accumulate if workload else 1
    result, warned = quick_benchmark(nn.Linear(4, 2), stream_of(loaders.Points(read_s=0.002)), **options)
    speed = result.speed["cpu"]
    assert not warned and (speed.calls, speed.batch_size) == (3, 4)
    assert 8 * batches <= speed.data_wait_ms < speed.mean_ms and speed.epoch_start_ms >= 8
    assert speed.samples_per_s == pytest.approx(1e3 * 4 * batches / speed.mean_ms)
    assert result.compute.macs == batches * 4 * 8 * (2 if workload else 1)
    result.save(tmp_path / "result.json")
    assert load(tmp_path / "result.json").speed["cpu"].data_wait_ms == speed.data_wait_ms


class Counted:
    """An epoch of 1, 2 and 3 rows."""

    def __iter__(self):
        return iter([torch.ones(rows, 4) for rows in (1, 2, 3)])


def test_the_start_of_an_epoch_is_no_timed_call():
    speed = measure_speed(nn.Linear(4, 2), Stream(Counted()), steps=6)
    assert [(shape.elements, shape.calls) for shape in speed.shapes] == [(8, 3), (12, 3)]
    assert speed.batch_size == 2.5


def test_an_epoch_of_one_batch_is_timed_with_a_note():
    speed = measure_speed(nn.Linear(4, 2), Stream([torch.ones(2, 4)]), steps=4)
    assert speed.calls == 4 and "short_epochs" in codes(speed)


def test_workers_that_deliver_in_bursts_show_in_the_median():
    stream = stream_of(loaders.Points(length=400, read_s=0.02), num_workers=4)
    speed = measure_speed(nn.Linear(4, 2), stream, steps=12, warmup=0)
    assert speed.p50_ms > speed.data_wait_ms / 3


@pytest.mark.parametrize(
    ("stream", "code", "words"),
    [
        (stream_of(loaders.Points(length=0)), "loader_empty", "DataLoader(Points"),
        (stream_of(loaders.Points(length=3), drop_last=True), "loader_empty", "DataLoader(Points"),
        (stream_of(loaders.Breaks(at=5)), "loader_failed", "truncated"),
        (stream_of(loaders.Breaks(at=50), num_workers=1), "loader_failed", "batch 12"),
        (Stream([torch.ones(3, 4)], with_targets=True), "loader_failed", "(sample, target)"),
    ],
)
def test_a_bad_loader_is_named(stream, code, words):
    result, _ = quick_benchmark(nn.Linear(4, 2), stream, metrics=("size", "speed"), steps=30)
    speed = result.speed["cpu"]
    assert all_nan(speed) and speed.reason.code == code and words in speed.reason
    assert result.size.num_params == 10


def test_a_loader_that_crashes_does_not_reach_the_caller():
    result, _ = quick_benchmark(nn.Linear(4, 2), stream_of(loaders.Breaks(at=0, how="crash")), metrics="speed")
    assert result.speed["cpu"].status == "crashed" and "in the loader" in result.speed["cpu"].reason


class CrashesLate(nn.Linear):
    def forward(self, x):
        if x[0, 0] > 0.6:
            segfault()
        return super().forward(x)


@pytest.mark.parametrize("ending", ["done", "in place", "crash", "timeout"])
def test_the_workers_end_with_the_job(ending, tmp_path):
    hangs_at = {"crash": 48, "timeout": 8}.get(ending)
    stream = stream_of(loaders.SignsIn(tmp_path, hangs_at), num_workers=2, persistent_workers=True)
    model = CrashesLate(4, 2) if ending == "crash" else nn.Linear(4, 2)
    options = {"in place": {"isolate": False}, "timeout": {"timeout": 3}}.get(ending, {})
    result, _ = quick_benchmark(model, stream, metrics="speed", steps=20, **options)
    assert result.speed["cpu"].status == {"crash": "crashed", "timeout": "timeout"}.get(ending, "ok")
    assert_ended(tmp_path)


def test_ctrl_c_in_place_ends_the_workers(tmp_path):
    def interrupted(x):
        if x[0, 0] > 0.6:
            raise KeyboardInterrupt
        return x + 1

    stream = stream_of(loaders.SignsIn(tmp_path), num_workers=2)
    with pytest.raises(KeyboardInterrupt):
        measure_speed(interrupted, stream, steps=20, isolate=False)
    assert_ended(tmp_path)


def test_the_users_loader_is_left_as_it_was():
    generator = torch.Generator().manual_seed(1)
    loader = DataLoader(loaders.Points(), 4, shuffle=True, generator=generator, num_workers=1, persistent_workers=True)
    epoch = iter(loader)
    next(epoch)
    state = generator.get_state()
    children = set(multiprocessing.active_children())
    for isolate in (True, False):
        assert measure_speed(nn.Linear(4, 2), Stream(loader, with_targets=True), isolate=isolate, **QUICK).calls == 3
    assert torch.equal(generator.get_state(), state) and set(multiprocessing.active_children()) == children
    assert len(list(epoch)) == 15


def test_samples_leave_a_loaders_order_as_it_was():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()
    assert len(Samples(DataLoader(loaders.Points(), 4, shuffle=True, generator=generator), with_targets=True)) == 16
    assert torch.equal(generator.get_state(), state)


def test_memory_does_not_grow_with_the_data():
    def resident_mib(x):
        sizes.append(psutil.Process().memory_info().rss / 2**20)
        return x[:, :1] + 1

    sizes = []
    measure_speed(resident_mib, Stream(DataLoader(loaders.Endless(), 1)), steps=600, isolate=False, batch_size=1)
    assert sizes[-1] - sizes[50] < 100  # of the 550 MiB that were read in between


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_memory_map_is_opened_anew_and_not_copied(mode, tmp_path):
    class Tokens:
        def __iter__(self):
            assert self.rows.base.filename == str(tmp_path / "rows.npy") and self.rows[1].tolist() == [21, 22]
            if mode == "r+":
                self.rows[0] = 0
            return iter([torch.ones(1, 4)] * 9)

    np.save(tmp_path / "rows.npy", np.arange(100).reshape(10, 10))
    tokens = Tokens()
    tokens.rows = np.load(tmp_path / "rows.npy", mmap_mode=mode)[1:, 1:3]
    assert measure_speed(nn.Linear(4, 2), Stream(tokens), **QUICK).calls == 3
    assert tokens.rows[0].tolist() == [11, 12]


def test_larger_batches_later_on_make_the_peak_a_bound():
    result, _ = quick_benchmark(nn.Linear(4, 2), Stream(DataLoader(loaders.Growing(), None)), steps=19)
    assert "peak_mib" in result.memory["cpu"].lower_bounds and result.compute.estimated


def test_smaller_batches_later_on_make_the_macs_an_estimate():
    result, _ = quick_benchmark(nn.Linear(4, 2), Stream([torch.ones(64, 4)] * 9 + [torch.ones(2, 4)] * 9), steps=15)
    assert result.compute.estimated and not result.memory["cpu"].lower_bounds


def test_a_model_that_edits_its_batch_leaves_a_list_alone():
    batches = [torch.ones(2, 4) for _ in range(3)]
    measure_speed(lambda x: x.mul_(2), Stream(batches), isolate=False, **QUICK)
    assert all(batch.eq(1).all() for batch in batches)


def test_candidates_get_the_same_shuffled_batches_and_are_timed_apart():
    model = nn.Linear(4, 2)
    stream = stream_of(loaders.Points(), shuffle=True)
    found = compare({"one": model, "other": model}, stream, metrics="speed", devices="cpu", **QUICK)
    assert found.agreement["other"].max_abs_error == 0 and "timed_apart" in codes(found)


def test_an_export_takes_the_short_last_batch():
    pytest.importorskip("onnxruntime")
    speed = measure_speed(nn.Linear(4, 2), stream_of(loaders.Points(length=50)), backend=OnnxRuntime(), steps=24)
    assert [shape.elements for shape in speed.shapes] == [8, 16]


def test_what_cannot_take_a_stream_says_so():
    stream = stream_of(loaders.Points())
    with pytest.raises(ValueError, match="Samples"):
        benchmark(nn.Linear(4, 2), stream, workload=Serving(10))
    with pytest.raises(ValueError, match="Samples"):
        largest_batch(nn.Linear(4, 2), stream)


@pytest.mark.parametrize(("dataset", "cause"), [({"read_s": 0.01}, "reading"), ({"transform_s": 0.01}, "transforming")])
def test_diagnose_names_what_the_model_waits_for(dataset, cause, tmp_path):
    points = loaders.Points(**dataset)
    points.transform = None
    found = diagnose(nn.Linear(4, 2), stream_of(points, num_workers=0), workload=Training(), max_time=0.2)
    assert found.bound == "data" and found.findings[0].code == "data_wait"
    assert list(found.parts_ms) == ["data", "copy", "forward", "backward", "update"]
    assert math.isclose(sum(found.parts_ms.values()), found.latency_ms)
    assert math.isclose(found.ops["time_ms"].sum(), found.latency_ms)
    assert found.loading.batch_ms >= 40 and found.loading.workers_needed > 1
    assert (found.loading.transform_ms > 4) == (cause == "transforming")
    found.save(tmp_path / "found.json")
    assert load(tmp_path / "found.json").loading == found.loading
    assert found.plot().axes


@pytest.mark.gpu
def test_a_card_is_given_each_batch_inside_the_step():
    stream = stream_of(loaders.Points(read_s=0.002), pin_memory=True)
    speed = measure_speed(nn.Linear(4, 2), stream, workload=Training(), device="cuda", **QUICK)
    assert speed.data_wait_ms >= 7 and speed.copy_ms > 0
