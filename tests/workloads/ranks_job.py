"""What each of two ranks runs: `python ranks_job.py RANK FOLDER SCENARIO...`. It leaves its findings in the folder."""

import copy
import json
import os
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import benchmark_lib as bl

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])
KIND = os.environ.get("RANKS_DEVICE", "cpu")
WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.layers(x)


class Net(nn.Module):
    wait_s = 0.0
    fails_at = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*[Block() for _ in range(4)])
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        CALLS.append(1)
        time.sleep(self.wait_s)
        if len(CALLS) == self.fails_at:
            raise ValueError("a bad batch")
        return self.head(self.blocks(x))


CALLS = []


def wrapped(how, net):
    net = net.to(KIND)
    if how == "ddp":
        return DistributedDataParallel(net)
    mesh = distributed.init_device_mesh(KIND, (2,))
    for block in net.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def local_weights(model):
    return [(weight.to_local() if hasattr(weight, "to_local") else weight).clone() for weight in model.parameters()]


def trains_as_if_never_measured(model, twin, x):
    for one in (model, twin):
        optimizer = torch.optim.SGD(one.parameters(), lr=0.1)
        for _ in range(2):
            one(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return all(map(torch.allclose, local_weights(model), local_weights(twin)))


def measured(how, workload):
    net = Net()
    twin = wrapped(how, copy.deepcopy(net))
    net.wait_s = 0.03 * RANK
    model = wrapped(how, net)
    x = torch.randn(8 * (RANK + 1), WIDTH, device=KIND)
    before = local_weights(model)
    CALLS.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", bl.BenchmarkWarning)
        result = bl.benchmark(model, x, workload=workload, max_time=0.2 + 0.2 * RANK)
    result.save(FOLDER / f"{how}-{type(workload).__name__}-{RANK}.json")
    calls = len(CALLS)
    is_restored = all(map(torch.equal, before, local_weights(model)))
    return {"calls": calls, "is_restored": is_restored, "trains_on": trains_as_if_never_measured(model, twin, x)}


def training():
    return {how: measured(how, bl.Training(accumulate=2 if how == "ddp" else 1)) for how in ("ddp", "fsdp")}


def inference():
    return {how: measured(how, bl.Inference()) for how in ("ddp", "fsdp")}


def predicted():
    found = {}
    for rows in (4, 2048):
        x = torch.ones(rows, WIDTH)
        with torch.device("meta"):
            shapes = Net()
        options = {"workload": bl.Training(shards=2), "device": KIND, "isolate": False}
        real = bl.measure_memory(wrapped("fsdp", Net()), x, workload=bl.Training())
        found[rows] = [bl.measure_memory(shapes, x, **options).peak_mib, real.peak_mib]
    return found


def gradients_in_buckets():
    model = DistributedDataParallel(Net().to(KIND), gradient_as_bucket_view=True)
    for _ in range(3):
        model(torch.randn(2, WIDTH, device=KIND)).sum().backward()
    before = [weight.grad.clone() for weight in model.parameters()]
    bl.measure_speed(model, torch.ones(2, WIDTH), workload=bl.Training(), steps=2, warmup=0)
    return all(map(torch.equal, before, (weight.grad for weight in model.parameters())))


def other_questions():
    try:
        bl.diagnose(wrapped("ddp", Net()), torch.ones(2, WIDTH))
    except bl.UnsupportedDeviceError as error:
        return error.reason.code
    return "measured"


def failure():
    net = Net()
    net.fails_at = 3 if RANK else None
    model = wrapped("ddp", net)
    before = local_weights(model)
    CALLS.clear()
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = bl.benchmark(model, torch.ones(2, WIDTH), workload=bl.Training(), metrics=("size", "speed"))
    (speed,) = result.speed.values()
    is_restored = all(map(torch.equal, before, local_weights(model)))
    return {"reason": speed.reason, "size": result.size.status, "is_restored": is_restored}


if KIND == "cuda":
    torch.cuda.set_device(RANK)
torch.set_num_threads(1)
store = distributed.FileStore(str(FOLDER / "store"), 2)
backend = "nccl" if KIND == "cuda" else "gloo"
distributed.init_process_group(backend, store=store, rank=RANK, world_size=2, timeout=timedelta(seconds=120))
findings = {name: globals()[name]() for name in sys.argv[3:]}
(FOLDER / f"{RANK}.json").write_text(json.dumps(findings))
os._exit(0)  # a group whose collective has failed cannot be destroyed in good order
