import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import benchmark_lib as bl
from benchmark_lib.cli.commands import main
from benchmark_lib.data.recipe import Recipe
from benchmark_lib.questions.selftest import selftest
from benchmark_lib.shipping.original import original_of

MODELS = """
import ctypes, os, torch
print("noise from python"); os.write(1, b"noise from c")
instance = torch.nn.Linear(8, 4)
def factory(): return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
def with_sample(): return instance, torch.ones(3, 8)
def function(x, *, ids): return instance(x)[ids]
def sized(width, bias): return torch.nn.Linear(width, 4, bias), torch.ones(1, width)
def crashes(x): ctypes.string_at(0)
def raises(): raise KeyError("oops")
weights = instance.state_dict()
"""
FEW = " --steps 3 --warmup 0 --max-time 0.05 -d cpu"


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(MODELS)

    def run(line):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        return code, *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("model", "macs"),
    [
        ("nets.py:instance -i 2x8", 64),
        ("nets.py:factory --input 2,8:fp32", 64),
        ("nets:factory -i 8 --train", 64),
        ("nets.py:with_sample", 96),
        ("nets.py:function -i 2x8 -i ids=3:int64", 64),
        ("model.pt2", 160),
    ],
)
def test_each_way_to_name_a_model_with_stdout_kept_clean(cli, model, macs):
    if model == "model.pt2":
        torch.export.save(torch.export.export(torch.nn.Linear(8, 4), (torch.ones(5, 8),)), model)
    code, out, _ = cli(f"run {model} --json -m compute,speed" + FEW)
    assert (code, json.loads(out)["result"]["records"][0]["macs"]) == (0, macs)


def test_run_show_and_check(cli, tmp_path):
    code, table, _ = cli("run nets.py:factory -i 2x8 --save a.json" + FEW)
    assert code == 0 and "Latency p50" in table and cli("show a.json")[:2] == (0, table)
    assert "| Parameters | 36 |" in cli("show a.json --markdown --html a.html --csv a.csv --github-benchmark a.gh")[1]
    assert all((tmp_path / name).stat().st_size for name in ("a.html", "a.csv", "a.gh"))
    assert cli("check a.json --limit size_num_params=36 --baseline a.json")[0] == 0
    code, out, _ = cli("check a.json --limit size_num_params=35")
    assert code == 1 and "size_num_params" in out and "35" in out
    assert cli("check a.json --limit size_params=35")[0] == cli("check a.json --limit size_num_params=1,5")[0] == 2


def test_compare_layers_and_devices(cli, tmp_path):
    code, out, _ = cli("compare a=nets.py:factory b=nets.py:factory -i 2x8 -m speed --save c.json" + FEW)
    assert code == 0 and "Speed-up" in out and bl.load("c.json").agreement["b"].agrees
    code, out, _ = cli("layers nets.py:factory -i 2x8 --json --trace trace.json" + FEW)
    assert [layer["macs"] for layer in json.loads(out)["layers"]] == [0, 64, 0] and (tmp_path / "trace.json").exists()
    code, out, _ = cli("devices --json")
    cpu, *_, last = json.loads(out)["devices"]
    assert (
        (code, cpu["speed"], last["speed"]) == (0, "yes", "no")
        and last["device"] in last["notes"][0]
        and "devices=" not in out
    )


@pytest.mark.parametrize(
    ("line", "macs"),
    [
        ("nets.py:factory -i 1x8 --batch-sizes 1,3", [32, 96]),
        ("nets.py:with_sample --thread-counts 1,2", [96, 96]),
        ("nets.py:sized --axis width=2,5 --axis bias=False", [8, 20]),
    ],
)
def test_a_sweep_resumes_from_its_store(cli, line, macs):
    first, again = (cli(f"sweep {line} -m compute,speed --store s.jsonl" + FEW)[:2] for _ in range(2))
    assert first == again and first[0] == 0 and [result.compute.macs for result in bl.load("s.jsonl").results] == macs


def test_backends(cli):
    code, out, _ = cli("backends nets.py:factory -i 2x8 --backends eager --precisions full,bf16 --save b.json" + FEW)
    assert code == 0 and "model.eval()" in out and list(bl.load("b.json").results) == ["eager", "eager bf16"]


@pytest.mark.parametrize(
    ("kind", "config", "flags", "inputs"),
    [
        ("BertForSequenceClassification", {"intermediate_size": 8}, "", "input_ids=int64[1, 128]"),
        ("GPT2LMHeadModel", {}, "--generate 2", "attention_mask=int64[1, 128]"),
        ("T5ForConditionalGeneration", {"d_ff": 8, "decoder_start_token_id": 0}, "", "decoder_input_ids=int64[1, 1]"),
        ("ViTModel", {"intermediate_size": 8, "image_size": 32}, "", "pixel_values=float32[1, 3, 32, 32]"),
    ],
)
def test_a_hugging_face_model_gets_its_own_class_and_input(cli, kind, config, flags, inputs):
    model = getattr(pytest.importorskip("transformers"), kind)
    model(model.config_class(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, **config)).save_pretrained("m")
    code, out, _ = cli(f"run hf:./m {flags} -m speed --json" + FEW)
    setup = json.loads(out)["result"]["setup"]
    assert (code, setup["model"]) == (0, kind) and inputs in setup["inputs"]


