"""Outputs that are too large to keep are judged as whole ones are."""

import math
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.model import digests, outputs
from benchmark_lib.model.agreement import agreement_of
from benchmark_lib.model.answers import same_answers
from benchmark_lib.model.outputs import Outputs, outputs_of

LOGITS = torch.randn(3, 20, 1001, generator=torch.Generator().manual_seed(0))
CROWD = 2**15  # so many samples leave room for 2,048 elements, and blocks of 176


@pytest.fixture(autouse=True, scope="module")
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digests, "PIECE_ELEMENTS", 2**13)
        yield


def judged(expected, found, **tolerances):
    return agreement_of(outputs_of(expected, samples=CROWD), outputs_of(found, samples=CROWD), **tolerances)


@given(st.integers(0, LOGITS.numel() - 1), st.sampled_from([1.0, -1.0, math.nan, math.inf]))
def test_one_wrong_element_is_found_wherever_it_is(position, change):
    spoiled = LOGITS.clone()
    spoiled.view(-1)[position] += change
    found = judged(LOGITS, spoiled)
    assert not found.agrees and found.lower_bounds == ("max_abs_error",)
    assert 0 < found.max_abs_error <= (1.001 if math.isfinite(change) else math.inf)


@given(st.integers(0, LOGITS.numel() - 1))
def test_integers_must_be_equal(position):
    labels = (100 * LOGITS).long()
    spoiled = labels.clone()
    spoiled.view(-1)[position] += 1
    assert judged(labels, labels.int().numpy()).agrees and not judged(labels, spoiled).agrees


@pytest.mark.parametrize("mask", [0.0, -1e9, -math.inf])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.numpy(),
        lambda x: x.bfloat16(),
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: x * 1.0009 + 0.003,
        lambda x: x + 0.003 * x.sign(),
        lambda x: x * 1.01,
        lambda x: x.flip(1),
    ],
    ids=["numpy", "bf16", "strides", "just within", "signs", "just beyond", "rows in another order"],
)
def test_the_verdict_is_that_of_the_whole(change, mask):
    masked = LOGITS.clone()
    masked[..., ::7] = mask
    whole = agreement_of(outputs_of(masked), outputs_of(change(masked)))
    found = judged(masked, change(masked))
    assert (found.agrees, found.argmax_match) == (whole.agrees, whole.argmax_match)
    assert found.max_abs_error <= whole.max_abs_error * 1.001 + 1e-6


def test_small_outputs_beside_a_large_one_are_kept_and_shapes_are_still_checked():
    kept = outputs_of((LOGITS, LOGITS[0, 0, :5]), samples=CROWD).arrays
    assert isinstance(kept["/0"], digests.Digest) and kept["/1"].tolist() == LOGITS[0, 0, :5].tolist()
    assert "[60, 1001]" in judged(LOGITS, LOGITS.flatten(0, 1)).reason
    assert judged(LOGITS.flatten(), LOGITS.flatten().numpy(), rtol=0, atol=0).agrees


def test_comparing_takes_less_memory_than_one_output():
    values = outputs_of(torch.linspace(1, 2, 2**22))
    tracemalloc.start()
    try:
        assert agreement_of(values, values).agrees
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("sample", [LOGITS, bl.Samples([LOGITS, LOGITS + 1])], ids=["one", "many"])
def test_a_comparison_finds_an_error_in_one_row(sample, monkeypatch):
    def spoiled(x):
        return x.index_put((torch.tensor(1), torch.tensor(13)), x[0, 0])

    monkeypatch.setattr(outputs, "_ROOM_ELEMENTS", 2**12)
    models = {"base": torch.clone, "same": torch.positive, "spoiled": spoiled}
    found = bl.compare(models, sample, metrics="size", isolate=False).agreement
    assert [found[name].agrees for name in models] == [True, True, False]
    assert found["spoiled"].argmax_match == pytest.approx(59 / 60)
    assert "compared_in_blocks" in map(code_of, found["same"].notes)


def noisy(tensor, size):
    return tensor + size * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1))


def in_rows(tensor, precision=None):
    rows = tensor.flatten(0, -2)
    return Outputs(each=tuple(outputs_of(row, precision) for row in rows), shapes=("row",) * len(rows))


@pytest.mark.parametrize(
    "read",
    [
        outputs_of,
        in_rows,
        lambda logits, precision=None: outputs_of(logits, precision, samples=CROWD),
        lambda logits, precision=None: outputs_of((torch.ones(()), logits), precision),
        lambda logits, precision=None: outputs_of(torch.cat([logits, LOGITS * 0 - math.inf], -1), precision),
    ],
    ids=["whole", "in samples", "digested", "second", "masked"],
)
def test_close_numbers_with_other_predictions_are_not_the_same_answers(read):
    expected = read(LOGITS - 100)
    changed = read(noisy(LOGITS - 100, 0.5), "int8")
    assert agreement_of(expected, changed).agrees and not same_answers(expected, changed).agrees
    assert same_answers(expected, read(noisy(LOGITS - 100, 0.005), "int8")).agrees


def test_rounding_may_flip_any_number_of_ties_but_few_near_ties():
    tied = torch.tensor([0.0, 5, 5]).repeat(200, 1)
    assert same_answers(outputs_of(tied), outputs_of(noisy(tied, 1e-6))).agrees
    near = torch.tensor([0.0, 5, 5.001]).repeat(200, 1)
    assert not same_answers(outputs_of(near), outputs_of(near.bfloat16())).agrees
    assert same_answers(outputs_of(near), outputs_of(near.bfloat16()), atol=0.01).agrees
    near[4:, 2] = 9
    assert same_answers(outputs_of(near), outputs_of(near.bfloat16())).agrees


def test_an_empty_answer_agrees_only_with_an_empty_one():
    def found(*counts):
        return Outputs(each=tuple(outputs_of(torch.ones(count, 4)) for count in counts), shapes=("a", "b"))

    same = same_answers(found(0, 2), found(0, 2))
    assert (same.agrees, same.max_abs_error, same.argmax_match) == (True, 0, 1)
    assert not same_answers(found(0, 2), found(1, 2)).agrees and not same_answers(found(0, 0), found(0, 0)).agrees


@pytest.mark.parametrize("samples", [1, CROWD])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_number_that_is_no_longer_finite_is_named(value, samples):
    spoiled = LOGITS.clone()
    spoiled[1, 7, 500] = value
    for expected, is_named in ((LOGITS, True), (spoiled, False)):
        found = same_answers(outputs_of(expected, samples=samples), outputs_of(spoiled, samples=samples))
        assert ("outputs_not_finite" in map(code_of, found.notes)) == is_named


@pytest.mark.parametrize("read", [outputs_of, lambda rows, precision=None: in_rows(rows[:, None, None, 0], precision)])
@pytest.mark.parametrize("offsets", [[100.0], [100.0, 300.0]])
def test_an_error_is_held_against_how_much_the_baseline_varies(read, offsets):
    constant = torch.tensor(offsets).repeat(50, 1)
    varied = noisy(constant, 1)
    assert not same_answers(read(varied), read(constant, "int8")).agrees
    assert same_answers(read(varied), read(constant, "int8"), atol=5).agrees
    assert same_answers(read(varied), read(varied + 0.02, "int8")).agrees
    assert same_answers(read(varied), read(varied.bfloat16())).agrees
    assert same_answers(read(noisy(constant, 1e-4)), read(constant)).agrees
    assert same_answers(read(constant), read(constant + 0.5, "int8")).agrees
