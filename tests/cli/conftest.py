"""Provides the `cli` fixture, which runs `airflow konduktor` commands."""

import pytest

from tests.support.cli import Cli


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
