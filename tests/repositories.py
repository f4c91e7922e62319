"""Small git repositories, in the working directory."""

import subprocess
import textwrap
from pathlib import Path


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def commit(files, folder="."):
    write({Path(folder, name): text for name, text in files.items()})
    git("-C", folder, "add", "-A")
    git("-C", folder, "commit", "-m", "change")


def new_repository(root, monkeypatch):
    root.mkdir()
    monkeypatch.chdir(root)
    git("init", "-b", "main")
    commit({"README": ""})
    return root


def snapshot(root):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in root.rglob("*") if path.is_file()}
