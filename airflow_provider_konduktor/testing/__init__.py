"""Test a DAG without a cluster.

See docs/guides/writing-dags.md.
"""

from airflow_provider_konduktor.testing.fake import fake_cluster
from airflow_provider_konduktor.testing.rendered import Rendered, render_dag

__all__ = ["Rendered", "fake_cluster", "render_dag"]
