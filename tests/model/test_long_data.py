"""`Samples` stands for all of the data, or its figures are marked."""

import itertools

import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.model import samples

HERE = {"devices": "cpu", "isolate": False, "steps": 3}
BY_LENGTH = [torch.ones(1, length, 4) for length in (1, 8, 16, 32) for _ in range(100)]
MEAN_MACS = 16 * (1 + 8 + 16 + 32) / 4


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return len(BY_LENGTH)

    def __getitem__(self, index):
        return BY_LENGTH[index]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(samples, "_USUAL_LIMIT", 100)
    monkeypatch.setattr(samples, "_MOST_READ", 500)


@pytest.mark.parametrize(
    ("make", "error", "has_seen_all"),
    [
        (lambda: BY_LENGTH, 0, True),
        (Texts, 0, False),
        (lambda: iter(BY_LENGTH), 0.15, True),
        (lambda: torch.utils.data.DataLoader(Texts(), batch_size=None), 0.15, True),
    ],
    ids=["list", "dataset", "iterator", "loader"],
)
def test_sorted_data_is_not_judged_by_its_start(make, error, has_seen_all):
    result = bl.benchmark(nn.Linear(4, 4), bl.Samples(make()), metrics=("compute", "memory"), **HERE)
    assert result.compute.macs == pytest.approx(MEAN_MACS, rel=error) and result.compute.estimated
    assert ("peak_mib" in result.memory["cpu"].lower_bounds) != has_seen_all


def test_a_large_sample_that_was_not_chosen_makes_the_peak_a_bound():
    data = bl.Samples([*[torch.ones(1, 4)] * 400, torch.ones(999, 4)], limit=2)
    result = bl.benchmark(nn.Linear(4, 4), data, metrics="memory", **HERE)
    assert "peak_mib" in result.memory["cpu"].lower_bounds
    with pytest.raises(bl.InconclusiveError, match="memory_cpu_peak_mib"):
        bl.check(result, {"memory_cpu_peak_mib": 0.01})


def test_a_mean_over_a_choice_of_texts_passes_no_limit():
    layer = nn.Linear(4, 4)
    texts = bl.Samples([*["a"] * 400, "a" * 9999], limit=2)
    result = bl.benchmark(lambda text: layer(torch.ones(len(text), 4)), texts, metrics="compute", **HERE)
    assert result.compute.estimated
    with pytest.raises(bl.InconclusiveError, match="compute_macs"):
        bl.check(result, {"compute_macs": 100})


def test_the_start_of_endless_data_passes_no_limit_unless_it_was_asked_for():
    def measured(**options):
        endless = bl.Samples(itertools.repeat(torch.ones(1, 4)), **options)
        return bl.benchmark(nn.Linear(4, 4), endless, metrics=("compute", "speed"), **HERE)

    bl.check(measured(limit=5), {"compute_macs": 16})
    result = measured()
    assert result.compute.partial and result.speed["cpu"].partial and "(partial)" in repr(result)
    for key in ("compute_macs", "speed_cpu_p50_ms"):
        with pytest.raises(bl.InconclusiveError, match=key):
            bl.check(result, {key: 1000})
