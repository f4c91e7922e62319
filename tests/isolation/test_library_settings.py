"""What the user set in an installed library holds in the worker. What the library noted of the caller does not."""

import importlib
import sys

import pytest
import torch

import benchmark_lib as bl

X = torch.ones(1, 4)
PACKAGE = {
    "__init__": "from .layers import Repeats",
    "late": "extra = 0",
    "config": """
import dataclasses, enum, os

class Mode(enum.Enum):
    ONCE, TWICE = 0, 1

@dataclasses.dataclass
class Options:
    extra: int = 0

PASSES, MODE, TABLE, options, _extra = 1, Mode.ONCE, {"extra": [0]}, Options(), 0
_pid = os.getpid()
_is_started, _kernel, _planned, _plans = False, None, set(), {}

def set_extra(count):
    global _extra
    if count != _extra:
        _extra = int(count)

def _start():
    global _is_started, _kernel
    _kernel = (lambda: lambda x: x)()
    _is_started = True

def run(x):
    if not _is_started:
        _start()
    if x.dim() not in _planned:
        _planned.add(x.dim())
        _plans[x.dim()] = lambda x: x
    assert _pid in (os.getpid(), os.getppid())
    return _plans[x.dim()](_kernel(x))
""",
    "layers": """
import torch
from . import config
from .config import TABLE, _planned

class Repeats(torch.nn.Linear):
    extra = 0

    def forward(self, x):
        from . import late

        extras = [config.MODE.value, TABLE["extra"][0], config.options.extra, config._extra, self.extra, late.extra]
        for _ in range(config.PASSES + sum(extras)):
            x = super().forward(x)
        return config.run(x)
""",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    (folder / "repeating").mkdir(parents=True)
    for name, source in PACKAGE.items():
        (folder / "repeating" / f"{name}.py").write_text(source)
    return folder


@pytest.fixture
def library(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    importlib.import_module("repeating.late")
    yield sys.modules["repeating"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "repeating"]:
        del sys.modules[name]


CHANGES = {
    "global": lambda library: setattr(library.config, "PASSES", 2),
    "enum": lambda library: setattr(library.config, "MODE", library.config.Mode.TWICE),
    "container": lambda library: library.config.TABLE["extra"].insert(0, 1),
    "config object": lambda library: setattr(library.config.options, "extra", 1),
    "setter": lambda library: library.config.set_extra(1),
    "class attribute": lambda library: setattr(library.Repeats, "extra", 1),
    "module that is imported late": lambda library: setattr(library.late, "extra", 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_setting_holds(library, name):
    CHANGES[name](library)
    assert bl.measure_compute(library.Repeats(4, 4), X).macs == 2 * 16


def test_what_the_library_did_in_the_caller_is_done_again(library):
    model = library.Repeats(4, 4)
    model(X)
    assert bl.measure_compute(model, X).macs == 16


def test_timms_switch_for_fused_attention(monkeypatch):
    layers = pytest.importorskip("timm.layers")
    monkeypatch.setattr(layers.config, "_USE_FUSED_ATTN", layers.config._USE_FUSED_ATTN)  # to have it put back
    layers.set_fused_attn(False)

    def model(x):
        assert not layers.use_fused_attn()
        return x @ x.T

    assert bl.measure_compute(model, X).macs == 4
