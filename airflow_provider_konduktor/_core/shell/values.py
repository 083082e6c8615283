"""This module quotes the template values in a script, so that the shell treats each as data.

The script is parsed with a harmless word in place of each value, and each value is then quoted for its
position. Variables that receive such a value are followed too, in case the script evaluates them later.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_provider_konduktor._core.shell.contexts import Position, ScriptInfo
from airflow_provider_konduktor._core.shell.parser import parse
from airflow_provider_konduktor._core.shell.tree import Script

# Plain text has no character that is special to a shell, except the spaces between words.
PLAIN = re.compile(r"[\w@%+=:,./ -]*")
POSITIONAL = re.compile(r"[1-9@*]")
# How many times a value is followed from one variable to another.
MAX_ASSIGNMENTS = 4


@dataclass(frozen=True)
class Value:
    """Text that a template produced, which is left unquoted if `is_code` is true."""

    text: str
    is_code: bool = False


Piece = str | Value


def quote_values(pieces: Sequence[Piece], variables: Iterable[str] = ()) -> list[Piece]:
    """Return the pieces of a script with each value quoted for its position.

    Args:
        pieces: The script, as the author's text and the values in it.
        variables: The names of the variables in its environment that hold shell syntax from a template.

    Raises:
        UnquotableValue: A value, or a variable that holds one, is at a position where no quoting is safe.
    """
    # The parser gets a harmless word in place of each value, after a NUL that no other word can match.
    texts = []
    marks = {}
    length = 0
    for index, piece in enumerate(pieces):
        text = _text_of(piece)
        if isinstance(piece, Value) and text and not piece.is_code:
            marks[index] = length
            text = "\0" + (text.replace(" ", "_") if PLAIN.fullmatch(text) else "_")
        texts.append(text)
        length += len(text)
    tainted = set(variables)
    if not (marks or tainted):
        return list(pieces)
    script = parse("".join(texts), marks.values())
    quoted = list(pieces)
    positions = _positions(script, marks)
    for index, position in positions.items():
        if PLAIN.fullmatch(value := _text_of(pieces[index])):
            quoted[index] = Value(position.quote_plain(value), is_code=True)
        elif marks[index] >= script.parsed_until:
            raise position.error(f"and the script cannot be parsed {script.problem}")
        else:
            quoted[index] = Value(position.quote(value), is_code=True)
            tainted.update(position.assigned_variables())
    _check_variables(script.text, tainted)
    _check_here_documents(quoted, positions)
    return quoted


def _positions(script: Script, marks: dict[int, int]) -> dict[int, Position]:
    info = ScriptInfo(script)
    return {key: Position(info, mark) for key, mark in marks.items()}


def _text_of(piece: Piece) -> str:
    return piece if isinstance(piece, str) else piece.text


def _check_variables(text: str, names: set[str]) -> None:
    """Refuse a script that assigns a value with shell syntax to a variable, and then evaluates that."""
    checked = set[str]()
    for _ in range(MAX_ASSIGNMENTS):
        if not (names := names - checked):
            return
        checked |= names
        uses = {}
        for found in re.finditer(r"(\$\{?)?(\w+|(?<=[${])[@*])", text):
            dollar, name = found.groups()
            if name in names or (dollar and POSITIONAL.fullmatch(name) and "@" in names):
                uses[found.start()] = (dollar, name)
        names = set()
        for mark, position in _positions(parse(text, uses), {mark: mark for mark in uses}).items():
            dollar, name = uses[mark]
            if position.is_arithmetic(name):
                raise position.error(f"where arithmetic uses it through {name}")
            if dollar and not position.is_literal:
                if program := position.evaluator():
                    raise position.error(f"where {program} would parse it through ${name}")
                names.update(position.assigned_variables())


def _check_here_documents(pieces: list[Piece], positions: dict[int, Position]) -> None:
    """Refuse a value that would end the here-document that it is in."""
    text = "".join(map(_text_of, pieces))
    start = 0
    for index, piece in enumerate(pieces):
        end = start + len(_text_of(piece))
        if index in positions and (document := positions[index].here_document):
            # Only this much of the line on either side of the value can be part of a delimiter.
            reach = len(document.delimiter) + 64
            before = text[max(start - reach, 0) : start].rpartition("\n")[2]
            lines = before + text[start:end] + text[end : end + reach].partition("\n")[0]
            # In a substitution, bash also ends the document at a line that goes on with a parenthesis.
            terminator = rf"^\t*{re.escape(document.delimiter)}(?:$|.*\))"
            loses_tabs = document.strips_tabs and re.search("^\t", text[start:end], re.M)
            if loses_tabs or re.search(terminator, lines, re.M):
                raise positions[index].error("where it would end or change the here-document")
        start = end
