"""A task's `secrets`, and references to values kept elsewhere. No message here quotes what it refuses."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.sections import Problems, Remark
from airflow_provider_konduktor.exceptions import SpecError

VARIABLE, CONNECTION, SECRET, FILE = "variable", "connection", "secret", "file"
SECRET_KEY = r"(?!\.\.|\.$)[\w.-]{1,253}"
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
NEITHER = "is neither the name of a Secret nor NAME: value. For what Airflow keeps, use secret_envs."
MAX_SECRETS = 100


@dataclass(frozen=True)
class Reference:
    kind: str
    name: str
    key: str = ""

    @classmethod
    def parse(cls, text: object, where: str, kinds: Collection[str]) -> "Reference":
        kind, _, rest = str(text).partition(":")
        if kind not in kinds or not (found := re.fullmatch(FORMS[kind][1], rest, re.A)):
            examples = " or ".join(f'"{FORMS[each][0]}"' for each in kinds)
            fields_hint = f" A connection has {CONNECTION_FIELDS}." if kind == CONNECTION else ""
            raise SpecError(f"{where} must say where the value is kept, such as {examples}.{fields_hint}")
        return cls(kind, found["name"], found["key"])


def read_secret_envs(given: object) -> dict[str, Reference]:
    if not isinstance(given, Mapping | None):
        raise SpecError(f"secret_envs= must be a dict, not {type(given).__name__}.")
    references = {}
    for name, text in (given or {}).items():
        try:
            fields.variable_name(str(name))
        except ValueError as error:
            raise SpecError(f"secret_envs has a key that {error}.") from None
        references[name] = Reference.parse(text, f"secret_envs.{name}", (VARIABLE, CONNECTION, SECRET))
    return references


def check_value(name: str, value: object) -> str:
    """Raises ValueError for one that no variable can hold."""
    return fields.variables_fit({name: fields.text(value)})[name]


@dataclass(frozen=True)
class Secrets:
    """`values` are variables, where None is one that `secret_envs` must fill. `names` are whole Secrets."""

    values: dict[str, str | None] = field(default_factory=dict, repr=False)
    names: tuple[str, ...] = ()

    @classmethod
    def parse(cls, given: object) -> "Secrets":
        if not isinstance(given, dict | list):
            raise ValueError("must be a map of variables, or a list of the names of Secrets")
        if len(items := fields.listed(given)) > MAX_SECRETS:
            raise ValueError(f"has more than the limit of {MAX_SECRETS}")
        values: dict[str, str | None] = {}
        names: list[str] = []
        problems: list[Remark] = []
        for index, item in enumerate(items):
            at = (index,) if isinstance(given, list) else ()
            try:
                if isinstance(item, dict):
                    values |= _values(item)
                else:
                    names.append(fields.object_name(item))
            except Problems as error:
                problems += (((*at, *path), text) for path, text in error.found)
            except ValueError:
                problems.append((at, NEITHER))
        Problems.raise_any(problems)
        return cls(values, tuple(dict.fromkeys(names)))


def _values(given: dict[str, object]) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    problems: list[Remark] = []
    for name, value in given.items():
        path: tuple[str, ...] = ()
        try:
            path = (fields.variable_name(name),)
            values[name] = None if value is None else check_value(name, value)
            if re.match(f"({VARIABLE}|{CONNECTION}|{SECRET}):", str(value)):
                raise ValueError("would be that very text. Give a reference in the operator's secret_envs")
        except ValueError as error:
            problems.append((path, f"{error}." if path else f"has a key that {error}."))
    Problems.raise_any(problems)
    return values
