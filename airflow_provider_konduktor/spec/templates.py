"""Jinja in which an expression only ever yields a value, never YAML."""

import io
import re
import secrets
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jinja2 import Environment, StrictUndefined, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.sandbox import SandboxedEnvironment

from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.spec.text import as_text

MAX_RENDERED_CHARACTERS = 8 << 20
# Any other statement can capture output and rework it, or bring in text from elsewhere.
STATEMENTS = (nodes.Output, nodes.If, nodes.For, nodes.Assign)
LITERAL_HINT = "For a literal {{ or {%, put it between {% raw %} and {% endraw %}."


@dataclass
class Rendered:
    """Text with an opaque token in place of each value. The values go in once the YAML is parsed."""

    text: str
    source_lines: list[int] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    nonce: str = field(default_factory=lambda: "k" + secrets.token_hex(6))

    def token_for(self, value: str) -> str:
        self.values.append(value)
        return f"{self.nonce}v{len(self.values) - 1}x"

    def fill(self, text: str) -> str:
        return re.sub(rf"{self.nonce}v(\d+)x", lambda token: self.values[int(token[1])], text)

    def source_line(self, index: int) -> int:
        """The line of the file that gave the rendered text's line `index`, which counts from 0."""
        if not self.source_lines:
            return index + 1
        return self.source_lines[min(index, len(self.source_lines) - 1)]


class Templates:
    """Renders with a context, and with the macros and filters of a Jinja environment."""

    def __init__(self, context: Mapping[str, Any], environment: Environment | None = None) -> None:
        self._context = context
        self._environment = environment or SandboxedEnvironment(undefined=StrictUndefined)

    def string(self, source: str, where: str) -> str:
        """Render one value."""
        if "{{" not in source and "{%" not in source:
            return source
        # Jinja would turn each carriage return into a line feed.
        rendered = Rendered("")
        guarded = source.replace("\r", rendered.token_for("\r"))
        return rendered.fill(self._render(guarded, rendered, lambda _: where))

    def document(self, source: str, name: str) -> Rendered:
        """Render a file's text."""
        rendered = Rendered("")
        marked = self._render(source, rendered, lambda line: f"{name}:{line}", mark_lines=True)
        mark = re.compile(rf"{rendered.nonce}l(\d+)x")
        rendered.source_lines = [_first_written(mark.split(line)) for line in marked.split("\n")]
        rendered.text = mark.sub("", marked)
        return rendered

    def _render(
        self, source: str, rendered: Rendered, place: Callable[[int], str], mark_lines: bool = False
    ) -> str:
        # Asking for the context keeps Jinja from calling this while it compiles.
        @pass_context
        def finalize(_: object, value: object) -> str:
            if value is None:
                raise ValueError("an expression gave None. Give it a value, or add `| default('', true)`")
            return rendered.token_for(as_text(value))

        environment = self._environment.overlay(
            finalize=finalize,
            autoescape=False,
            keep_trailing_newline=True,
            comment_start_string=f"{rendered.nonce}#",  # Off, for the sake of shell such as ${#list[@]}.
        )
        try:
            tree = environment.parse(source)
            _refuse_other_statements(tree, place)
            if mark_lines:
                _mark_lines(tree, rendered.nonce)
            return _bounded(environment.from_string(tree).generate(self._context))
        except TemplateSyntaxError as error:
            cause = str(error.message).rstrip(".")
            raise SpecError(f"{place(error.lineno)}: Jinja: {cause}. {LITERAL_HINT}") from None
        # Any other error, such as an outage while a Variable is fetched, may pass: Airflow can retry it.
        except (TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno or 1 for frame in frames if frame.filename == "<template>"] or [1]
            raise SpecError(f"{place(lines[-1])}: Jinja: {error}.") from None


def _refuse_other_statements(tree: nodes.Template, place: Callable[[int], str]) -> None:
    for statement in tree.find_all(nodes.Stmt):
        if not isinstance(statement, STATEMENTS) or getattr(statement, "recursive", False):
            raise SpecError(
                f"{place(statement.lineno)}: Jinja: the only statements here are if, for, raw and inline set."
            )


def _mark_lines(tree: nodes.Template, nonce: str) -> None:
    """Start each line with its number, so that errors name the right line after a loop or a condition."""
    for literal in tree.find_all(nodes.TemplateData):
        lines = enumerate(literal.data.split("\n"), literal.lineno)
        literal.data = "\n".join(f"{nonce}l{number}x{line}" for number, line in lines)


def _first_written(pieces: list[str]) -> int:
    """Of a line split at its marks, the number before its first text. A statement can join two lines."""
    marks = list(zip(map(int, pieces[1::2]), pieces[2::2], strict=True)) or [(1, "")]
    return next((number for number, text in marks if text.strip()), marks[0][0])


def _bounded(pieces: Iterable[str]) -> str:
    text = io.StringIO()
    for piece in pieces:
        text.write(piece)
        if text.tell() > MAX_RENDERED_CHARACTERS:
            raise ValueError(f"the template grows past {MAX_RENDERED_CHARACTERS >> 20} MiB")
    return text.getvalue()
