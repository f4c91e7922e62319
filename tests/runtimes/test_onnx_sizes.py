"""ONNX files as quantizers write them have the size, the sparsity and the precision of their weights."""

import math

import numpy as np
import pytest
import torch
from onnx_files import onnx, product, save

import benchmark_lib as bl
from benchmark_lib.model.model_file import open_model_file
from benchmark_lib.model.onnx_size import precision_of_onnx, size_of_onnx
from benchmark_lib.runtimes.onnx_session import OnnxLoader, import_onnxruntime

import_onnxruntime()  # with its telemetry off, before a quantizer imports it
node, tensor = onnx.helper.make_node, onnx.numpy_helper.from_array
WIDTH = 40  # which is no whole number of blocks
EYE = np.eye(WIDTH, dtype=np.float32)


@pytest.fixture
def pruned(tmp_path):
    """A product whose channels have ranges of their own, and so zero points of their own."""
    random = np.random.default_rng(0)
    weight = random.normal(size=(WIDTH, WIDTH)) + np.linspace(-1, 1, WIDTH)
    weight[random.random(weight.shape) < 0.4] = 0
    return save(
        tmp_path / "net.onnx", [node("MatMul", ["x", "w"], ["y"], "product")], [tensor(np.float32(weight), "w")], WIDTH
    )


def dynamic(**options):
    def write(source, path):
        from onnxruntime.quantization import QuantType, quantize_dynamic

        quantize_dynamic(source, path, weight_type=QuantType.QUInt8, **options)

    return write


def static(form):
    def write(source, path):
        from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

        class Reader:
            feeds = iter([{"x": EYE}])

            def get_next(self):
                return next(self.feeds, None)

        unsigned = {"weight_type": QuantType.QUInt8, "activation_type": QuantType.QUInt8}
        quantize_static(source, path, Reader(), QuantFormat[form], per_channel=True, **unsigned)

    return write


def four_bits(form, **options):
    def write(source, path):
        from onnxruntime.quantization import QuantFormat

        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        quantizer = module.MatMulNBitsQuantizer(
            onnx.load(source), block_size=16, quant_format=QuantFormat[form], **options
        )
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return write


def bnb4(kind):
    def write(source, path):
        module = pytest.importorskip("onnxruntime.quantization.matmul_bnb4_quantizer")
        quantizer = module.MatMulBnb4Quantizer(onnx.load(source), kind, 16)
        quantizer.process()
        onnx.save(quantizer.model.model, path)

    return write


