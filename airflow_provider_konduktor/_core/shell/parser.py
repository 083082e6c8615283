"""This module parses the commands, pipelines and quoting of POSIX shell and bash.

No library is reliable enough. tree-sitter-bash 0.25 silently reads the two lines `a | b | c` and `d 2>&1 | e`
as one pipeline, and a wrong tree here would change what a user's script does.
"""

import re
from collections.abc import Iterable

from airflow_provider_konduktor._core.shell import tree
from airflow_provider_konduktor._core.shell.tree import Block, Command, Kind, Pipeline, Script
from airflow_provider_konduktor._core.shell.words import ASSIGNMENT, Unparsable, WordScanner

MAX_COMMANDS = 10_000
KEYWORD = re.compile(
    r"(?:[{}!]|\[\[|\]\]|if|then|elif|else|fi|for|select|in|while|until|do|done|case|esac|function|coproc)"
    r"(?=[ \t\n;&|<>()]|\\\n|\Z)"
)
# Before a simple command, `time` is a program in every shell but bash.
TIMED_COMPOUND = re.compile(r"time[ \t]*(?:-p[ \t]+)?(?=\(|(?<=[ \t])(?:\{|if|for|while|until|case)\s)")
OPERATOR = re.compile(r"&&|\|\||&|;(?![;&])")
PIPE = re.compile(r"\|&|\|(?!\|)")
REDIRECTION = re.compile(r"(?:\d*|\{\w+\})(?:<<<|<<-?|<>|<&|>&|>>|>\||[<>](?!\())|&>>?")
END_OF_BRANCH = re.compile(r";;&?|;&")
FUNCTION_PARENTHESES = re.compile(r"\([ \t]*\)")
TEST_OPERATOR = re.compile(r"[()|&<>;]+")


class TooManyCommands(ValueError):
    def __init__(self) -> None:
        super().__init__(f"has more commands than the limit of {MAX_COMMANDS:,}. Move some to a file")


def parse(text: str, marks: Iterable[int] = ()) -> Script:
    """Parse a script up to its first syntax error, which is as far as a shell would run it.

    Args:
        text: The script.
        marks: The offsets for which the result lists the enclosing constructs.

    Raises:
        TooManyCommands: The script is too large to analyze.
    """
    parser = _Parser(text, marks)
    block = Block()
    parsed_until = 0
    problem = None
    try:
        parser.skip_lines()
        while parser.pos < len(text):
            statement = parser.statement()
            parser.skip_lines()
            block += statement
            parsed_until = parser.pos
        parsed_until = len(text)
    except (Unparsable, RecursionError) as error:
        cause = error if isinstance(error, Unparsable) else "it is nested too deeply"
        line = text.count("\n", 0, parsed_until) + 1
        problem = f"from its line {line} on, where {cause}"
    if parser.ends_in_a_document or parser.pending_documents:
        problem = problem or "to its end, since a here-document is not closed"
    return Script(text, block, parsed_until, problem, parser.enclosures)


