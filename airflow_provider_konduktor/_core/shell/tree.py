"""These classes are the syntax tree of a shell script, where `start` and `end` are offsets in its text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain


class Construct(Enum):
    """A syntactic construct that can enclose an offset in a script."""

    COMMENT = auto()
    SINGLE_QUOTES = auto()
    DOUBLE_QUOTES = auto()
    HERE_DOCUMENT = auto()
    ARITHMETIC = auto()
    # This covers ${...}, $'...', backticks and glob groups, whose quoting rules differ between shells.
    OTHER_EXPANSION = auto()
    PROCESS_SUBSTITUTION = auto()
    WORD = auto()
    COMMAND = auto()


class Kind(Enum):
    """The type of a command."""

    SIMPLE = auto()
    # This covers { }, ( ), if and case, whose status is that of the last command that ran.
    GROUP = auto()
    LOOP = auto()
    # This covers [[ ]] and (( )).
    TEST = auto()
    FUNCTION = auto()


@dataclass(eq=False, slots=True)
class Word:
    """A shell word, with the commands of each $(...) in it."""

    start: int
    end: int = 0
    text: str = ""
    substitutions: list[Block] = field(default_factory=list)

    @property
    def unquoted(self) -> str:
        return self.text.translate(_WITHOUT_QUOTES)


@dataclass(eq=False, slots=True)
class HereDocument:
    """A here-document, which `expands` if its delimiter is unquoted and `strips_tabs` after <<-."""

    command: Command
    delimiter: str
    expands: bool
    strips_tabs: bool


@dataclass(eq=False, slots=True)
class Command:
    """A simple or a compound command, with its redirections.

    Attributes:
        words: A simple command's name and arguments, a function's name, or the words of a header.
        redirections: Each operator, with its target.
        conditions: The lists whose status an `if`, `while` or `until` tests.
    """

    pipeline: Pipeline
    start: int
    end: int = 0
    kind: Kind = Kind.SIMPLE
    assignments: list[Word] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, Word]] = field(default_factory=list)
    conditions: list[Block] = field(default_factory=list)
    bodies: list[Block] = field(default_factory=list)

    @property
    def all_words(self) -> list[Word]:
        return [*self.assignments, *self.words, *(word for _, word in self.redirections)]

    @property
    def substitutions(self) -> list[Block]:
        return [block for word in self.all_words for block in word.substitutions]


@dataclass(eq=False, slots=True)
class Pipeline:
    """One or more commands joined by pipes.

    `operator` is what follows the pipeline: &&, ||, & or ;. A line break counts as ;.
    """

    commands: list[Command] = field(default_factory=list)
    is_negated: bool = False
    operator: str = ";"
    operator_end: int = 0


Block = list[Pipeline]
# An enclosure is a construct, with its node if it has one.
Enclosure = tuple[Construct, Word | Command | HereDocument | None]
# A NUL marks where a template's value begins. No script can hold one.
_WITHOUT_QUOTES = str.maketrans("", "", "'\"\\\0")


@dataclass
class Script:
    """A script, as far as it could be parsed.

    Attributes:
        block: The pipelines before `parsed_until`.
        problem: Why parsing stopped there, if that is not the end of the text.
        enclosures: For each offset that was asked about, what it is inside, from the innermost out.
    """

    text: str
    block: Block
    parsed_until: int
    problem: str | None
    enclosures: dict[int, list[Enclosure]]


def commands_in(*blocks: Block) -> Iterator[Command]:
    """Yield every command of these blocks, at any depth."""
    for pipeline in chain(*blocks):
        for command in pipeline.commands:
            yield command
            yield from commands_in(*command.conditions, *command.bodies, *command.substitutions)
