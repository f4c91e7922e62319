"""What is saved can be opened and told apart, and a file that cannot be written costs nothing else."""

import errno
import json
import os
from dataclasses import dataclass

import pytest
import torch
from helpers import quick_benchmark, with_warnings

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.data.format import plain_value
from benchmark_lib.data.metrics import SizeRecord, SpeedRecord
from benchmark_lib.extend import Metric, Record, figure

RESULT = bl.BenchmarkResult(name="net", size=SizeRecord(num_params=36))


def test_a_pipe_gets_the_file_and_one_without_a_reader_is_refused(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with pytest.raises(OSError, match="pipe"):
        RESULT.save(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        RESULT.save(pipe)
        assert json.load(reader)["result"]["name"] == "net"
    assert pipe.is_fifo()


def test_a_failed_save_costs_neither_the_answer_nor_the_other_files(tmp_path, monkeypatch, capfd):
    def full(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    RESULT.save("net.json")
    monkeypatch.setattr(bl.BenchmarkResult, "save", full)
    assert main("show net.json --save copy.json --csv net.csv".split()) == 2
    printed = capfd.readouterr()
    assert "36" in printed.out and "copy.json" in printed.err and "36" in (tmp_path / "net.csv").read_text()


def test_long_labels_differ_wherever_their_values_do():
    labels = {plain_value([*range(100), middle, *range(100)]) for middle in range(3)}
    assert len(labels) == 3 and max(map(len, labels)) <= 200


def test_points_of_one_name_are_checked_apart(tmp_path):
    results = [bl.BenchmarkResult(name="x", size=SizeRecord(num_params=count)) for count in (99, 1)]
    bl.Sweep(results=results).save(tmp_path / "sweep.json")
    line = ["check", str(tmp_path / "sweep.json"), "--limit", "size_num_params=5"]
    choices = [[], ["--name", "x"], ["--name", "x #1"], ["--name", "x #2"]]
    assert [main(line + choice) for choice in choices] == [2, 2, 1, 0]


@dataclass(frozen=True)
class Level(Record):
    value: float = figure("Level")


@pytest.mark.parametrize("fields", [{"status": "broken"}, {"reason": 404}, {"lower_bounds": "value"}, {"partial": 0.5}])
def test_a_record_that_would_not_open_fails_its_metric_alone(fields, tmp_path):
    class Gauge(Metric):
        name = "gauge"
        record = Level

        def measure(self, step):
            return Level(1.0, **fields)

    result, _ = quick_benchmark(torch.nn.PReLU(), torch.ones(1), metrics=["size", Gauge()], isolate=False)
    result.save(tmp_path / "result.json")
    loaded = bl.load(tmp_path / "result.json")
    assert (loaded.size.num_params, loaded.custom["gauge"]["cpu"].status) == (1, "failed")


WIPE = "\x1b[2J\x9b2J\r\x07"


def is_harmless(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "command",
    ["check --limit size_num_params=99", "check --limit speed_cpu_p50_ms=1", "check --baseline net.json", "show"],
)
def test_no_command_passes_a_files_control_characters_on(command, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    speed = {"cpu": SpeedRecord(status="failed", reason=WIPE)}
    bl.BenchmarkResult(name=f"net{WIPE}", size=RESULT.size, speed=speed).save("net.json")
    name, *flags = command.split()
    main([name, "net.json", *flags])
    printed = capfd.readouterr()
    assert "net" in printed.out and is_harmless(printed.out + printed.err)


def test_nor_does_a_warning_or_an_error():
    def model(x):
        raise RuntimeError(f"no{WIPE}kernel")

    options = {"metrics": "speed", "devices": "cpu", "isolate": False, "name": WIPE}
    _, (warning,) = with_warnings(bl.benchmark, model, torch.ones(1), **options)
    with pytest.raises(bl.BenchmarkError) as raised:
        bl.benchmark(model, torch.ones(1), strict=True, **options)
    assert is_harmless(warning) and is_harmless(str(raised.value))


def test_the_joiners_in_persian_and_in_emoji_are_text():
    name = "\u0645\u06cc\u200c\u0631\u0648 \U0001f469\u200d\U0001f52c"
    assert name in repr(bl.BenchmarkResult(name=name, size=RESULT.size))
