"""This module decides how to quote a value at a given position in a script, or that no quoting is safe.

The right quoting depends on what encloses the position, such as double quotes or a here-document. Some
positions are unsafe however the value is quoted, because something parses the text a second time: `eval`,
`ssh`, `sh -c`, arithmetic, or a pipe into a shell. A value with shell syntax is refused there.
"""

import functools
import re
import shlex
from collections.abc import Iterator

from airflow_provider_konduktor._core.shell import programs, tree
from airflow_provider_konduktor._core.shell.programs import base_name, invocations, name_of, script_arguments
from airflow_provider_konduktor._core.shell.tree import Command, Construct, HereDocument, Kind, Script, Word
from airflow_provider_konduktor._core.shell.words import ASSIGNMENT

# This matches a value that is several arguments. Either it begins with a flag or with NAME=, or it contains a
# flag and nothing that ends a command.
ARGUMENTS = re.compile(r"\s*(?:--?\w|[+\w./@-]+[=<>~!]?=)\S*\s+\S|(?![\[{])(?=[^;&|$`\n]*\Z).*\s--?[A-Za-z]")
# These commands pass their arguments to a shell, or evaluate them as arithmetic or as a variable's name.
EVALUATORS = re.compile(r"eval|trap|alias|let|read|unset|ssh|pdsh|su|sg|runuser|watch|parallel|tmux|screen")
DECLARATIONS = re.compile(r"declare|typeset|local|readonly|export")
NUMERIC_TEST = re.compile(r"-(?:eq|ne|lt|le|gt|ge|v)")
# This matches text that ends inside the index of ${name[...]} or the offset of ${name:...}.
OPEN_INDEX = re.compile(r"\$\{#?\w+(?:\[[^\]}]*|(?:\[.\])?:(?![-=+?])[^}]*)\Z")
SCRIPT_FILE = re.compile(r".*\.(?:sh|bash|bashrc|profile|bash_profile)", re.S)


