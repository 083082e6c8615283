import hashlib
import uuid
from unittest.mock import Mock

from airflow_provider_konduktor._core.kube import masks
from airflow_provider_konduktor._core.kube.masks import Fingerprint, Mask


def mask_of(*values):
    (mask := Mask()).add(values)
    return mask


def test_each_line_of_a_long_secret_is_hidden_and_other_lines_are_compared_with_none(monkeypatch):
    lines = [uuid.uuid4().hex for _ in range(2000)]
    mask = mask_of("\n".join(lines))
    assert {mask(f"a {line} b") for line in lines} == {"a *** b"}
    monkeypatch.setattr(masks, "_digest", None)
    assert mask("step 1: loss 0.25") == "step 1: loss 0.25"


def test_secrets_that_overlap_or_begin_alike_are_hidden_whole():
    mask = mask_of("abcdefgh", "efghijkl", "x" * 40, "x" * 40 + "tail")
    assert mask("abcdefghijkl, abcdefg") == "***, abcdefg"
    assert mask("x" * 40 + "tail.") == "***."
    assert mask("abcdefghabcdefgh é训😀") == "****** é训😀"


def test_stored_fingerprints_of_lines_that_begin_alike_cost_few_comparisons(monkeypatch):
    urls = [f"https://{hashlib.sha512(b'%d' % n).hexdigest()[: 20 + n % 100]}" for n in range(2000)]
    (mask := Mask()).add_fingerprints(Fingerprint.of(each, masks.STORED_MIDDLE) for each in urls)
    assert {mask(f"a {url}.") for url in urls} == {"a ***."}
    monkeypatch.setattr(masks, "_digest", digest := Mock(wraps=masks._digest))
    line = "GET https://example.org/models/weights.bin " + "." * 200
    assert (mask(line), digest.call_count) == (line, 0)
