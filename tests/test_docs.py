"""The manual's links lead somewhere, and every page can be reached from the README."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1].resolve()
DOCS = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS]


def prose(page):
    """A page without its code blocks, where `#` starts a comment and not a heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated one gets a number."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    names = Counter(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)
    return {*names} | {f"{name}-{n}" for name, count in names.items() for n in range(1, count)}


def links(page):
    """The relative targets of a page's links and images."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'\b(?:src|href)="([^"]+)"', text)
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def file_of(link, page):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def resolves(link, page):
    file, anchor = file_of(link, page), link.partition("#")[2]
    return file.exists() and (not anchor or anchor in anchors(file))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    linked = {file_of(link, readme) for link in links(readme)}
    assert [page.name for page in DOCS if page not in linked] == []


def test_the_pages_that_code_and_examples_name_exist():
    files = [*ROOT.glob("examples/*.*"), *ROOT.glob("src/**/*.py"), *ROOT.glob("scripts/*.py")]
    pattern = re.compile(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?")
    named = {link for file in files for link in pattern.findall(file.read_text("utf-8"))}
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", prose(ROOT / "docs/internals/architecture.md"))
    folders = (ROOT, ROOT / "src/tunesmith")
    assert named
    assert [name for name in named if not any((one / name).exists() for one in folders)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `train`, again\n```sh\n# comment\n```\n"
        "[a](#train-again) [b](#comment) [c](gone.md) [d](https://example.org) `f[0](x)`\n"
    )
    assert [link for link in links(page) if not resolves(link, page)] == ["#comment", "gone.md"]
