"""Puts one CUDA card into every process that has this folder on PYTHONPATH.

The card holds no tensor. Only the calls that would reach the driver are replaced, so torch's own Python code still
decides when CUDA starts, and raises its own error in a fork of a process that had started it.
"""

import os
from types import SimpleNamespace

import torch
import torch.utils._triton

CARD = SimpleNamespace(name="Fake card", major=9, minor=0, total_memory=2**34, multi_processor_count=100, uuid="0")
driver = SimpleNamespace(touched=False, in_bad_fork=False)


class Stream(torch.Stream):
    """Optimizers and the compiler ask for the current stream, even for work on the CPU."""

    def is_capturing(self):
        return False


def touches_driver(answer):
    """A call that works anywhere, and spoils every later fork of its process."""

    def call():
        driver.touched = True
        return answer

    return call


def needs_context(answer):
    """A call that starts CUDA, and so raises in a spoiled fork."""

    def call(*_):
        torch.cuda._lazy_init()
        return answer

    return call


os.register_at_fork(after_in_child=lambda: setattr(driver, "in_bad_fork", driver.touched))
torch.cuda._is_in_bad_fork = torch._C._cuda_isInBadFork = lambda: driver.in_bad_fork

torch.cuda._device_count_nvml = lambda: 1  # NVML does not start the driver
torch._C._cuda_getDeviceCount = touches_driver(1)
torch._C._cuda_getArchFlags = touches_driver("sm_90")
torch._C._cuda_init = touches_driver(None)

stream = Stream(stream_id=0, device_index=0, device_type=1)  # 1 is CUDA
torch._C._cuda_getDevice = torch._C._accelerator_getDeviceIndex = needs_context(0)
torch._C._accelerator_getStream = torch._disable_dynamo(needs_context(stream))  # or the compiler would trace it
torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
torch.cuda._get_device_properties = lambda index: CARD
torch.cuda.default_generators = (torch.Generator(),)  # the compiler saves and restores its state
torch.utils._triton.triton_hash_with_backend = needs_context("fake")  # Triton would load the real driver
