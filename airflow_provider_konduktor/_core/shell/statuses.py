"""Find out what becomes of the exit status of each command in a script."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

from airflow_provider_konduktor._core.shell.programs import is_quiet_grep, leaves_early, name_of
from airflow_provider_konduktor._core.shell.tree import Block, Command, Kind, Pipeline, Script, commands_in

STATUS = re.compile(r"\$\{?\?|PIPESTATUS")


@dataclass(frozen=True)
class Use:
    """What becomes of a command's status.

    Attributes:
        is_tested: The script looks at it, with `if`, `||` or `$?`.
        sees_pipeline: That test sees the status of every command of a pipeline, and not only the last.
        is_passed_on: It can become the status of an enclosing command, or of the script.
        is_final: It is the status of the script, or of a background job, whatever it is.
        is_last: The command is in the script's last pipeline.
        in_background: The command runs in the background.
        reader_leaves: A later command of its pipeline may stop reading, as `head` does.
        retry_loop: The loop that runs it again unless it succeeds, as in `train && break`.
    """

    is_tested: bool = False
    sees_pipeline: bool = False
    is_passed_on: bool = False
    is_final: bool = False
    is_last: bool = False
    in_background: bool = False
    reader_leaves: bool = False
    retry_loop: Command | None = None


def has_here_document(block: Block) -> bool:
    return any(operator in ("<<", "<<-") for each in commands_in(block) for operator, _ in each.redirections)


def only_body(command: Command) -> Block | None:
    """Return the list in `{ }` or `( )`, or None for any other command."""
    is_plain = command.kind is Kind.GROUP and not (command.conditions or command.words)
    return command.bodies[0] if is_plain else None


class Statuses:
    """The use of each command's status. `uses` has an outer command before those in it."""

    def __init__(self, script: Script) -> None:
        self.uses: dict[Command, Use] = {}
        self.commands = list(commands_in(script.block))
        self.functions = {
            each.words[0].unquoted: each for each in self.commands if each.kind is Kind.FUNCTION
        }
        self._text = script.text
        self._calls = defaultdict[str, list[Use]](list)
        self._loops: list[Command] = []
        self._pipefail = sorted(
            (each.start, not before.text.startswith("+"))
            for each in self.commands
            for before, word in pairwise(each.words)
            if name_of(each) == "set" and word.unquoted == "pipefail"
        )
        is_whole = script.parsed_until == len(script.text)
        # A trap on EXIT can replace the script's status.
        is_final = is_whole and "trap" not in map(name_of, self.commands)
        self._block(script.block, Use(is_passed_on=is_whole, is_final=is_final, is_last=is_whole))
        # From the end, since a function is mostly defined before those that call it.
        for function in reversed([each for each in self.commands if each.kind is Kind.FUNCTION]):
            self._block(function.bodies[0], self._use_of_body(function))

    def _use_of_body(self, function: Command) -> Use:
        calls = self._calls[function.words[0].unquoted]
        return Use(
            is_tested=any(each.is_tested for each in calls),
            is_passed_on=True,
            is_last=bool(calls) and all(each.is_last for each in calls),
            in_background=any(each.in_background for each in calls),
        )

    def _block(self, block: Block, use: Use) -> None:
        """Go through a list of pipelines, whose last status is used as `use` says."""
        first = 0
        for index, pipeline in enumerate(block):
            if pipeline.operator in ("&&", "||"):
                continue
            own = self._use_by(block[index + 1], use) if index + 1 < len(block) else use
            if pipeline.operator == "&":
                own = Use(is_passed_on=True, is_final=True, in_background=True)
            self._statement(block[first : index + 1], own)
            first = index + 1

    def _use_by(self, following: Pipeline, outer: Use) -> Use:
        """Return how the pipeline after a statement uses that statement's status."""
        command = following.commands[0]
        arguments = [word.unquoted for word in command.words[1:]]
        if name_of(command) in ("exit", "return") and arguments in ([], ["$?"]):
            is_tested = outer.is_tested and name_of(command) == "return"
            return Use(is_tested, is_passed_on=True, is_last=outer.is_last, in_background=outer.in_background)
        found = self._status_words(command)
        return Use(bool(found), "PIPESTATUS" in found, in_background=outer.in_background)

    def _status_words(self, command: Command, in_a_function: bool = False) -> list[str]:
        """Return each `$?` and `PIPESTATUS` that a command expands before it has run anything."""
        inner = next(filter(None, (*command.conditions[:1], only_body(command))), None)
        if inner:
            return self._status_words(inner[0].commands[0], in_a_function)
        end = command.words[0].end if command.kind is Kind.GROUP and command.words else command.end
        is_header = command.kind in (Kind.LOOP, Kind.FUNCTION)
        found = [] if is_header else STATUS.findall(self._text, command.start, end)
        if not in_a_function and (function := self.functions.get(name_of(command))):
            found += self._status_words(function.bodies[0][0].commands[0], in_a_function=True)
        return found

    def _statement(self, statement: Block, use: Use) -> None:
        """Go through pipelines that && and || join."""
        handler: Command | None = None
        for index in reversed(range(len(statement))):
            pipeline, own = statement[index], use
            if pipeline.operator in ("&&", "||"):
                following = statement[index + 1].commands[0]
                handler = following if pipeline.operator == "||" else handler
                is_a_search = is_quiet_grep(pipeline.commands[-1])
                sees_pipeline = handler is not None and (
                    name_of(handler) in ("true", ":") or "PIPESTATUS" in self._status_words(handler)
                )
                own = replace(
                    use,
                    is_tested=use.is_tested or is_a_search or handler is not None,
                    sees_pipeline=use.sees_pipeline or sees_pipeline,
                    is_final=False,
                    retry_loop=self._loops[-1] if self._loops and name_of(following) == "break" else None,
                )
            self._pipeline(pipeline, replace(own, is_tested=own.is_tested or pipeline.is_negated))

    def _pipeline(self, pipeline: Pipeline, use: Use) -> None:
        last = pipeline.commands[-1]
        settings = [is_on for at, is_on in self._pipefail if at < last.start]
        # A test of `train | tee log` sees only the status of tee.
        sees_pipeline = use.sees_pipeline or settings[-1:] == [True] or is_quiet_grep(last)
        reader_leaves = False
        for command, reader in reversed(list(pairwise(pipeline.commands))):
            reader_leaves |= leaves_early(reader)
            is_tested = use.is_tested and sees_pipeline
            hidden = replace(use, is_tested=is_tested, is_passed_on=False, is_final=False)
            self._command(command, replace(hidden, reader_leaves=reader_leaves))
        self._command(last, use)

    def _command(self, command: Command, use: Use) -> None:
        self.uses[command] = use
        self._calls[name_of(command)].append(use)
        unused = Use(in_background=use.in_background)
        for block in command.conditions:
            self._block(block, replace(unused, is_tested=True))
        if command.kind is Kind.LOOP:
            self._loops.append(command)
            # A later turn of the loop replaces the status of this one.
            self._block(command.bodies[0], replace(unused, is_last=use.is_last))
            self._loops.pop()
        for block in command.bodies if command.kind is Kind.GROUP else ():
            is_passed_on = use.is_passed_on or len(command.pipeline.commands) > 1
            is_final = use.is_final and only_body(command) is not None
            self._block(block, replace(use, is_passed_on=is_passed_on, is_final=is_final, retry_loop=None))
        is_assignment = command.kind is Kind.SIMPLE and not command.words
        is_tested = use.is_tested or command.kind is Kind.TEST
        # bash 5.2 prints a substitution and parses it again, which fails for a here-document in braces.
        for block in (each for each in command.substitutions if not has_here_document(each)):
            self._block(block, replace(unused, is_tested=is_tested, is_passed_on=is_assignment))
