"""Tests `[konduktor] ui_connections`, which sets the connections and namespaces that the pages may read."""

import pytest

from airflow_provider_konduktor.ui.targets import Target, configured


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", None), (" , ", None), ("None", []), ("a, b/ml,", [Target("a"), Target("b", "ml")])],
)
def test_ui_connections(setting, expected, monkeypatch):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__UI_CONNECTIONS", setting)
    assert configured() == expected
