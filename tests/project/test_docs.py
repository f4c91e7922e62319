"""Every example in the manual runs."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import benchmark_lib
from benchmark_lib.cli.commands import main

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def test_python_examples(run_script):
    """Each page has names of its own. They share a process, since importing torch takes longer than most of them."""
    pages = {page.name: "\n".join(blocks(page, "python")) for page in PAGES}
    script = f"for name, code in {pages!r}.items(): exec(compile(code, name, 'exec'), {{'__name__': '__main__'}})"
    assert "BenchmarkWarning" not in run_script(script).stderr


def test_command_line_examples(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lines = [line for page in PAGES for block in blocks(page, "console") for line in block.splitlines()]
    assert lines and [main(shlex.split(line)[2:]) for line in lines] == [0] * len(lines)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *PAGES]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert os.path.exists(path), f"{page.name} links to {target}"
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in path.read_text(encoding="utf-8").lower()


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in benchmark_lib.__all__ if not re.search(rf"\b{name}\b", manual)] == []
