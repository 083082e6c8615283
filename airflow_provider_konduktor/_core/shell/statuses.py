"""This module works out how a script uses the exit status of each of its commands.

A command needs a failure check only if the script would otherwise discard its status. The analysis walks the
tree from the outside in, and passes down how the enclosing construct's status is used.
"""

import re
from bisect import insort
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import filterfalse, pairwise

from airflow_provider_konduktor._core.shell.programs import is_quiet_grep, name_of, stops_reading_early
from airflow_provider_konduktor._core.shell.tree import Block, Command, Kind, Pipeline, Script, commands_in

STATUS = re.compile(r"\$\{?\?|PIPESTATUS")


@dataclass(frozen=True)
class Use:
    """How a script uses one command's exit status.

    Attributes:
        is_tested: The script examines the status, with `if`, `||` or `$?`.
        sees_pipeline: That test sees the status of every command of a pipeline, and not only the last.
        is_passed_on: The status can become that of an enclosing command, or of the script.
        is_final: The status always becomes that of the script, or of a background job.
        is_last: The command is in the script's last pipeline.
        in_background: The command runs in the background.
        reader_exits: A later command of its pipeline may stop reading, as `head` does.
        retry_loop: The loop that runs the command again unless it succeeds, as in `train && break`.
    """

    is_tested: bool = False
    sees_pipeline: bool = False
    is_passed_on: bool = False
    is_final: bool = False
    is_last: bool = False
    in_background: bool = False
    reader_exits: bool = False
    retry_loop: Command | None = None


def has_here_document(block: Block) -> bool:
    return any(operator in ("<<", "<<-") for each in commands_in(block) for operator, _ in each.redirections)


def group_body(command: Command) -> Block | None:
    """Return the list in `{ }` or `( )`, or None for any other command."""
    is_plain = command.kind is Kind.GROUP and not (command.conditions or command.words)
    return command.bodies[0] if is_plain else None


