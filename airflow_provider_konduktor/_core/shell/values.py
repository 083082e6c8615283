"""Put the values of templates into a script so that the shell takes each as data."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_provider_konduktor._core.shell.contexts import Outline, Place
from airflow_provider_konduktor._core.shell.parser import parse
from airflow_provider_konduktor._core.shell.tree import Script

# It holds nothing that a shell gives a meaning to, except the spaces between words.
PLAIN = re.compile(r"[\w@%+=:,./ -]*")
ARGUMENT = re.compile(r"[1-9@*]")
# How many times a value is followed from one variable to another.
MAX_ASSIGNMENTS = 4


@dataclass(frozen=True)
class Value:
    """Text that a template gave. With `is_code`, the script's author wants the shell to run it."""

    text: str
    is_code: bool = False


Piece = str | Value


def as_data(pieces: Sequence[Piece], variables: Iterable[str] = ()) -> list[Piece]:
    """Return the pieces of a script with each value quoted for its place. Raises CannotBeData.

    Args:
        pieces: The script.
        variables: The names of the variables in its environment that hold shell syntax from a template.
    """
    # The parser gets a harmless word in place of each value, after a NUL that no other word can match.
    texts, marks, length = [], {}, 0
    for index, piece in enumerate(pieces):
        text = _text_of(piece)
        if isinstance(piece, Value) and text and not piece.is_code:
            marks[index] = length
            text = "\0" + (text.replace(" ", "_") if PLAIN.fullmatch(text) else "_")
        texts.append(text)
        length += len(text)
    holders = set(variables)
    if not (marks or holders):
        return list(pieces)
    script, quoted = parse("".join(texts), marks.values()), list(pieces)
    places = _places(script, marks)
    for index, place in places.items():
        if PLAIN.fullmatch(value := _text_of(pieces[index])):
            quoted[index] = Value(place.plain(value), is_code=True)
        elif marks[index] >= script.parsed_until:
            raise place.refusal(f"and the script cannot be parsed {script.problem}")
        else:
            quoted[index] = Value(place.quoted(value), is_code=True)
            holders.update(place.variables())
    _check_variables(script.text, holders)
    _check_here_documents(quoted, places)
    return quoted


def _places(script: Script, marks: dict[int, int]) -> dict[int, Place]:
    outline = Outline(script)
    return {key: Place(outline, mark) for key, mark in marks.items()}


def _text_of(piece: Piece) -> str:
    return piece if isinstance(piece, str) else piece.text


def _check_variables(text: str, names: set[str]) -> None:
    """Refuse a script that assigns a value with shell syntax to a variable, and then evaluates that."""
    checked = set[str]()
    for _ in range(MAX_ASSIGNMENTS):
        if not (names := names - checked):
            return
        checked |= names
        uses = {
            found.start(): found
            for found in re.finditer(r"(\$\{?)?(\w+|(?<=[${])[@*])", text)
            if found[2] in names or (found[1] and ARGUMENT.fullmatch(found[2]) and "@" in names)
        }
        names = set()
        for mark, place in _places(parse(text, uses), dict(zip(uses, uses, strict=True))).items():
            dollar, name = uses[mark].groups()
            if place.is_a_number(name):
                raise place.refusal(f"where arithmetic uses it through {name}")
            if dollar and not place.is_literal:
                if program := place.evaluator():
                    raise place.refusal(f"where {program} would parse it through ${name}")
                names.update(place.variables())


def _check_here_documents(pieces: list[Piece], places: dict[int, Place]) -> None:
    """Refuse a value that would end the here-document that it is in."""
    text, start = "".join(map(_text_of, pieces)), 0
    for index, piece in enumerate(pieces):
        end = start + len(_text_of(piece))
        if index in places and (document := places[index].here_document):
            # Only so much of the line around the value can be part of a delimiter.
            reach = len(document.delimiter) + 64
            before = text[max(start - reach, 0) : start].rpartition("\n")[2]
            lines = before + text[start:end] + text[end : end + reach].partition("\n")[0]
            # In a substitution, bash also ends the document at a line that goes on with a parenthesis.
            ending = rf"^\t*{re.escape(document.delimiter)}(?:$|.*\))"
            if re.search(ending, lines, re.M) or (
                document.strips_tabs and re.search("^\t", text[start:end], re.M)
            ):
                raise places[index].refusal("where it would end or change the here-document")
        start = end
