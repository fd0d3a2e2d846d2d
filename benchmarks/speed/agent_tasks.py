"""The agent benchmark's tools, and its five coding tasks."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from forerun.chat.tools.call_syntax import Tool

SYSTEM = (
    "You are a coding agent. Read a file with read_file before you change it. Save the whole new "
    "file with write_file. Make one call at a time. When you are done, say what you changed in "
    "one or two sentences."
)
_TEST_SECONDS = 10


def _tool(name: str, description: str, *parameters: str) -> Tool:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = (
    _tool("read_file", "Returns the text of a file.", "path"),
    _tool("write_file", "Replaces the text of a file.", "path", "content"),
)


class Task(NamedTuple):
    path: str
    request: str
    text: str
    test: str  # an expression in the file's names, which is true once the task is done

    def is_done_by(self, text: str) -> bool:
        """Runs what the model wrote, in a process of its own and an empty folder."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, self.path).write_text(f"{text}\n\nassert {self.test}\n", encoding="utf-8")
            command = [sys.executable, "-I", self.path]
            try:
                done = subprocess.run(
                    command, cwd=folder, input=b"", capture_output=True, timeout=_TEST_SECONDS
                )
            except subprocess.TimeoutExpired:
                return False
        return done.returncode == 0


_STATS = """\
def mean(values):
    return sum(values) / len(values)


def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2


def spread(values):
    centre = mean(values)
    squares = [(value - centre) ** 2 for value in values]
    return mean(squares) ** 0.5
"""
_CART = """\
TAX_RATE = 0.2


def calc(items):
    total = 0
    for price, count in items:
        total += price * count
    return total


def with_tax(items):
    return round(calc(items) * (1 + TAX_RATE), 2)


def ships_free(items):
    return calc(items) >= 50
"""
_STACK = """\
class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def __len__(self):
        return len(self.items)

    def clear(self):
        self.items = []
"""
_SETTINGS = '''\
DEFAULTS = {"host": "localhost", "port": "8080"}


def parse(text):
    """Reads lines of the form key = value."""
    settings = dict(DEFAULTS)
    for line in text.splitlines():
        line = line.strip()
        if not line:
            continue
        key, value = line.split("=", 1)
        settings[key.strip()] = value.strip()
    return settings


def address(settings):
    return settings["host"] + ":" + settings["port"]
'''
_PAGES = """\
PAGE_SIZE = 10


def page_count(total):
    return total // PAGE_SIZE


def page(rows, number):
    start = (number - 1) * PAGE_SIZE
    return rows[start : start + PAGE_SIZE]


def has_next(rows, number):
    # Pages are numbered from 1.
    return number < page_count(len(rows))
"""

TASKS = (
    Task(
        "stats.py",
        "In stats.py, make mean return 0.0 for an empty list.",
        _STATS,
        "mean([]) == 0 and median([3, 1, 2]) == 2 and spread([1, 3]) == 1",
    ),
    Task(
        "cart.py",
        "Rename the function calc to subtotal everywhere in cart.py.",
        _CART,
        "'calc' not in dir() and subtotal([(2, 3)]) == 6 and with_tax([(5, 2)]) == 12"
        " and ships_free([(50, 1)])",
    ),
    Task(
        "stack.py",
        "The class in stack.py needs a method peek that returns the top item and leaves it there.",
        _STACK,
        "(s := Stack()).push(1) is s.push(2) and s.peek() == 2 and len(s) == 2 and s.pop() == 2",
    ),
    Task(
        "settings.py",
        "The parser in settings.py crashes on comments. Make it skip lines that start with #.",
        _SETTINGS,
        "address(parse('# a note\\nport = 1')) == 'localhost:1'",
    ),
    Task(
        "pages.py",
        "page_count in pages.py says that 25 rows make 2 pages, but they make 3. Please fix it.",
        _PAGES,
        "[*map(page_count, (20, 25))] == [2, 3] and has_next([0] * 25, 2) and page([7], 1) == [7]",
    ),
)
