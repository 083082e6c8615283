"""Helpers that find the pages of the docs and the code blocks in them."""

import re

from sandbox.layout import PROJECT

PAGE_FILES = (PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").rglob("*.md")))
# Tests name a page by its file's stem, whichever folder it is in.
PAGES = {each.stem: each for each in PAGE_FILES} | {"benchmarks": PROJECT / "benchmarks/README.md"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def is_test(code):
    """Return whether a Python block defines a pytest test, as opposed to a DAG."""
    return bool(re.search(r"^def test_", code, re.M))


def write_hello(folder):
    """Write the tutorial's DAG and its task file to a folder."""
    (folder / "tasks").mkdir(parents=True)
    (folder / "tasks/hello.yaml").write_text(blocks("getting-started", "yaml")[0])
    (folder / "hello.py").write_text(blocks("getting-started", "python")[0])
