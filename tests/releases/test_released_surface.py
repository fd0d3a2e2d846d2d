"""A program that was written against a release keeps working."""

import json

import pytest
import surface
from record import MODEL, SERVING

from serving import CHAT, serving


@pytest.fixture
def released(release):
    return json.loads((release / "surface.json").read_text())


def test_names_and_arguments(released):
    assert set(released["python"]) - set(surface.python_api()) == set()


def test_commands_and_flags(released):
    present = set(surface.command_line())
    # A flag that has become repeatable still takes one value.
    present |= {one.replace(": list,", ": value,") for one in present}
    # Without it, `serve` offers all that is pulled, and still defaults to that model if it is.
    changed = {
        one
        for one in released["commands"]
        if one.startswith(("forerun serve -m:", "forerun serve --model:"))
    }
    assert set(released["commands"]) - present == changed


def test_routes_fields_and_metrics(released):
    with serving(MODEL, *SERVING) as server:
        assert set(released["replies"]) - set(surface.replies(server, "head")) == set()
        assert set(released["metrics"]) - set(surface.metrics(server)) == set()
        for path, fields in released["fields"].items():
            assert [field for field in fields if not surface.is_read(server, path, field)] == []
        assert not surface.is_read(server, CHAT, "unheard_of")
