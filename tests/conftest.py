import random
import signal
import subprocess
import sys
import textwrap
import zlib

import numpy as np
import pytest
import torch
import zoo
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)


def pytest_collectstart():
    seed()  # for the samples that a file draws as it is imported


def pytest_runtest_setup(item):
    seed()  # so that a test draws the same whichever tests ran before it
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A fixture that tests share draws numbers of its own, whichever test is the first to ask for it."""
    if fixturedef.scope == "function":
        return (yield)
    seed(zlib.crc32(fixturedef.argname.encode()))
    try:
        return (yield)
    finally:
        seed()


@pytest.fixture(autouse=True)
def default_child_signal():
    """A DataLoader's workers leave a handler for SIGCHLD behind, which would run for every later test's children."""
    yield
    if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


@pytest.fixture(params=zoo.CASES)
def case(request):
    """Each model of the zoo, as (name, model, inputs, MACs, parameters)."""
    from helpers import build_case

    return request.param, *build_case(request.param)


@pytest.fixture
def run_script(tmp_path):
    """Run source code as a script without a main guard, in an empty directory."""

    def run(source, **options):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done

    return run
