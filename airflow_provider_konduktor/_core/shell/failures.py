"""Add calls to a script that record each failure which the script itself would pass over.

A shell's exit code is that of its last command. `set -e` and `pipefail` would change what working scripts do,
and a trap on ERR misses `train && evaluate` and exists only in bash. So each command whose status nothing
looks at is grouped with a call to manifests/scripts/failures.sh. Lines keep their numbers.
"""

import re
from bisect import bisect_left
from collections import defaultdict

from airflow_provider_konduktor._core.shell.programs import name_of, program_of, trainer_in
from airflow_provider_konduktor._core.shell.statuses import Statuses, Use, has_here_document, only_body
from airflow_provider_konduktor._core.shell.tree import Command, Kind, Pipeline, Script, Word, commands_in

# When a recorded failure fails the job. failures.sh reads these.
ALWAYS, ON_CRASH, NEVER = "always", "crash", "never"
# Their status is an answer and no failure, or they need the shell that they are in.
UNCHECKED = re.compile(
    r"\[|test|:|true|let|read|mapfile|readarray|getopts|exit|return|break|continue|set|shift|trap|alias|unset"
    r"|export|local|declare|typeset|readonly|jobs"
)
USES_LAST_COMMAND = re.compile(r"\$\{?(?:\?|_\b)|PIPESTATUS")
KILLS = re.compile(r"\b(?:p?kill|killall)\b(?! +-0)")


def with_checks(script: Script, is_run: bool) -> str:
    """Return the script's text with the calls added. In `setup`, only the last pipeline can fail the job."""
    return _Checks(script, is_run).text()


def _quietly(call: str) -> str:
    """Keep a call out of the trace that `set -x` prints."""
    return f"{{ {call}; }} 2>/dev/null"


def _afterwards(call: str) -> str:
    """Return the end of a group that makes a call with the last status.

    `&& :` keeps that status and $_, and does not set off a trap on ERR again.
    """
    return "; " + _quietly(f'{call} $? "${{_-}}" && : "${{_-}}"') + "; }"


def _has_flag(command: Command, letter: str) -> bool:
    return any(re.fullmatch(rf"-\w*{letter}\w*", word.text) for word in command.words)


