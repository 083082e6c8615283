"""The kinds of value in a task file. A message here follows the key's name in the user's error."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from airflow_provider_konduktor.spec.text import as_text

# Linux refuses to start a program with a longer NAME=value.
MAX_VARIABLE_BYTES = 131_071
RESERVED_PREFIXES = ("_KONDUKTOR_", "_k_")
LABEL_PART = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
DNS_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def whole_number(low: int, high: int) -> BeforeValidator:
    def check(value: object) -> int:
        match = re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value).strip(), re.A)
        if not match or not low <= int(match[1]) <= high:
            raise ValueError(f'is "{value}". Give a whole number from {low} to {high:,}')
        return int(match[1])

    return BeforeValidator(check)


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("must be text. Quote it, or start it with | on a line of its own")
    text = as_text(value)
    if found := re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"holds the character U+{ord(found[0]):04X}, which cannot reach a pod")
    return text


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
        raise ValueError("is not a variable name. Use letters, digits and _, with no digit first")
    if name.startswith(RESERVED_PREFIXES):
        raise ValueError("starts with a prefix that the pod's own scripts use. Choose another name")
    return name


def _variable_value(value: object) -> str:
    if value is None:
        raise ValueError('has no value. Give it one here or through envs=, or write "" for an empty one')
    return _text(as_text(value))


def _variables_fit(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if (size := len(f"{name}={value}".encode())) > MAX_VARIABLE_BYTES:
            raise ValueError(
                f"has {size:,} bytes in {name}, and the limit for a variable is {MAX_VARIABLE_BYTES:,}. "
                "Put the text in a file in the workdir"
            )
    return variables


def _label_key(key: str) -> str:
    prefix = rf"(?=.{{1,253}}/){DNS_NAME}(\.{DNS_NAME})*/"
    if not re.fullmatch(f"({prefix})?{LABEL_PART}", key, re.A):
        raise ValueError("is not a Kubernetes label name. Use one such as team or example.com/team")
    return key


def _label_value(value: object) -> str:
    text = "" if value is None else _text(value)
    if text and not re.fullmatch(LABEL_PART, text, re.A):
        raise ValueError(
            f'is "{text}". A label holds up to 63 letters, digits, - _ and ., '
            "with a letter or digit at each end"
        )
    return text


def _image(text: str) -> str:
    image = text.strip()
    # SkyPilot marks an image with "docker:". Docker's own image, such as docker:27, has no more to it.
    if not re.fullmatch(r"docker:(\d[\w.-]*|latest|dind|cli)", image):
        image = image.removeprefix("docker:")
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", image, re.A):
        raise ValueError(f'is "{text}". Give a container image, such as python:3.12-slim')
    return image


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


Text = Annotated[str, BeforeValidator(_text)]
Filled = Annotated[Text, AfterValidator(_not_blank)]
Image = Annotated[Text, AfterValidator(_image)]
Variables = Annotated[
    dict[Annotated[str, AfterValidator(_variable_name)], Annotated[str, BeforeValidator(_variable_value)]],
    AfterValidator(_variables_fit),
]
Labels = dict[Annotated[str, AfterValidator(_label_key)], Annotated[str, BeforeValidator(_label_value)]]
