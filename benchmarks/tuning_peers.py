"""What NNCF, Olive and a person make of a model, for tuning.py.

All start from one ONNX export, whose shapes are fixed if the examples' are. Each gives its variants as functions from
arrays to the first output.
"""

import logging
import os
from pathlib import Path

os.environ.update(NNCF_CI="1", CI="true", OLIVE_DISABLE_TELEMETRY="1")
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")

import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from pretrained import Examples

nncf.set_log_level(logging.ERROR)


def arrays_of(inputs: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def export(model, examples: Examples, path: Path) -> None:
    first = examples.inputs[0]
    free = {name: None if name == "x" else {1: torch.export.Dim.AUTO} for name in first}
    torch.onnx.export(model, kwargs=first, dynamic_shapes=free, verbose=False).save(path, external_data=None)


def in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda **arrays: session.run(None, arrays)[0]


def in_openvino(model):
    request = openvino.Core().compile_model(model, "CPU").create_infer_request()
    return lambda **arrays: request.infer(arrays, share_inputs=True)[0]


def by_nncf(path: Path, samples, seen: Examples, max_drop: float, is_transformer: bool) -> dict:
    """Its accuracy control, on the same samples and the same examples."""

    def validate(compiled, items):
        scores = [seen.judge(compiled(arrays)[0], label) for arrays, label in items]
        return float(np.mean(scores))

    items = list(zip(map(arrays_of, seen.inputs), seen.labels, strict=True))
    quantized = nncf.quantize_with_accuracy_control(
        openvino.Core().read_model(path),
        nncf.Dataset(samples),
        nncf.Dataset(items, lambda item: item[0]),
        validate,
        max_drop=max_drop,
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(ranking_subset_size=32),
    )
    return {"accuracy control": in_openvino(quantized)}


def by_olive(path: Path, samples, is_transformer: bool) -> dict:
    """Its passes for the CPU, at their defaults and with the options that its own search would try."""
    from olive.data.config import DataComponentConfig, DataConfig
    from olive.data.registry import Registry
    from olive.model import ONNXModelHandler
    from olive.passes.olive_pass import create_pass_from_dict
    from olive.passes.onnx.quantization import OnnxDynamicQuantization, OnnxStaticQuantization
    from olive.passes.onnx.transformer_optimization import OrtTransformersOptimization

    @Registry.register_dataloader(f"samples_{id(samples)}")
    def loader(_dataset, **_):
        return [({name: torch.as_tensor(array) for name, array in arrays.items()}, 0) for arrays in samples]

    data = DataConfig(
        name="samples",
        load_dataset_config=DataComponentConfig(type="simple_dataset"),
        dataloader_config=DataComponentConfig(type=f"samples_{id(samples)}"),
    )

    def run(kind, model, name, **options):
        return create_pass_from_dict(kind, options, disable_search=True).run(
            model, str(path.with_name(f"olive {name}"))
        )

    models = {"float": ONNXModelHandler(str(path))}
    careful = {"per_channel": True, "reduce_range": True}
    if is_transformer:
        models["fused"] = run(OrtTransformersOptimization, models["float"], "fused", model_type="bert")
        for start in ("float", "fused"):
            name = f"{start}, dynamic INT8"
            models[name] = run(OnnxDynamicQuantization, models[start], name, quant_preprocess=False, **careful)
    else:
        models["static INT8"] = run(OnnxStaticQuantization, models["float"], "static", data_config=data)
        models["static INT8 by channel"] = run(
            OnnxStaticQuantization, models["float"], "by channel", data_config=data, activation_type="uint8", **careful
        )
    return {name: in_onnxruntime(model.model_path) for name, model in models.items()}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def by_hand(path: Path, samples, is_transformer: bool) -> dict:
    """Each runtime at its defaults, and INT8 as the guides advise: for convolutions, with the two ends in float."""
    variants = {"ONNX Runtime": in_onnxruntime(path), "OpenVINO": in_openvino(path)}
    graph = onnx.load(path)
    int8 = path.with_name("by hand.onnx")
    careful = {"per_channel": True, "reduce_range": True}
    if is_transformer:
        del graph.graph.value_info[:]
        quantization.quantize_dynamic(graph, int8, ["MatMul", "Gemm"], **careful)
        return variants | {"ONNX Runtime, dynamic INT8": in_onnxruntime(int8)}
    first, *_, last = [node.name for node in graph.graph.node if node.op_type in ("Conv", "Gemm")]
    quantization.quantize_static(
        path,
        int8,
        Reader(samples[:16]),  # its percentiles hold every activation in memory
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=[first, last],
        calibrate_method=quantization.CalibrationMethod.Percentile,
        **careful,
    )
    return variants | {"ONNX Runtime, static INT8": in_onnxruntime(int8), "OpenVINO, static INT8": in_openvino(int8)}
