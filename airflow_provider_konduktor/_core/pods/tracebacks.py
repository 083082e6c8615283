"""Find the Python exception that ended a trainer, in the last lines of its log.

A launcher such as torchrun prints a traceback of its own after its workers', and each worker that loses a
peer prints one too. None of those is the cause.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

# PyTorch puts "[rank3]: " before each line of a traceback, and torchrun --tee puts "[default3]:" before that.
START = re.compile(
    r"((?:\[\w{1,30}\d\]:){0,2})[ +]*(?:Exception Group )?Traceback \(most recent call last\):$"
)
# Python prints no traceback for a script that it cannot compile.
SYNTAX_ERROR = re.compile(r"(Syntax|Indentation|Tab)Error: ")
EXCEPTION = re.compile(r"(?:[\w.<>]+\.)?[A-Z]\w*(: .*)?$|[\w.]+\.\w+: .*")
ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\):.*?rank +: (\d+).*?exitcode +: (-?\d+)", re.S)
FROM_LAUNCHER = re.compile(r"torch\.distributed\.elastic\.\S*(ChildFailedError|SignalException)")
LAUNCHER_FRAME = re.compile(r"accelerate/commands/launch\.py")
FROM_PEER = re.compile(
    r"Connection (closed|reset) by peer|Dist(Network|Store)Error|ncclRemoteError|remote process exited"
    r"|gloo/transport|NCCL communicator was aborted|Failed to recv, got 0 bytes|SIGTERMException"
)
# A traceback with more output after it was probably handled, and is not why the trainer ended.
MAX_LINES_AFTER = 50
MAX_LENGTH = 500


@dataclass(frozen=True)
class Traceback:
    """One traceback in a log.

    Attributes:
        exception: Its last line, such as "ValueError: bad shard".
        prefix: What comes before each of its lines, such as "[rank3]:", or "".
        start, end: The indexes of its first line, and of the line after its last.
    """

    exception: str
    prefix: str
    start: int
    end: int
    is_launchers: bool = False

    @property
    def blames_peer(self) -> bool:
        """Return whether the exception says only that a peer has gone, or that SIGTERM came."""
        return bool(FROM_PEER.search(self.exception))


def find_cause(lines: list[str]) -> Traceback | None:
    """Return the traceback of the process that failed first, or None if no exception ended the trainer."""
    found = list(_tracebacks(lines))
    end = next((each.start for each in reversed(found) if each.is_launchers), len(lines))
    recent: list[Traceback] = []
    for each in reversed([each for each in found if each.end <= end and not each.is_launchers]):
        if end - each.end > MAX_LINES_AFTER:
            break
        recent.insert(0, each)
        end = each.start
    # Of one process's chained exceptions, the last is the one that ended it.
    last_of_process = {each.prefix: each for each in recent if not each.blames_peer}
    root = ROOT_CAUSE.search("\n".join(lines[-MAX_LINES_AFTER:]))
    for each in last_of_process.values():
        if root and each.prefix.endswith(f"[rank{root[1]}]:"):
            return each
    if root and int(root[2]) < 0 and not last_of_process:  # A signal killed the process that failed first.
        return None
    ranked = [each for each in last_of_process.values() if each.prefix]
    return next(iter(ranked or last_of_process.values() or recent), None)


def _tracebacks(lines: list[str]) -> Iterator[Traceback]:
    """Yield the tracebacks in the order in which they end. Those of several processes may be interleaved."""
    started_at: dict[str, int] = {}
    for index, line in enumerate(lines):
        if start := START.search(line):
            started_at.setdefault(start[1] or "", index)
            continue
        prefix = max((each for each in started_at if line.startswith(each)), key=len, default="")
        text = line.removeprefix(f"{prefix} " if "[rank" in prefix else prefix).removeprefix("  | ").rstrip()
        if (prefix in started_at and EXCEPTION.match(text.removesuffix(":"))) or SYNTAX_ERROR.match(text):
            first = started_at.pop(prefix, max(index - 3, 0))
            is_launchers = FROM_LAUNCHER.match(text) or any(map(LAUNCHER_FRAME.search, lines[first:index]))
            yield Traceback(text[:MAX_LENGTH], prefix, first, index + 1, bool(is_launchers))
