"""For every Python that the tests start, since they share two cores."""

import gc
import os

# No test edits a DAG, though `make ui` expects a person to.
os.environ["AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL"] = "3600"
# A fifth of an Airflow command's start goes on looking for garbage in vain.
gc.set_threshold(50_000, 20, 20)
