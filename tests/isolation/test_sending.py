"""What pickle refuses is made afresh, left out or refused with its path. It never brings the model into the caller."""

import contextvars
import importlib
import logging
import os
import queue
import socket
import sqlite3
import sys
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from helpers import QUICK, all_nan, quick_benchmark
from torch import nn

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of

X = torch.ones(1, 4)


class Holds(nn.Linear):
    """Does `use(thing)` in each call, which must give something true, and never in the process that made it."""

    def __init__(self, thing, use=lambda thing: True):
        super().__init__(4, 4)
        self.thing, self.use, self.maker = thing, use, os.getpid()

    def forward(self, x):
        assert os.getpid() != self.maker and self.use(self.thing)
        return super().forward(x)


def assert_runs(model):
    assert bl.measure_compute(nn.Sequential(model), X).macs == 16


def assert_refused(model, path):
    result, warned = quick_benchmark(nn.Sequential(model), X, metrics=("size", "compute", "speed"))
    for record in (result.compute, result.speed["cpu"]):
        assert record.status == "unsupported" and all_nan(record)
        assert code_of(record.reason) == "unsendable"
        assert f"`{path}`" in record.reason and "`isolate=False`" in record.reason
    assert result.size.num_params == 20 and result.setup["isolate"] and len(warned) == 1


def holding(thing, **attributes):
    for name, value in attributes.items():
        setattr(thing, name, value)
    return thing


def used_pool():
    pool = ThreadPoolExecutor(3)
    pool.submit(int).result()
    return pool


def a_set_event():
    event = threading.Event()
    event.set()
    return event


KEPT = nn.ReLU()  # by something that the model does not hold
REMADE = {
    "event": (a_set_event, lambda event: event.wait()),
    "condition": (threading.Condition, lambda condition: condition.acquire() and not condition.wait(0.001)),
    "semaphore": (threading.Semaphore, lambda semaphore: semaphore.acquire() and not semaphore.release()),
    "queue": (queue.Queue, lambda items: items.put(3) or items.get() == 3),
    "simple queue": (queue.SimpleQueue, lambda items: items.put(3) or items.get() == 3),
    "thread pool": (used_pool, lambda pool: pool.submit(abs, -3).result() == pool._max_workers),
    "thread-local": (lambda: holding(threading.local(), scale=3), lambda local: local.scale == 3),
    "logger": (lambda: logging.Logger("own", logging.DEBUG), lambda logger: logger.isEnabledFor(logging.DEBUG)),
    "weak keys": (lambda: weakref.WeakKeyDictionary({KEPT: 3}), lambda table: list(table.values()) == [3]),
    "weak values": (lambda: weakref.WeakValueDictionary(a=KEPT), lambda table: type(table["a"]) is nn.ReLU),
    "weak set": (lambda: weakref.WeakSet([KEPT]), lambda members: len(members) == 1),
    "weak proxy": (lambda: [weakref.proxy(KEPT)], lambda proxies: proxies[0].inplace is False),
    "weak method": (lambda: weakref.WeakMethod(KEPT.extra_repr), lambda method: method()() == ""),
    "dead reference": (lambda: weakref.ref(nn.ReLU()), lambda reference: reference() is None),
    "non-leaf tensor": (lambda: 3 * torch.ones(1, requires_grad=True), lambda tensor: tensor.item() == 3),
    "standard error": (lambda: sys.__stderr__, lambda stream: stream is sys.stderr),
}


@pytest.mark.parametrize("name", REMADE)
def test_what_belongs_to_a_process_is_made_afresh(name):
    make, use = REMADE[name]
    assert_runs(Holds(make(), use))


@pytest.mark.parametrize("mode", ["w", "a", "wb", "r+", "a+", "r+b"])
def test_a_file_that_the_model_writes_is_left_as_it_is(tmp_path, mode):
    before, more = (b"before", b"more") if "b" in mode else ("before", "more")

    def use(file):
        file.write(more)
        file.flush()
        return not file.readable() or (file.seek(0) == 0 and file.read().startswith(before + more))

    (path := tmp_path / "log").touch()
    with open(path, mode) as file:
        file.write(before)
        file.flush()
        assert_runs(Holds(file, use))
        file.write(more)
    assert path.read_text() == "beforemore"


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_file_that_the_model_reads_is_at_the_callers_position(tmp_path, mode):
    (tmp_path / "rows").write_text("0\n" + "1\n" * 100)
    with open(tmp_path / "rows", mode) as file:
        file.readline()
        assert_runs(Holds(file, lambda file: int(file.readline()) == 1))
        assert len(file.readlines()) == 100


def test_closing_a_temporary_file_in_the_worker_does_not_delete_it():
    with tempfile.NamedTemporaryFile() as file:
        assert_runs(Holds(file, lambda file: not file.close()))
        assert os.path.exists(file.name)


def test_what_cannot_be_sent_does_no_harm_if_it_is_not_used():
    with socket.socket() as unconnected:
        things = [unconnected, unconnected.send, (row for row in range(3)), contextvars.ContextVar("name")]
        assert_runs(Holds(things, lambda things: isinstance(things[0], socket.socket) and all(things)))