def test_code_that_comes_with_a_model_is_not_run(cli, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code, _, err = cli("run hf:./")
    assert code == 2 and "file.py:function" in err and not (tmp_path / "ran").exists()


def test_a_timm_model_gets_its_own_input_size(cli, tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    code, out, _ = cli("run timm:local-dir:. -m speed" + FEW)
    assert code == 0 and "float32[1, 3, 160, 160]" in out


@pytest.mark.parametrize(
    "line", ["run nets.py:crashes -i 1", "run nets.py:factory -i 7", "layers nets.py:factory -i 7"]
)
def test_a_failed_measurement_has_its_own_code(cli, line, recwarn):
    code, out, err = cli(line + FEW)
    assert code == 3 and ("SIGSEGV" in out or "float32[7]" in out + err)
    assert "BenchmarkWarning" not in err and bl.BenchmarkWarning not in [warning.category for warning in recwarn]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "required"),
        ("run resnet18", "package.module:name"),
        ("run missing.py:net", "missing.py"),
        ("run missing.module:net", "missing.module"),
        ("run nets.py:missing", "nets.py:missing"),
        ("run nets.py:raises", "KeyError"),
        ("run nets.py:weights", "OrderedDict"),
        ("run nets.py:factory", "--input"),
        ("run weights.pth -i 8", "state_dict"),
        ("run junk.pt2", "junk.pt2"),
        ("run nets.py:factory -i 1x", "[name=]shape[:dtype]"),
        ("run nets.py:factory -i 8:float99", "'float32'"),
        ("run nets.py:factory -i 99999999x99999999", "16 GiB"),
        ("run nets.py:factory -i 8 --steps 0", "steps"),
        ("run nets.py:factory -i 8 -d banana", "'cuda'"),
        ("run nets.py:factory -i 8 --save missing/a.json", "missing/a.json"),
        ("compare nets.py:factory nets.py:factory -i 8", "a=nets.py:factory"),
        ("sweep nets.py:factory -i 8", "--batch-sizes"),
        ("sweep nets.py:factory -i 8 --batch-sizes 1,many", "1,many"),
        ("sweep nets.py:sized --axis width", "--axis width=64,128"),
        ("sweep nets.py:sized --axis height=1", "height"),
        ("backends nets.py:factory -i 8 --precisions int3", "'bf16'"),
        ("run timm:no_such_model", "no_such_model"),
        ("show nets.py", "nets.py"),
        ("check missing.json", "missing.json"),
    ],
)
def test_a_users_mistake_gets_a_message(cli, tmp_path, line, says):
    (tmp_path / "junk.pt2").write_text("junk")
    code, out, err = cli(line)
    assert (code, out) == (2, "") and says in err and "Traceback" not in err


def test_the_module_runs_a_torchvision_model():
    pytest.importorskip("torchvision")
    command = "-m benchmark_lib run torchvision.models:resnet18 --input 1x3x224x224" + FEW
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "1.81 G" in done.stdout


def test_selftest(cli, monkeypatch):
    monkeypatch.delitem(selftest.CASES, "Latency")  # a timing; the simulated device runs it
    monkeypatch.delitem(selftest.CASES, "Energy")
    code, out, _ = cli("selftest -d cpu")
    assert (code, out.count(" pass"), out.count(" skipped")) == (0, 6, 1) and torch.__version__ in out
    monkeypatch.setattr(selftest, "CASES", {"Raises": lambda device: 1 / 0, "Peak": selftest.peak_memory})
    code, out, _ = cli("selftest -d cpu --json")
    assert (code, [check["status"] for check in json.loads(out)["checks"]]) == (1, ["fail", "pass"])
    assert "host" not in json.loads(out)["environment"]
    assert [cli(f"selftest -d {name}")[0] for name in ("cuda:99", "banana")] == [3, 2]


def test_batch_size_is_the_size_of_an_input_that_the_command_makes(cli, monkeypatch):
    model = torch.nn.Linear(8, 4)
    monkeypatch.setattr("benchmark_lib.cli.measuring.load_from_hub", lambda *_: (model, {"input": torch.ones(1, 8)}))
    line = "run hf:some/net --metrics compute --no-isolate --save five.json --batch-size"
    assert cli(f"{line} 5")[0] == 0 and bl.load("five.json").compute.macs == 5 * 32
    assert cli(f"{line} {10**15}")[0] == 2


