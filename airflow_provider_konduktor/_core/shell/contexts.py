"""How the shell treats text at one place in a script: how to quote it there, and what would parse it."""

import functools
import re
import shlex
from collections.abc import Iterator

from airflow_provider_konduktor._core.shell.programs import (
    SHELL,
    base_name,
    invocations,
    name_of,
    script_arguments,
)
from airflow_provider_konduktor._core.shell.tree import (
    Command,
    HereDocument,
    Kind,
    Script,
    Within,
    Word,
    commands_in,
)
from airflow_provider_konduktor._core.shell.words import ASSIGNMENT

# Several arguments: it begins with a flag or with NAME=, or it has a flag and nothing that ends a command.
ARGUMENTS = re.compile(r"\s*(?:--?\w|[+\w./@-]+[=<>~!]?=)\S*\s+\S|(?![\[{])(?=[^;&|$`\n]*\Z).*\s--?[A-Za-z]")
# These give their arguments to a shell, or take them for arithmetic or for a variable's name.
EVALUATORS = re.compile(r"eval|trap|alias|let|read|unset|ssh|pdsh|su|sg|runuser|watch|parallel|tmux|screen")
DECLARATIONS = re.compile(r"declare|typeset|local|readonly|export")
NUMERIC_TEST = re.compile(r"-(?:eq|ne|lt|le|gt|ge|v)")
SCRIPT_FILE = re.compile(r".*\.(?:sh|bash|bashrc|profile|bash_profile)", re.S)


class CannotBeData(Exception):
    """A value with shell syntax is at a place where no quoting keeps the shell from parsing it."""

    def __init__(self, line: int, place: str) -> None:
        super().__init__(f"on its line {line}, {place}")


class Outline:
    """What a whole script says about each place in it."""

    def __init__(self, script: Script) -> None:
        self.script = script
        # A loop in a template can put thousands of values in one command.
        self.invocations = functools.cache(lambda command: list(invocations(command)))
        self.script_words = functools.cache(_script_words)
        commands = list(commands_in(script.block))
        self.functions = {each.words[0].unquoted for each in commands if each.kind is Kind.FUNCTION}
        calls = [words for each in commands for words in invocations(each)]
        # The files that it gives to a shell, and the variables whose values are arithmetic.
        self.files_run = {
            base_name(each) for first, *rest in calls if _runs_files(first) for each in _operands(rest)[:1]
        } | {base_name(first) for first, *_ in calls if first.startswith(("./", "/tmp/"))}
        self.integers = {
            each.partition("=")[0]
            for first, *rest in calls
            if DECLARATIONS.fullmatch(first) and any(re.fullmatch(r"-\w*i\w*", each) for each in rest)
            for each in _operands(rest)
        }


