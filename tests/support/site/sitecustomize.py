"""Reduces the CPU use of every Python process that the tests start, since they share two cores."""

import gc
import os

# `make ui` parses DAGs often because a user may edit them, but no test edits one.
os.environ["AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL"] = "3600"
# An Airflow command spends a fifth of its startup time on garbage collections that free nothing.
gc.set_threshold(50_000, 20, 20)
