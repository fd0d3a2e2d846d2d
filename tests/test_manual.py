"""The manual's links, and the source files that it names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
SOURCES = [
    f"/{path.relative_to(ROOT).as_posix()}"
    for folder in ("src", "native", "tests", "benchmarks")
    for path in (ROOT / folder).rglob("*")
]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / name if name else page
        assert target.is_file(), name
        assert not anchor or anchor in anchors(target), (name, anchor)
    named = re.findall(r"`([a-z_/]+\.(?:py|h|cpp))`", text)
    assert [one for one in named if not any(path.endswith(f"/{one}") for path in SOURCES)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES if f"{page.name})" not in readme] == ["README.md"]
