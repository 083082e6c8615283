"""Whether a node's label names the GPU that a task asks for, however each spells it."""

import functools
import re
from dataclasses import dataclass

MAKERS = {"NVIDIA", "TESLA", "GEFORCE", "AMD", "INSTINCT"}
# Another product, or a part of one, so both sides must have the word or neither.
VARIANTS = {"MIG", "SHARED", "TI", "SUPER", "ADA"}
# A task that leaves these out takes any.
DETAIL = re.compile(r"\d+GB|SXM|PCIE|NVL|MEGA|HBM\dE?|OAM")
CHOICES = (r"\d+GB", "SXM|PCIE|NVL")
SPELLINGS = ((r"(\d+)G", r"\1GB"), (r"SXM\d|NVLINK", "SXM"), (r"(MI3\d\d)X", r"\1"))
# These come in two sizes, and a label that gives none means the smaller.
SMALLER = {"A100": "40GB", "V100": "16GB"}


@dataclass(frozen=True)
class _Name:
    model: tuple[str, ...]
    variants: frozenset[str]
    details: frozenset[str]


def is_named(wanted: str, label: str) -> bool:
    """Only whole words count, so L4 is not L40S, nor A10 A100, nor H200 GH200."""
    asked, offered = _parsed(wanted), _parsed(label)
    return (
        _is_model(asked, offered)
        and asked.variants == offered.variants
        and all(_has(offered, detail) for detail in asked.details)
    )


def rules_out(wanted: str, label: str) -> bool:
    """Whether the label has that model, and says outright that it is a slice, or another size or form."""
    asked, offered = _parsed(wanted), _parsed(label)
    kinds = (
        [{d for d in each.details if re.fullmatch(kind, d)} for each in (asked, offered)] for kind in CHOICES
    )
    differs = any(ours and theirs and not ours & theirs for ours, theirs in kinds)
    return _is_model(asked, offered) and (differs or not offered.variants <= asked.variants)


def may_be(wanted: str, label: str) -> bool:
    return _is_model(_parsed(wanted), _parsed(label)) and not rules_out(wanted, label)


def _is_model(asked: _Name, offered: _Name) -> bool:
    words = offered.model
    runs = ("".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
    return "".join(asked.model) in runs


def _has(offered: _Name, detail: str) -> bool:
    if detail in offered.details:
        return True
    if detail == "SXM":
        return not offered.details & {"PCIE", "NVL"}
    if detail.endswith("GB") and not any(each.endswith("GB") for each in offered.details):
        return all(SMALLER.get(word, detail) == detail for word in offered.model)
    return False


@functools.lru_cache(4096)
def _parsed(text: str) -> _Name:
    words = re.findall(r"[A-Z0-9]+", re.sub(r"(?<=\d)(TI|ADA|SUPER)\b", r"-\1", text.upper()))
    for old, new in SPELLINGS:
        words = [re.sub(rf"^(?:{old})$", new, word) for word in words]
    details = frozenset(filter(DETAIL.fullmatch, words))
    model = tuple(word for word in words if word not in MAKERS | VARIANTS | details)
    return _Name(model, frozenset(VARIANTS.intersection(words)), details)
