import gc

import pytest
import simulated_device


@pytest.fixture(autouse=True)
def card():
    """The simulated card's settings, which workers see too."""
    gc.collect()  # what an earlier test left on the device
    simulated_device.card.reset()
    yield simulated_device.card
    simulated_device.synchronize()
