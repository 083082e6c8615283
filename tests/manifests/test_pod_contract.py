"""Tests that the Python code, the pod's scripts and docs/development/pod-contract.md agree."""

import re

import pytest

from airflow_provider_konduktor._core.manifests.conventions import FRAME, GIVE_UP_CODE, RESTART_CODE
from sandbox.layout import PROJECT

PACKAGE = PROJECT / "airflow_provider_konduktor"
SCRIPTS = PACKAGE / "_core/manifests/scripts"
PAGE = (PROJECT / "docs/development/pod-contract.md").read_text()
VARIABLE = r"_KONDUKTOR_[A-Z][A-Z0-9_]*"


def variables_in_use():
    sources = (*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.sh"))
    return {name for source in sources for name in re.findall(rf"\b{VARIABLE}", source.read_text())}


def test_every_variable_has_a_row_on_the_page():
    rows = re.findall(rf"^\| `({VARIABLE})", PAGE, re.M)
    assert variables_in_use() - set(rows) == set()


def test_every_variable_on_the_page_is_in_use():
    assert set(re.findall(VARIABLE, PAGE)) - variables_in_use() == set()


def test_every_script_is_on_the_page():
    assert [script.name for script in SCRIPTS.glob("*.*") if f"`{script.name}`" not in PAGE] == []


@pytest.mark.parametrize(
    ("variable", "code"), [("_k_restart_code", RESTART_CODE), ("_k_give_up_code", GIVE_UP_CODE)]
)
def test_a_reserved_exit_code_is_the_same_in_python_the_entrypoint_and_the_page(variable, code):
    entrypoint = (SCRIPTS / "entrypoint.sh").read_text()
    assert re.findall(rf"\b{variable}=(\S*)", entrypoint) == [str(code)]
    assert f"\n| {code} |" in PAGE


def test_the_frame_marker_is_the_same_in_python_the_scripts_and_the_page():
    scripts = "".join(script.read_text() for script in SCRIPTS.glob("*.sh"))
    assert set(re.findall(r"printf '(::.*?)(?:%s)?\\n'", scripts)) == {FRAME}
    assert f"`{FRAME}`" in PAGE
