from devices.test_host_copies import HostCopies


class TestOnTheSimulatedDevice(HostCopies):
    device = "sim"
