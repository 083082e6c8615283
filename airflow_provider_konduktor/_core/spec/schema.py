"""The task file's JSON Schema, for editors. `make schema` writes it to task.schema.json."""

import json
import sys
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from airflow_provider_konduktor._core.spec import object_fields
from airflow_provider_konduktor._core.spec.fields import SCALAR
from airflow_provider_konduktor._core.spec.object_validation import DELETE
from airflow_provider_konduktor._core.spec.task import Task

SCALARS = {"int": ["integer", "string"], "bool": ["boolean", "string"], "object": [*SCALAR, "object"]}
# Folded into `resources` before the models see them.
FOLDED = ("any_of", "ordered")


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Any key may be left empty."""
        inner = self.generate_inner(schema["schema"])
        return inner if schema["schema"]["type"] == "nullable" else {"anyOf": [inner, {"type": "null"}]}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, section = super().model_schema(schema), schema["cls"]
        keys = result["properties"]
        for key, reason in section.ignored.items():
            keys[key] = {"description": f"Ignored: {reason}.", "deprecated": True}
        for key, remedy in section.refused.items():
            keys[key] = {"description": f"Refused: it {remedy}.", "enum": [None, False, {}, []]}
            if key in FOLDED:
                keys[key] = {"description": "Alternatives that differ only in accelerators.", "type": "array"}
        # The connection or the task id gives the others.
        result["required"] = [key for key in result.get("required", ()) if key == "run"]
        return result | ({"type": ["object", *SCALAR]} if section.shorthand else {})


def task_schema() -> dict[str, Any]:
    schema = Task.model_json_schema(schema_generator=_Generator)
    definitions: dict[str, Any] = {}
    schema = dict(_with_shapes(schema, definitions))
    schema["$defs"] |= definitions
    return {"$schema": _Generator.schema_dialect} | schema | {"title": "Konduktor task file"}


def _with_shapes(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_with_shapes(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "x-shape" in schema:
        return _shape(schema["x-shape"], definitions)
    return {key: _with_shapes(value, definitions) for key, value in schema.items()}


def _shape(kind: str, definitions: dict[str, Any]) -> dict[str, Any]:
    container, item = object_fields.split_kind(kind)
    if container == "list":
        return {"type": ["array", "null"], "items": _shape(item, definitions)}
    if container:
        return {"type": ["object", "null"], "additionalProperties": _shape(item, definitions)}
    if kind in object_fields.TEXTS or kind in SCALARS:
        return {"type": [*SCALARS.get(kind, SCALAR), "null"]}
    if kind not in definitions:
        definitions[kind] = {"type": ["object", "null"], "additionalProperties": kind in object_fields.JOBSET}
        keys = {name: _shape(each, definitions) for name, each in object_fields.fields_of(kind).items()}
        definitions[kind]["properties"] = keys | {DELETE: {"const": "delete"}}
    return {"$ref": f"#/$defs/{kind}"}


def schema_text() -> str:
    """One line for each definition, so that a change shows where it is."""
    schema = task_schema()
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in sorted(schema.pop("$defs").items())]
    return json.dumps(schema)[:-1] + ', "$defs": {\n' + ",\n".join(lines) + "\n}}\n"


if __name__ == "__main__":
    sys.stdout.write(schema_text())
