"""What each revision finds on disk and imports. Nothing here is measured."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from importlib.util import spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from repositories import commit, git, new_repository, snapshot, write

from benchmark_lib.questions.revisions.makers import may_write
from benchmark_lib.questions.revisions.stand_ins import refuse_pointers, refuse_stand_ins
from benchmark_lib.questions.revisions.workspace import lead_imports, make_workspaces, prepare_in, redirect_of


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    return new_repository(tmp_path / "shop", monkeypatch)


def checked_out(base="main", head=None):
    root = Path.cwd()
    folder = Path(tempfile.mkdtemp(dir=root.parent))
    sides, changed = make_workspaces(root, {"base": base, "head": head}, ["base", "head"], folder, ())
    for side in sides:
        side.start()
    return sides, changed


def contents(name, *revisions):
    paths = [side.places.copy / name for side in checked_out(*revisions)[0]]
    return [path.read_text() if path.exists() else None for path in paths]


def imported_widths(name="shop"):
    widths = []
    for side in checked_out()[0]:
        before = set(sys.modules)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path])
            patch.setattr(sys, "meta_path", [*sys.meta_path])
            patch.setattr(sys, "dont_write_bytecode", True)
            redirect_of(side).enter()
            try:
                widths.append(importlib.import_module(name).WIDTH)
            except ModuleNotFoundError:
                widths.append(None)
            finally:
                for module in set(sys.modules) - before:
                    if module.partition(".")[0] == name.partition(".")[0]:
                        del sys.modules[module]
    return widths


def judge_reading(*names):
    sides, changed = checked_out()
    for side in sides:
        for name in names:
            (side.places.copy / name).read_bytes()
        refuse_pointers(side)
    refuse_stand_ins(sides, changed)


# Installs


def change(name, **more):
    commit({name: "WIDTH = 2", ".gitignore": "build/\ndist/\nscratch/", **more})
    write({name: "WIDTH = 30"})


def distribution(site, name, file):
    return {
        f"{site}/{name}-1.dist-info/METADATA": f"Version: 1\nName: {name}\n",
        f"{site}/{name}-1.dist-info/RECORD": f"{file},,",
    }


@pytest.mark.parametrize(
    ("source", "site", "installed"),
    [
        ("lib/shop/__init__.py", "lib", {}),
        ("lib/shop.py", "../site-packages", {"shop.py": "WIDTH = 7"}),
        ("python/shop/__init__.py", "../dist-packages", {"shop/__init__.py": "WIDTH = 7"}),
        ("python/shop/__init__.py", "../target", {"shop/__init__.py": "WIDTH = 2"}),
        ("python/shop/__init__.py", "../target", {"shop/__init__.py": "WIDTH = 30"}),
        ("python/shop/__init__.py", "build/lib", {"shop/__init__.py": "WIDTH = 2"}),
        ("__init__.py", "..", {}),
        ("__init__.py", "../site-packages", {"shop/__init__.py": "WIDTH = 7"}),
    ],
)
def test_each_side_imports_its_own_version_of_what_is_installed(source, site, installed, monkeypatch):
    change(source)
    write({f"{site}/{name}": text for name, text in installed.items()})
    monkeypatch.syspath_prepend(os.path.abspath(site))
    assert imported_widths() == [2, 30]


@pytest.mark.parametrize(
    "declaration",
    [
        {"pyproject.toml": "[project]\nversion = '1'\nname = 'The.Shop'"},
        {"setup.cfg": "[metadata]\nname = the-shop"},
        {"setup.py": "setup(\n  packages=find(),\n  name='the-shop')"},
    ],
)
@pytest.mark.parametrize("place", ["release", "another clone"])
def test_a_copy_that_shares_no_line_is_known_by_the_projects_name(declaration, place, monkeypatch):
    change("python/shop/__init__.py", **declaration)
    if place == "release":
        site = "../site-packages"
        write(distribution(site, "the_shop", "shop/__init__.py"))
    else:
        site = "../clone/python"
        write({f"../clone/{name}": text for name, text in declaration.items()})
    write({f"{site}/shop/__init__.py": "WIDTH = 7"})
    monkeypatch.syspath_prepend(os.path.abspath(site))
    assert imported_widths() == [2, 30]


@pytest.mark.parametrize("wheel", ["dist/shop.whl", "../shop.whl"])
def test_a_wheel_on_the_path_does_not_stand_in(wheel, monkeypatch):
    change("python/shop/__init__.py")
    Path(wheel).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("shop/__init__.py", "WIDTH = 2")
    monkeypatch.syspath_prepend(os.path.abspath(wheel))
    assert imported_widths() == [2, 30]


@pytest.mark.parametrize("folder", ["lib/shop", "source"])
def test_an_editable_finder_leads_to_each_revision(folder, repository, monkeypatch):
    change(f"{folder}/__init__.py")

    def find_spec(name, *_):
        return spec_from_file_location(name, repository / folder / "__init__.py") if name == "shop" else None

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, SimpleNamespace(find_spec=find_spec)])
    assert imported_widths() == [2, 30]


def test_a_strict_editable_install_gives_the_base_a_module_that_the_head_has_dropped(repository, monkeypatch):
    commit(
        {"python/shop/__init__.py": "from .old import WIDTH", "python/shop/old.py": "WIDTH = 2", ".gitignore": "build/"}
    )
    git("rm", "python/shop/old.py")
    write({"python/shop/__init__.py": "WIDTH = 30"})
    Path("build/links/shop").mkdir(parents=True)
    Path("build/links/shop/__init__.py").symlink_to(repository / "python/shop/__init__.py")
    monkeypatch.syspath_prepend(repository / "build/links")
    assert imported_widths() == [2, 30]


@pytest.mark.parametrize(
    "files",
    [
        {"examples/shop.py": "WIDTH = 2"},
        {"src/__init__.py": "", "src/shop.py": "WIDTH = 2"},
        {"__init__.py": "", "shop.py": "WIDTH = 2"},
    ],
)
@pytest.mark.parametrize(
    "listing",
    [distribution("../site-packages", "PyShop", "shop.py"), {"../site-packages/PyShop.egg-info/top_level.txt": "shop"}],
)
def test_a_library_is_not_hidden_by_a_namesake(files, listing, monkeypatch):
    commit({"pyproject.toml": "[project]\nname = 'mine'\n[[tool.uv.index]]\nname = 'pyshop'", **files})
    write({"../site-packages/shop.py": "WIDTH = 7", **listing})
    monkeypatch.syspath_prepend(os.path.abspath("../site-packages"))
    assert imported_widths() == [7, 7]


def test_an_ignored_experiment_is_not_taken_for_a_copy(monkeypatch):
    commit(
        {"examples/shop.py": "A = 1\nB = 1\nWIDTH = 2", ".gitignore": "scratch/", "setup.cfg": "[metadata]\nname = a"}
    )
    write({"scratch/shop.py": "A = 1\nB = 1\nWIDTH = 7"})
    monkeypatch.syspath_prepend(os.path.abspath("scratch"))
    assert imported_widths() == [7, 7]


def test_prepare_does_not_import_the_working_tree_through_an_editable_install(repository, tmp_path):
    change("lib/shop.py")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    write({packages / "shop.pth": str(repository / "lib")})
    before = snapshot(repository)
    python = str(tmp_path / "env/bin/python")
    sides, _ = checked_out()
    for side in sides:
        lead_imports(side, python)
        prepare_in(side, "python -c 'import shop; print(shop.WIDTH)' > width", python)
    assert [int((side.places.copy / "width").read_text()) for side in sides] == [2, 30]
    assert snapshot(repository) == before


# Submodules, links and filters


@pytest.fixture
def submodule(tmp_path):
    git("init", "-b", "main", inner := str(tmp_path / "inner"))
    commit({"width": "2", ".gitignore": "*.pt"}, inner)
    git("submodule", "add", inner, "vendor")
    commit({})


def test_a_submodule_has_each_revisions_files_and_the_ignored_weights(submodule, repository):
    commit({"width": "30"}, "vendor")
    commit({})
    write({"vendor/width": "400", "vendor/weights.pt": "trained"})
    before = snapshot(repository)
    assert contents("vendor/width", "HEAD~1", "HEAD") == ["2", "30"]
    assert contents("vendor/width") == ["30", "400"]
    assert contents("vendor/weights.pt") == ["trained", "trained"]
    assert snapshot(repository) == before


@pytest.mark.parametrize(
    ("command", "in_head"), [("mv vendor other", None), ("rm vendor", None), ("submodule deinit vendor", "2")]
)
def test_the_base_keeps_a_submodule_that_has_left_the_working_tree(command, in_head, submodule):
    git(*command.split())
    assert contents("vendor/width") == ["2", in_head]


def test_a_submodule_that_the_clone_lacks_is_refused_if_it_has_changed(submodule, tmp_path, monkeypatch):
    commit({"width": "30"}, "vendor")
    commit({})
    git("clone", ".", "../clone")
    monkeypatch.chdir(tmp_path / "clone")
    assert [side.places.absent for side in checked_out()[0]] == [("vendor",)] * 2
    with pytest.raises(ValueError, match="submodule vendor"):
        checked_out("HEAD~1")


def test_committed_links_lead_to_each_revisions_target_and_to_data_outside():
    write({"../store/width": "3"})
    Path("data").symlink_to("../store")
    Path("width").symlink_to("small")
    commit({"small": "2", "large": "30"})
    Path("width").unlink()
    Path("width").symlink_to("large")
    assert contents("width") == ["2", "30"] and contents("data/width") == ["3", "3"]
    assert checked_out()[1] == {"width"}


@pytest.mark.parametrize("smudge", ["tr a-j 0-9", "sh tools/restore.sh"])
def test_a_revision_is_restored_by_its_own_filter(smudge):
    git("config", "filter.coded.clean", "tr 0-9 a-j")
    git("config", "filter.coded.smudge", smudge)
    commit({".gitattributes": "*.dat filter=coded", "size.dat": "2", "tools/restore.sh": "tr a-j 0-9"})
    commit({".gitattributes": "", "size.dat": "30"})
    assert contents("size.dat", "HEAD~1") == ["2", "30"]
    git("config", "filter.coded.smudge", "false")
    with pytest.raises(ValueError, match="size.dat.*coded"):
        checked_out("HEAD~1")


def test_a_pointer_to_a_large_file_is_refused_once_it_is_read():
    commit({"weights.pt": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"})
    judge_reading("README")
    with pytest.raises(ValueError, match="weights.pt.*LFS"):
        judge_reading("weights.pt")


# Files that are made from others


@pytest.mark.parametrize(
    ("product", "source", "text"),
    [
        ("fast.so", "sizes.table", "30"),
        ("fast.so", "make.sh", "cc -DMORE=9 -shared -o $1 ops.c"),
        ("layers.cpython-312-x86_64-linux-gnu.so", "layers.py", "WIDTH = 30"),
        ("table.txt", "generate.py", "open('table.txt', 'w').write('30')"),
        ("best.pt", "shrink.py", "torch.save(half(net), 'best.pt')"),
    ],
)
def test_a_borrowed_file_is_refused_if_what_makes_it_has_changed(product, source, text):
    commit({"ops.c": '#include "sizes.table"', source: ""})
    write({product: "made", source: text})
    with pytest.raises(ValueError, match=f"{source} differs .* and {product}"):
        judge_reading(product)


def test_edits_to_scripts_that_only_use_a_checkpoint_are_not_refused():
    scripts = {
        "evaluate.py": "import plots\nnet.load_state_dict(torch.load('best.pt'))",
        "serve.sh": "python serve.py --weights best.pt",
        "plots.py": "",
    }
    commit({"train.py": "torch.save(net, 'best.pt')", **scripts})
    write({"best.pt": "trained", "README": "Run train.py for best.pt."})
    write({name: f"{text}\n# edited" for name, text in scripts.items()})
    judge_reading("best.pt")


@pytest.mark.parametrize(
    ("script", "text", "writes"),
    [
        ("a.py", "'''Scores best.pt.'''  # save best.pt first", False),
        ("a.py", "P = Path('out') / 'best.pt'\nstate = torch.load(P)\njson.dump(f(state), open('r.json', 'w'))", False),
        ("a.py", "p.add_argument('--ckpt', default='best.pt')\nevaluate(args.ckpt, output=args.out)", False),
        ("a.py", "with open('best.pt', 'rb') as file: torch.save(torch.load(file), 'small.pt')", False),
        ("a.py", "p.add_argument('--to-file', default='best.pt')\ntorch.save(net, args.to_file)", True),
        ("a.py", "def main(where):\n  torch.save(net, where)\nmain(os.path.join(top, 'best.pt'))", True),
        ("a.py", "def main(where='best.pt'):\n  Path(where).write_bytes(data)", True),
        ("a.py", "with Path(f'{top}/best.pt').open('wb') as file: pass", True),
        ("a.py", "subprocess.run(['shrink', '-o', 'best.pt'])", True),
        ("a.sh", "python evaluate.py --out scores.json --weights outputs/best.pt > log", False),
        ("a.sh", "python shrink.py \\\n  --output=runs/best.pt", True),
        ("a.yaml", "output: scores.json\ncheckpoint: saved/best.pt", False),
        ("dvc.yaml", "deps:\n  - best.pt\nouts:\n  - scores.json", False),
        ("dvc.yaml", "outs:\n  - log\n  - best.pt", True),
        ("Makefile", "scores: best.pt\n\tpython evaluate.py best.pt", False),
        ("Makefile", "best.pt: train.py", True),
    ],
)
def test_a_script_makes_a_checkpoint_only_if_it_writes_it(script, text, writes):
    assert may_write(script, text, "best.pt") == writes


def test_any_other_file_may_be_written_by_a_call_that_is_not_known():
    assert may_write("a.py", "tabulate('table.json')", "table.json")
    assert not may_write("a.py", "json.load(open('table.json'))", "table.json")


# Being killed

COMPARING_IN_A_THREAD = """
import threading, benchmark_lib
compare = benchmark_lib.compare_revisions
waiting = 'sleep 200 & echo $! > "$STARTED.new"; mv "$STARTED.new" "$STARTED"; wait'
thread = threading.Thread(target=lambda: compare("bench.py:build", prepare=waiting))
thread.start()
thread.join()
"""


def wait_until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_terminated_caller_leaves_no_copies_and_no_build_running(tmp_path):
    commit({"bench.py": ""})
    (scratch := tmp_path / "scratch").mkdir()
    started = tmp_path / "started"
    environ = os.environ | {"TMPDIR": str(scratch), "STARTED": str(started)}
    with subprocess.Popen([sys.executable, "-c", COMPARING_IN_A_THREAD], env=environ, start_new_session=True) as caller:
        try:
            wait_until(lambda: started.exists() or caller.poll() is not None)
            build = psutil.Process(int(started.read_text()))
            assert list(scratch.glob("*/base/shop/bench.py"))
        finally:
            os.killpg(caller.pid, signal.SIGTERM)
    assert caller.returncode == -signal.SIGTERM
    wait_until(lambda: is_gone(build) and not list(scratch.glob("benchmark_lib*")))
