import json
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest
from helpers import with_warnings

import benchmark_lib as bl
from benchmark_lib.base.notes import code_of
from benchmark_lib.cli.commands import main
from benchmark_lib.questions.compare.schedules import Timed
from benchmark_lib.questions.revisions import revisions, untracked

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
    pythons = None
    if how == "search path":
        monkeypatch.syspath_prepend(repository / "lib")
    elif how == "installed":
        write({tmp_path / "site-packages/net/__init__.py": net(width=10)})
        monkeypatch.syspath_prepend(tmp_path / "site-packages")
    else:
        finder = {"finder.pth": "import net_finder", "net_finder.py": EDITABLE_FINDER.format(str(repository / "lib"))}
        pythons = [environment(tmp_path / "env", finder)] * 2
    found, _ = diff("benchmarks/bench.py:build", pythons=pythons, steps=1)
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
    assert not warned and code_of(found.notes[1]) == "new_build_file" and found.agreement["head"].agrees
    for result in found.results.values():
        assert result.by_shape()["calls"].tolist() == [4, 4, 4] and result.setup["precision"] == "bf16"


def test_a_side_that_does_not_import_is_named_and_fails_the_check(tmp_path):
    commit({"bench.py": BENCH})
    write({"net.py": net()})
    found, (warning,) = diff()
    assert str(tmp_path) not in warning and "benchmark_lib-" not in warning
    assert "In main (" in warning and "No module named 'net'" in warning and "choose another revision" in warning
    assert found.results["head"].compute.macs == 512 and found.speedup("head").verdict == "inconclusive"
    with pytest.raises(AssertionError, match="base was not measured"):
        bl.check(found)


@pytest.mark.parametrize(("fault", "status"), [("os.abort()", "crashed"), ("time.sleep(99)", "timeout")])
def test_a_side_that_dies_in_its_turn_takes_nothing_with_it(fault, status):
    in_its_turn = "any(frame.name == '_follow' for frame in __import__('traceback').extract_stack())"
    commit({"bench.py": BENCH, "net.py": net()})
    write({"net.py": net(extra=f"if {in_its_turn}: {fault}")})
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


def sized(finding_width, forward="pass"):
    """A bench file whose model has as many parameters as the lines in `finding_width` decide."""
    return "\n".join(
        [
            "import ctypes, os, subprocess, tempfile, torch",
            "from pathlib import Path",
            textwrap.dedent(finding_width),
            "class Net(torch.nn.Linear):",
            f"    def forward(self, x):\n        {forward}\n        return super().forward(x)",
            "def build():\n    return Net(width, 1, bias=False), torch.ones(width)",
        ]
    )


@pytest.fixture
def widths(monkeypatch):
    """Compare without the timing in turns, and give each side's count of parameters."""
    monkeypatch.setattr(revisions, "in_pairs", lambda base, head, *_: Timed([base, head]))

    def run(**options):
        run.found, warned = diff(metrics="size", max_time=0.01, **options)
        assert not warned
        return [result.size.num_params for result in run.found.results.values()]

    return run


