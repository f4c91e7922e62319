"""Whatever happens to a store or to a worker, no point is lost, and no accident is taken for an answer."""

import errno
import itertools
import math
import os
import signal
import subprocess
import threading

import pytest
import torch
from helpers import with_warnings
from torch import nn

import benchmark_lib as bl
from benchmark_lib.questions.measure.result import BenchmarkResult
from benchmark_lib.questions.sweep import store
from benchmark_lib.questions.sweep.store import Measured, Store

HERE = {"metrics": "size", "devices": "cpu", "isolate": False}


def opened(path, threads=1):
    return Store(path, lambda version: {"threads": threads})


def add(to, *names):
    for name in names:
        to.add(name, Measured(BenchmarkResult(name=name)))


def names_in(path):
    return [result.name for result in bl.load(path).results]


@pytest.fixture
def path(tmp_path):
    add(opened(tmp_path / "points.jsonl"), "a", "b")
    return tmp_path / "points.jsonl"


def test_a_neighbour_may_be_killed_at_any_byte_of_its_line(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", bool)
    monkeypatch.setattr(store, "_TAIL_BYTES", 16)
    mine = opened(path)
    whole = path.read_bytes()
    start = whole.rindex(b'{"key"')
    for end, zeros in itertools.product(range(start, len(whole) - 1), (b"", b"\0" * 40)):
        path.write_bytes(whole[:end] + zeros)
        assert names_in(path) == ["a"]
        add(mine, "c")
        assert names_in(path) == ["a", "c"]


def test_sweeps_that_begin_one_store_at_once_keep_every_point(tmp_path):
    path = tmp_path / "shared.jsonl"
    names = [[f"{writer}{number}" for number in range(10)] for writer in "abcd"]
    writers = [threading.Thread(target=lambda own=own: add(opened(path), *own)) for own in names]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(names_in(path)) == list(itertools.chain(*names))


@pytest.mark.parametrize("ending", [b",}\n", b",}", b"}}", b"} # slow\n", b', "by": "\xb5"}'])
def test_a_slip_in_the_last_line_is_named_and_left_for_its_author(path, ending):
    content = path.read_bytes().removesuffix(b"}\n") + ending
    path.write_bytes(content)
    for read in (bl.load, opened):
        with pytest.raises(ValueError, match="Line 3 "):
            read(path)
    assert path.read_bytes() == content


def test_a_short_line_that_no_kill_left_is_not_dropped_in_silence(path):
    path.write_bytes(path.read_bytes()[:-9] + b"\r\n\r\n")
    with pytest.warns(bl.BenchmarkWarning, match="Line 3 "):
        assert names_in(path) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_store_in_another_encoding_names_it(path, encoding):
    path.write_text(path.read_text(), encoding=encoding)
    for read in (bl.load, opened):
        with pytest.raises(ValueError, match=encoding.upper()):
            read(path)


def test_blank_lines_may_come_before_the_header(path):
    path.write_bytes(b"\r\n\n" + path.read_bytes())
    add(opened(path), "c")
    assert names_in(path) == ["a", "b", "c"]


def test_the_limit_on_a_store_is_for_each_line(path, monkeypatch):
    for module in ("questions.sweep.store", "data.text"):
        monkeypatch.setattr(f"benchmark_lib.{module}.LARGEST_FILE_BYTES", 1000)
    add(opened(path), *"cdefghijklmnop")
    with pytest.raises(ValueError, match="MiB"):
        add(opened(path), "q" * 1000)
    assert path.stat().st_size > 1000 and len(names_in(path)) == 16
    os.truncate(path, 2**20)
    with pytest.raises(ValueError, match=r"Line 18 .*MiB"):
        bl.load(path)


def linear(width):
    return nn.Linear(width, 1, bias=False), ()


def test_a_pipe_is_no_store(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe"):
        bl.sweep(linear, {"width": [1]}, store=tmp_path / "pipe", **HERE)


def test_points_that_a_full_disk_refused_are_stored_once_there_is_room(tmp_path, monkeypatch):
    append = store._append
    tries = itertools.count()

    def append_unless_full(file, line):
        if next(tries) in (1, 2):
            append(file, line[:50])
            file.truncate(file.tell() - 1)
            raise OSError(errno.ENOSPC, "No space left on device")
        append(file, line)

    monkeypatch.setattr(store, "_append", append_unless_full)
    _, warned = with_warnings(bl.sweep, linear, {"width": [1, 2, 3, 4]}, store=tmp_path / "s.jsonl", **HERE)
    assert len(warned) == 1 and names_in(tmp_path / "s.jsonl") == [f"width={width}" for width in (1, 2, 3, 4)]


def test_a_sweep_whose_store_is_taken_over_gives_its_figures_and_leaves_that_store_alone(path):
    others = str(path)
    mine = f"{path}.mine"

    def build(width):
        if width == 2:
            os.replace(others, mine)
        return linear(width)

    found, warned = with_warnings(bl.sweep, build, {"width": [1, 2, 3]}, store=mine, **HERE)
    assert [result.size.num_params for result in found.results] == [1, 2, 3]
    assert len(warned) == 1 and names_in(mine) == ["a", "b"]


def test_a_point_that_was_terminated_is_measured_again(tmp_path):
    def build(width):
        if not os.path.lexists(mark):
            os.mkdir(mark)
            os.kill(os.getpid(), signal.SIGTERM)
        return linear(width)

    mark = str(tmp_path / "once")
    statuses = []
    for _ in range(2):
        found, _ = with_warnings(bl.sweep, build, {"width": [1]}, store=tmp_path / "s.jsonl", metrics="size")
        statuses.append(found.results[0].size.status)
    assert statuses == ["crashed", "ok"]


def signalled(number, mark=None):
    "A model whose worker gets that signal at a batch of two: once if there is a `mark`, or else always."

    def model(x):
        if len(x) == 2 and not (mark and mark.exists()):
            if mark:
                mark.touch()
            os.kill(os.getpid(), number)
        return x + 1

    return model


FITS_FOUR = {"sample": torch.ones(1, 2**18), "limits": {"memory_cpu_peak_mib": 9}, "batch_size": 1, "steps": 1}


def test_one_kill_does_not_end_a_search_for_the_largest_batch(tmp_path):
    found = bl.largest_batch(signalled(signal.SIGKILL, tmp_path / "once"), **FITS_FOUR)
    assert (tmp_path / "once").exists() and found.point["batch_size"] == 4


def test_a_search_that_is_terminated_again_has_no_answer():
    with pytest.raises(bl.BenchmarkError) as raised:
        bl.largest_batch(signalled(signal.SIGTERM), **FITS_FOUR)
    assert raised.value.reason.code == "terminated"


@pytest.mark.parametrize("question", [bl.sweep_batch_sizes, bl.sweep_threads])
def test_an_endless_axis_is_refused(question):
    with pytest.raises(ValueError, match="100,000"):
        question(torch.neg, torch.ones(1), itertools.count(1))


@pytest.mark.parametrize(
    "ask",
    [
        lambda **more: bl.benchmark(torch.neg, torch.ones(1), **more),
        lambda **more: bl.capacity(torch.neg, torch.ones(1), p99_ms=5, **more),
        lambda **more: bl.compare({"a": torch.neg, "b": torch.abs}, torch.ones(1), **more),
        lambda **more: bl.compare_backends(nn.ReLU(), torch.ones(1), **more),
        lambda **more: bl.compare_revisions("torch:neg", **more),
        lambda **more: bl.diagnose(torch.neg, torch.ones(1), **more),
        lambda **more: bl.largest_batch(torch.neg, torch.ones(1), **more),
        lambda **more: bl.profile_layers(nn.ReLU(), torch.ones(1), **more),
        lambda **more: bl.sweep(linear, {"width": [1]}, **more),
    ],
)
def test_an_endless_max_time_is_refused_by_name(ask):
    with pytest.raises(ValueError, match="`max_time`"):
        ask(max_time=math.inf)


def test_a_full_disk_under_the_model_is_no_batch_that_does_not_fit():
    def model(x):
        if len(x) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return x + 1

    with pytest.raises(bl.BenchmarkError) as raised:
        bl.largest_batch(model, **FITS_FOUR, isolate=False)
    assert raised.value.reason.code == "disk_full"


def test_a_store_with_old_mac_line_ends_names_them(path):
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r"))
    with pytest.raises(ValueError, match="CR"):
        bl.load(path)


def as_wide_as_the_file_says(rows):
    with open("width.txt") as file:
        return nn.Linear(rows, int(file.read()), bias=False), ()


def through_a_file_of_its_own(rows):
    subprocess.run(f"echo {rows} > width.txt", shell=True, check=True)
    return as_wide_as_the_file_says(rows)


def test_points_from_before_a_change_are_not_shown_beside_later_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for width, grid in ((2, [1, 2, 3]), (100, [1, 2])):
        (tmp_path / "width.txt").write_text(str(width))
        bl.sweep(as_wide_as_the_file_says, {"rows": grid}, store="store.jsonl", **HERE)
    found, warned = with_warnings(bl.load, "store.jsonl")
    assert [result.size.num_params for result in found.results] == [100, 200] and "width.txt" in warned[0]


def test_a_file_that_each_point_writes_for_itself_is_no_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bl.sweep(through_a_file_of_its_own, {"rows": [1, 2, 3]}, store="store.jsonl", **HERE)
    assert [result.size.num_params for result in bl.load("store.jsonl").results] == [1, 4, 9]


def test_saving_does_not_replace_a_store(tmp_path):
    path = tmp_path / "store.jsonl"
    found = bl.sweep(lambda width: (nn.Linear(width, 1), ()), {"width": [1]}, store=path, **HERE)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="store.jsonl"):
        found.save(path)
    assert path.read_bytes() == before
