import json
import os
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from helpers import with_warnings

import benchmark_lib as bl
from benchmark_lib.cli.commands import main

BENCH = """
    import torch
    from net import Net

    def build():
        return Net(), torch.randn(4, 16)
"""


def net(sleep_s=0.001, width=8, extra=""):
    return f"""
    import os, time
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, {width})

        def forward(self, x):
            {extra}
            time.sleep({sleep_s})
            return self.layer(x)
    """


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def commit(files):
    write(files)
    git("add", "-A")
    git("commit", "-m", "change")


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (root := tmp_path / "my project").mkdir()
    monkeypatch.chdir(root)
    git("init", "-b", "main")
    commit({"README": ""})
    return root


def diff(spec="bench.py:build", *revisions, **options):
    return with_warnings(bl.compare_revisions, spec, *revisions, **{"devices": "cpu", "max_time": 0.5, **options})


def snapshot(root):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in root.rglob("*") if path.is_file()}


def test_an_uncommitted_slowdown_fails_the_check_and_leaves_no_trace(repository, tmp_path):
    logs = f"open({str(tmp_path)!r} + f'/{{os.getpid()}}.pid', 'w'); open('scratch.txt', 'w')"
    commit({"bench.py": BENCH, "net.py": net(extra=logs)})
    write({"net.py": net(sleep_s=0.02, extra=logs)})
    before = snapshot(repository)
    found, warned = diff()
    assert snapshot(repository) == before and not warned and "net" not in sys.modules
    assert list(found.results) == ["base", "head"] and found.speedup("head").verdict == "slower"
    assert found.results["head"].speed["cpu"].p50_ms >= 20 and found.agreement["head"].max_abs_error == 0
    assert len(list(tmp_path.glob("*.pid"))) >= 2 + 2 * 4
    found.save(saved := tmp_path / "diff.json")
    with pytest.raises(AssertionError, match=r"1 breach.*\n- It is slower on cpu"):
        bl.check(bl.load(saved))
    assert main(["check", str(saved)]) == 1


def test_a_committed_head_is_measured_and_not_the_working_tree():
    commit({"bench.py": BENCH, "net.py": net()})
    commit({"net.py": net(width=9)})
    write({"net.py": "syntax error"})
    found, _ = diff("bench:build", "HEAD~1", "HEAD", steps=10)
    assert [(r.compute.macs, r.speed["cpu"].calls) for r in found.results.values()] == [(512, 10), (576, 10)]
    with pytest.raises(AssertionError) as caught:
        with_warnings(bl.check, found)
    assert "compute_macs rose from 512 to 576" in str(caught.value) and "outputs disagree" in str(caught.value)


def test_the_waiting_side_is_suspended(tmp_path):
    # Each call reports the state of every other process that has made one.
    looks = f"""
    import os, pathlib, psutil
    def look():
        folder = pathlib.Path({str(tmp_path)!r})
        (folder / f"{{os.getpid()}}.pid").touch()
        others = [int(path.stem) for path in folder.glob("*.pid") if int(path.stem) != os.getpid()]
        with open(folder / "states", "a") as file:
            print(*(psutil.Process(pid).status() for pid in others if psutil.pid_exists(pid)), file=file)
    """
    commit({"bench.py": BENCH, "looks.py": looks, "net.py": net(extra="__import__('looks').look()")})
    diff(steps=40, warmup=0, metrics="speed")
    assert (tmp_path / "states").read_text().split().count("stopped") >= 2 * 40


EDITABLE_FINDER = """
import sys
from importlib.machinery import PathFinder
class Finder:
    def find_spec(self, name, path=None, target=None):
        return PathFinder.find_spec(name, [{!r}]) if name == "net" else None
sys.meta_path.append(Finder())
"""


