"""A card in the machine must not break work on the CPU: no job may run in a fork of a process that started CUDA."""

import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda or torch.cuda.device_count() > 0,
    reason="needs Linux and a CUDA build of torch, without a real card",
)
OPENING = """
import sys, warnings
import psutil, torch
import benchmark_lib as bl

warnings.simplefilter("error", bl.BenchmarkWarning)  # a job that fell back to this process would prove nothing
assert torch.cuda.device_count() == 1, "the fake card is missing"
model, x = torch.nn.Linear(8, 4), torch.ones(2, 8)

def starts_cuda_in_a_fork(x):
    assert "import serve" in " ".join(psutil.Process().cmdline())
    return x + torch.cuda.current_device()

def measure(model, x=x, **options):
    assert bl.measure_speed(model, x, device="cpu", steps=2, warmup=0, **options).p50_ms > 0
"""


@pytest.fixture
def run_with_card(run_script):
    path = os.pathsep.join([str(Path(__file__).parents[1] / "fake_card"), *map(os.path.abspath, sys.path)])
    return lambda source: run_script(OPENING + textwrap.dedent(source), env=os.environ | {"PYTHONPATH": path})


def test_plain_jobs_are_forked_and_leave_cuda_unstarted_in_the_caller(run_with_card):
    run_with_card("""
        measure(starts_cuda_in_a_fork)
        measure(starts_cuda_in_a_fork)
        assert not sys.modules["sitecustomize"].driver.touched
    """)


def test_each_workload_and_backend_runs_on_the_cpu(run_with_card):
    pytest.importorskip("transformers"), pytest.importorskip("onnxruntime")
    run_with_card("""
        measure(model, workload=bl.Training())
        if torch.__version__ >= "2.10":  # an older compiler puts a tensor on the card, and this one holds none
            measure(model, backend="compile")
        measure(model, backend="onnxruntime")
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=15, eos_token_id=15)
        measure(GPT2LMHeadModel(config), torch.tensor([[1, 2]]), workload=bl.Generation(2))
    """)


def test_a_server_that_is_spoiled_from_the_start_has_its_workers_start_afresh(run_with_card):
    run_with_card("""
        from benchmark_lib.engine.isolation import server

        def spoiled(*arguments, command=server.python_command):
            *interpreter, code = command(*arguments)
            return [*interpreter, f"import torch; torch.cuda.init(); {code}"]

        server.python_command = spoiled
        measure(model, workload=bl.Training())
    """)


def test_a_library_that_starts_cuda_on_import_spoils_no_job(run_with_card, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/eager_library.py").write_text(
        "import torch\ntorch.cuda.get_device_capability()\nclass Layer(torch.nn.Linear): pass"
    )
    run_with_card("""
        sys.path.append("site-packages")
        from eager_library import Layer

        measure(Layer(8, 4), workload=bl.Training())
        measure(model, workload=bl.Training())  # a later job, which does not use the library
        measure(starts_cuda_in_a_fork)  # and is not slowed by it either
    """)
