"""This module holds the validators and pydantic types for single values in a task file.

A validator raises ValueError with the rest of a sentence, such as "is empty". The user sees it after the
file, the line and the key's name.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema

from airflow_provider_konduktor._core.spec.text import as_text

# Linux refuses to start a program with a longer NAME=value.
MAX_REPLICAS = 1024
MAX_VARIABLE_BYTES = 131_071
MAX_SECONDS = 10**9
MAX_PORTS = 1000
MAX_PATH = 4096
TRUE, FALSE = ("true", "yes", "on"), ("false", "no", "off")
RESERVED_PREFIXES = ("_KONDUKTOR_", "_k_")
LABEL_PART = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
DNS_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
TIME_LIMIT_LABEL = "maxRunDurationSeconds"
# The time limit has three spellings. In order of precedence, they are the label, the label as Konduktor's
# first docs spell it, and the annotation.
TIME_LIMIT_KEYS = (TIME_LIMIT_LABEL, "max-run-duration-seconds", f"kueue.x-k8s.io/{TIME_LIMIT_LABEL}")
# This matches the virtual machine images of AWS, SkyPilot, Google, OCI and Azure.
VM_IMAGE = re.compile(
    r"ami-[0-9a-f]{8,17}|skypilot:.*|projects/[^/]+/global/.*|ocid1\.image\..*"
    r"|/(subscriptions|CommunityGalleries)/.*|[^/:@]+(:[^/:@]+){3}"
)
IMAGE_REMEDY = "Give a container image, such as python:3.12-slim"
SCALAR = ["string", "number", "boolean"]


def whole_number(low: int, high: int) -> BeforeValidator:
    return BeforeValidator(lambda value: number(value, low, high), json_schema_input_type=int | str)


def number(value: object, low: int, high: int) -> int:
    match = re.fullmatch(r"(-?\d{1,18})(\.0*)?", str(value).strip(), re.A)
    if not match or not low <= int(match[1]) <= high:
        raise ValueError(f'is "{value}". Give a whole number from {low} to {high:,}')
    return int(match[1])


def text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("must be text. Quote it, or start it with | on a line of its own")
    result = as_text(value)
    if found := re.search("[\0\ud800-\udfff]", result):
        raise ValueError(f"holds the character U+{ord(found[0]):04X}, which cannot reach a pod")
    return result


def one_line(value: Any) -> str:
    """Return a path or a URL as text, and refuse it if it is too long or has control characters."""
    if len(line := text(value)) > MAX_PATH:
        raise ValueError(f"is longer than the limit of {MAX_PATH:,} characters")
    if re.search("[\1-\37]", line):
        raise ValueError("holds a line break, a tab or another control character")
    return line


def boolean(value: Any) -> bool:
    if (word := text(value).lower()) not in TRUE + FALSE:
        raise ValueError(f'is "{value}". Give true or false')
    return word in TRUE


def as_list(value: object) -> list[Any]:
    """Return a list as it is, and any other value as a list of one item."""
    return value if isinstance(value, list) else [value]


def variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
        raise ValueError("is not a variable name. Use letters, digits and _, with no digit first")
    if name.startswith(RESERVED_PREFIXES):
        raise ValueError("starts with a prefix that the pod's own scripts use. Choose another name")
    return name


def _variable_value(value: object) -> str:
    if value is None:
        raise ValueError('has no value. Give it one here or through envs=, or write "" for an empty one')
    return text(as_text(value))


def variables_fit(variables: dict[str, str]) -> dict[str, str]:
    """Return the variables, or raise ValueError if one is too long for Linux to pass to a program."""
    for name, value in variables.items():
        if (size := len(f"{name}={value}".encode())) > MAX_VARIABLE_BYTES:
            raise ValueError(
                f"has {size:,} bytes in {name}, and the limit for a variable is {MAX_VARIABLE_BYTES:,}. "
                "Put the text in a file in the workdir"
            )
    return variables


def label_key(key: str) -> str:
    prefix = rf"(?=.{{1,253}}/){DNS_NAME}(\.{DNS_NAME})*/"
    if not re.fullmatch(f"({prefix})?{LABEL_PART}", key, re.A):
        raise ValueError("is not a Kubernetes label name. Use one such as team or example.com/team")
    return key


def label_value(value: object) -> str:
    label = text(value)
    if label and not re.fullmatch(LABEL_PART, label, re.A):
        raise ValueError(
            f'is "{label}". A label holds up to 63 letters, digits, - _ and ., '
            "with a letter or digit at each end"
        )
    return label


def time_limit(metadata: Mapping[str, str | None]) -> str | None:
    """Return the time limit in seconds that these labels and annotations set, or None if they set none."""
    for key in TIME_LIMIT_KEYS:
        if (limit := metadata.get(key)) is not None:
            if not (re.fullmatch(r"\d{1,10}", limit, re.A) and 0 < int(limit) <= MAX_SECONDS):
                raise ValueError(f'has "{limit}" as {key}. Give a number of seconds above 0')
            return str(int(limit))
    return None


def _image(value: object) -> str:
    # SkyPilot's map gives an image for each region.
    if isinstance(value, dict):
        if len(images := {text(each) for each in value.values()}) != 1:
            raise ValueError("gives an image for each region, and a job runs in one cluster. Name one image")
        value = images.pop()
    image = text(value).strip()
    if VM_IMAGE.fullmatch(image):
        raise ValueError(f'is "{image}", the image of a virtual machine. {IMAGE_REMEDY}')
    # SkyPilot puts "docker:" before an image. In Docker's own image, such as docker:27, that is the image's
    # name and must stay.
    if not re.fullmatch(r"docker:(\d[\w.-]*|latest|dind|cli)", image):
        image = image.removeprefix("docker:")
    if not re.fullmatch(r"[\w\[][\w.:/@\[\]-]*", image, re.A):
        raise ValueError(f'is "{value}". {IMAGE_REMEDY}')
    return image


def _not_blank(value: str) -> str:
    if not value.strip():
        raise ValueError("is empty")
    return value


def object_name(value: object) -> str:
    name = text(value)
    if len(name) > 253 or not re.fullmatch(rf"{DNS_NAME}(\.{DNS_NAME})*", name):
        raise ValueError(f'is "{name}". Give the name of an object: small letters, digits, "-" and "."')
    return name


def _ports(value: object) -> tuple[int, ...]:
    """Return the sorted ports from one or more numbers and ranges, such as 8000-8010."""
    ports: set[int] = set()
    for count, item in enumerate(as_list(value)):
        first, _, last = str(item).partition("-")
        low = number(first, 1, 65535)
        ports.update(range(low, number(last or first, low, 65535) + 1))
        if max(len(ports), count) > MAX_PORTS:
            raise ValueError(f"names more ports than the limit of {MAX_PORTS:,}")
    return tuple(sorted(ports))


def _without_nulls(labels: object) -> object:
    if isinstance(labels, dict):
        return {key: value for key, value in labels.items() if value is not None}
    return labels


def accepts(*types: str) -> WithJsonSchema:
    """Declare the JSON types that editors should accept for a field.

    They differ from the Python type: any scalar is valid as text, and a number may be written as text or as a
    template.
    """
    return WithJsonSchema({"type": list(types)})


Text = Annotated[str, BeforeValidator(text), accepts(*SCALAR)]
NonBlankText = Annotated[Text, AfterValidator(_not_blank)]
Boolean = Annotated[bool, BeforeValidator(boolean), accepts("boolean", "string")]
Name = Annotated[str, BeforeValidator(object_name)]
Image = Annotated[str, BeforeValidator(_image), accepts("string", "object")]
Ports = Annotated[tuple[int, ...], BeforeValidator(_ports), accepts("integer", "string", "array")]
Variables = Annotated[
    dict[Annotated[str, AfterValidator(variable_name)], Annotated[str, BeforeValidator(_variable_value)]],
    AfterValidator(variables_fit),
    WithJsonSchema({"type": "object", "propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}}),
]
Labels = Annotated[
    dict[
        Annotated[str, AfterValidator(label_key)],
        Annotated[str, BeforeValidator(label_value), accepts(*SCALAR, "null")],
    ],
    BeforeValidator(_without_nulls),
]
