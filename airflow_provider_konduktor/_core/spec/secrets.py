"""This module parses a task's `secrets`, and references to values that are stored elsewhere.

No message here quotes the value that it refuses, because that value may be a secret.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.sections import Issue, Problems, under
from airflow_provider_konduktor.exceptions import SpecError

VARIABLE, CONNECTION, SECRET, FILE = "variable", "connection", "secret", "file"
SECRET_KEY = r"(?!\.\.|\.$)[\w.-]{1,253}"
# For each kind of reference, this gives an example and the pattern of the text after the colon.
FORMS = {
    VARIABLE: ("variable:hf_token", r"(?P<name>\S.*)(?P<key>)"),
    CONNECTION: (
        "connection:db.password",
        r"(?P<name>\S+?)\.(?P<key>extra\..+|password|login|host|schema|port)",
    ),
    SECRET: ("secret:name/key", rf"(?P<name>[a-z0-9][a-z0-9.-]*)/(?P<key>{SECRET_KEY})"),
    FILE: ("file:path", r"(?P<name>\S.*)(?P<key>)"),
}
CONNECTION_FIELDS = "password, login, host, schema, port and extra.<key>"
INVALID_ITEM = "is neither the name of a Secret nor NAME: value. For what Airflow keeps, use secret_envs."
MAX_SECRETS = 100


@dataclass(frozen=True)
class Reference:
    """The location of a secret value: an Airflow Variable or connection, a Secret, or a file."""

    kind: str
    name: str
    key: str = ""

    @classmethod
    def parse(cls, text: object, where: str, kinds: Collection[str]) -> "Reference":
        """Parse a reference of one of the allowed `kinds`, which an error names as `where`."""
        kind, _, rest = str(text).partition(":")
        found = kind in kinds and re.fullmatch(FORMS[kind][1], rest, re.A)
        if not found:
            examples = " or ".join(f'"{FORMS[each][0]}"' for each in kinds)
            fields_hint = f" A connection has {CONNECTION_FIELDS}." if kind == CONNECTION else ""
            raise SpecError(f"{where} must say where the value is kept, such as {examples}.{fields_hint}")
        return cls(kind, found["name"], found["key"])


def read_secret_envs(data: object) -> dict[str, Reference]:
    """Validate the operator's `secret_envs`, and return the reference for each variable."""
    if not isinstance(data, Mapping | None):
        raise SpecError(f"secret_envs= must be a dict, not {type(data).__name__}.")
    references = {}
    for name, text in (data or {}).items():
        try:
            fields.variable_name(str(name))
        except ValueError as error:
            raise SpecError(f"secret_envs has a key that {error}.") from None
        references[name] = Reference.parse(text, f"secret_envs.{name}", (VARIABLE, CONNECTION, SECRET))
    return references


def check_value(name: str, value: object) -> str:
    """Return a value as text, or raise ValueError if an environment variable cannot hold it."""
    return fields.variables_fit({name: fields.text(value)})[name]


@dataclass(frozen=True)
class Secrets:
    """The content of a task's `secrets`.

    Attributes:
        values: Secret variables. A None must be supplied by the operator's `secret_envs`.
        names: Kubernetes Secrets, all of whose keys the pod gets.
    """

    values: dict[str, str | None] = field(default_factory=dict, repr=False)
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, data: object) -> "Secrets":
        if not isinstance(data, dict | list):
            raise ValueError("must be a map of variables, or a list of the names of Secrets")
        if len(items := fields.as_list(data)) > MAX_SECRETS:
            raise ValueError(f"has more than the limit of {MAX_SECRETS}")
        values: dict[str, str | None] = {}
        names: list[str] = []
        problems: list[Issue] = []
        for index, item in enumerate(items):
            item_path = (index,) if isinstance(data, list) else ()
            try:
                if isinstance(item, dict):
                    values |= _parse_variables(item)
                else:
                    names.append(fields.object_name(item))
            except Problems as error:
                problems += under(item_path, error.issues)
            except ValueError:
                problems.append((item_path, INVALID_ITEM))
        Problems.raise_any(problems)
        return cls(values, tuple(dict.fromkeys(names)))


def _parse_variables(data: dict[str, object]) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    problems: list[Issue] = []
    for name, value in data.items():
        path: tuple[str, ...] = ()
        try:
            path = (fields.variable_name(name),)
            values[name] = None if value is None else check_value(name, value)
            if re.match(f"({VARIABLE}|{CONNECTION}|{SECRET}):", str(value)):
                raise ValueError("would be used as literal text. Put the reference in secret_envs=")
        except ValueError as error:
            problems.append((path, f"{error}." if path else f"has a key that {error}."))
    Problems.raise_any(problems)
    return values
