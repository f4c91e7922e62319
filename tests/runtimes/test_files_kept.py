"""`keep=` writes what was measured, and replaces nothing else."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import mlp
from onnx_files import product

import benchmark_lib as bl
from benchmark_lib.runtimes import keeping
from benchmark_lib.runtimes.openvino import import_openvino

pytest.importorskip("onnxruntime"), pytest.importorskip("openvino")
X = torch.ones(1, 64)
KINDS = [(bl.OpenVino, "out.xml", "out.bin"), (bl.OnnxRuntime, "out.onnx", "out.onnx.data")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def keep(backend, fill=1.0):
    Path("source.data").unlink(missing_ok=True)
    source = product("source.onnx", fill=fill, beside="source.data")
    bl.measure_speed(source, X, backend=backend, steps=1, warmup=0, isolate=False)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.stem != "source"}


def first_output(path):
    return import_openvino().Core().compile_model(path, "CPU")([X.numpy()])[0][0, 0]


@pytest.mark.parametrize(("kind", "name", "companion"), KINDS)
def test_an_earlier_export_is_replaced_and_a_file_that_was_saved_over_its_weights_is_not(kind, name, companion):
    for fill in (1, 2):
        keep(kind(keep=name), fill)
        assert contents().keys() == {name, companion} and first_output(name) == 64 * fill
    bl.measure_speed("out.onnx" if kind is bl.OnnxRuntime else "source.onnx", X, steps=1, isolate=False)
    Path(companion).write_text("a checkpoint")
    for _ in ("with the earlier export's main file", "without it"):
        before = contents()
        with pytest.raises(bl.BenchmarkError, match=f"the {companion} that is there"):
            keep(kind(keep=name), 3)
        assert contents() == before
        Path(name).unlink(missing_ok=True)


def test_a_full_disk_leaves_the_earlier_export_whole(monkeypatch):
    keep(bl.OpenVino(keep="out.xml"))
    before = contents()

    def fills_the_disk(source, target):
        target.write(source.read(100))
        if Path(source.name).suffix == ".bin":
            raise OSError("No space left on device")

    monkeypatch.setattr(keeping.shutil, "copyfileobj", fills_the_disk)
    with pytest.raises(bl.BenchmarkError, match="No space"):
        keep(bl.OpenVino(keep="out.xml"), 2)
    assert contents() == before


def test_the_files_that_a_model_is_read_from_are_never_replaced():
    keep(bl.OnnxRuntime(keep="out.onnx"))
    shutil.copyfile("out.onnx", "copy.onnx")  # which shares the weights
    os.symlink("copy.onnx", "link.onnx")
    before = contents()
    for backend in (bl.OnnxRuntime(keep="out.onnx"), bl.OnnxRuntime(quantize="int8", keep="link.onnx")):
        with pytest.raises((ValueError, bl.BenchmarkError), match="`keep`"):
            bl.measure_speed("copy.onnx", X, backend=backend, steps=1, isolate=False)
    assert contents() == before


def test_a_package_is_not_kept_over_the_program_that_it_is_compiled_from():
    torch.export.save(torch.export.export(mlp(64), (X,)), "net.pt2")
    with pytest.raises(ValueError, match="a model to measure"):
        bl.benchmark("net.pt2", X, backend=bl.AotInductor(keep="net.pt2"))


def test_candidates_cannot_keep_over_each_other():
    exported = bl.Candidate(mlp(64), backend=bl.OnnxRuntime(keep="net.onnx"))
    rounded = bl.Candidate(mlp(64), backend=bl.OnnxRuntime(quantize="int8", keep="./net.onnx"))
    with pytest.raises(ValueError, match="Two candidates keep net.onnx"):
        bl.compare({"float": exported, "int8": rounded}, X)
    with pytest.raises(ValueError, match="a model to measure"):
        bl.compare({"file": product("net.onnx"), "new": exported}, X)
