"""Replace secret values in text, at a cost that does not grow with the number of secrets.

A secret can appear in several forms, such as quoted or in base64. Each form is reduced to a fingerprint: a
few characters from its middle, its length and its hash. An Aho-Corasick automaton finds all the middles in
one pass over the text, and the hash confirms each match. Fingerprints can thus be stored in place of values.
"""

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
# This is Airflow's own minimum. Masking shorter values would hide ordinary words.
MIN_LENGTH = 5
# One line or field of a value needs a higher minimum, because it may be as ordinary as "[default]".
MIN_PART_LENGTH = 12
# These are the numbers of characters by which a form is found. They come from its middle, because many lines
# begin or end alike. A stored fingerprint keeps few of them, so that it reveals little.
MIDDLE, STORED_MIDDLE = 32, 3


class Fingerprint(NamedTuple):
    """Recognises one form of a secret."""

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
    """Return the forms in which a log is likely to show a whole value: plain, escaped, or in base64."""
    if len(whole := value.strip()) < MIN_LENGTH:
        return set()
    encoded = base64.b64encode(value.encode()).decode().rstrip("=")
    return {whole, json.dumps(whole)[1:-1], quote(whole, safe=""), whole.replace("'", "'\\''"), encoded}


def forms_of(value: str) -> set[str]:
    """Return a value's whole forms, and each long line or secret field of it."""
    pieces = re.split(r"[\r\n]|\\n", value)
    pieces += re.findall(r"""(?i)(?:secret|token|password|key)\w*["']?\s*[=:]\s*["']?([^\s"',]+)""", value)
    return whole_forms(value) | {piece for piece in map(str.strip, pieces) if len(piece) >= MIN_PART_LENGTH}


class Mask:
    """Hides secrets in text. `pod_uids` are the pods for which the values have been read."""

    def __init__(self) -> None:
        self.pod_uids: set[str] = set()
        self._digests: set[str] = set()
        # This maps each middle to its own length and the lengths of the forms that contain it.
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
        # The FRAME marker is never masked. Without it, the result's frames would be shown as log lines.
        return FRAME.join(self._replace(part, MIN_LENGTH) for part in text.split(FRAME))

    def mask_json(self, value: Any) -> Any:
        """Return a JSON value with the secrets in its strings and keys masked."""
        if not self._digests:
            return value
        if isinstance(value, dict):
            return {self._mask_key(key): self.mask_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_json(item) for item in value]
        return self(value) if isinstance(value, str) else value

    def _mask_key(self, key: str) -> str:
        # A short secret, such as "train", must not rename an XCom whose key merely contains it.
        return MASK if _digest(key) in self._digests else self._replace(key, MIN_PART_LENGTH)

    def _replace(self, text: str, min_length: int) -> str:
        kept, position = [], 0
        for start, end in sorted(self._find(text, min_length)):
            if start >= position:
                kept.append(text[position:start])
            position = max(position, end)
        return MASK.join([*kept, text[position:]])

    def _find(self, text: str, min_length: int) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each secret in the text."""
        for last, (width, lengths) in self._middles.iter(text):
            for length in lengths:
                start = last + 1 - width - (length - width) // 2
                end = start + length
                if length >= min_length and start >= 0 and _digest(text[start:end]) in self._digests:
                    yield start, end