def swallows(rows):
    with suppress(BaseException):
        next(rows)
    return True


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: (row for row in range(99)), swallows),
        (lambda: sqlite3.connect(":memory:"), lambda database: database.execute("select 1")),
        (lambda: sqlite3.connect(":memory:"), lambda database: database.total_changes == 0),
    ],
    ids=["even if the model would catch it", "a method", "an attribute"],
)
def test_using_what_cannot_be_sent_refuses_the_job(make, use):
    assert_refused(Holds({"source": make()}, lambda held: use(held["source"])), "model.0.thing['source']")


def test_a_model_that_needs_another_thread_is_refused_at_once():
    assert_refused(Holds(queue.Queue(), lambda answers: answers.get()), "model.0.thing.not_empty")
    requests = queue.Queue()
    (server := threading.Thread(target=requests.get)).start()
    try:
        assert_refused(Holds(requests, lambda requests: not requests.put(1)), "model.0.thing.not_empty")
    finally:
        requests.put(None)
        server.join()


class RefusesToLoad(Holds):
    def __setstate__(self, state):
        raise RuntimeError("only here")


class Guarded:
    def __init__(self):
        self.table = torch.ones(0)

    def __getstate__(self):
        raise TypeError("stays here")


def test_what_does_not_arrive_whole_is_refused_and_sized_without_a_trace():
    model = RefusesToLoad(None)
    assert_refused(model, "model.0")
    assert model.training and model.weight.requires_grad
    assert_refused(Holds(Guarded()), "model.0.thing")


def test_a_lazy_model_is_not_called_here_for_its_size():
    model = nn.Sequential(nn.LazyLinear(4), RefusesToLoad(None))
    assert quick_benchmark(model, X, metrics="size")[0].size.status == "unsupported"


def test_isolate_false_is_the_way_out():
    rows = (row for row in range(10**6))
    assert bl.measure_speed(lambda: next(rows), (), isolate=False, **QUICK).status == "ok"
    with pytest.raises(bl.UnsupportedDeviceError, match="`rows`"):
        bl.measure_speed(lambda: next(rows), (), **QUICK)


def onnx_file(path, width=4):
    onnx = pytest.importorskip("onnx")
    ends = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "negate", ends[:1], ends[1:])
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)
    return path


def negates(session):
    return session.run(None, {"x": X.numpy()})[0].sum() == -4


@pytest.fixture
def onnxruntime(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    return pytest.importorskip("onnxruntime")


def test_an_onnx_runtime_session_is_loaded_again_with_its_options(tmp_path, onnxruntime):
    def use(session):
        options = session.get_session_options()
        spins = options.get_session_config_entry("session.intra_op.allow_spinning")
        return negates(session) and (options.intra_op_num_threads, spins) == (3, "0")

    path, options = onnx_file(tmp_path / "model.onnx"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for source in (path, path.read_bytes()):
        assert_runs(Holds(onnxruntime.InferenceSession(source, options), use))


def test_a_session_whose_file_may_hold_another_model_is_refused(tmp_path, onnxruntime):
    path = onnx_file(tmp_path / "model.onnx")
    first, second = onnxruntime.InferenceSession(path), onnxruntime.InferenceSession(path)
    assert_refused(Holds(first, negates), "model.0.thing")
    del second
    onnx_file(path, width=8)
    assert_refused(Holds(first, negates), "model.0.thing")
    path.unlink()
    assert_refused(Holds(first, negates), "model.0.thing")


def test_an_openvino_model_needs_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
    openvino = pytest.importorskip("openvino")
    properties = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(onnx_file(tmp_path / "model.onnx"), "CPU", properties)
    (tmp_path / "model.onnx").unlink()

    def described(compiled):
        return [str(compiled.get_property(name)) for name in (*properties, "NUM_STREAMS", "PERFORMANCE_HINT")]

    expected = described(compiled)
    assert_runs(Holds(compiled, lambda model: model([X.numpy()])[0].sum() == -4 and described(model) == expected))
    assert_runs(Holds(compiled.create_infer_request(), lambda request: request.infer([X.numpy()])[0].sum() == -4))


OPS = """
import torch
from torch.library import Library

log = open(__file__ + ".log", "w")
REPEATS = 1

def squared(x):
    return x @ x.T

ops = Library("of_a_module", "DEF")
ops.define("squared(Tensor x) -> Tensor")
ops.impl("squared", squared, "CPU")
torch.library.define("of_a_module::repeated", "(Tensor x) -> Tensor")

@torch.library.impl("of_a_module::repeated", "cpu")
def _(x):
    return x.repeat(REPEATS, 1)
"""


def test_ops_from_a_library_are_registered_again_without_running_the_rest_of_their_module(tmp_path, monkeypatch):
    (tmp_path / "own_ops.py").write_text(OPS)
    os.utime(tmp_path / "own_ops.py", (0, 0))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("own_ops")
    try:
        module.REPEATS = 3
        with module.log:
            module.log.write("kept")
        ops = torch.ops.of_a_module
        assert_runs(Holds(ops.squared, lambda squared: squared(ops.repeated(X)).shape == (3, 3)))
        assert (tmp_path / "own_ops.py.log").read_text() == "kept"
    finally:
        del sys.modules["own_ops"]


def test_an_op_that_cannot_be_registered_again_is_named():
    library = torch.library.Library("only_here", "FRAGMENT")
    library.define("negate(Tensor x) -> Tensor")
    library.impl("negate", torch.neg, "CPU")
    with pytest.raises(bl.UnsupportedDeviceError, match="`torch.ops.only_here.negate`.*`isolate=False`"):
        bl.measure_speed(lambda x: torch.ops.only_here.negate(x), X, **QUICK)
