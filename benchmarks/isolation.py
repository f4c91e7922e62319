"""What running in a worker costs."""

import os
import signal
import sys
import threading
import time
from functools import partial

import psutil
import torch
from common import header, in_new_process, row, seconds, target

import benchmark_lib as bl
from benchmark_lib.engine.isolation.server import current_server
from benchmark_lib.sensors.host_memory import peak_resident_bytes


def added_s(model, sample) -> float:
    """The worker's extra time over a bare first call and one timed call in this process."""
    measure = partial(bl.measure_speed, model, sample, steps=1, warmup=0)
    measure()
    with torch.no_grad():
        bare_s = seconds(lambda: [model(**sample) if isinstance(sample, dict) else model(sample) for _ in range(2)], 7)
    return seconds(measure, 7) - bare_s


def added_memory() -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))
    before = psutil.Process().memory_info().rss
    print((peak_resident_bytes(lambda: bl.measure_size(model), may_reset=True) - before) / 2**30)


def census() -> list[int]:
    me, server = psutil.Process(), current_server()
    descriptors = me.num_fds() + psutil.Process(server.process.pid).num_fds()
    return [len(me.children(recursive=True)), descriptors, len(os.listdir(server.directory))]


def interrupt_s() -> float:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.perf_counter()
    try:
        bl.measure_speed(time.sleep, 600)
    except KeyboardInterrupt:
        return time.perf_counter() - start - 1
    raise AssertionError("not interrupted")


def main() -> None:
    import torchvision
    import transformers

    header("Cost of isolation", "Measured", "Target")
    cost = added_s(torchvision.models.resnet18().eval(), torch.randn(1, 3, 224, 224))
    row("Time added, ResNet-18", f"{cost:.2f} s", target("0.5 s", cost <= 0.5))
    bert = transformers.DistilBertModel(transformers.DistilBertConfig()).eval()
    cost = added_s(bert, {"input_ids": torch.randint(1000, (1, 32))})
    row("Time added, DistilBERT", f"{cost:.2f} s", target("1.5 s", cost <= 1.5))
    (share,) = in_new_process(__file__, "memory")
    row("Caller's extra peak memory for a 1 GiB model", f"{share:.1%}", target("10%", share < 0.1))
    before = census()
    for _ in range(200):
        bl.measure_speed(torch.nn.Linear(8, 4), torch.ones(8), steps=1, warmup=0)
    leaked = [after - start for after, start in zip(census(), before, strict=True)]
    row("Processes, descriptors and files left by 200 calls", ", ".join(map(str, leaked)), target("0", not any(leaked)))
    cost = interrupt_s()
    row("From Ctrl-C to the caller", f"{cost:.2f} s", target("1 s", cost < 1))


if __name__ == "__main__":
    added_memory() if sys.argv[1:] == ["memory"] else main()