class _Parser(WordScanner):
    _commands = 0

    def block(self, *until: str) -> Block:
        """Parse statements up to one of the keywords `until`, a `)`, or the end of a branch of a case."""
        block = Block()
        self.skip_lines()
        while not (self.pos == len(self.text) or self.peek(")", ";;", ";&") or self._keyword() in until):
            block += self.statement()
            self.skip_lines()
        return block

    def statement(self) -> Block:
        """Parse pipelines that && and || join."""
        pipelines = [self._pipeline()]
        while pipelines[-1].operator in ("&&", "||"):
            self.skip_lines()
            pipelines.append(self._pipeline())
        return pipelines

    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline()
        while self._consume_keyword("!"):
            pipeline.is_negated = True
            self.skip_blanks()
        self.consume(TIMED_COMPOUND)
        self._command(pipeline)
        while self.consume(PIPE):
            self.skip_lines()
            self._command(pipeline)
        pipeline.operator = self.consume(OPERATOR) or ";"
        pipeline.operator_end = self.pos
        return pipeline

    def _keyword(self) -> str:
        return found[0] if (found := KEYWORD.match(self.text, self.pos)) else ""

    def _consume_keyword(self, keyword: str) -> bool:
        return self._keyword() == keyword and bool(self.consume(KEYWORD))

    def _block_until(self, keyword: str) -> Block:
        block = self.block(keyword)
        self.expect(keyword)
        return block

    def _at_a_word(self) -> bool:
        self.skip_blanks()
        return self.peek("<(", ">(") or not (self.pos == len(self.text) or self.peek(*"\n;&|()<>"))

    def _command(self, pipeline: Pipeline) -> None:
        self._commands += 1
        if self._commands > MAX_COMMANDS:
            raise TooManyCommands
        command = Command(pipeline, self.pos)
        pipeline.commands.append(command)
        if self.arithmetic():
            command.kind = Kind.TEST
        elif self.peek("("):
            self.pos += 1
            command.kind = Kind.GROUP
            command.bodies = [self._block_until(")")]
        elif keyword := self.consume(KEYWORD):
            self._compound(command, keyword)
        command.end = self.pos
        while self._redirection(command) or (command.kind is Kind.SIMPLE and self._argument(command)):
            command.end = self.pos
        if command.end == command.start or self._has_trailing_syntax(command):
            raise Unparsable(f"{self.text[self.pos : self.pos + 1]!r} is not expected")
        # The command's extent excludes any blanks and comment that were skipped after it.
        end, self.pos = self.pos, command.end
        self.enclose(command.start, tree.Construct.COMMAND, command)
        self.pos = end

    def _has_trailing_syntax(self, command: Command) -> bool:
        """Return whether the command is followed by something that may not follow it."""
        may_end_a_block = command.kind is not Kind.SIMPLE and self._keyword()
        return self.peek("(") or (self._at_a_word() and not may_end_a_block)

    def _argument(self, command: Command) -> bool:
        """Parse a simple command's next word or a function's body, and return whether it was a word."""
        if self._at_a_word():
            word = self.word()
            is_assignment = not command.words and ASSIGNMENT.match(word.text)
            (command.assignments if is_assignment else command.words).append(word)
            return True
        if len(command.words) == 1 and self.consume(FUNCTION_PARENTHESES):
            self._function_body(command)
        return False

    def _redirection(self, command: Command) -> bool:
        """Parse a redirection if one comes next, and return whether one did."""
        self.skip_blanks()
        if not (operator := self.consume(REDIRECTION).lstrip("0123456789")):
            return False
        self.skip_blanks()
        command.redirections.append((operator, target := self.word()))
        if operator in ("<<", "<<-"):
            delimiter = re.sub(r"['\"\\]", "", target.text)
            document = tree.HereDocument(command, delimiter, delimiter == target.text, operator == "<<-")
            self.pending_documents.append(document)
        return True

    def _compound(self, command: Command, keyword: str) -> None:
        command.kind = Kind.GROUP
        match keyword:
            case "{":
                command.bodies.append(self._block_until("}"))
            case "if":
                self._if(command)
            case "case":
                self._case(command)
            case "while" | "until":
                command.kind = Kind.LOOP
                command.conditions.append(self._block_until("do"))
                command.bodies.append(self._block_until("done"))
            case "for" | "select":
                self._for(command)
            case "[[":
                self._test(command)
            case "function":
                self.skip_blanks()
                command.words.append(self.word())
                self.skip_blanks()
                self.consume(FUNCTION_PARENTHESES)
                self._function_body(command)
            case _:
                raise Unparsable(f"{keyword} is not expected")

    def _if(self, command: Command) -> None:
        keyword = "if"
        while keyword in ("if", "elif"):
            command.conditions.append(self._block_until("then"))
            command.bodies.append(self.block("elif", "else", "fi"))
            keyword = self.consume(KEYWORD)
        if keyword == "else":
            command.bodies.append(self._block_until("fi"))
        elif keyword != "fi":
            raise Unparsable("fi is missing")

    def _case(self, command: Command) -> None:
        self.skip_blanks()
        command.words.append(self.word())
        self.skip_lines()
        self.expect("in")
        self.skip_lines()
        while not self._consume_keyword("esac"):
            self.skip("(")
            while self._at_a_word():
                command.words.append(self.word())
                self.skip_blanks()
                self.consume(PIPE)
            self.expect(")")
            command.bodies.append(self.block("esac"))
            self.consume(END_OF_BRANCH)
            self.skip_lines()

    def _for(self, command: Command) -> None:
        command.kind = Kind.LOOP
        self.skip_blanks()
        if not self.arithmetic():
            command.words.append(self.word())
            self.skip_lines()
            if self._consume_keyword("in"):
                while self._at_a_word():
                    command.words.append(self.word())
        self.skip_blanks()
        self.skip(";")
        self.skip_lines()
        opener, closer = ("{", "}") if self.peek("{") else ("do", "done")
        self.expect(opener)
        command.bodies.append(self._block_until(closer))

    def _test(self, command: Command) -> None:
        command.kind = Kind.TEST
        self.skip_lines()
        while not self._consume_keyword("]]"):
            if not self.consume(TEST_OPERATOR):
                command.words.append(self.word())
            # Without a blank before it, a # is part of a regular expression and not a comment.
            if self.peek(" ", "\t", "\n"):
                self.skip_lines()

    def _function_body(self, command: Command) -> None:
        self.skip_lines()
        body = Pipeline()
        self._command(body)
        command.kind = Kind.FUNCTION
        command.bodies = [[body]]
        command.end = body.commands[0].end
