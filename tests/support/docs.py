"""Finds the pages of the docs and the code blocks in them."""

import re
import textwrap

from sandbox.layout import PROJECT

PAGE_FILES = (PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").rglob("*.md")))
# Tests name a page by its file's stem, whichever folder it is in.
PAGES = {each.stem: each for each in PAGE_FILES} | {"benchmarks": PROJECT / "benchmarks/README.md"}


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", PAGES[page].read_text(), re.S | re.M)
    return list(map(textwrap.dedent, found))


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def is_test(code):
    """Return whether a Python block defines a pytest test, as opposed to a DAG."""
    return bool(re.search(r"^def test_", code, re.M))


def save_files(page, folder):
    """Write each block whose first line is a comment that names a file, as a reader of the page would."""
    for text in blocks(page, "(?:yaml|python)"):
        if name := re.match(r"# (\S+\.(?:yaml|py))\n", text):
            (folder / name[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / name[1]).write_text(text)
