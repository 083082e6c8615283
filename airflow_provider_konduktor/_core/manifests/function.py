"""This module adds what a pod needs to call the Python function of a @task.konduktor."""

from airflow_provider_konduktor._core.manifests.conventions import HOME
from airflow_provider_konduktor._core.manifests.parts import Part, read_script
from airflow_provider_konduktor._core.spec.function import VARIABLE, FunctionCall


def function_part(call: FunctionCall | None) -> Part:
    if call is None:
        return Part()
    # Listing the script in `scripts` would add the helper image's init container, which it does not need.
    text_files = {"function.py": read_script("function.py"), "function.json": call.payload}
    return Part(variables={VARIABLE: f"{HOME}/job/function.py"}, text_files=text_files)
