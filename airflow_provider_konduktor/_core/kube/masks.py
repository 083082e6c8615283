"""Replace the values of secrets in text, at a cost that does not grow with their number."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

import ahocorasick

from airflow_provider_konduktor._core.manifests.conventions import FRAME

MASK = "***"
# As Airflow has it. Anything shorter would hide ordinary words.
SHORTEST = 5
# Of a value that has several, and so may have such lines as "[default]".
SHORTEST_LINE = 12
# How many characters find a form in a text. They are from its middle, since many lines begin or end alike.
# A fingerprint that is stored keeps few.
MIDDLE, STORED_MIDDLE = 32, 3


class Fingerprint(NamedTuple):
    """What it takes to recognise one form of a secret."""

    middle: str
    length: int
    digest: str

    @classmethod
    def of(cls, form: str, width: int = MIDDLE) -> "Fingerprint":
        start = max(len(form) - width, 0) // 2
        return cls(form[start : start + width], len(form), _digest(form))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def whole_forms(value: str) -> set[str]:
    """Return a value as a log is likely to have all of it: as it is, quoted, or in base64."""
    if len(whole := value.strip()) < SHORTEST:
        return set()
    encoded = base64.b64encode(value.encode()).decode().rstrip("=")
    return {whole, json.dumps(whole)[1:-1], quote(whole, safe=""), whole.replace("'", "'\\''"), encoded}


def forms_of(value: str) -> set[str]:
    """Return a value's whole forms, and each long line or secret field of it."""
    pieces = re.split(r"[\r\n]|\\n", value)
    pieces += re.findall(r"""(?i)(?:secret|token|password|key)\w*["']?\s*[=:]\s*["']?([^\s"',]+)""", value)
    return whole_forms(value) | {each.strip() for each in pieces if len(each.strip()) >= SHORTEST_LINE}


class Mask:
    """Hides secrets in text. `pod_uids` are the pods for which the values have been read."""

    def __init__(self) -> None:
        self.pod_uids: set[str] = set()
        self._digests: set[str] = set()
        # From each middle to the lengths of the forms that have it. It reads a text once, however many.
        self._middles = ahocorasick.Automaton()

    def add(self, values: Iterable[str]) -> None:
        self.add_fingerprints(Fingerprint.of(form) for value in values for form in forms_of(value))

    def add_fingerprints(self, fingerprints: Iterable[Fingerprint]) -> None:
        for middle, length, digest in fingerprints:
            _, lengths = self._middles.get(middle, (0, frozenset()))
            self._middles.add_word(middle, (len(middle), lengths | {length}))
            self._digests.add(digest)
        self._middles.make_automaton()

    def __call__(self, text: str) -> str:
        if not self._digests:
            return text
        # A frame that lost its mark would be shown.
        return FRAME.join(self._without(part, SHORTEST) for part in text.split(FRAME))

    def within(self, value: Any) -> Any:
        """For data that came from JSON. A Secret's short word, such as "train", must not rename an XCom."""
        if not self._digests:
            return value
        if isinstance(value, dict):
            return {
                MASK if _digest(key) in self._digests else self._without(key, SHORTEST_LINE): self.within(
                    each
                )
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self.within(each) for each in value]
        return self(value) if isinstance(value, str) else value

    def _without(self, text: str, shortest: int) -> str:
        kept, at = [], 0
        for start, end in sorted(self._find(text, shortest)):
            if start >= at:
                kept.append(text[at:start])
            at = max(at, end)
        return MASK.join([*kept, text[at:]])

    def _find(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        for last, (width, lengths) in self._middles.iter(text):
            for length in lengths:
                start = last + 1 - width - (length - width) // 2
                if (
                    length >= shortest
                    and start >= 0
                    and _digest(text[start : start + length]) in self._digests
                ):
                    yield start, start + length