class Place:
    """An offset in a script, with the constructs that it is inside, from the innermost out."""

    def __init__(self, outline: Outline, at: int) -> None:
        enclosures = outline.script.enclosures[at]
        self._outline = outline
        self._text = outline.script.text
        self._at = at
        self._enclosures = enclosures
        self._within = enclosures[0][0] if enclosures else None
        self._part = enclosures[0][1] if enclosures else None

    @property
    def here_document(self) -> HereDocument | None:
        return next((part for _, part in self._enclosures if isinstance(part, HereDocument)), None)

    @property
    def is_literal(self) -> bool:
        """Whether the shell expands nothing here."""
        if isinstance(self._part, HereDocument):
            return not self._part.expands
        return self._within in (Within.SINGLE_QUOTES, Within.COMMENT)

    def is_inside(self, construct: Within) -> bool:
        return any(within is construct for within, _ in self._enclosures)

    def is_a_number(self, variable: str) -> bool:
        """Return whether the shell takes the variable whose name is here for arithmetic."""
        if self.is_inside(Within.ARITHMETIC):
            return True
        before = self._text[max(self._at - 200, 0) : self._at]
        in_an_index = re.search(r"\$\{#?\w+(?:\[[^\]}]*|(?:\[.\])?:(?![-=+?])[^}]*)\Z", before)
        in_a_test = any(
            each.kind is Kind.TEST and word and _is_compared(each, word) for each, word in self._commands()
        )
        return not self.is_literal and bool(in_an_index or in_a_test or variable in self._outline.integers)

    def refusal(self, place: str) -> CannotBeData:
        return CannotBeData(self._text.count("\n", 0, self._at) + 1, place)

    def plain(self, value: str) -> str:
        """Return a plain value as it is, unless a space in it would end an assignment or a file's name."""
        if " " not in value:
            return value
        if isinstance(word := self._part, Word):
            is_target = any(
                word is each for command, _ in self._commands() for _, each in command.redirections
            )
            return shlex.quote(value) if is_target or ASSIGNMENT.match(self._before(word)) else value
        follows_a_name = re.search(
            r"(?<![\w.-])\w+=[^\s'\"]*\Z", self._text[max(self._at - 200, 0) : self._at]
        )
        if follows_a_name and (program := self.evaluator() or (self._within is None and "the shell")):
            raise self.refusal(f"where {program} would run what follows its first space")
        return value

    def quoted(self, value: str) -> str:
        if self._within is Within.COMMENT:
            return " ".join(value.split())
        self._check()
        if self._within is Within.SINGLE_QUOTES:
            return value.replace("'", "'\\''")
        if self._within is Within.DOUBLE_QUOTES:
            return re.sub(r'[\\$`"]', r"\\\g<0>", value)
        if isinstance(self._part, HereDocument):
            return re.sub(r"[\\$`]", r"\\\g<0>", value) if self._part.expands else value
        assert isinstance(self._part, Word)
        if self._part.start < self._at or not ARGUMENTS.match(value):
            return shlex.quote(value)
        if re.search(r"['\"\\]", value):
            raise self.refusal("as a list of arguments that has quotes of its own")
        return " ".join(map(shlex.quote, value.split()))

    def _check(self) -> None:
        if self.is_inside(Within.ARITHMETIC):
            raise self.refusal("in arithmetic")
        if self.is_inside(Within.OTHER_EXPANSION):
            raise self.refusal("inside ${...}, $'...', backticks or a glob group")
        if self._text[self._at - 1 : self._at] in ("$", "\\") and not self.is_literal:
            raise self.refusal(f"right after a {self._text[self._at - 1]}")
        if program := self.evaluator():
            raise self.refusal(f"where {program} would parse it")
        for command, word in self._commands():
            if word is None:
                continue
            if command.kind in (Kind.SIMPLE, Kind.FUNCTION) and command.words[:1] == [word]:
                raise self.refusal("as the name of a command")
            if any(
                word is each and operator in ("<<", "<<-", ">&") for operator, each in command.redirections
            ):
                raise self.refusal("right after << or >&")
            if word in command.assignments and re.search(r"(?:^\w+|[(\s])\[[^\]]*\Z", self._before(word)):
                raise self.refusal("in the index of an array")

    def _before(self, word: Word) -> str:
        return self._text[word.start : self._at]

    def _commands(self) -> Iterator[tuple[Command, Word | None]]:
        """Yield each command that gets this text, with the word that holds it, or None for its input."""
        word = None
        for _, part in self._enclosures:
            if isinstance(part, Word):
                word = part
            elif isinstance(part, HereDocument | Command):
                yield part.command if isinstance(part, HereDocument) else part, word
                word = None

    def variables(self) -> Iterator[str]:
        """Yield the names of the variables that this text is assigned to."""
        for command, word in self._commands():
            if word and (found := ASSIGNMENT.match(word.text)):
                yield found[1]
            elif word and command.kind is Kind.LOOP and command.words:
                yield command.words[0].unquoted
            elif name_of(command) == "read":
                yield from (each.unquoted for each in command.words[1:])
            if word in command.words and (
                name_of(command) == "set" or name_of(command) in self._outline.functions
            ):
                yield "@"  # It stands for $1 and the other arguments too.

    def evaluator(self) -> str | None:
        """Return the name of a program that would parse this text as shell once more."""
        for command, word in self._commands():
            if word in command.words and word and (program := self._evaluator_of_word(command, word)):
                return program
            if word in command.assignments:
                continue
            commands = command.pipeline.commands
            # An argument reaches the command's output, and the text of a redirection its input too.
            readers = commands[commands.index(command) + (word in command.words) :]
            if program := next(filter(None, map(_runs_its_input, readers)), None):
                return program
            if word is None or base_name(command.words[0].unquoted if command.words else "") in (
                "echo",
                "printf",
            ):
                files = (file for each in (command, *readers) for file in _files_written(each, self._outline))
                scripts = (
                    each
                    for each in files
                    if SCRIPT_FILE.fullmatch(each) or base_name(each) in self._outline.files_run
                )
                if file := next(scripts, None):
                    return f"the shell that runs {base_name(file)}"
        return None

    def _evaluator_of_word(self, command: Command, word: Word) -> str | None:
        if command.kind is Kind.TEST:
            return "a numeric test" if _is_compared(command, word) else None
        if command.kind is not Kind.SIMPLE:
            return None
        if word in self._outline.script_words(command):
            return "another shell"
        before = command.words[command.words.index(word) - 1].unquoted
        for first, *rest in self._outline.invocations(command):
            name = base_name(first)
            is_typed = any(re.fullmatch(r"-\w*[iaAn]\w*", each) for each in rest[:4])
            if (
                EVALUATORS.fullmatch(name)
                or (DECLARATIONS.fullmatch(name) and (is_typed or not re.match(r"\w+=", word.unquoted)))
                or (name in ("flock", "script") and re.fullmatch(r"-\w*c", before))
                or (name in ("printf", "test", "[") and before == "-v")
                or (_runs_files(first) and self.is_inside(Within.PROCESS_SUBSTITUTION))
            ):
                return name
        return None


def _script_words(command: Command) -> set[Word]:
    return {command.words[index] for index in script_arguments([each.unquoted for each in command.words])}


def _is_compared(test: Command, word: Word) -> bool:
    """Return whether a word of `[[ ]]` is beside an operator that takes it for a number or a name."""
    index = test.words.index(word) if word in test.words else -2
    return any(NUMERIC_TEST.fullmatch(each.text) for each in test.words[max(index - 1, 0) : index + 2])


def _runs_its_input(command: Command) -> str | None:
    for first, *rest in invocations(command):
        reads_input = _runs_files(first) and ("-s" in rest or _operands(rest)[:1] in ([], ["/dev/stdin"]))
        # With -I, xargs writes its input into the script.
        fills_in = (
            first == "xargs"
            and any(each.startswith(("-I", "-i")) for each in rest)
            and script_arguments(rest)
        )
        if reads_input or fills_in or base_name(first) in ("ssh", "su"):
            return base_name(first)
    return None


def _files_written(command: Command, outline: Outline) -> Iterator[str]:
    yield from (word.unquoted for operator, word in command.redirections if ">" in operator)
    for first, *rest in outline.invocations(command):
        yield from rest if base_name(first) == "tee" else ()


def _runs_files(program: str) -> bool:
    return bool(SHELL.fullmatch(program)) or program in ("source", ".")


def _operands(arguments: list[str]) -> list[str]:
    return [each for each in arguments if not each.startswith("-")]
