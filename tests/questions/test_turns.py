"""What one candidate's turn must not do to another's, or hide of its own."""

import itertools
import random
import statistics
import sys
import time
from contextlib import nullcontext

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib.extend import Step
from benchmark_lib.questions.compare.speedups import settle
from benchmark_lib.questions.compare.turns import Rounds, Turns
from benchmark_lib.sensors.spinning import Pools, running_threads
from benchmark_lib.step.closed_loop import ClosedLoop


@pytest.mark.parametrize("period", [2, 3, 4, 11])
@pytest.mark.parametrize("after_a_wait", [False, True])
def test_timed_calls_meet_a_regular_stall_as_often_as_any_others(period, after_a_wait):
    now_s, numbers = [0.0], itertools.count(1)

    def call():
        now_s[0] += 0.001 if next(numbers) % period else 0.7

    loop = ClosedLoop(Step.of(call), clock=lambda: now_s[0])
    loop.start()
    lots = random.Random(0)
    for _ in range(2000):
        Turns(loop.turn, expected_s=0.001).take(2, lots, after_a_wait)
    assert statistics.fmean(length_s > 0.5 for length_s in loop.latencies_s) == pytest.approx(1 / period, rel=0.2)


def test_the_throughput_in_a_comparison_has_the_true_share_of_stalls():
    numbers = itertools.count(1)

    def stalls():
        time.sleep(0.001 if next(numbers) % 11 else 0.06)

    candidates = {"steady": lambda: time.sleep(0.001), "stalls": stalls}
    found = bl.compare(candidates, metrics="speed", devices="cpu", max_time=1, warmup=0, isolate=False)
    speed = found.results["stalls"].speed["cpu"]
    assert sum(length_ms >= 60 for length_ms in speed.samples_ms) >= speed.calls // 11 > 0


@pytest.mark.parametrize("steps", [None, 100])
def test_turns_grow_where_each_must_wait(steps):
    now_s = [0.0]

    def make_calls(calls, untimed):
        now_s[0] += 0.001 * (calls + untimed)
        return [0.001] * calls

    _, other = pair = [Turns(make_calls, expected_s=0.001) for _ in range(2)]
    settle(Rounds(pair, 10, steps, wait_for_turn=lambda _: nullcontext(True), clock=lambda: now_s[0]), 2, 0.02)
    assert other.calls > 2 * len(other.typical_s) and other.calls == (steps or other.calls)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a thread's state")
def test_no_turn_starts_while_another_onnx_session_spins():
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from benchmark_lib.runtimes.onnx_session import import_onnxruntime

    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [256, 256]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "x"], ["y"])], "net", [x], [y])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = 2
    sessions = [import_onnxruntime().InferenceSession(model.SerializeToString(), options) for _ in range(2)]
    pools, left = Pools(), [set(), set()]
    for index in [0, 1] * 6:
        with pools.turn(index):
            assert not left[1 - index] & running_threads().keys()
            sessions[index].run(None, {"x": torch.ones(256, 256).numpy()})
            left[index] |= running_threads().keys()
    assert all(left) and not pools.restless
