"""The worker runs what the caller would run."""

import functools
import importlib
import multiprocessing
import os
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import QUICK, mlp, needs_torchscript, quick_benchmark
from torch import nn
from torch.nn import functional

import benchmark_lib as bl
from benchmark_lib.devices.settings import apply_settings, read_settings
from benchmark_lib.model.inputs import as_inputs, tensors_in

X = torch.linspace(-1, 1, 16)[None]


def in_worker(function, *args, **options):
    """What `function` returns the first time a worker calls it."""
    path, done = os.path.join(in_worker.folder, "answer.pt"), []
    result, warned = quick_benchmark(
        lambda: done or done.append(torch.save(function(*args), path)), (), metrics="speed", **options
    )
    assert not warned and result.setup["isolate"]
    return torch.load(path, weights_only=False)


@pytest.fixture(autouse=True)
def answers_folder(tmp_path):
    in_worker.folder = str(tmp_path)


def assert_same_output(model, sample):
    def outputs(inputs):
        with torch.no_grad():
            return tensors_in(model(*inputs.args, **inputs.kwargs))

    there = in_worker(outputs, as_inputs(sample))
    assert there
    torch.testing.assert_close(there, outputs(as_inputs(sample)), rtol=0, atol=0)


def test_the_zoo(case):
    name, model, inputs, *_ = case
    if name == "jit_optimized":  # torch cannot load what it saves of this one
        result, warned = quick_benchmark(model, inputs, metrics="speed")
        assert result.speed["cpu"].status == "unsupported" and "isolate=False" in warned[0]
    else:
        assert_same_output(model, inputs)


def test_hugging_face_and_timm_models():
    transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
    ids = torch.randint(100, (2, 7))
    bert = transformers.DistilBertModel(transformers.DistilBertConfig(vocab_size=100, dim=16, n_layers=2, n_heads=2))
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=100, n_embd=16, n_layer=2, n_head=2))
    assert_same_output(bert.eval(), transformers.BatchEncoding({"input_ids": ids}))
    assert_same_output(bert, {"input_ids": ids, "output_hidden_states": True})
    assert_same_output(bert, {"input_ids": ids, "output_hidden_states": True})  # with the hooks it has now installed
    assert_same_output(gpt.eval(), ids)
    assert_same_output(timm.create_model("test_vit").eval(), torch.randn(1, 3, 160, 160))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


