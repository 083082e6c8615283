"""Tests which exception is taken as the cause of a failure."""

import pytest

from airflow_provider_konduktor._core.pods.tracebacks import find_cause

RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4711"


def traceback(exception, rank=None):
    lines = [
        "Traceback (most recent call last):",
        '  File "train.py", line 3, in <module>',
        "    step()",
        exception,
    ]
    return [line if rank is None else f"[rank{rank}]: {line}" for line in lines]


def torchrun(rank=0, code=1):
    return [
        *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
        "=" * 60,
        "train.py FAILED",
        "Root Cause (first observed failure):",
        "[0]:",
        f"  rank      : {rank} (local_rank: {rank})",
        f"  exitcode  : {code} (pid: 37)",
        "=" * 60,
    ]


def interleaved(*logs):
    return [line for lines in zip(*logs, strict=True) for line in lines]


CHAINED = ["", "During handling of the above exception, another exception occurred:", ""]
CASES = {
    "plain": (traceback("ValueError: bad shard"), "ValueError: bad shard"),
    "with no message": (traceback("AssertionError"), "AssertionError"),
    "from a module": (traceback("torch.OutOfMemoryError: CUDA"), "torch.OutOfMemoryError: CUDA"),
    "with a message of several lines": (
        [*traceback("RuntimeError: size"), "Hint: fix it"],
        "RuntimeError: size",
    ),
    "chained": ([*traceback("KeyError: 1"), *CHAINED, *traceback("OSError: gone")], "OSError: gone"),
    "after a progress bar": (["step 4/9" + traceback("E: e")[0], *traceback("E: e")[1:]], "E: e"),
    "a syntax error": (
        ['  File "t.py", line 1', "    (", "SyntaxError: never closed"],
        "SyntaxError: never closed",
    ),
    "under torchrun": ([*traceback("ValueError: own"), *torchrun()], "ValueError: own"),
    "after a peer's reset": ([*traceback(RESET, 0), *traceback("E: own", 1), *torchrun(0)], "E: own"),
    "interleaved": ([*interleaved(traceback("E: a", 2), traceback("E: b", 3)), *torchrun(3)], "E: b"),
    "before many peers' resets": (
        [
            *traceback("E: own", 7),
            *(line for n in range(70) for line in traceback(RESET, n + 8)),
            *torchrun(8),
        ],
        "E: own",
    ),
    "with --tee": ([*(f"[default1]:{line}" for line in traceback("E: own")), *torchrun()], "E: own"),
    "with --tee and a rank": (
        [*(f"[default1]:{line}" for line in traceback("E: own", 1)), *torchrun()],
        "E: own",
    ),
    "only a reset": ([*traceback(RESET, 0), *torchrun()], RESET),
    "a worker that a signal killed": ([*traceback(RESET, 0), *torchrun(1, -9)], None),
    "handled long before": ([*traceback("OSError: retrying"), *["step"] * 51], None),
    "only torchrun's": (torchrun(), None),
    "none": (["Error: no such file"], None),
}


@pytest.mark.parametrize(("lines", "expected"), CASES.values(), ids=CASES)
def test_the_cause(lines, expected):
    cause = find_cause(lines)
    assert (cause and cause.exception) == expected
