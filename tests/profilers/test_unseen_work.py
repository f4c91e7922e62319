"""Work that torch's ops on the calling thread do not show makes the count a bound, and nothing else does."""

import ctypes
import pickle
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import benchmark_lib as bl
from benchmark_lib.ops.coverage import coverage_of
from benchmark_lib.step.step import Step

BODY = nn.Linear(32, 32).requires_grad_(False)
BODY_MACS = 4 * 32 * 32
X = torch.randn(4, 32)
HEAD = np.random.default_rng(0).random((32, 32), np.float32)


def count(model, sample=X, **options):
    return bl.measure_compute(model, sample, isolate=False, **options)


def multiply_in_place(x):
    array = BODY(x).numpy()
    array[:] = array @ HEAD
    return torch.from_numpy(array)


IN_NUMPY = {
    "comes back": lambda x: torch.from_numpy(BODY(x).numpy() @ HEAD),
    "comes first": lambda x: BODY(torch.tensor(np.asarray(x) @ HEAD)),
    "is returned": lambda x: {"scores": BODY(x).numpy() @ HEAD},
    "is returned beside its input": lambda x: ((array := BODY(x).numpy()), array @ HEAD),
    "gives a label": lambda x: int((BODY(x).numpy() @ HEAD).argmax()),
    "by lists": lambda x: torch.tensor((np.array(BODY(x).tolist()) @ HEAD).tolist()),
    "to a list": lambda x: (np.array(BODY(x).tolist()) @ HEAD).tolist(),
    "by dlpack": lambda x: torch.from_dlpack(np.from_dlpack(BODY(x)) @ HEAD),
    "from ids": lambda x: BODY(torch.from_numpy(HEAD[x.argmax(1).numpy()] @ HEAD)),
    "on zeros": lambda x: (BODY(x) * 0).numpy() @ HEAD,
    "in place": multiply_in_place,
}


@pytest.mark.parametrize("name", IN_NUMPY)
def test_a_product_in_numpy_makes_the_count_a_bound(name):
    compute = count(IN_NUMPY[name])
    assert (compute.macs, compute.uncounted) == (BODY_MACS, ("work outside torch",))
    assert coverage_of(Step.of(IN_NUMPY[name], X)).works_outside_torch


def test_a_product_in_numpy_is_seen_though_its_operand_and_its_result_pass_through_torch():
    def in_and_out(x):
        return torch.from_numpy(torch.from_numpy(x).numpy() @ HEAD).detach().numpy()

    compute = bl.measure_compute(in_and_out, np.random.rand(4, len(HEAD)).astype("float32"), isolate=False)
    assert compute.uncounted == ("work outside torch",)