@torch.library.custom_op("fidelity::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


@functools.lru_cache
def cached_scale(width):
    return float(width)


def hooked(model):
    model.register_forward_hook(lambda module, args, output: output + 1)
    return model


def holding_a_lock():
    model = mlp()
    model.lock, model.flags, model.op = threading.RLock(), torch.backends.cudnn, torch.ops.aten.add.Tensor
    return model


AWKWARD = {
    "fx with a root hook": lambda: hooked(torch.fx.symbolic_trace(mlp())),
    "compiled with a hook": lambda: hooked(torch.compile(mlp(), backend="eager")),
    "old weight_norm": lambda: nn.utils.weight_norm(nn.Linear(16, 4)),
    "holds a lock": holding_a_lock,
    "autograd function": lambda: Doubles.apply,
    "custom op": lambda: triple,
    "custom op by name": lambda: lambda x: torch.ops.fidelity.triple(x),
    "cached function": lambda: lambda x: x * cached_scale(3),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_models_that_plain_pickling_gets_wrong(name):
    assert_same_output(AWKWARD[name](), X)


@needs_torchscript
def test_torchscript_as_a_child_and_as_a_function():
    from torch.utils.mkldnn import to_mkldnn

    assert_same_output(nn.Sequential(torch.jit.script(mlp()), nn.Tanh()), X)
    assert_same_output(torch.jit.trace(lambda x: x.sin(), X), X)
    assert_same_output(to_mkldnn(mlp().eval()), X)


def adds_one(graph, example_inputs):
    return lambda *args: [output + 1 for output in graph(*args)]


class Sine(nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize("how", ["wrapped", "function", "in place"])
def test_a_compiled_model_arrives_compiled(how):
    model = Sine()
    if how == "in place":
        model.compile(backend=adds_one)
    else:
        model = torch.compile(model if how == "wrapped" else lambda x: x.sin(), backend=adds_one)
    torch.testing.assert_close(in_worker(model, X), X.sin() + 1)


def test_it_runs_the_code_in_memory(tmp_path, monkeypatch):
    def write(factor):
        (tmp_path / "edited_helper.py").write_text(f"def scale(x): return x * {factor}")
        (tmp_path / "edited.py").write_text(
            "import torch, edited_helper\n"
            f"class Net(torch.nn.Module):\n def forward(self, x): return edited_helper.scale(x) + {factor}"
        )

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(2)
    module = importlib.import_module("edited")
    old = module.Net()
    write(30)
    assert in_worker(module.Net(), 1) == 4
    importlib.reload(module.edited_helper)
    importlib.reload(module)
    assert (in_worker(module.Net(), 1), in_worker(old, 1)) == (60, old(1))


def test_an_installed_library_that_was_edited(tmp_path, monkeypatch):
    def write(factor):
        source = f"import torch\nclass Net(torch.nn.Module):\n def forward(self, x): return x * {factor}"
        (tmp_path / "site-packages/installed.py").write_text(source)

    (tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write(2)
    module = importlib.import_module("installed")
    write(30)
    assert in_worker(module.Net(), 1) == 2
    write(400)
    assert in_worker(importlib.reload(module).Net(), 1) == 400


def disguised(original):
    return functools.wraps(original)(lambda self, x: original(self, x) + 1)


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (nn.ReLU, "forward", lambda self, x: x + 100),
        (nn.Linear, "forward", disguised(nn.Linear.forward)),
        (nn.ReLU, "forward", nn.Tanh.forward),
        (functional, "relu", lambda x, inplace: -x),
        (functional, "relu", functional.silu),
    ],
)
def test_a_monkeypatch_is_followed_and_then_forgotten(monkeypatch, owner, name, patch):
    model = mlp()
    unpatched = model(X)
    with monkeypatch.context() as patching:
        patching.setattr(owner, name, patch)
        assert not torch.equal(model(X), unpatched)
        assert_same_output(model, X)
    assert_same_output(model, X)


def test_a_hook_on_all_modules_is_followed():
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output + 1):
        assert_same_output(mlp(), X)


def test_the_callers_settings_are_mirrored(monkeypatch, tmp_path):
    before = read_settings()
    monkeypatch.setenv("SOME_VARIABLE", "set late")
    monkeypatch.chdir(tmp_path)
    try:
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled = True, False
        torch.backends.quantized.engine = "qnnpack"
        with torch.autocast("cpu"):
            there = in_worker(lambda: (read_settings(), os.environ["SOME_VARIABLE"], os.getcwd()))
            assert there == (read_settings(), "set late", str(tmp_path))
        assert bl.benchmark(mlp(), X, metrics="size").environment["cudnn.benchmark"] is True
    finally:
        apply_settings(before)
    assert in_worker(read_settings) == before
    assert in_worker(torch.get_num_threads, threads=3) == 3


def test_prints_and_warnings_arrive_once(capfd):
    def chatty(x):
        print("from python")
        os.write(2, b"from c\n")
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return torch.add(x, x, out=torch.empty(3))  # warns from C++

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bl.measure_speed(chatty, X, steps=500)
    printed = capfd.readouterr()
    assert (printed.out.count("from python"), printed.err.count("from c")) == (1, 1)
    assert [sum(text in str(warning.message) for warning in caught) for text in ("careful", "was resized")] == [1, 1]


def test_a_script_without_a_main_guard_runs_once_and_leaves_no_file(run_script, tmp_path):
    done = run_script("""
        import torch, benchmark_lib
        print("top")
        class Net(torch.nn.Linear): pass
        torch.ones(500, 500) @ torch.ones(500, 500)
        print(benchmark_lib.benchmark(Net(8, 4), torch.ones(8), steps=3, strict=True, devices="cpu").compute.macs)
    """)
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == ("top\n32\n", "", ["script.py"])


def test_a_jupyter_kernel_with_classes_in_cells():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        "import ctypes, torch, benchmark_lib as bl",
        "class Net(torch.nn.Linear):\n    def forward(self, x):\n        return super().forward(x)",
        "bl.benchmark(Net(8, 4), torch.ones(8), steps=3, strict=True)",
        "Net.forward = lambda self, x: ctypes.string_at(0)",
        "bl.benchmark(Net(8, 4), torch.ones(8)).speed['cpu'].reason",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3").execute()
    (table,) = notebook.cells[2].outputs
    assert "Latency p50" in table.data["text/html"]
    reason = notebook.cells[4].outputs[-1].data["text/plain"]
    assert "SIGSEGV" in reason and "ctypes.string_at(0)" in reason


def count_in_a_daemon(queue):
    queue.put(bl.measure_compute(nn.Linear(8, 4), torch.ones(8)).macs)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_daemonic_process(method):
    bl.measure_size(nn.ReLU())
    context = multiprocessing.get_context(method)
    daemon = context.Process(target=count_in_a_daemon, args=(queue := context.Queue(),), daemon=True)
    daemon.start()
    assert queue.get(timeout=120) == 32
    daemon.join()
    assert bl.measure_size(nn.Linear(8, 4)).num_params == 36


@pytest.mark.parametrize("isolate", [True, False])
def test_two_threads_take_turns(tmp_path, isolate):
    def alone():
        (tmp_path / "busy").mkdir()
        time.sleep(0.05)
        (tmp_path / "busy").rmdir()

    with ThreadPoolExecutor(2) as pool:
        speeds = pool.map(lambda _: bl.measure_speed(alone, (), isolate=isolate, **QUICK), range(2))
        assert [speed.status for speed in speeds] == ["ok", "ok"]


def test_a_module_that_is_imported_inside_a_function(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nnet = torch.nn.Linear(16, 1)")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("imported_late")
    module.net = nn.Linear(16, 50)

    def imports(x):
        from imported_late import net

        return net(x)

    for model in (imports, lambda x: module.net(x)):
        result = bl.benchmark(model, X, metrics=("size", "compute"))
        assert (result.size.num_params, result.compute.macs) == (850, 800)


@needs_torchscript
def test_torchscript_with_a_hook_and_as_a_method():
    assert_same_output(hooked(torch.jit.trace(mlp(), X)), X)
    assert bl.measure_size(torch.jit.script(mlp()).forward).num_params == 340


def test_a_users_attention_function():
    transformers = pytest.importorskip("transformers")
    transformers.AttentionInterface.register("values", lambda module, q, k, v, *_, **__: (v.transpose(1, 2), None))
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, attn_implementation="values")
    assert_same_output(transformers.GPT2Model(config).eval(), torch.arange(4)[None])


def test_the_callers_filters_know_a_warning_by_its_class_and_module():
    def warns():
        warnings.warn("careful", torch.serialization.SourceChangeWarning, stacklevel=1)

    for ignored in ({"category": torch.serialization.SourceChangeWarning}, {"module": __name__}):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", **ignored)
            assert bl.measure_speed(warns, (), **QUICK).status == "ok"


class Packed(nn.Parameter):
    """As in bitsandbytes: a constructor of its own, attributes, and a method that the layer needs."""

    def __new__(cls, data, scale, *, layer):
        made = super().__new__(cls, data, requires_grad=False)
        made.scale, made.layer = scale, layer
        return made

    def unpacked(self):
        return self.scale * self.data.float()


@pytest.mark.parametrize("isolate", [True, False])
def test_a_parameter_subclass_keeps_its_class_and_its_attributes(isolate):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = Packed(torch.ones(4, 16, dtype=torch.int8), torch.tensor(3.0), layer=self)

        def forward(self, x):
            assert self.weight.layer is self and self.weight.unpacked().mean() == 3
            return x @ self.weight.unpacked().T

    model = Layer()
    weight = model.weight
    assert bl.measure_compute(model, torch.ones(2, 16), isolate=isolate).macs == 128 and model.weight is weight


def test_the_compilers_configuration_arrives():
    import torch._dynamo.config

    def settings():
        config = torch._dynamo.config
        return config.recompile_limit, [function(2) for function in config.reorderable_logging_functions]

    with torch._dynamo.config.patch(recompile_limit=3, reorderable_logging_functions={lambda x: x + 1}):
        assert in_worker(settings) == (3, [3])
