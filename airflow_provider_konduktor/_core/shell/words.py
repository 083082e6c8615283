"""Scan the words of a shell script: quotes, expansions and the bodies of here-documents."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable

from airflow_provider_konduktor._core.shell.tree import Block, Command, Enclosure, HereDocument, Within, Word

BLANKS = re.compile(r"(?:[ \t]+|\\\n)*")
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
    """Moves through `text`, and notes what each of the offsets `marks` is inside."""

    def __init__(self, text: str, marks: Iterable[int]) -> None:
        self.text = text
        self.at = 0
        self.enclosures: dict[int, list[Enclosure]] = {mark: [] for mark in sorted(marks)}
        self.pending_documents: list[HereDocument] = []
        self.ends_in_a_document = False
        self._marks = list(self.enclosures)
        self._not_arithmetic: set[int] = set()

    @abstractmethod
    def block(self, *until: str) -> Block: ...

    def enclose(self, start: int, within: Within, part: Word | Command | HereDocument | None = None) -> None:
        """Note a construct that began at `start` and has just ended."""
        for mark in self._marks_between(start, self.at):
            self.enclosures[mark].append((within, part))

    def _marks_between(self, start: int, end: int) -> list[int]:
        return self._marks[bisect_left(self._marks, start) : bisect_left(self._marks, end)]

    def sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self.at)

    def take(self, pattern: re.Pattern[str]) -> str:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found[0] if found else ""

    def expect(self, text: str) -> None:
        if not self.sees(text):
            raise Unparsable(f"{text} is missing")
        self.at += len(text)

    def skip_blanks(self) -> None:
        """Skip blanks and a comment, but no line break."""
        self.take(BLANKS)
        if self.sees("#"):
            start, self.at = self.at, self._end_of_line(self.at)
            self.enclose(start, Within.COMMENT)

    def skip_lines(self) -> None:
        """Skip blanks, comments and line breaks, with the here-documents that follow them."""
        self.skip_blanks()
        while self.sees("\n"):
            self.at += 1
            documents, self.pending_documents = self.pending_documents, []
            for document in documents:
                self._here_document(document)
            self.skip_blanks()

    def _end_of_line(self, start: int) -> int:
        return len(self.text) if (end := self.text.find("\n", start)) < 0 else end

    def word(self) -> Word:
        word = Word(self.at)
        while True:
            self.take(IN_A_WORD)
            if self.sees("'", '"', "\\", "$", "`"):
                self._quote_or_expansion(word)
            elif self.sees("<(", ">("):
                start, self.at = self.at, self.at + 1
                self._substitution()
                self.enclose(start, Within.PROCESS_SUBSTITUTION)
            elif not (self.sees("(") and self.at > word.start and self._parentheses(word)):
                break
        if self.at == word.start:
            raise Unparsable(f"{self.text[self.at : self.at + 1]!r} is not expected")
        word.end, word.text = self.at, self.text[word.start : self.at]
        self.enclose(word.start, Within.WORD, word)
        return word

    def _parentheses(self, word: Word) -> bool:
        """Scan an array's items or a glob group, and return whether it was one."""
        start = self.at
        if ASSIGNMENT.fullmatch(self.text, word.start, start):
            self.at += 1
            self.skip_lines()
            while not self.sees(")"):
                word.substitutions += self.word().substitutions
                self.skip_lines()
            self.at += 1
        elif self.text[start - 1] in "?*+@!":
            self._brackets()
            self.enclose(start, Within.OTHER_EXPANSION)
        return self.at > start

    def _quote_or_expansion(self, word: Word, quoted: bool = False) -> None:
        start = self.at
        if self.sees("\\", "$$"):
            self.at = min(start + 2, len(self.text))
        elif self.sees("'"):
            self._quotes(SINGLE_QUOTES, Within.SINGLE_QUOTES)
        elif self.sees("`") or (self.sees("$'") and not quoted):
            self._quotes(OTHER_QUOTES, Within.OTHER_EXPANSION)
        elif self.sees('"'):
            self.at += 1
            self._quoted_text(word, IN_DOUBLE_QUOTES, len(self.text))
            self.expect('"')
            self.enclose(start, Within.DOUBLE_QUOTES)
        else:
            self.at += 1
            if self.sees("{", "["):
                self._brackets()
                self.enclose(start, Within.OTHER_EXPANSION)
            elif self.sees("(") and not self.arithmetic():
                word.substitutions.append(self._substitution())

    def _quotes(self, pattern: re.Pattern[str], within: Within) -> None:
        start = self.at
        if not self.take(pattern):
            raise Unparsable("a quote is not closed")
        self.enclose(start, within)

    def _quoted_text(self, word: Word, ordinary: re.Pattern[str], end: int) -> None:
        while self.at < end and (found := ordinary.match(self.text, self.at, end)):
            self.at = found.end()
            if self.at == end or self.sees('"'):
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
        """Scan to the bracket that closes the one here. In ${...} the first } does."""
        opener, depth = self.text[self.at], 1
        self.at += 1
        while depth:
            self.take(IN_BRACKETS)
            if self.at == len(self.text):
                raise Unparsable(f"{opener} is not closed")
            if (character := self.text[self.at]) in "(){}[]":
                depth += (character == opener != "{") - (character == CLOSERS[opener])
                self.at += 1
            else:
                self._quote_or_expansion(Word(self.at))

    def arithmetic(self) -> bool:
        """Scan ((...)), and return whether it was that. `((a); b)` is two subshells."""
        start = self.at
        if not self.sees("((") or start in self._not_arithmetic:
            return False
        self.at += 1
        self._brackets()
        if self.sees(")"):
            self.at += 1
            self.enclose(start, Within.ARITHMETIC)
            return True
        for mark in self._marks_between(start, self.at):
            self.enclosures[mark].clear()
        self._not_arithmetic.add(start)
        self.at = start
        return False

    def _here_document(self, document: HereDocument) -> None:
        start = end = self.at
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
            except Unparsable:  # The shell finds that only when the command runs, and goes on.
                self.at = end
                self.enclose(start, Within.OTHER_EXPANSION)
        self.at = end
        self.enclose(start, Within.HERE_DOCUMENT, document)
        self.at = min(self._end_of_line(end) + 1, len(self.text))
