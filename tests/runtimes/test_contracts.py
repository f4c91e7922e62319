"""An artifact is right, or it raises `ValueError`."""

import itertools
import math
import random

import pytest
import torch
from helpers import QUICK, quick_benchmark
from onnx_files import onnx, product, save
from torch import nn

import benchmark_lib as bl
from benchmark_lib.data.recipe import InputSpec, Recipe
from benchmark_lib.model.model_file import open_model_file
from benchmark_lib.runtimes.listing import Listing
from benchmark_lib.runtimes.onnx_session import OnnxLoader
from benchmark_lib.runtimes.openvino import OpenVinoLoader
from benchmark_lib.runtimes.recipes import apply_recipe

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


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A model, its compiled artifact, and the file that was kept. Compiling is slow, so there is only this one."""
    model = Branching(["one row", "long"])
    path = tmp_path_factory.mktemp("package") / "model.pt2"
    return model, bl.AotInductor(keep=path).prepare(model, [branching_sample(2, 6), branching_sample(3, 8)], CPU), path


def test_a_compiled_package_takes_other_strides_and_one_row_only_where_eager_agrees(package):
    model, artifact, path = package
    assert answered_sizes(artifact, model) == set(itertools.product(range(2, 8), range(2, 10)))
    x = torch.rand(4, 4)
    torch.testing.assert_close(artifact(x.T, x), model(x.T, x))
    assert list(path.parent.iterdir()) == [path]


def test_a_package_from_elsewhere_takes_the_inputs_that_it_was_compiled_for(package):
    model, _, path = package
    artifact = bl.AotInductor().prepare(open_model_file(path)[0], [branching_sample(2, 6)], CPU)
    assert answered_sizes(artifact, Branching([])) == set(itertools.product(range(1, 8), range(1, 10)))
    x = torch.rand(4, 4)
    torch.testing.assert_close(artifact(x.T, x[:1].expand(4, 4)), model(x.T, x[:1].expand(4, 4)))
    for wrong in [(x, x[:2]), (x, x.double()), (x[None], x[None]), (x,)]:
        with pytest.raises(ValueError):
            artifact(*wrong)


def test_a_package_stands_beside_its_model_and_is_not_timed_on_another_size(package):
    model, _, path = package
    samples = bl.Samples([branching_sample(2, 3), branching_sample(5, 7)])
    file = bl.compare({"torch": model, "file": path}, samples, devices="cpu", strict=True, **QUICK)
    assert file.agreement["file"].agrees and file.results["file"].size.disk_bytes == path.stat().st_size
    assert math.isnan(file.results["file"].size.num_params)
    for sample in (branching_sample(2, 4096), bl.Samples([branching_sample(2, 3), branching_sample(2, 4096)])):
        with pytest.raises(bl.UnsupportedDeviceError, match="4096"):
            bl.measure_speed(path, sample, isolate=False)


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


class Measuring(nn.Module):
    def forward(self, x):
        return {"sum": x.sum(0), "rows": x.shape[0], "shape": x.shape, "half": x.shape[0] / 2, "cache": None}


def test_numbers_among_the_outputs_are_computed_by_the_file():
    samples = [bl.Inputs(torch.ones(rows, 2)) for rows in (2, 3)]
    recipe = Recipe(backend="onnxruntime", inputs=(InputSpec("x", "float32", [2, 2], [[2, 3], []]),))
    for fast in (bl.OnnxRuntime().prepare(Measuring(), samples, CPU), apply_recipe(recipe, Measuring())):
        found = fast(torch.ones(7, 2))
        assert found.pop("sum").tolist() == [7, 7]
        assert repr(found) == repr({"rows": 7, "shape": torch.Size([7, 2]), "half": 3.5, "cache": None})
    with pytest.raises(bl.UnsupportedDeviceError, match="text"):
        bl.OnnxRuntime().prepare(lambda x: (x + 1, f"{x.shape[0]} rows"), samples, CPU)


def test_openvino_takes_and_gives_bfloat16():
    pytest.importorskip("openvino")
    x = torch.tensor([[1.5, -3e20], [2, 7]], dtype=torch.bfloat16)
    artifact = bl.OpenVino().prepare(lambda x: (x + x, x.float()), [bl.Inputs(x)], CPU)
    torch.testing.assert_close(artifact(x.T), (x.T + x.T, x.T.float()))


def test_what_openvino_cannot_run_is_unsupported_with_its_cause(tmp_path):
    pytest.importorskip("openvino")
    unknown = save(tmp_path / "unknown.onnx", [onnx.helper.make_node("Novelty", ["x"], ["y"])], [], 3)
    for path, cause in [(unknown, "Novelty"), (product(tmp_path / "wide.onnx"), "shape")]:
        with pytest.raises(bl.UnsupportedDeviceError, match=cause) as raised:
            bl.measure_speed(path, torch.ones(1, 3), backend="openvino", isolate=False)
        assert ".cpp" not in str(raised.value)


def test_random_numbers_are_not_taken_for_state():
    artifact = bl.OnnxRuntime().prepare(lambda x: x + torch.rand_like(x), [bl.Inputs(torch.ones(64))], CPU)
    assert 1 <= artifact(torch.ones(64)).min() < artifact(torch.ones(64)).max() <= 2


def test_a_loader_needs_only_its_runtime(tmp_path, run_script):
    pytest.importorskip("openvino")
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
