"""An export follows what a model carries between calls, or it is refused."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.runtimes import carrying
from benchmark_lib.runtimes.carrying import carries_state
from benchmark_lib.runtimes.exported import ByName
from benchmark_lib.runtimes.exporting import ExportError
from benchmark_lib.runtimes.snapshots import Snapshot

X = torch.linspace(-1, 1, 4)


class Habits(nn.Module):
    """It has the habits that it is named, which show only after `late` calls if they can wait."""

    HARMLESS = ["counts", "counts_in_a_buffer", "logs", "caches", "reuses_a_buffer", "keeps_statistics"]
    IN_TENSORS = ["sums", "delays", "keeps_the_largest"]
    HARMFUL = [*IN_TENSORS, "warms_up", "tires", "stalls", "drifts", "queues", "calibrates", "counts_on_its_class"]
    all_calls = 0

    def __init__(self, names, late=10):
        super().__init__()
        self.names = names
        self.late = late
        self.calls = 0
        self.meter = SimpleNamespace(calls=0, drift=0.0)
        self.log = []
        self.queue = deque(maxlen=late)
        self.cache = {}
        for name, shape in {"ticks": (), "scratch": (4,), "total": (4,), "mean": (4,), "line": (late, 4)}.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("largest", torch.full((4,), -9.0))

    def forward(self, x):
        for name in self.names:
            x = getattr(self, name)(x)
        return x + 1

    def counts(self, x):
        self.calls += 1
        return x

    def counts_in_a_buffer(self, x):
        self.ticks.add_(1)
        return x

    def logs(self, x):
        self.log.append(x.shape[0])
        return x

    def caches(self, x):
        return x + self.cache.setdefault("ramp", torch.arange(4.0))

    def reuses_a_buffer(self, x):
        return self.scratch.copy_(x) * 2

    def keeps_statistics(self, x):
        self.mean.mul_(0.9).add_(x)
        return x

    def sums(self, x):
        return self.total.add_(x) + 1

    def delays(self, x):
        echo = self.line[0].clone()
        self.line.copy_(torch.cat([self.line[1:], x[None]]))
        return x + echo

    def keeps_the_largest(self, x):
        return self.largest.copy_(self.largest.maximum(x)) + 1

    def warms_up(self, x):
        self.ticks.add_(1)
        return torch.where(self.ticks > 10_000 * self.late, -x, x)

    def tires(self, x):
        self.meter.calls += 1
        return x if self.meter.calls < 10_000 * self.late else -x

    def stalls(self, x):
        self.calls += 1
        return x if self.calls % 10_000 else -x

    def drifts(self, x):
        self.meter.drift += 1e-8
        return x + self.meter.drift

    def queues(self, x):
        self.queue.append(None)
        return x if len(self.queue) < self.late else -x

    def calibrates(self, x):
        return x / self.cache.setdefault("scale", x.abs().max())

    def counts_on_its_class(self, x):
        Habits.all_calls += 1
        return x * Habits.all_calls


def verdict(model, forgets):
    """On a stand-in for a file, which starts afresh in each call if it `forgets`."""
    module = ByName(model, ["x"])

    def open_file():
        file = copy.deepcopy(module)
        return lambda inputs: (copy.deepcopy(file) if forgets else file)(inputs["x"])

    before = Snapshot(module)
    try:
        return carries_state(module, {"x": X}, open_file)
    except ExportError:
        return "refused"
    finally:
        assert before.is_current()


@pytest.mark.parametrize("name", Habits.HARMFUL)
@pytest.mark.parametrize("late", [10, 2000])
def test_state_is_found_however_late_it_shows(name, late, monkeypatch):
    monkeypatch.setattr(carrying, "_PATIENCE_S", 0)  # as for a slow model
    assert verdict(Habits([name], late), forgets=True) == "refused"


def test_counting_and_caching_are_not_taken_for_state():
    assert verdict(Habits(Habits.HARMLESS), forgets=True) is False


@pytest.mark.parametrize("name", Habits.IN_TENSORS)
def test_a_file_that_follows_the_state_is_taken_unless_python_has_more(name):
    assert verdict(Habits([name]), forgets=False) is True
    assert verdict(Habits([name, "tires"]), forgets=False) == "refused"


@pytest.mark.parametrize("seed", range(4))
def test_an_export_is_right_on_every_later_call_or_is_refused(seed):
    pytest.importorskip("onnxruntime")
    chance = random.Random(seed)
    harmful = chance.sample(Habits.HARMFUL, seed % 2)
    model = Habits(chance.sample(Habits.HARMLESS, 4) + harmful, late=chance.randrange(5, 40))
    twin = copy.deepcopy(model)
    try:
        artifact = bl.OnnxRuntime().prepare(model, [bl.Inputs(X)], torch.device("cpu"))
    except bl.UnsupportedDeviceError as error:
        assert harmful, error
        return
    assert not harmful and (model.calls, model.log, model.cache, model.ticks) == (0, [], {}, 0)
    for x in torch.randn(50, 4, generator=torch.Generator().manual_seed(seed)):
        torch.testing.assert_close(artifact(x), twin(x))