def test_each_side_writes_only_to_its_own_copy(widths, repository, tmp_path, monkeypatch):
    writing = """
        width = len(os.listdir("runs")) + int(Path("runs/last.pt").is_file())
        for name in ("runs/last.pt", "absolute_link.pt", "beside/kept.pt", "notes.txt", os.environ["OUTPUT"]):
            torch.save(0, name)
    """
    write({"runs/last.pt": "trained", "runs/output.pt": "trained", "notes.txt": "mine", "../disk/kept.pt": "mine"})
    Path("absolute_link.pt").symlink_to(repository / "runs/last.pt")
    Path("beside").symlink_to("../disk")
    commit({"bench.py": sized(writing), ".gitignore": "runs/\nnotes.txt"})
    monkeypatch.setenv("OUTPUT", str(repository / "runs/output.pt"))
    before = snapshot(tmp_path)
    assert widths() == [3, 3] and snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("building", "calling", "says"),
    [
        ("open(ROOT / 'last.pt', 'w')", "pass", "writes to last.pt in your working tree"),
        ("pass", "torch.save(x, ROOT / 'last.pt')", "writes to last.pt in your working tree"),
        ("from safetensors.torch import save_file; save_file({}, ROOT / 'last.pt')", "pass", "writes to last.pt"),
        ("pass", "import safetensors.torch as st; st.save_file({}, ROOT / 'last.pt')", "writes to last.pt"),
        ("import sqlite3; sqlite3.connect(ROOT / 'last.pt')", "pass", "opens your own database last.pt"),
        ("subprocess.run(['rm', ROOT / 'last.pt'])", "pass", "runs a command on last.pt"),
        ("torch.save(0, ROOT.parent / 'elsewhere.pt')", "pass", "overwrites .*elsewhere.pt"),
        ("(ROOT / 'config.txt').read_text()", "pass", "reads the working tree's config.txt"),
    ],
)
def test_an_absolute_path_to_the_users_files_is_refused(building, calling, says, widths, repository, tmp_path):
    if "safetensors" in building + calling:
        pytest.importorskip("safetensors")
    bench = sized(f"ROOT = Path({str(repository)!r})\nwidth = 2\n{building}", calling)
    commit({"bench.py": bench, "config.txt": "old"})
    write({"last.pt": "trained", "../elsewhere.pt": "trained", "config.txt": "new"})
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=says):
        widths()
    assert snapshot(tmp_path) == before


CACHING = """
    import config
    cache = Path({folder}, "width")
    if not {tested}.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(str(config.WIDTH))
    width = int(cache.read_text()) + int(Path("weights.txt").read_text())
"""


@pytest.mark.parametrize(
    ("folder", "tested"),
    [("'cache'", "cache"), ("'cache'", "cache.parent"), ("os.environ['TORCH_EXTENSIONS_DIR']", "cache")],
)
def test_each_side_makes_its_own_cache_and_shares_the_weights(folder, tested, widths, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    commit({"bench.py": sized(CACHING.format(folder=folder, tested=tested)), "config.py": "WIDTH = 2"})
    write({"config.py": "WIDTH = 30", "cache/width": "7", "../extensions/width": "7", "weights.txt": "100"})
    assert widths() == [102, 130] and Path("cache/width").read_text() == "7"
    assert (code_of(widths.found.notes[-1]) == "own_cache") == (folder == "'cache'")


@pytest.mark.parametrize(("xdg_cache", "tested"), [("caches", "cache.parent"), ("elsewhere", "cache")])
def test_a_cache_outside_the_repository_is_refused_every_time(xdg_cache, tested, widths, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / xdg_cache))
    commit({"bench.py": sized(CACHING.format(folder=repr(str(tmp_path / "caches")), tested=tested))})
    commit({"config.py": "WIDTH = 2", "weights.txt": "0"})
    write({"config.py": "WIDTH = 30"})
    with pytest.raises(ValueError, match="width was written by main .* and read by the working tree"):
        widths()
    assert not (tmp_path / "caches/width").exists()
    write({tmp_path / "caches/width": "2"})
    with pytest.raises(ValueError, match="seems to be a cache"):
        widths()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_extension_whose_source_changed_is_refused_until_each_side_builds_it(widths):
    compiling = "cc -shared -fPIC -o fast.so ops.c"
    source = "int width(void) {{ return {}; }}"
    commit({"bench.py": sized("width = ctypes.CDLL('./fast.so').width()"), "ops.c": source.format(2)})
    write({"ops.c": source.format(30)})
    subprocess.run(compiling.split(), check=True)
    with pytest.raises(ValueError, match="ops.c differs .* and fast.so.*prepare="):
        widths()
    assert widths(prepare=compiling) == [2, 30]
    with pytest.raises(ValueError, match="ended with 3:\nno compiler"):
        widths(prepare="echo no compiler; exit 3")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("changed", [{"sizes.table": "30"}, {"make.sh": "cc -DMORE=9 -shared -fPIC -o $1 ops.c"}])