QUANTIZERS = {
    "dynamic": dynamic(),
    "dynamic for each channel": dynamic(per_channel=True),
    "static pairs": static("QDQ"),
    "static operators": static("QOperator"),
    "4 bits": four_bits("QOperator", is_symmetric=True),
    "4 bits with zero points": four_bits("QOperator", is_symmetric=False),
    "4 bits in pairs": four_bits("QDQ", is_symmetric=False),
    "fp4": bnb4(0),
    "nf4": bnb4(1),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantized_file_has_the_weights_that_its_runtime_multiplies_by(name, pruned, tmp_path):
    path = tmp_path / "rounded.onnx"
    QUANTIZERS[name](pruned, path)
    (weight,) = OnnxLoader(str(path)).bind({"x": EYE})()
    size = size_of_onnx(path)
    assert (size.num_params, size.lower_bounds) == (WIDTH**2, ())
    assert size.sparsity == pytest.approx((np.abs(weight) < 1e-6).mean(), abs=0.02 if "static" in name else 0)
    assert size.weight_bytes < size.disk_bytes
    assert (precision_of_onnx(pruned), precision_of_onnx(path)) == (None, "int8")


def test_a_rounded_file_is_judged_at_its_own_precision(pruned, tmp_path):
    dynamic()(pruned, tmp_path / "int8.onnx")
    candidates = {"float": pruned, "int8": tmp_path / "int8.onnx", "other": product(tmp_path / "other.onnx", WIDTH)}
    x = 10 * torch.eye(WIDTH)[:1]
    found = bl.compare(candidates, x, metrics="speed", devices="cpu", steps=1, warmup=0, isolate=False).agreement
    assert found["int8"].relative_error > 2e-3 and found["int8"].agrees and not found["other"].agrees


def test_branches_that_use_the_same_names_have_weights_of_their_own_behind_a_link(tmp_path):
    def branch(zero_point):
        stored = np.full((64, 64), 128, np.uint8)
        stored[:16] = 0
        parts = {"w": stored, "scale": np.ones(64, np.float32), "zero": np.full(64, zero_point, np.uint8)}
        weights = [tensor(values, key) for key, values in parts.items()]
        return onnx.helper.make_graph([node("DequantizeLinear", list(parts), ["wide"])], "branch", [], [], weights)

    choice = node("If", ["x"], ["y"], then_branch=branch(128), else_branch=branch(0))
    path = save(tmp_path / "net.onnx", [choice], [], 64, save_as_external_data=True, location="net.data")
    (tmp_path / "net.data").rename(tmp_path / "blob")
    (tmp_path / "net.data").symlink_to("blob")
    size = bl.measure_size(path, isolate=False)
    assert (size.num_params, size.weight_bytes, size.sparsity) == (2 * 4096, 2 * (4096 + 5 * 64), 0.5)
    path.write_bytes(b"")
    with pytest.raises(bl.BenchmarkError, match="no graph"):
        bl.measure_size(path, isolate=False)


def test_products_inside_a_branch_are_quantized(tmp_path):
    def branch(name):
        y = onnx.helper.make_tensor_value_info(f"{name}_y", onnx.TensorProto.FLOAT, None)
        nodes = [node("MatMul", ["x", name], [y.name], name)]
        return onnx.helper.make_graph(nodes, name, [], [y], [tensor(EYE, name)])

    choice = node("If", ["flag"], ["y"], then_branch=branch("a"), else_branch=branch("b"))
    path = save(tmp_path / "net.onnx", [choice], [tensor(np.array(True), "flag")], WIDTH)
    file, _ = open_model_file(path)
    artifact = bl.OnnxRuntime(quantize="int8").prepare(file, [bl.Inputs(torch.ones(1, WIDTH))], torch.device("cpu"))
    assert artifact.size.num_params == 2 * WIDTH**2 and "nothing_quantized" not in {
        note.code for note in artifact.notes
    }
    assert artifact.size.weight_bytes == 2 * WIDTH * (WIDTH + 4 + 1) + 1  # with the steps, the zeros and the flag


def test_attributes_and_sparse_tensors_are_weights_and_statistics_are_not(tmp_path):
    sparse = onnx.helper.make_sparse_tensor(tensor(np.ones(2, np.float16)), tensor(np.array([0, 5])), [4, 4])
    statistics = [tensor(np.ones(3, np.float32), name) for name in ("gain", "shift", "mean", "variance")]
    nodes = [
        node("LinearRegressor", ["x"], ["a"], domain="ai.onnx.ml", coefficients=[0.5] * 9, intercepts=[0.0]),
        node("Constant", [], ["b"], sparse_value=sparse),
        node("BatchNormalization", ["a", *(one.name for one in statistics)], ["y"]),
    ]
    path = save(tmp_path / "net.onnx", nodes, statistics, 9)
    size = size_of_onnx(path)
    assert (size.num_params, size.sparsity) == (10 + 16 + 6, 15 / 32)
    assert (size.weight_bytes, precision_of_onnx(path)) == (40 + 4 + 16 + 48, "fp16")


def test_bytes_that_an_unknown_op_reads_are_a_bound(tmp_path):
    nodes = [node("Experts", ["x", "w"], ["y"], domain="vendor")]
    size = size_of_onnx(save(tmp_path / "net.onnx", nodes, [tensor(np.ones((4, 4), np.int8), "w")], 4))
    assert (size.num_params, size.lower_bounds) == (16, ("num_params",)) and math.isnan(size.sparsity)


LOWER = np.tril(np.ones((4, 4)))
ADDED = [node("Add", ["x", "c"], ["y"])]
EXPANDED_STATE = [node("Expand", ["c", "shape"], ["h"]), node("GRU", ["x", "w", "r", "", "", "h"], ["y"])]
CONSTANTS = {  # its values, what reads it, and whether it is a parameter
    "first state": (np.zeros((1, 4, 4)), [node("LSTM", ["x", "w", "r", "", "", "c", "c"], ["y"])], False),
    "expanded state": (np.zeros((1, 1, 4)), EXPANDED_STATE, False),
    "learned state": (np.full((1, 1, 4), 0.3), EXPANDED_STATE, True),
    "added mask": (-1e4 * (1 - LOWER), ADDED, False),
    "infinite mask": (np.where(LOWER, 0, -np.inf), ADDED, False),
    "compared mask": (LOWER, [node("Slice", ["c", "a", "b"], ["d"]), node("Equal", ["d", "x"], ["y"])], False),
    "selecting mask": (LOWER, [node("Cast", ["c"], ["d"], to=9), node("Where", ["d", "x", "x"], ["y"])], False),
    "bias of zeros": (np.zeros(4), ADDED, True),
    "bias of one gate": (np.array([0, 1, 0, 0]), ADDED, True),
    "positions of zeros": (np.zeros((1, 4, 4)), ADDED, True),
    "also multiplied": (LOWER, [*ADDED, node("MatMul", ["y", "c"], ["z"])], True),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_first_state_and_a_mask_are_bytes_and_no_parameters(name, tmp_path):
    values, nodes, is_parameter = CONSTANTS[name]
    size = size_of_onnx(save(tmp_path / "net.onnx", nodes, [tensor(np.float32(values), "c")], 4))
    assert size.weight_bytes == 4 * values.size
    assert (size.num_params, size.sparsity) == ((values.size, (values == 0).mean()) if is_parameter else (0, 0))


@pytest.mark.parametrize("extra", [(), ("stray",)])
def test_a_keyword_that_the_file_does_not_take_is_named(extra, tmp_path):
    sample = dict.fromkeys(("x", *extra), torch.ones(1, 64))
    speed = bl.measure_speed(product(tmp_path / "net.onnx"), sample, steps=1, warmup=0, isolate=False)
    assert ["stray" in note for note in speed.notes if note.code == "ignored_input"] == [True] * len(extra)