class UnquotableValue(Exception):
    """A value with shell syntax is at a position where no quoting stops the shell from parsing it."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"on its line {line}, {reason}")


class ScriptInfo:
    """The facts about a whole script that every Position in it shares.

    Attributes:
        functions: The names of the functions that the script defines.
        files_run: The base names of the files that the script runs or gives to a shell.
        integers: The variables declared with -i, whose values the shell evaluates as arithmetic.
    """

    def __init__(self, script: Script) -> None:
        self.script = script
        # These are cached, because a loop in a template can put thousands of values in one command.
        self.invocations = functools.cache(lambda command: list(invocations(command)))
        self.script_words = functools.cache(_script_words)
        commands = list(tree.commands_in(script.block))
        self.functions = {each.words[0].unquoted for each in commands if each.kind is Kind.FUNCTION}
        self.files_run: set[str] = set()
        self.integers: set[str] = set()
        for command in commands:
            for first, *rest in invocations(command):
                if _runs_files(first):
                    self.files_run.update(map(base_name, _operands(rest)[:1]))
                if first.startswith(("./", "/tmp/")):
                    self.files_run.add(base_name(first))
                if DECLARATIONS.fullmatch(first) and any(re.fullmatch(r"-\w*i\w*", each) for each in rest):
                    self.integers.update(operand.partition("=")[0] for operand in _operands(rest))


class Position:
    """An offset in a script, with the constructs that it is inside, from the innermost out."""

    def __init__(self, info: ScriptInfo, offset: int) -> None:
        self._info = info
        self._text = info.script.text
        self._offset = offset
        self._enclosures = info.script.enclosures[offset]
        innermost: tuple[Construct | None, object] = self._enclosures[0] if self._enclosures else (None, None)
        self._construct, self._part = innermost

    @property
    def here_document(self) -> HereDocument | None:
        return next((part for _, part in self._enclosures if isinstance(part, HereDocument)), None)

    @property
    def is_literal(self) -> bool:
        """Return whether the shell expands nothing here."""
        if isinstance(self._part, HereDocument):
            return not self._part.expands
        return self._construct in (Construct.SINGLE_QUOTES, Construct.COMMENT)

    def is_inside(self, construct: Construct) -> bool:
        return any(enclosing is construct for enclosing, _ in self._enclosures)

    def is_arithmetic(self, variable: str) -> bool:
        """Return whether the shell evaluates the variable whose name is here as arithmetic."""
        if self.is_inside(Construct.ARITHMETIC):
            return True
        in_an_index = OPEN_INDEX.search(self._preceding_text())
        tests = [(command, word) for command, word in self._commands() if command.kind is Kind.TEST]
        in_a_test = any(word and _is_compared(test, word) for test, word in tests)
        return not self.is_literal and bool(in_an_index or in_a_test or variable in self._info.integers)

    def error(self, reason: str) -> UnquotableValue:
        return UnquotableValue(self._text.count("\n", 0, self._offset) + 1, reason)

    def quote_plain(self, value: str) -> str:
        """Return a value with no shell syntax, quoted only if a space would split an assignment or path."""
        if " " not in value:
            return value
        if isinstance(word := self._part, Word):
            is_target = any(_redirection_to(word, command) for command, _ in self._commands())
            return shlex.quote(value) if is_target or ASSIGNMENT.match(self._start_of(word)) else value
        if re.search(r"(?<![\w.-])\w+=[^\s'\"]*\Z", self._preceding_text()):
            program = self.evaluator()
            if program or self._construct is None:
                raise self.error(f"where {program or 'the shell'} would run what follows its first space")
        return value

    def quote(self, value: str) -> str:
        """Return a value that has shell syntax, quoted for this position, or raise UnquotableValue.

        An unquoted value that looks like several arguments is split at its spaces, and each is quoted.
        """
        if self._construct is Construct.COMMENT:
            return " ".join(value.split())
        self._check_quotable()
        if self._construct is Construct.SINGLE_QUOTES:
            return value.replace("'", "'\\''")
        if self._construct is Construct.DOUBLE_QUOTES:
            return re.sub(r'[\\$`"]', r"\\\g<0>", value)
        if isinstance(self._part, HereDocument):
            return re.sub(r"[\\$`]", r"\\\g<0>", value) if self._part.expands else value
        assert isinstance(self._part, Word)
        if self._part.start < self._offset or not ARGUMENTS.match(value):
            return shlex.quote(value)
        if re.search(r"['\"\\]", value):
            raise self.error("as a list of arguments that has quotes of its own")
        return " ".join(map(shlex.quote, value.split()))

    def _check_quotable(self) -> None:
        """Raise UnquotableValue if no quoting is safe at this position."""
        if self.is_inside(Construct.ARITHMETIC):
            raise self.error("in arithmetic")
        if self.is_inside(Construct.OTHER_EXPANSION):
            raise self.error("inside ${...}, $'...', backticks or a glob group")
        if self._text[self._offset - 1 : self._offset] in ("$", "\\") and not self.is_literal:
            raise self.error(f"right after a {self._text[self._offset - 1]}")
        if program := self.evaluator():
            raise self.error(f"where {program} would parse it")
        for command, word in self._commands():
            if word is None:
                continue
            if command.kind in (Kind.SIMPLE, Kind.FUNCTION) and command.words[:1] == [word]:
                raise self.error("as the name of a command")
            if _redirection_to(word, command) in ("<<", "<<-", ">&"):
                raise self.error("right after << or >&")
            if word in command.assignments and re.search(r"(?:^\w+|[(\s])\[[^\]]*\Z", self._start_of(word)):
                raise self.error("in the index of an array")

    def _preceding_text(self) -> str:
        return self._text[max(self._offset - 200, 0) : self._offset]

    def _start_of(self, word: Word) -> str:
        return self._text[word.start : self._offset]

    def _commands(self) -> Iterator[tuple[Command, Word | None]]:
        """Yield each command that gets this text, with the word that holds it, or None for its input."""
        word = None
        for _, part in self._enclosures:
            if isinstance(part, Word):
                word = part
            elif isinstance(part, HereDocument | Command):
                yield part.command if isinstance(part, HereDocument) else part, word
                word = None

    def assigned_variables(self) -> Iterator[str]:
        """Yield the names of the variables that this text is assigned to."""
        for command, word in self._commands():
            if word and (found := ASSIGNMENT.match(word.text)):
                yield found[1]
            elif word and command.kind is Kind.LOOP and command.words:
                yield command.words[0].unquoted
            elif name_of(command) == "read":
                yield from (each.unquoted for each in command.words[1:])
            is_call = name_of(command) == "set" or name_of(command) in self._info.functions
            if is_call and word in command.words:
                yield "@"  # "@" stands for $1 and all the other positional parameters.

    def evaluator(self) -> str | None:
        """Return the name of a program that would parse this text as shell once more."""
        for command, word in self._commands():
            is_argument = word in command.words
            if word and is_argument and (program := self._evaluator_of_word(command, word)):
                return program
            if word in command.assignments:
                continue
            commands = command.pipeline.commands
            # An argument reaches only later commands. Redirected text is this command's input too.
            index = commands.index(command)
            readers = commands[index + 1 :] if is_argument else commands[index:]
            for reader in readers:
                if program := _stdin_evaluator(reader):
                    return program
            prints = command.words and base_name(command.words[0].unquoted) in ("echo", "printf")
            if (word is None or prints) and (script := self._script_written_by([command, *readers])):
                return f"the shell that runs {base_name(script)}"
        return None

    def _script_written_by(self, commands: list[Command]) -> str | None:
        """Return a file that one of the commands writes and that a shell may later run, or None."""
        for command in commands:
            files = [word.unquoted for operator, word in command.redirections if ">" in operator]
            for first, *rest in self._info.invocations(command):
                if base_name(first) == "tee":
                    files += rest
            for file in files:
                if SCRIPT_FILE.fullmatch(file) or base_name(file) in self._info.files_run:
                    return file
        return None

    def _evaluator_of_word(self, command: Command, word: Word) -> str | None:
        """Return the name of whatever would evaluate one of the command's words as code, or None."""
        if command.kind is Kind.TEST:
            return "a numeric test" if _is_compared(command, word) else None
        if command.kind is not Kind.SIMPLE:
            return None
        if word in self._info.script_words(command):
            return "another shell"
        before = command.words[command.words.index(word) - 1].unquoted
        for first, *rest in self._info.invocations(command):
            name = base_name(first)
            is_typed = any(re.fullmatch(r"-\w*[iaAn]\w*", each) for each in rest[:4])
            if (
                EVALUATORS.fullmatch(name)
                or (DECLARATIONS.fullmatch(name) and (is_typed or not re.match(r"\w+=", word.unquoted)))
                or (name in ("flock", "script") and re.fullmatch(r"-\w*c", before))
                or (name in ("printf", "test", "[") and before == "-v")
                or (_runs_files(first) and self.is_inside(Construct.PROCESS_SUBSTITUTION))
            ):
                return name
        return None


