"""Prints the median latency in ms of the loop that a user would write. It imports only what that loop needs.

Its one argument is a runtime, a model and, unless the runtime is eager, a file: "onnx mobilenet /path/to/model.onnx".
"""

import os
import statistics
import sys
import time
from functools import partial

SHAPES = {"mobilenet": (8, 3, 224, 224), "layers": (32, 512)}
WARM_UP_S = 0.5
TIMING_S = 1.5


def array(shape):
    import numpy as np

    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def mobilenet():
    import torch
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.mobilenet_v2().eval()


def eager(shape):
    import torch

    torch.set_grad_enabled(False)
    return partial(mobilenet(), torch.randn(shape))


def onnx(shape, path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: array(shape)})


def aot_inductor(shape, path):
    import torch._inductor

    torch.set_grad_enabled(False)
    return partial(torch._inductor.aoti_load_package(path), torch.randn(shape))


def openvino(shape, path):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return partial(openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), [array(shape)])


def latencies_s(call, length_s: float, least_calls: int) -> list[float]:
    found = []
    deadline_s = time.perf_counter() + length_s
    while len(found) < least_calls or time.perf_counter() < deadline_s:
        started_s = time.perf_counter()
        call()
        found.append(time.perf_counter() - started_s)
    return found


if __name__ == "__main__":
    runtime, model, *file = sys.argv[1].split(maxsplit=2)
    call = globals()[runtime](SHAPES[model], *file)
    latencies_s(call, WARM_UP_S, least_calls=3)
    print(1e3 * statistics.median(latencies_s(call, TIMING_S, least_calls=9)))
