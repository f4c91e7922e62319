"""A seeded draw of published architectures. `benchmarks/architectures.py` runs them all."""

import os
import random

import pytest
from plain_torch import check_meta, checks_for
from published import BUILDERS, decoder, from_timm, from_torchvision

SEED = int(os.environ.get("ARCHITECTURE_SEED", "0"))


GROUPS = [
    [name for name, builder in BUILDERS.items() if builder.func is family]
    for family in (decoder, from_timm, from_torchvision)  # a decoder is sure to have a step of each kind
]


@pytest.mark.parametrize("name", [random.Random(SEED).choice(group) for group in GROUPS])
def test_a_drawn_architecture_is_measured_as_plain_torch_runs_it(name):
    pytest.importorskip(name.partition("/")[0])
    for check in checks_for(name).values():
        check(name)


@pytest.mark.parametrize("kind", ["bart", "pegasus", "longt5", "git", "wav2vec2", "hubert"])
def test_an_architecture_that_reads_its_masks_is_counted_and_predicted_on_the_meta_device(kind):
    pytest.importorskip("transformers")
    check_meta(f"transformers/{kind}")
