"""What a pod needs to call a Python function."""

from importlib.resources import files

from airflow_provider_konduktor._core.manifests.conventions import HOME
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.spec.function import VARIABLE, Call


def function_part(call: Call | None) -> Part:
    if call is None:
        return Part()
    # Among `scripts` it would bring the helper image, which it does not need.
    script = (files(__package__) / "scripts" / "function.py").read_text()
    texts = {"function.py": script, "function.json": call.packet}
    return Part(variables={VARIABLE: f"{HOME}/job/function.py"}, texts=texts)