class _Checks:
    def __init__(self, script: Script, is_run: bool) -> None:
        self._script = script
        self._is_run = is_run
        self._statuses = statuses = Statuses(script)
        self._line_ends = [found.start() for found in re.finditer("\n", script.text)]
        self._kills = bool(KILLS.search(script.text))
        self._keeps_last_in_shell = "lastpipe" in script.text
        self._jobs = [each for each in statuses.commands if each.pipeline.operator == "&"]
        self._job_trainer = next(filter(None, map(self._final_trainer, self._jobs)), None)
        self._function_trainers = {name: self._trainer_of(each) for name, each in statuses.functions.items()}
        # By offset: what closes the text before it, what opens the text after it, and where a cut ends.
        self._closings = defaultdict[int, str](str)
        self._openings = defaultdict[int, str](str)
        self._cuts: dict[int, int] = {}

    def text(self) -> str:
        commands, text = self._statuses.commands, self._script.text
        # Another machine's shell would run such a function's text, and lack our own functions.
        printers = [
            each for each in commands if name_of(each) in ("declare", "typeset") and _has_flag(each, "f")
        ]
        printed = {
            command
            for name, function in self._statuses.functions.items()
            if any(
                len(each.words) == 2 or name in (word.unquoted for word in each.words) for each in printers
            )
            for command in commands_in(*function.bodies)
        }
        for command, use in self._statuses.uses.items():
            if command not in printed:
                self._check(command, use)
        if not (offsets := sorted({*self._closings, *self._openings})):
            return text
        exports = any(name_of(each) == "export" and _has_flag(each, "f") for each in commands)
        pieces, at = ['. "${0%/*}/failures.sh"; ', "_k_export; " * exports], 0
        for offset in offsets:
            pieces += [text[at:offset], self._closings[offset], self._openings[offset]]
            at = self._cuts.get(offset, offset)
        ending = f"\n\n{_quietly('_k_finish && :')}\n" if self._jobs and not self._script.problem else ""
        return "".join([*pieces, text[at:], ending])

    def _wrap(self, command: Command, before: str, after: str) -> None:
        self._openings[command.start] += before
        self._closings[command.end] = after + self._closings[command.end]

    def _replace(self, word: Word, text: str) -> None:
        self._openings[word.start] += text
        self._cuts[word.start] = word.end

    def _check(self, command: Command, use: Use) -> None:
        pipeline, name, trainer = command.pipeline, name_of(command), self._trainer(command)
        if pipeline.operator == "&" and command is pipeline.commands[-1]:
            # The job's last command stays as it is, so that $! is its process.
            about = self._describe(command, use, self._final_trainer(command))
            self._closings[pipeline.operator_end] += f" {_quietly(f'_k_started {about}')}; "
        is_seen = use.is_tested or use.is_final or (use.is_passed_on and not (trainer and self._is_run))
        if len(pipeline.commands) > 1:
            if not (is_seen or UNCHECKED.fullmatch(name)):
                self._in_a_pipe(command, use, trainer)
        elif self._jobs and name in ("wait", "kill", "exit", "exec"):
            self._job_control(command, use)
        elif not is_seen and name != "exec":
            self._alone(command, use, trainer)

    def _in_a_pipe(self, command: Command, use: Use, trainer: str | None) -> None:
        """Check a command that has a subshell of its own, through that subshell's exit."""
        stays_in_shell = self._keeps_last_in_shell and command is command.pipeline.commands[-1]
        if stays_in_shell or USES_LAST_COMMAND.search(self._script.text, command.start, command.end):
            return
        # In braces, bash would skip the trap of a pipeline that runs in the background.
        call = _quietly(f"_k_piped {self._describe(command, use, trainer)}")
        self._wrap(command, f" ( {call}; ", " )")  # The space keeps it from making $((.
        if name_of(command) == "exec":  # It would replace the subshell.
            self._replace(command.words[0], "")

    def _alone(self, command: Command, use: Use, trainer: str | None) -> None:
        name, about = name_of(command), self._describe(command, use, trainer)
        substitutes = not command.words and any(
            re.search(r"\$\(|`", each.text) for each in command.assignments
        )
        if use.retry_loop:
            self._wrap(command, "{ ", _afterwards(f"_k_tried {about}"))
            self._wrap(use.retry_loop, "{ ", _afterwards("_k_check_last_try"))
        elif trainer and name not in ("", "eval", *self._statuses.functions):
            # This form records the failure before `set -e` acts on it. In a function it would turn that off.
            self._wrap(command, "{ ", f" || {_quietly(f'_k_ran {about} $?')}; }}")
        elif substitutes or (name and not UNCHECKED.fullmatch(name)):
            self._wrap(command, "{ ", _afterwards(f"_k_ran {about}"))

    def _job_control(self, command: Command, use: Use) -> None:
        word = command.words[0]
        if word.unquoted == "kill":
            self._replace(word, "_k_kill")
        elif word.unquoted == "wait":
            about = self._describe(command, Use(in_background=True), self._job_trainer)
            self._replace(word, f"_k_wait {'tested' if use.is_tested else 'untested'} {about}")
        elif not use.in_background and (word.unquoted == "exit" or command.words[1:]):
            self._wrap(command, f"{{ {_quietly('_k_finish && :')}; ", "; }")

    def _describe(self, command: Command, use: Use, trainer: str | None) -> str:
        """Return the arguments that tell failures.sh the rule, the line and the program's name."""
        rule = ON_CRASH if self._is_run else NEVER
        if (trainer and self._is_run) or use.is_last:
            rule = ALWAYS
        rule += ",head" * use.reader_leaves + ",kill" * (use.in_background and self._kills)
        programs = (program_of(each) for each in commands_in([Pipeline([command])]))
        is_compound = command.kind is not Kind.SIMPLE
        name = trainer or ("a group of commands" if is_compound else next(filter(None, programs), ""))
        shown = re.sub(r"[^\w .+\[-]", "", name, flags=re.A)[:40].strip() or "a command"
        return f"{rule} {bisect_left(self._line_ends, command.start) + 1} '{shown}'"

    def _trainer(self, command: Command) -> str | None:
        """Return a name for the command if its status is that of a trainer, which no inner check sees."""
        if name := name_of(command):
            return self._function_trainers[name] if name in self._function_trainers else trainer_in(command)
        unchecked = commands_in(*filter(has_here_document, command.substitutions))
        in_backticks = (re.search(r"`(python[\d.]*) ", each.text) for each in command.assignments)
        return next(
            filter(None, (*map(trainer_in, unchecked), *(each and each[1] for each in in_backticks))), None
        )

    def _trainer_of(self, function: Command) -> str | None:
        """Return a function's name if it tests a trainer's status or leaves that to its caller, and fails."""
        inner, uses = list(commands_in(*function.bodies)), self._statuses.uses
        tested = [each for each in inner if trainer_in(each) and uses.get(each, Use()).is_tested]
        returns = any(name_of(each) == "return" and each.words[1:] for each in inner)
        return (
            function.words[0].unquoted if any(returns or uses[each].is_passed_on for each in tested) else None
        )

    def _final_trainer(self, command: Command) -> str | None:
        """Return the name of the trainer with which a background job ends, if it does."""
        while body := only_body(command):
            command = body[-1].commands[-1]
        return None if name_of(command) in self._statuses.functions else trainer_in(command)
