"""The manual's `py` examples leave the model and the data to the reader. Here they get small ones, and little time."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from test_docs import PAGES, ROOT, blocks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import benchmark_lib as bl

pytestmark = pytest.mark.filterwarnings("ignore::benchmark_lib.BenchmarkWarning")  # that the time was too short
COVERED = {"deciding", "large-models", "pipelines", "revisions", "serving", "shipping", "training"}


@pytest.fixture(autouse=True)
def hurried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("tune", "capacity", "compare_revisions"):
        monkeypatch.setattr(bl, name, partial(getattr(bl, name), max_time=1))


def sketches(page):
    return blocks(ROOT / "docs" / f"{page}.md", "py")


def run(codes, **given):
    names = {"__name__": "__main__", **{name: getattr(bl, name) for name in bl.__all__}, **given}
    exec("\n".join(codes), names)
    return names


def test_none_is_left_out():
    assert {page.stem for page in PAGES if blocks(page, "py")} == COVERED


def test_deciding():
    inputs = list(torch.randn(4, 1, 8))
    names = run(sketches("deciding"), model=nn.Linear(8, 2), inputs=inputs, correct=lambda model: [True] * 4)
    assert names["fast"](inputs[0]).shape == (1, 2)


def test_shipping(monkeypatch):
    class Scorer(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return {"logits": (super().forward(input_ids) * attention_mask[..., None]).sum(1)}

    ids = torch.ones(1, 4, dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": ids.clone()}
    given = {"model": Scorer(2, 3), "batches": [batch], "accuracy": lambda model: [True], "ids": ids, "mask": ids}
    try:
        assert run(sketches("shipping"), **given)["logits"].shape == (1, 3)
    finally:
        for name in ("shipped", "shipped.load"):
            sys.modules.pop(name, None)


def test_pipelines():
    detection = pytest.importorskip("torchvision.models.detection")
    from torchvision.transforms.functional import to_tensor

    photo = torch.rand(32, 32, 3).numpy()
    build = partial(detection.ssdlite320_mobilenet_v3_large, weights_backbone=None)
    names = run(sketches("pipelines"), ssdlite320_mobilenet_v3_large=build, to_tensor=to_tensor, photos=[photo])
    assert names["detect"](photo).ndim == 1


def test_serving():
    assert run(sketches("serving"), model=nn.Linear(8, 2), sample=torch.ones(1, 8))["found"].saturation_per_s > 0


def test_training():
    loader = DataLoader(TensorDataset(torch.randn(8, 4), torch.randint(2, (8,))), 2)
    names = run(sketches("training"), model=nn.Linear(4, 2), loader=loader, training=bl.Training())
    assert "optimizer" in names["decision"].code


def test_revisions(tmp_path):
    bench, comparing = sketches("revisions")
    (tmp_path / "bench.py").write_text(bench)
    project = tmp_path / "my_project.py"
    project.write_text("import torch\n\ndef Net():\n    return torch.nn.Linear(256, 1)\n")
    for step in ("init -b main", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        subprocess.run(["git", *step.split()], check=True, capture_output=True)
    project.write_text("import torch\n\ndef Net():\n    return torch.nn.Linear(256, 2)\n")
    with pytest.raises(AssertionError, match="size_num_params"):
        run([comparing])


def test_large_models(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        given = {"model": nn.Linear(4, 2), "batch": torch.ones(2, 4), "benchmark": partial(bl.benchmark, steps=3)}
        names = run(sketches("large-models"), DistributedDataParallel=nn.parallel.DistributedDataParallel, **given)
    finally:
        torch.distributed.destroy_process_group()
    assert names["result"].speed["cpu"].backward_ms > 0
