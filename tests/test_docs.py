"""The links, anchors and source paths in the Markdown files all lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FOLDERS = ("client", "daemon", "docs", "launchd", "shared", "tests", "tools", "worker")
SOURCES = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]

FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)")
FROM_ROOT = re.compile(rf"(?<![\w./-])(?:{'|'.join(FOLDERS)})/[\w./*-]*(?<!\.)")
BARE_FILE = re.compile(r"`(\w[\w/]*\.py)`")
MODULE = re.compile(r"(?:from |-m )pyrite\.([\w.]+)")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    for path, anchor in LINK.findall(prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_named_sources_exist(page):
    text = page.read_text("utf-8")
    missing = [path for path in FROM_ROOT.findall(text) if not any(ROOT.glob(path))]
    missing += [name for name in BARE_FILE.findall(text) if not any(s.match(name) for s in SOURCES)]
    for module in MODULE.findall(text):
        path = ROOT.joinpath(*module.split("."))
        if not (path.is_dir() or path.with_suffix(".py").exists()):
            missing.append(module)
    assert missing == []


def test_every_page_is_in_a_table_of_contents():
    contents = [ROOT / "README.md", ROOT / "docs" / "internals" / "README.md"]
    listed = {target for page in contents for target, _ in links(page)}
    assert [page for page in ROOT.glob("docs/**/*.md") if page.resolve() not in listed] == []


def test_pages_that_the_source_names_exist():
    named = {
        name for s in SOURCES for name in re.findall(r"docs/[\w/-]+\.md", s.read_text("utf-8"))
    }
    assert named and [name for name in named if not (ROOT / name).exists()] == []
