"""Small ONNX files, written without an exporter."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def save(path, nodes, weights, width, **options):
    """A graph from `x` to `y`, each of any number of rows."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "net", [x], [y], weights)
    onnx.save(
        onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)]), path, **options
    )
    return path


def product(path, width=64, fill=1.0, beside=None):
    """`x` times a matrix that is all `fill`, which lies in the file `beside` if that is given."""
    weight = onnx.numpy_helper.from_array(np.full((width, width), fill, np.float32), "w")
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    return save(path, [node], [weight], width, save_as_external_data=bool(beside), location=beside)
