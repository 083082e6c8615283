"""Read rank 0's result.json from its termination message, or from the end of its log.

A termination message holds only a few kilobytes. The pod therefore prints a larger result to its log as
frames, which are lines of base64 behind the FRAME marker, and puts the checksum in the termination message.
"""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import FRAME
from airflow_provider_konduktor._core.pods.termination_message import TerminationMessage
from airflow_provider_konduktor._core.spec.tree import MAX_DEPTH

MAX_RESULT_BYTES = 48 * 1024
# A full result is about 860 frames, and may be printed twice. The rest allows for other processes' lines.
FRAME_SEARCH_LINES = 5000
# Airflow's serializer rejects these keys, or treats a dict that has them as an object to deserialize.
RESERVED_KEYS = ("__classname__", "__id__", "__type", "__var")
# manifests/scripts/function.py writes this in place of a value that JSON cannot hold.
UNSENDABLE = b"::konduktor-unsendable::"


class FramesLost(ValueError):
    """The result was sent through rank 0's log, which no longer has a whole copy."""


def without_frames(lines: list[str]) -> list[str]:
    """Return the lines without the result's frames.

    The first frame may share its line with output that did not end in a line feed. That output is kept.
    """
    return [line.partition(FRAME)[0] for line in lines if not line.startswith(FRAME)]


def frames_in(lines: Iterable[str]) -> list[str]:
    return [line for line in lines if FRAME in line]


def needs_frames(report: TerminationMessage) -> bool:
    """Return whether the result is in the log, and not also whole in the termination message."""
    return bool(report.sha256) and not _inline(report)


def _inline(report: TerminationMessage) -> bytes | None:
    """Return the termination message's copy, unless its checksum shows that Kubernetes has cut it."""
    data = (report.value or "").encode(errors="replace")
    # The pod's script ends the last line with a line feed, whether or not the file did.
    copies = (data, data[:-1])
    return next((copy for copy in copies if hashlib.sha256(copy).hexdigest() == report.sha256), None)


def read_result(report: TerminationMessage, log_tail: list[str]) -> tuple[Any, set[str]]:
    """Return the result, and a note for each kind of value that had to be converted.

    Raises ValueError with a message that continues a sentence whose subject is result.json.
    """
    match report.error:
        case "ResultTooLarge":
            raise too_large(report.size or 0)
        case "ResultNeedsTools":
            remedy = "the image needs base64 and sha256sum to send it"
            raise ValueError(f"is too long for a termination message, so {remedy}")
        case str():
            raise ValueError("is not a file that the job's user can read")
    if report.sha256:
        return parse_result(_inline(report) or _from_frames(log_tail, report.sha256))
    return (None, set()) if report.value is None else parse_result(report.value.encode())


def too_large(size: int) -> ValueError:
    return ValueError(f"has {size:,} bytes, and the limit is {MAX_RESULT_BYTES:,}")


def _from_frames(lines: list[str], sha256: str) -> bytes:
    """Return the first copy in the log that matches the checksum. An empty frame separates two copies."""
    for _, frames in groupby((line.partition(FRAME)[2] for line in frames_in(lines)), bool):
        with suppress(ValueError):
            data = base64.b64decode("".join(frames))
            if hashlib.sha256(data).hexdigest() == sha256:
                return data
    raise FramesLost("did not arrive whole: the end of rank 0's log is gone or damaged")


def parse_result(data: bytes) -> tuple[Any, set[str]]:
    """Parse the result, converting the numbers that Airflow cannot store.

    A loss that diverged to NaN, or a very long seed, is no reason to lose the rest of the result.
    """
    notes = set()
    if data.startswith(UNSENDABLE):
        cause = data.removeprefix(UNSENDABLE).decode(errors="replace").strip()
        raise ValueError(f"cannot hold the function's value, which must suit JSON: {cause}")

    # Airflow's database cannot hold NaN or an infinity.
    def finite(text: str) -> float | None:
        if math.isfinite(number := float(text)):
            return number
        notes.add("result.json holds NaN or an infinity, which arrives as None.")
        return None

    # A larger integer in a trigger's event would crash the whole triggerer.
    def within_64_bits(text: str) -> int | str:
        if len(text) <= 20 and -(2**63) <= int(text) < 2**64:
            return int(text)
        notes.add("result.json holds a whole number of over 64 bits, which arrives as text.")
        return text

    try:
        result = json.loads(data, parse_constant=finite, parse_float=finite, parse_int=within_64_bits)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    _check_storable(result)
    return result, notes


def _check_storable(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, str) and (match := re.search("[\0\ud800-\udfff]", value)):
        raise ValueError(f"holds the character U+{ord(match[0]):04X}, which a database cannot")
    if isinstance(value, dict):
        if reserved := [key for key in RESERVED_KEYS if key in value]:
            raise ValueError(f"has the key {reserved[0]}, which Airflow reserves")
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            _check_storable(item, depth + 1)
