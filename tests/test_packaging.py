import ast
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each module may import only from earlier entries, and from its own sub-package.
ORDER = """errors checks units devices origins torchscript reach core inputs settings environment stats storages weights
records agreement layer_profile columns exportable results comparison sweep_result progress step workloads backends
sensors options profilers execution runner measure candidates comparing storage sweeps gate selftest reporting cli
__main__ __init__""".split()
# A record reaches these only inside the methods that show or save it.
LATE_IMPORTS = {"reporting", "storage"}


def test_modules_import_only_from_earlier_ones():
    for path in (ROOT / "benchmark_lib").rglob("*.py"):
        parts = path.relative_to(ROOT / "benchmark_lib").with_suffix("").parts
        tree = ast.parse(path.read_text())
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            base = ["benchmark_lib", *parts[: len(parts) - node.level]] if node.level else []
            package, *inside = base + (node.module.split(".") if node.module else [])
            if package == "benchmark_lib" and inside and (node in tree.body or inside[0] not in LATE_IMPORTS):
                assert ORDER.index(inside[0]) <= ORDER.index(parts[0]), f"{path.name} imports {inside[0]}"


def test_importing_is_light_and_starts_nothing(run_script):
    run_script("""
        import sys, psutil, torch
        def refuse(*args): raise AssertionError("asked about a device")
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = refuse
        import benchmark_lib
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
    assert (packages / "benchmark_lib/py.typed").exists()
    assert "layers" in run(tmp_path / "env/bin/benchmark-lib", "--help")
