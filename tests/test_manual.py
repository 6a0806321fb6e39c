"""The manual's links lead somewhere, and what it quotes is so."""

import ast
import re
import tomllib

import pytest

from tests.flows.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_has_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / name if name else page
        assert linked.is_file(), name
        assert not anchor or anchor in anchors(linked), (name, anchor)


def test_the_readme_lists_every_page():
    links = [f"({page.relative_to(ROOT)})" for page in PAGES[1:]]
    assert [link for link in links if link not in prose(PAGES[0])] == []


def test_each_error_to_troubleshoot_is_one_of_ours():
    files = [
        path for name in ("ckptflow", "flows", "tasks") for path in (ROOT / name).rglob("*.py")
    ]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    errors, _, _ = prose(ROOT / "docs/troubleshooting.md").partition("## It loads")
    quoted = re.findall(r"(?m)^\| `([^`]+)`", errors)
    assert len(quoted) > 20
    assert [text for text in quoted if text not in texts] == []


def test_the_lean_install_lacks_only_torch():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    _, *lean = (ROOT / "requirements-lean.txt").read_text().splitlines()
    assert lean == [each for each in needed if not each.startswith("torch")]
