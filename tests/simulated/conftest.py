import gc

import pytest
import torch

if CAN_SIMULATE := hasattr(torch._C, "_acc"):  # torch 2.9 cannot register a device from Python
    import simulated_device
collect_ignore_glob = [] if CAN_SIMULATE else ["*"]


@pytest.fixture(autouse=True)
def card():
    """The simulated card's settings, which workers see too."""
    gc.collect()  # what an earlier test left on the device
    simulated_device.card.reset()
    yield simulated_device.card
    simulated_device.synchronize()
