import ast
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "benchmark_lib"
# cloudpickle's, codecarbon's and ONNX Runtime's
OF_OTHERS = ("_dynamic_function_reduce", "_get_cpu_power_from_registry", "_model_path", "_model_bytes")
OF_PYTHON = ("_getframe", "_Environ", "_replace")


def test_few_modules_are_at_the_top():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_private_names_of_torch_stay_in_one_package():
    paths = [path for path in PACKAGE.rglob("*.py") if "private" not in path.relative_to(PACKAGE).parts]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    ours = {getattr(node, "name", None) for _, node in nodes} | {"_items", "_exit", "_owns_process"}
    ours |= {getattr(node.target, "id", None) for _, node in nodes if isinstance(node, ast.AnnAssign)}
    stored = [node for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    ours |= {node.attr for node in stored if ast.unparse(node.value) == "self"} - set(dir(nn.Module()))
    ours |= {*OF_OTHERS, *OF_PYTHON}
    names = [(name, node.attr) for name, node in nodes if isinstance(node, ast.Attribute)]
    names += [(name, part) for name, node in nodes for part in (getattr(node, "module", None) or "").split(".")]
    assert [pair for pair in names if re.match(r"_[a-zA-Z]", pair[1]) and pair[1] not in ours] == []


def test_saved_results_open_without_torch(run_script):
    run_script(f"""
        import sys
        sys.modules["torch"] = None
        import benchmark_lib as bl
        from benchmark_lib.cli.commands import main

        names = ["result.v1.json", "comparison.v1.json", "sweep.v1.json", "store.v1.jsonl", "layers.v2.json"]
        for name in [*names, "diagnosis.v2.json", "capacity.v2.json", "decision.v2.json", "decision.v3.json"]:
            assert main(["show", f"{ROOT}/tests/fixtures/{{name}}", "--html", "a.html", "--csv", "a.csv"]) == 0
        path = "{ROOT}/tests/fixtures/result.v2.json"
        bl.check(bl.load(path), {{"norm_cpu_value": 5}}, baseline=path)
        assert main(["check", path, "--limit", "norm_cpu_value=4"]) == 1 and bl.__version__
    """)


def test_importing_is_light_and_starts_nothing(run_script):
    run_script("""
        import sys, psutil, torch
        def refuse(*args): raise AssertionError("asked about a device")
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = refuse
        from benchmark_lib import *
        heavy = {"pandas", "matplotlib", "scipy", "codecarbon", "pydantic", "rich", "torch._dynamo"} & set(sys.modules)
        assert not heavy, heavy
        assert not torch.cuda.is_initialized() and not psutil.Process().children()
    """)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_outside_the_checkout(tmp_path, source):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    project = tmp_path / "project"
    shutil.copytree(ROOT / "benchmark_lib", project / "benchmark_lib", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("settings.ini", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=project)  # by way of the sdist
        (target,) = project.glob("dist/*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *step.split(), cwd=project)
        target = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target)
    # The dependencies are borrowed from this environment; its editable install is not, since .pth files do not nest.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    code = "import torch, benchmark_lib as b\n"
    code += "print(b.__file__, b.benchmark(torch.nn.Linear(8, 4), torch.ones(8), strict=True, steps=3))"
    output = run(python, "-c", code)
    assert output.startswith(str(packages)) and re.search(r"Parameters +36", output)
    assert (packages / "benchmark_lib/py.typed").exists() and (packages / "benchmark_lib/__init__.pyi").exists()
    assert "layers" in run(tmp_path / "env/bin/benchmark-lib", "--help")
