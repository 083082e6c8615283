import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from airflow_provider_konduktor._core.kube.errors import ApiError
from airflow_provider_konduktor._core.kube.pod_logs import (
    BATCH_BYTES,
    MAX_LINE_BYTES,
    Cursor,
    LineSplitter,
    LogSource,
    Resumer,
    read_log,
)


def line(second, nanos, text):
    return f"2026-01-01T00:00:{second:02}.{nanos:09}Z {text}".encode()


# Two timestamps are equal and one is out of order, as can happen with lines of stdout and stderr.
LOG = [line(1, 5, "a"), line(2, 1, "b"), line(2, 1, "b"), line(2, 9, "c"), line(2, 3, "d"), line(3, 0, "e")]


@pytest.mark.parametrize("cut", range(1, len(LOG) + 1))
def test_each_line_comes_once_wherever_the_stream_is_cut(cut):
    first = Resumer(Cursor())
    seen = first.new_lines(LOG[:cut])
    since = first.cursor.stamp[:19].encode()
    seen += Resumer(first.cursor).new_lines([each for each in LOG if each[:19] >= since])
    assert seen == list("abbcde")


def test_lines_after_a_rotation_are_not_taken_for_repeats():
    first = Resumer(Cursor())
    first.new_lines(LOG[:3])
    assert Resumer(first.cursor).new_lines([line(2, 9, "c")]) == ["c"]


@pytest.mark.parametrize("later", [[], ["z"]], ids=["and no more", "and later lines"])
def test_a_new_file_that_begins_before_the_old_one_ended_comes_whole_and_once(later):
    first = Resumer(Cursor())
    first.new_lines(LOG[:4])
    new_file = [line(2, 4, "x"), line(2, 6, "y"), *(line(2, 11, text) for text in later)]
    second = Resumer(first.cursor)
    seen = [text for each in new_file for text in second.new_lines([each])] + second.flush()
    assert (seen, second.saw_cursor_line) == (["x", "y", *later], False)
    third = Resumer(second.cursor)
    assert (third.new_lines(new_file) + third.flush(), third.saw_cursor_line) == ([], True)


def test_the_end_of_a_line_that_a_rotation_split_makes_no_other_line_repeat():
    first = Resumer(Cursor())
    first.new_lines([line(1, 0, "head tail"), line(2, 5, "b")])
    new_file = [line(2, 1, "tail"), line(2, 5, "b"), line(2, 3, "c")]
    assert Resumer(first.cursor).new_lines(new_file) == ["c"]


def test_bad_utf8_and_a_nul_do_no_harm():
    assert Resumer(Cursor()).new_lines([line(1, 0, "") + b"\xc6 \0"]) == ["\ufffd \ufffd"]


def test_a_line_with_no_timestamp_is_dropped_and_is_a_kubelet_error_only_if_it_comes_last():
    resumer = Resumer(Cursor())
    assert resumer.new_lines([b"the end of a long line from before sinceTime", line(1, 0, "a")]) == ["a"]
    assert resumer.kubelet_error is None
    assert resumer.new_lines([b"failed to create fsnotify watcher"]) == []
    assert resumer.kubelet_error == "failed to create fsnotify watcher"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_lines_are_the_same_however_the_chunks_fall(size):
    data = "T é\r\nT 10%\r50%\r100%\r\nT \nT last".encode()
    splitter = LineSplitter()
    lines = [each for at in range(0, len(data), size) for each in splitter.feed(data[at : at + size])]
    assert [each.decode() for each in lines + splitter.flush()] == ["T é", "T 100%", "T ", "T last"]


def test_a_huge_line_is_cut_and_marked_and_the_next_is_whole():
    splitter = LineSplitter()
    assert [splitter.feed(b"x" * MAX_LINE_BYTES) for _ in range(3)] == [[]] * 3
    huge, following = splitter.feed(b"\nnext\n")
    assert (huge, following) == (
        b"x" * MAX_LINE_BYTES + b" [the rest of this line was cut at 1 MiB]",
        b"next",
    )


def read(lines, cursor=Cursor(), follow=False):  # noqa: B008
    """Read a log that comes in one chunk, and return each batch with the count of loop iterations so far."""

    async def stream(*_):
        yield b"\n".join(lines) + b"\n"

    async def scenario():
        def turn():
            turns.append(asyncio.get_running_loop().call_soon(turn))

        turns, client = [], Mock(path=AsyncMock(return_value=""), stream=stream)
        turn()
        batches = read_log(client, LogSource("space", "pod", "main"), cursor, follow=follow)
        return [(batch, len(turns)) async for batch in batches]

    return asyncio.run(scenario())


def test_a_large_log_comes_in_bounded_batches_and_yields_to_the_event_loop_after_each():
    texts = [str(number) * (number % 40) for number in range(10_000)]
    batches, turns = zip(*read([line(1, at, text) for at, text in enumerate(texts)]), strict=True)
    assert [text for batch in batches for text in batch.lines] == texts
    assert max(len("".join(batch.lines)) for batch in batches) < BATCH_BYTES
    assert 10 < len(set(turns)) == len(batches) < 30


def test_a_batch_holds_few_group_markers():
    batches = read([line(1, at, "::group::step") for at in range(1000)])
    assert sum(len(batch.lines) for batch, _ in batches) == 1000
    assert max(len(batch.lines) for batch, _ in batches) <= 25


def test_only_a_read_without_follow_proves_that_the_cursors_own_line_is_missing():
    log, cursor = [line(2, 1, "a")], Cursor(line(2, 9, "").decode().strip(), 2)
    assert [batch.lines for batch, _ in read(log, cursor) if batch.log_starts_at] == [["a"]]
    with pytest.raises(ApiError, match="ended early"):
        read(log, cursor, follow=True)