def environment(folder, files):
    """A Python that has all that this one has, and those files."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    write({packages / name: text for name, text in {"outer.pth": sysconfig.get_path("purelib"), **files}.items()})
    return folder / "bin/python"


@pytest.mark.parametrize("how", ["search path", "finder", "installed"])
def test_an_install_of_the_project_does_not_stand_in_for_the_base(how, repository, tmp_path, monkeypatch):
    commit({"benchmarks/bench.py": BENCH, "lib/net/__init__.py": net()})
    write({"lib/net/__init__.py": net(width=9)})
    pythons, files = None, {"net/__init__.py": net(width=9)}
    if how == "search path":
        monkeypatch.syspath_prepend(repository / "lib")
    else:
        finder = {"finder.pth": "import net_finder", "net_finder.py": EDITABLE_FINDER.format(str(repository / "lib"))}
        pythons = [environment(tmp_path / "env", finder if how == "finder" else files)] * 2
    found, _ = diff("benchmarks/bench.py:build", pythons=pythons, steps=1)
    if how == "installed":
        assert "`net` came from an installed copy" in found.notes[1]
    else:
        assert [result.compute.macs for result in found.results.values()] == [512, 576] and len(found.notes) == 1


def test_each_side_runs_in_its_own_environment(tmp_path):
    commit({"bench.py": BENCH, "net.py": net(width="__import__('dependency').WIDTH")})
    pythons = [environment(tmp_path / f"env{n}", {"dependency.py": f"WIDTH = {n}"}) for n in (2, 3)]
    found, warned = diff(pythons=pythons, steps=1)
    assert [result.compute.macs for result in found.results.values()] == [128, 192] and not warned
    venv.create(tmp_path / "bare")
    with pytest.raises(ValueError, match="pip install torch numpy"):
        diff(pythons=(sys.executable, tmp_path / "bare/bin/python"))
    with pytest.raises(ValueError, match="no Python at"):
        diff(pythons=("nowhere/python", sys.executable))


def test_a_new_bench_file_untracked_weights_samples_and_a_submodule(repository, tmp_path):
    git("init", str(inner := tmp_path / "inner"))
    write({inner / "net.py": net()})
    git("-C", str(inner), "add", ".")
    git("-C", str(inner), "commit", "-m", "first")
    git("submodule", "add", str(inner), "vendor")
    commit({".gitignore": "data/"})
    bench = """
        import torch
        from benchmark_lib import Candidate, Samples
        from vendor.net import Net
        def build():
            rows = int(open("data/rows").read()) + int(open("more.txt").read())
            return Candidate(Net(), Samples(torch.randn(n + 1, 16) for n in range(rows)), precision="bf16")
    """
    write({"bench.py": bench, "data/rows": "2", "more.txt": "1"})
    found, warned = diff(steps=12)
    assert not warned and "bench.py is new" in found.notes[1] and found.agreement["head"].agrees
    for result in found.results.values():
        assert result.by_shape()["calls"].tolist() == [4, 4, 4] and result.setup["precision"] == "bf16"


def test_a_side_that_does_not_import_is_named_and_fails_the_check():
    commit({"bench.py": BENCH})
    write({"net.py": net()})
    found, (warning,) = diff()
    assert "In main (" in warning and "No module named 'net'" in warning and "choose another revision" in warning
    assert found.results["head"].compute.macs == 512 and found.speedup("head").verdict == "inconclusive"
    with pytest.raises(AssertionError, match="base was not measured"):
        bl.check(found)


@pytest.mark.parametrize(("fault", "status"), [("os.abort()", "crashed"), ("time.sleep(99)", "timeout")])
def test_a_side_that_dies_in_its_turn_takes_nothing_with_it(fault, status):
    in_a_duel = "any(frame.name == '_take_turns' for frame in __import__('traceback').extract_stack())"
    commit({"bench.py": BENCH, "net.py": net()})
    write({"net.py": net(extra=f"if {in_a_duel}: {fault}")})
    found, warned = diff(timeout=5)
    speed = found.results["head"].speed["cpu"]
    assert speed.status == status and len(warned) == 1 and found.results["head"].compute.macs == 512
    assert "While head was timed" in speed.reason and "net.py" in speed.reason


def test_being_in_the_wrong_place_says_the_way_out(repository, tmp_path, monkeypatch):
    commit({"bench.py": BENCH, "net.py": net()})
    for arguments, way_out in [
        (("bench.py:build", "mian"), "Did you mean 'main'"),
        (("bench.py:build", "--help"), "git branch"),
        (("bench.py",), "bench.py:build"),
        (("other.py:build",), "no file other.py"),
        ((f"{tmp_path}/bench.py:build",), "not in a git repository"),
    ]:
        with pytest.raises(ValueError, match=way_out):
            diff(*arguments)
    git("clone", "--depth=1", repository.as_uri(), str(tmp_path / "shallow"))
    monkeypatch.chdir(tmp_path / "shallow")
    with pytest.raises(ValueError, match="shallow clone.*fetch-depth: 0.*--unshallow"):
        diff("bench.py:build", "HEAD~1")


def test_the_command_exits_1_on_a_regression(capfd):
    commit({"bench.py": BENCH, "net.py": net(sleep_s=0.02)})
    command = "diff bench.py:build --base main -d cpu --max-time 0.5".split()
    write({"net.py": net()})
    assert main([*command, "--json"]) == 0 and json.loads(capfd.readouterr().out)["kind"] == "comparison"
    write({"net.py": net(sleep_s=0.08)})
    assert main([*command, "--markdown"]) == 1
    printed = capfd.readouterr().out
    assert "| Speed-up | baseline |" in printed and "It is slower on cpu" in printed
    assert main([*command, "--head", "nothing"]) == 2 and sorted(os.listdir()) == [
        ".git",
        "README",
        "bench.py",
        "net.py",
    ]