def test_an_extension_is_refused_if_what_it_includes_or_how_it_is_compiled_has_changed(changed, widths):
    files = {"ops.c": 'int width(void) { return MORE +\n#include "sizes.table"\n; }', "sizes.table": "2"}
    files["make.sh"] = "cc -DMORE=0 -shared -fPIC -o $1 ops.c"
    commit({"bench.py": sized("width = ctypes.CDLL('./fast.so').width()"), **files})
    write(changed)
    subprocess.run(["sh", "make.sh", "fast.so"], check=True)
    with pytest.raises(ValueError, match=f"{[*changed][0]} differs .* and fast.so"):
        widths()


def test_a_generated_file_is_refused_only_if_what_makes_it_has_changed(widths):
    generator = "open('table.txt', 'w').write('{}')"
    bench = sized("width = int(Path('table.txt').read_text())")
    commit({"bench.py": bench, "generate.py": generator.format(2), "plots.py": "", ".gitignore": "table.txt"})
    write({"table.txt": "2", "plots.py": "print()", "README": "Run generate.py for table.txt."})
    assert widths() == [2, 2]
    write({"generate.py": generator.format(30)})
    with pytest.raises(ValueError, match="generate.py differs .* and table.txt"):
        widths()
    assert widths(prepare="python generate.py") == [2, 30]


def test_an_install_under_another_name_is_refused_and_a_namesake_is_left_alone(widths, tmp_path, monkeypatch):
    bench = sized("import networkx\nfrom shop.sizes import width\nwidth += len(networkx.path_graph(3))")
    commit({"bench.py": bench, "lib/sizes.py": "width = 2", "examples/networkx/__init__.py": "raise SystemExit"})
    write({"../site-packages/shop/__init__.py": "", "../site-packages/shop/sizes.py": "width = 2"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    assert widths() == [5, 5]
    write({"lib/sizes.py": "width = 30"})
    with pytest.raises(ValueError, match="lib/sizes.py differs .* and .*shop/sizes.py"):
        widths()


def test_large_data_is_copied_only_when_it_is_read(widths, monkeypatch):
    reading = """
        assert os.stat("data/unused.bin").st_size == 2**36
        width = int(Path("data/by_python").read_text()) + int(subprocess.check_output(["cat", "data/by_others"]))
    """
    commit({"bench.py": sized(reading), ".gitignore": "data/"})
    write({"data/by_python": "2", "data/by_others": "30", "data/unused.bin": ""})
    os.truncate("data/unused.bin", 2**36)  # sparse, so it takes no room
    monkeypatch.setattr(untracked, "_COPIED_AT_ONCE_BYTES", 0)
    assert widths() == [32, 32]
    commit({"bench.py": sized("width = len(open('data/unused.bin', 'rb').read(4))")})
    with pytest.raises(ValueError, match=r"unused.bin has 64.0 GiB.*read_only=\['data/unused.bin'\]"):
        widths()
    assert widths(read_only="data/unused.bin") == [4, 4]


def test_a_crowded_folder_is_refused_until_it_is_declared_read_only(widths, monkeypatch):
    monkeypatch.setattr(untracked, "_MOST_IN_A_FOLDER", 3)
    commit({"bench.py": sized("width = len(os.listdir('images'))"), ".gitignore": "images/"})
    write({f"{folder}/{index}": "" for folder in ("images", "logs") for index in range(4)})
    with pytest.raises(ValueError, match=r"too many files.*read_only=\['images'\]"):
        widths()
    assert widths(read_only=["images"]) == [4, 4]
    commit({"bench.py": sized("width = 1; torch.save(0, 'images/0')")})
    with pytest.raises(ValueError, match="writes to images/0, which `read_only` names"):
        widths(read_only=["images"])
    assert Path("images/0").read_text() == ""
