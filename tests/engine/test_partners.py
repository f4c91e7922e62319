"""Two jobs that need each other go through the runner as one."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import segfault

from benchmark_lib.base.notes import code_of
from benchmark_lib.base.progress import Progress
from benchmark_lib.data.record import Record
from benchmark_lib.devices.device import Device
from benchmark_lib.engine.job import Job
from benchmark_lib.engine.subject import Subject
from benchmark_lib.engine.tasks import Task
from benchmark_lib.options import Options
from benchmark_lib.runner import run_on_devices


@dataclass
class Meet(Task):
    """Ends only once the other task has come too."""

    name: str
    folder: Path
    record = Record

    def run(self, sessions):
        with sessions[0].warm():
            (self.folder / str(os.getpid())).touch()
            while len(os.listdir(self.folder)) < 2:
                time.sleep(0.01)
        return Record()


def meet(folder, partners_model, device):
    options = Options().updated(timeout=60)
    partner = Job([Subject.of(partners_model, (), options)], None, [Meet("second", folder)])
    subjects = [Subject.of(int, (), options)]
    tasks = [Meet("first", folder)]
    outcome = run_on_devices(subjects, tasks, [Device.parse(device)], options, Progress(False), partner=partner)
    return outcome.records["first", device], outcome.records["second", device]


@pytest.mark.parametrize(("device", "status"), [("cpu", "ok"), ("cuda:99", "unavailable")])
def test_partners_run_at_once_behind_one_guard(tmp_path, device, status):
    assert [record.status for record in meet(tmp_path, int, device)] == [status, status]


def test_the_death_of_one_stops_the_other(tmp_path):
    first, second = meet(tmp_path, segfault, "cpu")
    assert (code_of(first.reason), second.status) == ("partner_lost", "crashed")
