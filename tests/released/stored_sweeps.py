"""The sweeps that wrote the stores in `fixtures/`. A store knows a function by its code, so add, but do not edit."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib import Candidate, Inputs
from benchmark_lib.extend import Backend, Metric, Record, figure

FEW = {"metrics": ("compute", "speed"), "devices": "cpu", "steps": 3, "warmup": 0}


def linear(width):
    return nn.Linear(width, 2), torch.ones(1, width)


def with_backend(backend):
    return Candidate(nn.Linear(4, 2), Inputs(torch.ones(1, 4)), backend=backend)


def batches(store, **options):
    return bl.sweep_batch_sizes(nn.Linear(4, 2), torch.ones(2, 4), [1, 3], store=store, **FEW, **options)


def generation(store):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=15, eos_token_id=15)
    options = {"workload": bl.Generation(2), **FEW}
    return bl.sweep_batch_sizes(GPT2LMHeadModel(config), torch.tensor([[1, 2]]), [1, 3], store=store, **options)


SWEEPS = {
    "plain": lambda store: bl.sweep(linear, {"width": [4, 8]}, store=store, **FEW),
    "training": lambda store: bl.sweep(
        linear, {"width": [4, 8]}, store=store, workload=bl.Training(optimizer=torch.optim.SGD), **FEW
    ),
    "backend_axis": lambda store: bl.sweep(
        with_backend, {"backend": ["eager", bl.Compile(backend="eager")]}, store=store, **FEW
    ),
    "batches": batches,
    "batches_training": lambda store: batches(
        store, workload=bl.Training(nn.CrossEntropyLoss(), target=torch.arange(2))
    ),
    "batches_compiled": lambda store: batches(store, backend=bl.Compile(backend="eager"), timeout=600),
    "batches_onnx": lambda store: batches(store, backend=bl.OnnxRuntime(opset=20)),
    "batches_generation": generation,
    "threads": lambda store: bl.sweep_threads(nn.Linear(4, 2), torch.ones(2, 4), [1, 2], store=store, **FEW),
}


@dataclass(frozen=True)
class Total(Record):
    value: float = figure("Total", unit="", better="lower")


@dataclass
class OutputTotal(Metric):
    scale: int = 1
    name = "total"
    record = Total

    def measure(self, step):
        return Total(value=self.scale * step.call().sum().item())


@dataclass(frozen=True)
class Mine(Backend):
    level: int = 1
    name = "mine"

    def prepare(self, *arguments):
        raise NotImplementedError


@dataclass(frozen=True)
class MyRuntime(bl.OnnxRuntime):
    level: int = 1


class MyTraining(bl.Training):
    pass


HERE = "/proc/self/cwd"  # an absolute path that is the same in each run


def one_batch(store, model=None, sample=None, metrics="compute", **options):
    """Counting builds no backend, so these stores were quick to make."""
    model = nn.Linear(4, 2) if model is None else model
    sample = torch.ones(2, 4) if sample is None else sample
    return bl.sweep_batch_sizes(model, sample, [3], store=store, **FEW | {"metrics": metrics} | options)


def held_candidate(store):
    samples = bl.Samples([torch.ones(1, 4), torch.ones(2, 4)])
    candidate = Candidate(nn.Linear(4, 2), samples, precision="bf16", workload=bl.Inference(), backend="eager")
    return bl.sweep(lambda n: candidate, {"n": [1]}, store=store, **FEW)


def held_with_devices(store):
    candidate = Candidate(nn.Linear(4, 2), torch.ones(1, 4), metrics=("size", "speed"), devices="cpu")
    return bl.sweep(lambda n: (candidate.model, candidate.sample), {"n": [1]}, store=store, **FEW)


def by_module(width):
    return bl.Candidate(nn.Linear(width, 2), bl.Samples([torch.ones(1, width)]), workload=bl.Training())


def with_options(workload, backend):
    return Candidate(nn.Linear(4, 2), torch.ones(1, 4), workload=workload, backend=backend)


def axes_of_ours(store):
    grid = [
        {"workload": bl.Inference(), "backend": bl.OpenVino()},
        {"workload": bl.Training(optimizer=torch.optim.SGD), "backend": bl.Compile(backend="eager")},
        {"workload": bl.Serving(50, max_batch=2), "backend": bl.OnnxRuntime(quantize="int8")},
    ]
    return bl.sweep(with_options, grid, store=store, metrics="compute", devices="cpu")


def onnx_file():
    """A store knows a file by its absolute path, its size and its time, so all three are made the same each time."""
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "net", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    Path("net.onnx").write_bytes(model.SerializeToString())
    os.utime("net.onnx", ns=(0, 0))
    return "/proc/self/cwd/net.onnx"


def file_from_build(store):
    onnx_file()
    return bl.sweep(lambda n: ("net.onnx", torch.ones(n, 4)), {"n": [1]}, store=store, **FEW | {"metrics": "speed"})


def samples(count, **options):
    return bl.Samples([torch.ones(2, 1 + index % 2, 4) for index in range(count)], **options)


def constant():
    model = nn.Linear(4, 2, bias=False)
    nn.init.ones_(model.weight)
    return model


SETUP = {"precision": "bf16", "threads": 1, "batch_size": 2, "flush_cache": True, "country": "FRA"}
BACKENDS = {
    "compile": lambda: "compile",
    "compile_options": lambda: bl.Compile("default", "eager", fullgraph=True, dynamic=True),
    "cuda_graph": lambda: "cuda_graph",
    "onnx": lambda: "onnxruntime",
    "onnx_options": lambda: bl.OnnxRuntime("CPUExecutionProvider", 20, "int8", keep=f"{HERE}/kept.onnx"),
    "aot_inductor": lambda: "aot_inductor",
    "aot_inductor_options": lambda: bl.AotInductor(keep=f"{HERE}/kept.pt2"),
    "openvino": lambda: "openvino",
    "openvino_options": lambda: bl.OpenVino(keep=f"{HERE}/kept.xml"),
    "own_backend": lambda: Mine(2),
    "own_runtime": lambda: MyRuntime(level=2),
}
SWEEPS_SINCE_V2 = {
    **{name: lambda store, make=make: one_batch(store, backend=make()) for name, make in BACKENDS.items()},
    "setup": lambda store: one_batch(store, steady_malloc=False, **SETUP),
    "serving": lambda store: one_batch(store, metrics="speed", workload=bl.Serving(200)),
    "serving_options": lambda store: one_batch(store, workload=bl.Serving(50, replicas=2, max_batch=4, max_wait_ms=1)),
    "own_workload": lambda store: one_batch(store, workload=MyTraining()),
    "keywords": lambda store: one_batch(store, sample=Inputs(input=torch.ones(2, 4))),
    "samples": lambda store: one_batch(store, sample=samples(2), metrics=("size", "speed", "memory", "energy")),
    "samples_cut": lambda store: one_batch(store, sample=bl.Samples(iter([torch.ones(2, 4)] * 3), limit=2)),
    "samples_threads": lambda store: bl.sweep_threads(nn.Linear(4, 2), samples(2), [1], store=store, **FEW),
    "candidate": held_candidate,
    "candidate_devices": held_with_devices,
    "by_module": lambda store: bl.sweep(by_module, {"width": [4]}, store=store, **FEW),
    "axes_of_ours": axes_of_ours,
    "own_metric": lambda store: one_batch(store, constant(), metrics=["size", OutputTotal(2)]),
    "file": lambda store: one_batch(store, onnx_file(), metrics="speed"),
    "file_from_build": file_from_build,
}
# The second release took the start of long data, which is another build.
SWEEPS_SINCE_CHOICE = {"samples_chosen": lambda store: one_batch(store, sample=samples(9, limit=3))}
