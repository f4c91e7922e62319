"""An artifact is right, or it raises `ValueError`."""

import itertools
import random

import pytest
import torch
from helpers import quick_benchmark
from torch import nn

import benchmark_lib as bl
from benchmark_lib.runtimes.listing import Listing
from benchmark_lib.runtimes.onnx import OnnxLoader
from benchmark_lib.runtimes.openvino import OpenVinoLoader

pytest.importorskip("onnxruntime")
CPU = torch.device("cpu")


class Branching(nn.Module):
    """Each test of the sizes that holds changes the answer in a way of its own."""

    TESTS = {
        "one row": lambda rows, length: rows == 1,
        "short": lambda rows, length: length < 4,
        "long": lambda rows, length: length > 9,
        "odd": lambda rows, length: length % 2 == 1,
        "large": lambda rows, length: rows * length > 30,
        "square": lambda rows, length: rows == length,
    }

    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x, mask):
        y = (x * mask).tanh()
        for shift, name in enumerate(self.names, 1):
            if self.TESTS[name](*x.shape):
                y = y + 2**shift
        return y


def branching_sample(rows, length):
    return bl.Inputs(torch.rand(rows, length), torch.rand(length, rows).T)


def answered_sizes(artifact, model):
    """The sizes that the artifact takes. It must be right on each."""
    answered = set()
    for size in itertools.product(range(1, 8), range(1, 14)):
        sample = branching_sample(*size)
        try:
            found = artifact(*sample.args)
        except ValueError:
            continue
        torch.testing.assert_close(found, model(*sample.args))
        answered.add(size)
    return answered


@pytest.mark.parametrize("seed", range(4))
def test_an_export_answers_exactly_on_the_path_that_it_traced(seed):
    model = Branching(random.Random(seed).sample(list(Branching.TESTS), 3))
    artifact = bl.OnnxRuntime().prepare(model, [branching_sample(2, 6), branching_sample(3, 8)], CPU)
    sizes = itertools.product(range(1, 8), range(1, 14))
    on_the_path = {size for size in sizes if not any(Branching.TESTS[name](*size) for name in model.names)}
    assert answered_sizes(artifact, model) == on_the_path


def test_a_compiled_package_takes_other_strides_and_one_row_only_where_eager_agrees():
    model = Branching(["one row", "long"])
    artifact = bl.AotInductor().prepare(model, [branching_sample(2, 6), branching_sample(3, 8)], CPU)
    assert answered_sizes(artifact, model) == set(itertools.product(range(2, 8), range(2, 10)))
    x = torch.rand(4, 4)
    torch.testing.assert_close(artifact(x.T, x), model(x.T, x))


def test_samples_on_two_paths_are_refused_with_the_size_that_divides_them():
    samples = bl.Samples([branching_sample(2, 6), branching_sample(2, 12)])
    result, _ = quick_benchmark(Branching(["long"]), samples, backend="onnxruntime", metrics="speed", isolate=False)
    assert result.speed["cpu"].status == "unsupported" and "<= 9" in result.speed["cpu"].reason


def test_a_sample_outside_the_guards_is_taken_if_both_paths_give_the_same():
    def model(x):
        return x[:1].exp() if x.shape[0] == 1 else x.exp()

    artifact = bl.OnnxRuntime().prepare(model, [bl.Inputs(torch.rand(rows, 2)) for rows in (1, 3)], CPU)
    assert torch.equal(artifact(torch.zeros(1, 2)), torch.ones(1, 2))


@pytest.mark.parametrize("with_one_row", [lambda length: length > 9, lambda length: length == 1])
def test_a_second_condition_behind_a_batch_of_one_is_found(with_one_row):
    def model(x, mask):
        return x * mask + (4 if x.shape[0] == 1 and with_one_row(x.shape[1]) else 0)

    artifact = bl.OnnxRuntime().prepare(model, [branching_sample(2, 6), branching_sample(3, 8)], CPU)
    assert {(1, 2), (1, 9), (2, 1), (7, 13)} <= answered_sizes(artifact, model)


@pytest.mark.parametrize(
    ("backend", "model"),
    [
        (bl.OpenVino(), lambda x, mask: nn.functional.avg_pool1d((x * mask)[None], 3, 2, 1, ceil_mode=True)),
        (bl.OnnxRuntime(), lambda x, mask: x * mask * ((x.shape[1] - 5) // 2)),
    ],
    ids=["pooling", "negative division"],
)
def test_sizes_that_the_runtime_itself_gets_wrong_are_kept_out(backend, model):
    pytest.importorskip(backend.name)
    artifact = backend.prepare(model, [branching_sample(2, length) for length in (5, 9, 13)], CPU)
    assert {(2, 5), (2, 9), (2, 13)} <= answered_sizes(artifact, model)


def test_a_recurrent_layer_takes_one_row_of_any_length():
    pytest.importorskip("torch.export._patches", reason="this torch unrolls a recurrent layer")
    model = nn.LSTM(2, 2, batch_first=True).eval()
    artifact = bl.OnnxRuntime().prepare(model, [bl.Inputs(torch.rand(*size, 2)) for size in ((2, 3), (1, 6))], CPU)
    x = torch.rand(1, 11, 2)
    torch.testing.assert_close(artifact(x)[0], model(x)[0])


def test_a_tensor_that_was_passed_twice_makes_two_inputs():
    x = torch.ones(3)
    artifact = bl.OnnxRuntime().prepare(torch.sub, [bl.Inputs(x, x)], CPU)
    assert artifact(3 * x, x).tolist() == [2, 2, 2]


class InABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x)
        return self.total + 1


class InPython(nn.Module):
    calls = 0

    def forward(self, x):
        type(self).calls += 1
        return x * type(self).calls


@pytest.mark.parametrize("kind", [InABuffer, InPython])
def test_an_export_that_would_forget_the_models_state_is_refused(kind):
    with pytest.raises(bl.UnsupportedDeviceError, match="between calls"):
        bl.OnnxRuntime().prepare(kind(), [bl.Inputs(torch.ones(4))], CPU)


def test_random_numbers_are_not_taken_for_state():
    artifact = bl.OnnxRuntime().prepare(lambda x: x + torch.rand_like(x), [bl.Inputs(torch.ones(64))], CPU)
    assert 1 <= artifact(torch.ones(64)).min() < artifact(torch.ones(64)).max() <= 2


def test_a_loader_needs_only_its_runtime(tmp_path, run_script):
    pytest.importorskip("openvino")
    from onnx_files import product

    listing = Listing()
    names = [listing.expression(loader) for loader in (OnnxLoader, OpenVinoLoader)]
    run_script(f"""
        import sys, numpy
        sys.modules["torch"] = sys.modules["benchmark_lib"] = None
        exec({listing.text()!r})
        for loader in ({", ".join(names)}):
            (y,) = loader({str(product(tmp_path / "net.onnx"))!r}).bind({{"x": numpy.ones((1, 64), "float32")}})()
            assert y[0, 0] == 64
    """)