ORDINARY = {
    "array": lambda x: BODY(x).numpy(),
    "stacked arrays": lambda x: np.asarray([row.numpy() for row in BODY(x)], np.float64),
    "list": lambda x: BODY(x).softmax(-1).tolist(),
    "rounded list": lambda x: [round(score, 3) for score in BODY(x)[0].tolist()],
    "list of an array": lambda x: BODY(x).numpy().tolist(),
    "items": lambda x: [{"label": row.argmax().item(), "score": row.max().item()} for row in BODY(x)],
    "lengths": lambda x: BODY(x).split(torch.tensor([1, 3]).tolist())[1] * torch.tensor([0.5] * 32),
    "a table": lambda x: BODY(x + torch.from_numpy(HEAD[:4])),
    "a buffer": lambda x: torch.mm(x, BODY.weight, out=torch.empty(4, 32)),
    "filled by rows": lambda x: torch.empty(4, 32).index_copy_(0, torch.arange(4), BODY(x)),
    "a blank bias": lambda x: torch.addmm(torch.empty(4, 32), x, BODY.weight, beta=0),
    "compared addresses": lambda x: (y := BODY(x)).add_(y.data_ptr() == x.data_ptr()),
    "a wait": lambda x: (time.sleep(0.01), BODY(x))[1],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_reading_shapes_ids_and_results_leaves_the_count_exact(name):
    compute = count(ORDINARY[name])
    assert (compute.macs, compute.uncounted, compute.notes) == (BODY_MACS, (), ())


def test_an_array_as_the_sample_is_exact_only_if_torch_gets_it():
    assert count(lambda x: BODY(torch.from_numpy(x)).numpy(), X.numpy()).uncounted == ()
    assert count(lambda x: BODY(torch.from_numpy(x @ HEAD)), X.numpy()).uncounted


def test_a_model_that_never_calls_torch_has_no_exact_count():
    assert count(lambda text: len(text), "words").uncounted
    assert count(nn.Identity()).uncounted == ()


def test_a_tensor_that_another_process_could_have_made_makes_the_count_a_bound():
    reply = pickle.dumps(X)
    assert count(lambda x: BODY(pickle.loads(reply))).uncounted


def in_a_new_thread(x):
    thread = threading.Thread(target=lambda: BODY(x).sum().item())
    thread.start()
    thread.join()
    return x + 1


def test_work_in_a_thread_or_a_pool_makes_the_count_a_bound():
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as pool:
        for model in (in_a_new_thread, lambda x: x * pool.submit(lambda: BODY(x).sum().item()).result()):
            assert count(model).uncounted == ("work in other threads",)
            coverage = coverage_of(Step.of(model, X))
            assert coverage.uses_other_threads and coverage.works_outside_torch
    assert threading.Thread.start is start


def test_a_lasting_thread_makes_the_count_a_bound_only_if_it_works_for_the_model():
    requests, replies = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while (x := requests.get()) is not None:
            replies.put(BODY(x))

    def model(x):
        requests.put(x)
        return BODY(replies.get(timeout=60))

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        assert count(model).uncounted == ("work in other threads",)
        assert count(BODY).uncounted == ()
    finally:
        requests.put(None)
        thread.join()


@pytest.mark.parametrize("buffer", [torch.empty_like, torch.zeros_like, torch.ones_like])
def test_a_kernel_that_writes_through_a_pointer_makes_the_count_a_bound(buffer):
    def model(x):
        output = buffer(x)
        ctypes.memmove(output.data_ptr(), x.data_ptr(), x.nbytes)
        return BODY(output)

    compute = count(model)
    assert (compute.macs, compute.uncounted) == (BODY_MACS, ("kernels outside the dispatcher",))


def test_an_integer_product_counts_once_whether_or_not_it_is_refused():
    from torch._higher_order_ops.out_dtype import out_dtype

    def model(left, right):
        try:
            return out_dtype(torch.ops.aten.mm.default, torch.int32, left, right)
        except (RuntimeError, ValueError):
            return left.float() @ right.float()

    for dtype in (torch.int8, torch.float32):
        left, right = torch.ones(4, 8, dtype=torch.int8), torch.ones(8, 16, dtype=dtype)  # it refuses mixed dtypes
        assert count(model, (left, right)).macs == 4 * 8 * 16


class Skipping(nn.ModuleList):
    def __init__(self, skips):
        super().__init__(nn.Linear(32, 32) for _ in range(5))
        self.skips = skips

    def forward(self, x):
        for layer in self:
            x = x if self.skips() else layer(x)
        return x


@pytest.mark.parametrize(
    ("skips", "error"),
    [
        (lambda: torch.rand([]) < 0.25, 0),
        (lambda: torch.rand(1).item() < 0.25, 0),
        (lambda: random.random() < 0.25, 0.15),
        (lambda: np.random.uniform() < 0.25, 0.15),
    ],
)
def test_layers_that_are_skipped_at_random_give_their_mean(skips, error):
    counts = []
    for seed in range(2):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        counts.append(count(Skipping(skips)))
    assert counts[0].macs == counts[1].macs == pytest.approx(0.75 * 5 * BODY_MACS, rel=error)
    assert counts[0].estimated


def test_a_probability_of_zero_leaves_the_count_exact():
    compute = count(Skipping(lambda: torch.rand([]) < 0.0))
    assert (compute.macs, compute.estimated, compute.notes) == (5 * BODY_MACS, False, ())
