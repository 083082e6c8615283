"""The manual's pages, and the code in them."""

import re

from sandbox.layout import PROJECT

PAGES = {each.stem: each for each in (PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def write_hello(folder):
    """The DAG of Getting started."""
    (folder / "tasks").mkdir(parents=True)
    (folder / "tasks/hello.yaml").write_text(blocks("getting-started", "yaml")[0])
    (folder / "hello.py").write_text(blocks("getting-started", "python")[0])