def test_compare_chooses_within_limits_that_have_units(cli, tmp_path):
    (tmp_path / "more.py").write_text(
        "import torch\ndef wide(): return torch.nn.Linear(8, 512)\ndef score(model): return [1.0] * 200"
    )
    line = "compare wide=more.py:wide small=nets.py:instance -i 2x8 -m size --no-isolate --by size_num_params"
    code, out, _ = cli(f"{line} --score more.py:score --max-drop 0.1 --limit size_weight_bytes=1KiB --save d.json")
    assert (code, bl.load("d.json").requirements.limits) == (1, {"size_weight_bytes": 1024}) and "Nothing" in out
    assert cli("show d.json --latex --columns size_num_params")[1].count(r"\\") == 3
    for flags, listed in (("--limit size_weight_bytes=1ms", "'KiB'"), ("--limit compute_macs=1G", "'size_num_params'")):
        code, _, error = cli(f"{line} {flags}")
        assert code == 2 and listed in error
    for flags in ("size_num_params=1 --limit size_num_params=1M", "size_sparsity=50", "latency=5ms"):
        assert cli(f"{line} --limit {flags}")[0] == 2
    (tmp_path / "used.py").write_text("import torch\ndef score(model): return model(torch.ones(200, 8))[:, 0] < 99")
    code, out, _ = cli(f"{line} --score used.py:score --max-drop 0.1 --limit size_weight_bytes=1KiB")
    assert code == 0 and "Ship small." in out


def test_tune_passes_its_flags_on_and_exports_into_a_folder_that_it_checked_first(cli, tmp_path, monkeypatch):
    asked = []

    def tune(model, sample, **options):
        asked.append(options)
        saved = bl.load(Path(__file__).parents[1] / "fixtures" / "tuned.v3.json")
        return replace(saved, recipe=Recipe(), original=original_of(model, None))

    monkeypatch.setattr("benchmark_lib.cli.measuring.tune", tune)
    line = "tune nets.py:instance -i 2x8 --parts a,b.c --dynamic input=0 --rtol 0.1 --atol 0.2 --export out"
    assert cli(line)[0] == 0
    assert asked == [{"limits": {}, "parts": ["a", "b.c"], "dynamic": {"input": [0]}, "rtol": 0.1, "atol": 0.2}]
    assert runpy.run_path("out/load.py")["load"]()(torch.ones(8)).shape == (4,)

    (tmp_path / "out" / "model.onnx").write_text("mine")
    assert [cli(line)[0], cli(line.replace("--export out", "--export nets.py/out"))[0], len(asked)] == [2, 2, 1]


def test_quantize_and_dynamic_are_options_of_the_backend(cli, monkeypatch):
    asked = []

    def benchmark(model, sample, backend, **options):
        asked.append(backend)
        return bl.load(Path(__file__).parents[1] / "fixtures" / "tuned.v3.json").comparison.results["original"]

    monkeypatch.setattr("benchmark_lib.cli.measuring.benchmark", benchmark)
    run = "run nets.py:instance -i 2x8 "
    assert cli(run + "--backend openvino --quantize static_int8 --dynamic input=0 --dynamic input=1")[0] == 0
    for flags in ("--quantize int8", "--backend openvino --quantize int8", "--backend onnxruntime --dynamic input"):
        assert cli(run + flags)[0] == 2
    assert asked == [bl.OpenVino(quantize="static_int8", dynamic={"input": [0, 1]})]


def test_a_training_loop_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "fine_tuning.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(4, 2)\n"
        "optimizer = torch.optim.SGD(model.parameters())\n"
        "def loader():\n"
        "    return torch.utils.data.DataLoader([(torch.ones(4), 1)] * 64, 4)\n"
        "def step(x, y):\n"
        "    torch.nn.functional.cross_entropy(model(x), y).backward()\n"
        "    optimizer.step()\n"
    )
    common = ["--with-targets", "-m", "speed", "-d", "cpu", "--steps", "3", "--save", "out.json"]
    train = ["fine_tuning.py:model", "--train", "--accumulate", "2", "--stream", "fine_tuning.py:loader"]
    assert main(["run", *train, *common]) == 0
    speed = bl.load("out.json").speed["cpu"]
    assert speed.batches_per_step == 2 and speed.data_wait_ms > 0
    assert main(["run", "fine_tuning.py:step", "--custom-step", "--samples", "fine_tuning.py:loader", *common]) == 0
    assert bl.load("out.json").speed["cpu"].backward_ms > 0
    assert main(["run", "fine_tuning.py:model", "--accumulate", "2", "-i", "1x4"]) == 2
    assert "--train" in capsys.readouterr().err
