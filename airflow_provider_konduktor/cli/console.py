"""Print a command's result to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from tabulate import tabulate


class Console:
    """The output of one command, which also serves as the logger of its hook."""

    def __init__(self, out: TextIO, as_json: bool) -> None:
        self.as_json = as_json
        self._out = out

    def info(self, text: str, *arguments: object) -> None:
        sys.stderr.write(f"{text % arguments if arguments else text}\n")

    def info_lines(self, lines: Iterable[str]) -> None:
        self.info("\n".join(lines))

    def warning(self, text: str, *arguments: object) -> None:
        self.info(f"Warning: {text}", *arguments)

    def error(self, text: str, *arguments: object) -> None:
        self.info(f"Error: {text}", *arguments)

    def lines(self, lines: Iterable[str]) -> None:
        self._out.writelines(f"{line}\n" for line in lines)
        self._out.flush()

    def print_result(self, data: Any, text: str = "") -> None:
        """Print `data` if the output format is JSON, and otherwise any `text`."""
        if self.as_json:
            self.lines([json.dumps(data, indent=2)])
        else:
            self.lines([text] if text else [])


def table(headings: str, rows: Iterable[Sequence[object]]) -> str:
    cells = [["-" if cell in (None, "") else str(cell) for cell in row] for row in rows]
    return str(tabulate(cells, headings.split(), tablefmt="plain", disable_numparse=True))