class Statuses:
    """This class finds the Use of every command in a script.

    Attributes:
        uses: Each command's Use, with an outer command before the commands inside it.
        commands: Every command, at any depth.
        functions: The definition of each function, by name.
    """

    def __init__(self, script: Script) -> None:
        self.uses: dict[Command, Use] = {}
        self.commands = list(commands_in(script.block))
        definitions = [command for command in self.commands if command.kind is Kind.FUNCTION]
        self.functions = {function.words[0].unquoted: function for function in definitions}
        self._text = script.text
        self._calls = defaultdict[str, list[Use]](list)
        self._loops: list[Command] = []
        # Each entry is the offset of a `set` command, and whether it turns pipefail on.
        self._pipefail: list[tuple[int, bool]] = []
        for command in self.commands:
            for flag, option in pairwise(command.words):
                if name_of(command) == "set" and option.unquoted == "pipefail":
                    insort(self._pipefail, (command.start, not flag.text.startswith("+")))
        is_parsed = script.parsed_until == len(script.text)
        # A trap on EXIT can replace the script's status.
        is_final = is_parsed and "trap" not in map(name_of, self.commands)
        self._visit_block(script.block, Use(is_passed_on=is_parsed, is_final=is_final, is_last=is_parsed))
        # Go backwards to see a function's callers before its body, since they are usually defined after it.
        for function in reversed(definitions):
            self._visit_block(function.bodies[0], self._use_of_body(function))

    def _use_of_body(self, function: Command) -> Use:
        """Return how the callers of a function use its status."""
        calls = self._calls[function.words[0].unquoted]
        return Use(
            is_tested=any(each.is_tested for each in calls),
            is_passed_on=True,
            is_last=bool(calls) and all(each.is_last for each in calls),
            in_background=any(each.in_background for each in calls),
        )

    def _visit_block(self, block: Block, use: Use) -> None:
        """Visit a list of pipelines, whose last status is used as `use` says."""
        first = 0
        for index, pipeline in enumerate(block):
            if pipeline.operator in ("&&", "||"):
                continue
            own = self._use_by(block[index + 1], use) if index + 1 < len(block) else use
            if pipeline.operator == "&":
                own = Use(is_passed_on=True, is_final=True, in_background=True)
            self._visit_statement(block[first : index + 1], own)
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
        inner = next(filter(None, (*command.conditions[:1], group_body(command))), None)
        if inner:
            return self._status_words(inner[0].commands[0], in_a_function)
        end = command.words[0].end if command.kind is Kind.GROUP and command.words else command.end
        is_header = command.kind in (Kind.LOOP, Kind.FUNCTION)
        found = [] if is_header else STATUS.findall(self._text, command.start, end)
        if not in_a_function and (function := self.functions.get(name_of(command))):
            found += self._status_words(function.bodies[0][0].commands[0], in_a_function=True)
        return found

    def _visit_statement(self, statement: Block, use: Use) -> None:
        """Visit pipelines that && and || join."""
        handler: Command | None = None
        for index in reversed(range(len(statement))):
            pipeline = statement[index]
            own = use
            if pipeline.operator in ("&&", "||"):
                following = statement[index + 1].commands[0]
                handler = following if pipeline.operator == "||" else handler
                is_a_search = is_quiet_grep(pipeline.commands[-1])
                ignores_all = handler is not None and name_of(handler) in ("true", ":")
                sees_pipeline = ignores_all or bool(handler and "PIPESTATUS" in self._status_words(handler))
                own = replace(
                    use,
                    is_tested=use.is_tested or is_a_search or handler is not None,
                    sees_pipeline=use.sees_pipeline or sees_pipeline,
                    is_final=False,
                    retry_loop=self._loops[-1] if self._loops and name_of(following) == "break" else None,
                )
            self._visit_pipeline(pipeline, replace(own, is_tested=own.is_tested or pipeline.is_negated))

    def _visit_pipeline(self, pipeline: Pipeline, use: Use) -> None:
        last = pipeline.commands[-1]
        settings = [is_on for offset, is_on in self._pipefail if offset < last.start]
        # A test of `train | tee log` sees only the status of tee.
        sees_pipeline = use.sees_pipeline or settings[-1:] == [True] or is_quiet_grep(last)
        reader_exits = False
        for command, reader in reversed(list(pairwise(pipeline.commands))):
            reader_exits |= stops_reading_early(reader)
            is_tested = use.is_tested and sees_pipeline
            hidden = replace(use, is_tested=is_tested, is_passed_on=False, is_final=False)
            self._visit_command(command, replace(hidden, reader_exits=reader_exits))
        self._visit_command(last, use)

    def _visit_command(self, command: Command, use: Use) -> None:
        self.uses[command] = use
        self._calls[name_of(command)].append(use)
        unused = Use(in_background=use.in_background)
        for block in command.conditions:
            self._visit_block(block, replace(unused, is_tested=True))
        if command.kind is Kind.LOOP:
            self._loops.append(command)
            # A later iteration of the loop replaces the status of this one.
            self._visit_block(command.bodies[0], replace(unused, is_last=use.is_last))
            self._loops.pop()
        if command.kind is Kind.GROUP:
            is_passed_on = use.is_passed_on or len(command.pipeline.commands) > 1
            is_final = use.is_final and group_body(command) is not None
            inner = replace(use, is_passed_on=is_passed_on, is_final=is_final, retry_loop=None)
            for block in command.bodies:
                self._visit_block(block, inner)
        is_assignment = command.kind is Kind.SIMPLE and not command.words
        is_tested = use.is_tested or command.kind is Kind.TEST
        # bash 5.2 prints a substitution and parses it again, which fails for a here-document in braces.
        for block in filterfalse(has_here_document, command.substitutions):
            self._visit_block(block, replace(unused, is_tested=is_tested, is_passed_on=is_assignment))