def _script_words(command: Command) -> set[Word]:
    return {command.words[index] for index in script_arguments([each.unquoted for each in command.words])}


def _is_compared(test: Command, word: Word) -> bool:
    """Return whether a word of `[[ ]]` is beside an operator that takes it for a number or a name."""
    index = test.words.index(word) if word in test.words else -2
    return any(NUMERIC_TEST.fullmatch(each.text) for each in test.words[max(index - 1, 0) : index + 2])


def _stdin_evaluator(command: Command) -> str | None:
    """Return the program's name if the command runs its standard input as shell, or else None."""
    for first, *rest in invocations(command):
        reads_input = _runs_files(first) and ("-s" in rest or _operands(rest)[:1] in ([], ["/dev/stdin"]))
        # With -I, xargs writes its input into the script.
        substitutes = first == "xargs" and any(each.startswith(("-I", "-i")) for each in rest)
        if reads_input or (substitutes and script_arguments(rest)) or base_name(first) in ("ssh", "su"):
            return base_name(first)
    return None


def _redirection_to(word: Word, command: Command) -> str | None:
    """Return the operator of the command's redirection whose target is `word`, or None."""
    return next((operator for operator, target in command.redirections if target is word), None)


def _runs_files(program: str) -> bool:
    return bool(programs.SHELL.fullmatch(program)) or program in ("source", ".")


def _operands(arguments: list[str]) -> list[str]:
    return [each for each in arguments if not each.startswith("-")]
