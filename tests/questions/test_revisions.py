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
from repositories import commit, git, new_repository, snapshot, write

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


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    return new_repository(tmp_path / "my project", monkeypatch)


BRIEF = {"devices": "cpu", "max_time": 0.5, "explain": False}


def diff(spec="bench.py:build", *revisions, **options):
    return with_warnings(bl.compare_revisions, spec, *revisions, **BRIEF | options)


def test_an_uncommitted_slowdown_fails_the_check_and_leaves_no_trace(repository, tmp_path):
    logs = f"open({str(tmp_path)!r} + f'/{{os.getpid()}}.pid', 'w'); open('scratch.txt', 'w')"
    commit({"bench.py": BENCH, "net.py": net(extra=logs)})
    write({"net.py": net(sleep_s=0.02, extra=logs)})
    before = snapshot(repository)
    found, warned = diff(explain=True)
    assert snapshot(repository) == before and not warned and "net" not in sys.modules
    assert list(found.results) == ["base", "head"] and found.speedup("head").verdict == "slower"
    assert found.results["head"].speed["cpu"].p50_ms >= 20 and found.agreement["head"].max_abs_error == 0
    assert len(list(tmp_path.glob("*.pid"))) >= 2 + 2 * 4
    found.save(saved := tmp_path / "diff.json")
    with pytest.raises(
        AssertionError, match=r"1 breach.*\n- It is slower on cpu.*the model's own code \(Python or a wait"
    ):
        bl.check(bl.load(saved))
    assert main(["check", str(saved)]) == 1


def test_a_committed_head_is_measured_and_not_the_working_tree():
    commit({"bench.py": BENCH, "net.py": net()})
    commit({"net.py": net(width=9)})
    write({"net.py": "syntax error"})
    found, _ = diff("bench:build", "HEAD~1", "HEAD", steps=2)
    assert [(r.compute.macs, r.speed["cpu"].calls) for r in found.results.values()] == [(512, 2), (576, 2)]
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


def environment(folder, files):
    """A Python that has all that this one has, and those files."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    write({packages / name: text for name, text in {"outer.pth": sysconfig.get_path("purelib"), **files}.items()})
    return folder / "bin/python"


def test_each_side_runs_in_its_own_environment(tmp_path):
    commit({"bench.py": BENCH, "net.py": net(width="__import__('dependency').WIDTH")})
    pythons = [environment(tmp_path / f"env{n}", {"dependency.py": f"WIDTH = {n}"}) for n in (2, 3)]
    found, warned = diff(pythons=pythons, steps=1, metrics="size")
    assert [result.size.num_params for result in found.results.values()] == [34, 51] and not warned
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
    commit({})
    bench = """
        import torch
        from benchmark_lib import Candidate, Samples
        from vendor.net import Net
        def build():
            rows = int(open("more.txt").read())
            return Candidate(Net(), Samples(torch.randn(n + 1, 16) for n in range(rows)), precision="bf16")
    """
    write({"bench.py": bench, "more.txt": "3"})
    found, warned = diff(steps=12, metrics="speed")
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
    command = "diff bench.py:build --base main -d cpu --max-time 0.5 --metrics speed".split()
    write({"net.py": net()})
    assert (
        main([*command, "--json", "--no-explain"]) == 0 and json.loads(capfd.readouterr().out)["kind"] == "comparison"
    )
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


def test_prepare_and_the_sides_own_children_import_each_revisions_code(widths, tmp_path, monkeypatch):
    child = "int(subprocess.check_output([sys.executable, '-c', 'import shop; print(shop.WIDTH)']))"
    bench = sized(f"import shop, sys\nwidth = 100 * shop.WIDTH + 10 * int(Path('table.txt').read_text()) + {child}")
    generator = "import shop; open('table.txt', 'w').write(str(shop.WIDTH))"
    commit({"bench.py": bench, "generate.py": generator, "python/shop/__init__.py": "WIDTH = 2"})
    write({"python/shop/__init__.py": "WIDTH = 3", "../site-packages/shop/__init__.py": "WIDTH = 7", "table.txt": "7"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    assert widths(prepare="python generate.py") == [222, 333]


def test_a_link_to_the_bench_file_leads_where_each_revision_has_it(widths):
    Path("bench.py").symlink_to("small.py")
    commit({"small.py": sized("width = 2"), "large.py": sized("width = 30")})
    Path("bench.py").unlink()
    Path("bench.py").symlink_to("large.py")
    assert widths() == [2, 30]


def test_an_install_under_another_name_is_refused(widths, tmp_path, monkeypatch):
    commit({"bench.py": sized("from shop.sizes import width"), "lib/sizes.py": "width = 2"})
    write({"../site-packages/shop/__init__.py": "", "../site-packages/shop/sizes.py": "width = 2"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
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
