import base64
import hashlib

import pytest

from airflow_provider_konduktor._core.pods.result import FRAME, read_result
from airflow_provider_konduktor._core.pods.termination_message import TerminationMessage


def inline(text):
    return TerminationMessage.parse('{"exit":0,"step":"run","how":"ended","first":"","value":' + text + "}")


def test_nan_and_infinities_become_none_with_a_note():
    assert read_result(inline('{"a": NaN, "b": -Infinity, "c": 1e999, "d": 1.5}'), []) == (
        {"a": None, "b": None, "c": None, "d": 1.5},
        {"result.json holds NaN or an infinity, which arrives as None."},
    )


def test_a_whole_number_that_the_triggerer_could_not_send_becomes_text():
    result, notes = read_result(inline(str([2**64 - 1, 2**64, -(2**63), -(2**63) - 1])), [])
    assert result == [2**64 - 1, str(2**64), -(2**63), str(-(2**63) - 1)]
    assert notes == {"result.json holds a whole number of over 64 bits, which arrives as text."}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not valid JSON"),
        ('1,"exit":9', "is not valid JSON"),
        ('{"a": {"__classname__": "x"}}', "has the key __classname__"),
        ("[" * 100 + "]" * 100, "is nested deeper"),
        ('{"a": "\\u0000"}', "holds the character U.0000"),
        ('{"\\ud800": 1}', "holds the character U.D800"),
    ],
)
def test_a_result_that_airflow_could_not_store_is_refused(text, cause):
    assert inline(text).exit == 0
    with pytest.raises(ValueError, match=cause):
        read_result(inline(text), [])


def test_frames_are_found_among_other_lines_and_a_lost_one_is_noticed():
    data = b'{"a": "' + b"x" * 100 + b'"}'
    report = TerminationMessage(0, "run", "ended", sha256=hashlib.sha256(data).hexdigest())
    first, second = (FRAME + part for part in base64.encodebytes(data).decode().split())
    assert read_result(report, ["no line feed" + first, "a daemon's line", second]) == (
        {"a": "x" * 100},
        set(),
    )
    with pytest.raises(ValueError, match="did not arrive whole"):
        read_result(report, [second])


@pytest.mark.parametrize("message", ["", "Traceback", "[1]", '{"exit": 1}', "7"])
def test_another_programs_termination_message_is_ignored(message):
    assert TerminationMessage.parse(message) is None


def framed(data):
    return [FRAME + each for each in ("", *base64.encodebytes(data).decode().split())]


def test_a_whole_copy_is_found_beside_one_that_a_rotation_cut():
    data = b'"' + b"x" * 3000 + b'"'
    report = TerminationMessage(0, "run", "ended", sha256=hashlib.sha256(data).hexdigest())
    assert read_result(report, framed(data)[20:] + framed(data))[0] == "x" * 3000


def test_the_result_is_read_from_the_log_if_the_termination_message_was_cut():
    data = b"1" * 18
    head = f'{{"exit":0,"step":"run","how":"ended","sha256":"{hashlib.sha256(data).hexdigest()}","value":'
    assert read_result(TerminationMessage.parse(head + "1" * 9), framed(data))[0] == int(data)
    assert read_result(TerminationMessage.parse(head + data.decode() + "\n}"), [])[0] == int(data)
