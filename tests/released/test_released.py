"""What release 0.1.0 offered and wrote. The fixtures were made by that release, and are never regenerated."""

import json
from pathlib import Path

import pytest
import released_calls

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = json.loads((FIXTURES / "released.0.1.0.json").read_text())
CORRECTED = {
    ("device", "'cpu'"): "None",  # a model on a GPU was measured on the CPU
    ("steady_malloc", "True"): "False",  # latencies were lower than a user's own loop gets
}


def test_each_function_and_method_takes_what_it_took():
    now = released_calls.interface()
    for name, released in RELEASED["interface"].items():
        expected = [[key, kind, CORRECTED.get((key, default), default)] for key, kind, default in released]
        assert [parameter for parameter in expected if parameter not in now[name]] == [], name
        positional = [parameter for parameter in expected if parameter[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        assert all(default != "required" for *_, default in (p for p in now[name] if p not in expected)), name


@pytest.mark.parametrize("part", ["flags", "flat_keys"])
def test_no_flag_or_flat_key_is_gone(part):
    now = getattr(released_calls, part)()
    assert [(group, name) for group, names in RELEASED[part].items() for name in names if name not in now[group]] == []
