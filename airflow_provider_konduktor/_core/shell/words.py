"""This module scans the words of a shell script: quotes, expansions and the bodies of here-documents."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable

from airflow_provider_konduktor._core.shell.tree import (
    Block,
    Command,
    Construct,
    Enclosure,
    HereDocument,
    Word,
)

BLANKS = re.compile(r"(?:[ \t]+|\\\n)*")
# Each of the next four matches a run of the characters that have no special meaning in that context.
IN_A_WORD = re.compile(r"[^ \t\n;&|<>()'\"\\$`]*")
IN_DOUBLE_QUOTES = re.compile(r'[^"\\$`]*')
IN_A_HERE_DOCUMENT = re.compile(r"[^\\$`]*")
IN_BRACKETS = re.compile(r"[^(){}\[\]'\"\\$`]*")
SINGLE_QUOTES = re.compile(r"'[^']*'")
OTHER_QUOTES = re.compile(r"\$'(?:[^'\\]++|\\.)*+'|`(?:[^`\\]++|\\.)*+`", re.S)
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[.*\])?\+?=", re.A)
CLOSERS = {"(": ")", "{": "}", "[": "]"}


class Unparsable(Exception):
    """The text is not shell, or uses syntax that the parser does not know."""


class WordScanner(ABC):
    """This class moves through `text`, and records the constructs around each offset in `marks`."""

    def __init__(self, text: str, marks: Iterable[int]) -> None:
        self.text = text
        self.pos = 0
        self.enclosures: dict[int, list[Enclosure]] = {mark: [] for mark in sorted(marks)}
        self.pending_documents: list[HereDocument] = []
        self.ends_in_a_document = False
        self._marks = list(self.enclosures)
        self._not_arithmetic: set[int] = set()

    @abstractmethod
    def block(self, *until: str) -> Block:
        """Parse a list of commands, such as the body of $(...)."""

    def enclose(self, start: int, kind: Construct, part: Word | Command | HereDocument | None = None) -> None:
        """Record a construct that began at `start` and has just ended, for each mark inside it."""
        for mark in self._marks_between(start, self.pos):
            self.enclosures[mark].append((kind, part))

    def _marks_between(self, start: int, end: int) -> list[int]:
        return self._marks[bisect_left(self._marks, start) : bisect_left(self._marks, end)]

    def peek(self, *texts: str) -> bool:
        """Return whether one of these texts comes next."""
        return self.text.startswith(texts, self.pos)

    def consume(self, pattern: re.Pattern[str]) -> str:
        """Advance past the pattern if it matches here, and return the matched text or ""."""
        if found := pattern.match(self.text, self.pos):
            self.pos = found.end()
        return found[0] if found else ""

    def expect(self, text: str) -> None:
        """Advance past `text`, or raise Unparsable if it does not come next."""
        if not self.peek(text):
            raise Unparsable(f"{text} is missing")
        self.pos += len(text)

    def skip(self, text: str) -> None:
        """Advance past `text` if it comes next."""
        if self.peek(text):
            self.pos += len(text)

    def skip_blanks(self) -> None:
        """Skip blanks and a comment, but no line break."""
        self.consume(BLANKS)
        if self.peek("#"):
            start = self.pos
            self.pos = self._end_of_line(start)
            self.enclose(start, Construct.COMMENT)

    def skip_lines(self) -> None:
        """Skip blanks, comments and line breaks, with the here-documents that follow them."""
        self.skip_blanks()
        while self.peek("\n"):
            self.pos += 1
            documents, self.pending_documents = self.pending_documents, []
            for document in documents:
                self._here_document(document)
            self.skip_blanks()

    def _end_of_line(self, start: int) -> int:
        return len(self.text) if (end := self.text.find("\n", start)) < 0 else end

    def word(self) -> Word:
        word = Word(self.pos)
        while True:
            self.consume(IN_A_WORD)
            if self.peek("'", '"', "\\", "$", "`"):
                self._quote_or_expansion(word)
            elif self.peek("<(", ">("):
                start = self.pos
                self.pos += 1
                self._substitution()
                self.enclose(start, Construct.PROCESS_SUBSTITUTION)
            elif not (self.peek("(") and self.pos > word.start and self._parentheses(word)):
                break
        if self.pos == word.start:
            raise Unparsable(f"{self.text[self.pos : self.pos + 1]!r} is not expected")
        word.end = self.pos
        word.text = self.text[word.start : word.end]
        self.enclose(word.start, Construct.WORD, word)
        return word

    def _parentheses(self, word: Word) -> bool:
        """Scan an array's items or a glob group, and return whether it was one."""
        start = self.pos
        if ASSIGNMENT.fullmatch(self.text, word.start, start):
            self.pos += 1
            self.skip_lines()
            while not self.peek(")"):
                word.substitutions += self.word().substitutions
                self.skip_lines()
            self.pos += 1
        elif self.text[start - 1] in "?*+@!":
            self._brackets()
            self.enclose(start, Construct.OTHER_EXPANSION)
        return self.pos > start

    def _quote_or_expansion(self, word: Word, quoted: bool = False) -> None:
        start = self.pos
        if self.peek("\\", "$$"):
            self.pos = min(start + 2, len(self.text))
        elif self.peek("'"):
            self._quotes(SINGLE_QUOTES, Construct.SINGLE_QUOTES)
        elif self.peek("`") or (self.peek("$'") and not quoted):
            self._quotes(OTHER_QUOTES, Construct.OTHER_EXPANSION)
        elif self.peek('"'):
            self.pos += 1
            self._quoted_text(word, IN_DOUBLE_QUOTES, len(self.text))
            self.expect('"')
            self.enclose(start, Construct.DOUBLE_QUOTES)
        else:
            self.pos += 1
            if self.peek("{", "["):
                self._brackets()
                self.enclose(start, Construct.OTHER_EXPANSION)
            elif self.peek("(") and not self.arithmetic():
                word.substitutions.append(self._substitution())

    def _quotes(self, pattern: re.Pattern[str], construct: Construct) -> None:
        start = self.pos
        if not self.consume(pattern):
            raise Unparsable("a quote is not closed")
        self.enclose(start, construct)

    def _quoted_text(self, word: Word, ordinary: re.Pattern[str], end: int) -> None:
        """Scan up to `end` or a double quote, where the pattern `ordinary` matches plain characters."""
        while self.pos < end and (found := ordinary.match(self.text, self.pos, end)):
            self.pos = found.end()
            if self.pos == end or self.peek('"'):
                return
            self._quote_or_expansion(word, quoted=True)

    def _substitution(self) -> Block:
        outer, self.pending_documents = self.pending_documents, []
        self.expect("(")
        block = self.block()
        self.expect(")")
        self.pending_documents = outer + self.pending_documents
        return block

    def _brackets(self) -> None:
        """Scan past the bracket that closes the one here, which in ${...} is the first }."""
        opener = self.text[self.pos]
        depth = 1
        self.pos += 1
        while depth:
            self.consume(IN_BRACKETS)
            if self.pos == len(self.text):
                raise Unparsable(f"{opener} is not closed")
            if self.peek(CLOSERS[opener]):
                depth -= 1
            elif self.peek(opener) and opener != "{":
                depth += 1
            if self.peek(*"(){}[]"):
                self.pos += 1
            else:
                self._quote_or_expansion(Word(self.pos))

    def arithmetic(self) -> bool:
        """Scan ((...)) if it comes next, and return whether it did.

        `((a); b)` starts the same way but is two subshells, so the scanner may have to go back.
        """
        start = self.pos
        if not self.peek("((") or start in self._not_arithmetic:
            return False
        self.pos += 1
        self._brackets()
        if self.peek(")"):
            self.pos += 1
            self.enclose(start, Construct.ARITHMETIC)
            return True
        for mark in self._marks_between(start, self.pos):
            self.enclosures[mark].clear()
        self._not_arithmetic.add(start)
        self.pos = start
        return False

    def _here_document(self, document: HereDocument) -> None:
        start = end = self.pos
        while end < len(self.text):
            line = self.text[end : self._end_of_line(end)]
            if (line.lstrip("\t") if document.strips_tabs else line) == document.delimiter:
                break
            end = min(end + len(line) + 1, len(self.text))
        else:
            self.ends_in_a_document = True
        if document.expands:
            try:
                self._quoted_text(Word(start), IN_A_HERE_DOCUMENT, end)
            # The shell notices this error only when the command runs, and then continues.
            except Unparsable:
                self.pos = end
                self.enclose(start, Construct.OTHER_EXPANSION)
        self.pos = end
        self.enclose(start, Construct.HERE_DOCUMENT, document)
        self.pos = min(self._end_of_line(end) + 1, len(self.text))
