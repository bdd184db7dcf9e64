"""The manual's links lead somewhere, and its generated page is up to date."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_reference_is_what_the_code_gives(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools" / "reference.py", fresh := tmp_path / "reference.md"], check=True)
    written = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert written.splitlines() == fresh.read_text("utf-8").splitlines(), "run .venv/bin/python tools/reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_exists(page):
    folders = (
        "audit",
        "bench",
        "cli",
        "doctor",
        "kernels",
        "launcher",
        "services",
        "shared",
        "simulator",
        "tests",
        "tools",
    )
    files = [f"/{file.relative_to(ROOT)}" for folder in folders for file in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|h))`", prose(page))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
