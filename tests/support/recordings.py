"""Provides objects recorded from the real cluster, for tests of pure functions.

A fixture that uses `recorded` runs its tests twice. `make unit` reads the file in tests/recordings.
`make test-full` also runs them on fresh objects, which shows that the file still matches the cluster. With
RECORD=1 that run writes the file again.
"""

import copy
import json
import os

import pytest

from sandbox.layout import PROJECT

SOURCES = ["recorded", pytest.param("live", marks=[pytest.mark.slow, pytest.mark.sandbox])]
_live = {}


def recorded(request, name, record, *fixtures):
    """Return the objects under `name`. `record` makes them in the sandbox, and takes those fixtures."""
    file = PROJECT / f"tests/recordings/{name}.json"
    if request.param == "recorded":
        return json.loads(file.read_text())
    if name not in _live:
        _live[name] = record(*map(request.getfixturevalue, fixtures))
        for item in _live[name]:
            item["metadata"].pop("managedFields", None)
        if os.environ.get("RECORD"):
            file.write_text(json.dumps(_live[name], indent=1) + "\n")
    return copy.deepcopy(_live[name])
