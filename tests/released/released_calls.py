"""Calls whose results under release 0.1.0 are in `fixtures/`. A store knows a function by its code: do not edit."""

import inspect

import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib import Candidate, Inputs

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


def parameters(function):
    def default(value):
        plain = isinstance(value, str | int | float | tuple | None)
        return "required" if value is inspect.Parameter.empty else repr(value) if plain else "an object"

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def interface():
    """The parameters of each public function, class and method. Other members of a class have none."""
    from benchmark_lib import core

    guards = ("is_quantized", "device_supported", "ensure_device_supported", "available_devices")
    public = {name: getattr(bl, name) for name in bl.__all__} | {f"core.{name}": getattr(core, name) for name in guards}
    without_signature = ("BenchmarkWarning", "InconclusiveError")
    found = {name: parameters(value) for name, value in public.items() if name not in without_signature}
    for cls in (bl.BenchmarkResult, bl.Comparison, bl.Sweep, bl.LayerProfile):
        for name in (name for name in dir(cls) if not name.startswith("_")):
            member = getattr(cls, name)
            found[f"{cls.__name__}.{name}"] = parameters(member) if inspect.isfunction(member) else []
    return found | {"BenchmarkWarning": []}


def flags():
    from benchmark_lib.cli.parser import make_parser

    (commands,) = (action for action in make_parser()._actions if action.dest == "command")
    return {
        name: sorted(flag for action in parser._actions for flag in action.option_strings or [action.dest])
        for name, parser in commands.choices.items()
    }


def flat_keys():
    model, x, few = nn.Linear(4, 2), torch.ones(2, 4), {"devices": "cpu", "steps": 3, "max_time": 0.05}
    comparison = bl.compare({"a": model, "b": Candidate(model, precision="bf16")}, x, score=lambda model: 1, **few)
    frames = {
        "result": bl.benchmark(model, x, **few).to_dataframe(),
        "comparison": comparison.to_dataframe(),
        "training": bl.sweep(linear, {"width": [4]}, workload=bl.Training(), **few).to_dataframe(),
        "layers": bl.profile_layers(model, x, steps=3).to_dataframe(),
    }
    by_chance = ("speed_cpu_yardstick_ms", "energy_cpu_idle_watts")
    return {name: [key for key in frame.columns if key not in by_chance] for name, frame in frames.items()}
