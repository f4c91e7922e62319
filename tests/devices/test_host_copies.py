"""What crosses to the host, and when. Here it runs on CUDA, and in `tests/simulated` on its device."""

from itertools import accumulate

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.devices.device import Device
from benchmark_lib.engine.preserve import preserved_model
from benchmark_lib.model import feeding
from benchmark_lib.model.inputs import map_inputs
from benchmark_lib.sensors.kineto import host_allocations
from benchmark_lib.step.step import Step


class HostCopies:
    device: str

    def test_a_backup_of_the_weights_takes_one_copy_on_the_host(self, monkeypatch):
        monkeypatch.setattr(feeding, "_PIECE_BYTES", 2**16)
        model = nn.Linear(1024, 1024, bias=False).to(self.device)
        last = model.weight[-1, -1].item()

        def change_and_restore():
            with preserved_model(model):
                model.weight.data[-1, -1:].add_(1)

        assert max(accumulate(host_allocations(change_and_restore))) < 1.25 * model.weight.nbytes
        assert model.weight[-1, -1].item() == last

    def test_no_sample_is_downloaded_between_timed_calls(self):
        samples = bl.Samples([torch.ones(2, 1024) for _ in range(5)])
        there = samples._map(lambda sample: map_inputs(lambda x: x.to(self.device), sample))
        step = Step.of(lambda x: x, there, Device.parse(self.device))
        step.call()
        timer = step.timer()
        assert host_allocations(lambda: timer.exactly(15)) == []


@pytest.mark.gpu
class TestOnCuda(HostCopies):
    device = "cuda"
