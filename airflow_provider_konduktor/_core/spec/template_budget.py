"""Bound the time and memory that Jinja's expressions take.

Jinja's sandbox limits neither. So every operation pays from one budget for the size of what it reads and of
what it makes. One whose result can be far larger than its input, such as `center(10**9)`, pays in advance.
The budget counts steps and not seconds, so a template gives the same result on any machine.
"""

import functools
import math
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sized, ValuesView
from types import GeneratorType, MethodType
from typing import Any

from jinja2 import Environment, nodes, pass_context
from jinja2.filters import FILTERS
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_RENDERED_CHARACTERS = 8 << 20
MAX_WORK = 1_000_000
MAX_NUMBER_BITS = 4096
TOO_LARGE = f"the template grows past the limit of {MAX_RENDERED_CHARACTERS >> 20} MiB"
TOO_MUCH_WORK = (
    f"the expressions take more than the limit of {MAX_WORK:,} operations on items and characters. "
    "Compute the value in a task, and pass it as an XCom"
)
NUMBER_TOO_LARGE = f"a number is larger than the limit of {MAX_NUMBER_BITS:,} bits"
# The costs, in steps. To read one item of a list is one step.
CONTAINER, OPERATION, OTHER_OBJECT, LONG_NUMBER = 5, 10, 50, 200
CHARACTERS_READ_A_STEP, CHARACTERS_MADE_A_STEP = 2, 24
# These filters do not look inside their value.
SHALLOW_FILTERS = {"attr", "count", "d", "default", "first", "last", "length", "random"}
SHALLOW_TESTS = {"defined", "undefined", "none", "string", "number", "mapping", "iterable", "sequence"}
# These run in C. Jinja's other filters go through their value in Python.
QUICK_FILTERS = {"float", "indent", "int", "lower", "replace", "safe", "string", "tojson", "trim", "upper"}
TEXTS = (str, bytes)
COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class Budget:
    """The work that the templates of one task may still do. Each method raises ValueError past a limit."""

    def __init__(self) -> None:
        self._left: float = MAX_WORK

    def guard(self, environment: Any) -> None:
        """Make an overlay of a sandboxed environment pay for its operators, calls, filters and tests."""
        environment.intercepted_binops = frozenset(environment.binop_table)
        environment.call_binop = lambda _, name, *operands: self._operate(environment, name, *operands)
        environment.call = functools.partial(self._call, environment.call)
        environment.filters = {name: self._filter(name, each) for name, each in environment.filters.items()}
        environment.tests = {
            name: self._filter("default" if name in SHALLOW_TESTS else "string", each)
            for name, each in environment.tests.items()
        }
        # Asking for the context keeps Jinja from calling these while it compiles.
        environment.filters |= {
            f"_budget_{each.__name__}": pass_context(lambda _, *arguments, each=each: each(*arguments))
            for each in (self.read, self.made, self.loop, self.contains)
        }

    def spend(self, steps: float) -> None:
        self._left -= steps
        if self._left < 0:
            raise ValueError(TOO_MUCH_WORK)

    def read(self, value: Any) -> Any:
        """Pay for reading all of a value, and return it."""
        self.spend(OPERATION)
        self._size(value)
        return value

    def made(self, value: Any) -> Any:
        """Pay for the memory of a new value, and return it."""
        if isinstance(value, TEXTS):
            self._reserve(len(value))
        elif isinstance(value, list | tuple | set | dict):
            self.spend(len(value) / 2)
        elif isinstance(value, int) and value.bit_length() > MAX_NUMBER_BITS:
            raise ValueError(NUMBER_TOO_LARGE)
        elif isinstance(value, GeneratorType):
            return self.loop(value, 1)
        return value

    def contains(self, item: Any, container: Any) -> bool:
        """Pay for a search, and return whether `item in container`."""
        self.spend(OPERATION)
        size = self._size(item)
        if isinstance(container, TEXTS):
            self.spend(len(container) / CHARACTERS_MADE_A_STEP)
        elif isinstance(container, list | tuple | range | ValuesView):
            self.spend(len(container) * max(size, 100) / (1000 if isinstance(item, str) else 100))
        elif isinstance(container, GeneratorType):
            return self.contains(item, list(container))
        return item in container

    def loop(self, items: Iterable[Any], steps_each: int) -> Iterator[Any]:
        for item in items:
            self.spend(steps_each)
            yield self.made(item)

    def _reserve(self, characters: float) -> None:
        if characters > MAX_RENDERED_CHARACTERS:
            raise ValueError(TOO_LARGE)
        self.spend(characters / CHARACTERS_MADE_A_STEP)

    def _size(self, value: object) -> int:
        """Pay for reading a value, and return about how many characters it has when it is printed."""
        before, unread = self._left, [value]
        while unread:
            steps, parts = _contents(unread.pop())
            self.spend(steps + len(parts))
            unread.extend(parts)
        return math.ceil((before - self._left) * CHARACTERS_READ_A_STEP)

    def _operate(self, environment: Any, name: str, left: Any, right: Any) -> Any:
        self.spend(OPERATION)
        _, size = self._size(left), self._size(right)
        if name == "**" and isinstance(left, int) and isinstance(right, int):
            if (abs(left).bit_length() - 1) * right > MAX_NUMBER_BITS:
                raise ValueError(NUMBER_TOO_LARGE)
        elif name == "*":
            for items, times in ((left, right), (right, left)):
                if (
                    isinstance(items, Sized)
                    and isinstance(times, int)
                    and len(items) * times > MAX_RENDERED_CHARACTERS
                ):
                    raise ValueError(TOO_LARGE)
        elif name == "%" and isinstance(left, TEXTS):
            self._format(left, list(right) if isinstance(right, tuple) else [right], size)
        return self.made(environment.binop_table[name](left, right))

    def _call(
        self, call: Callable[..., Any], context: object, function: Any, /, *given: Any, **named: Any
    ) -> Any:
        # The sandbox wraps a text's `format`.
        method = getattr(function, "__wrapped__", function)
        name, owner = str(getattr(method, "__name__", "")), getattr(method, "__self__", None)
        if not isinstance(owner, (*TEXTS, *COLLECTIONS)) or name in ("append", "extend", "add"):
            owner = None
        given = tuple(map(listed, given))
        own = {key: each for key, each in named.items() if key not in ("_loop_vars", "_block_vars")}
        if name == "dumps" and given:
            self._pay_ahead("tojson", given[0], [own.get("indent"), *(own.get("separators") or ())])
        else:
            self._pay_ahead(name, owner, [*given, *own.values()])
        return self.made(call(context, function, *given, **named))

    def _filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = 1 if hasattr(function, "jinja_pass_arg") else 0

        @functools.wraps(function)
        def guarded(*given: Any, **named: Any) -> Any:
            self.spend(OPERATION)
            if name in SHALLOW_FILTERS:
                return function(*given, **named)
            value, *others = *map(listed, given[first:]), *named.values()
            if (
                name in FILTERS
                and name not in QUICK_FILTERS
                and isinstance(value, (*TEXTS, *COLLECTIONS, dict, range))
            ):
                # An argument such as attribute="a.b.c" is gone through for each item.
                words = sum(len(each) for each in others if isinstance(each, str) and name not in _MAKERS)
                self.spend(len(value) * (4 + words / 2))
            # The filter has the separator last, and the method first.
            subject, rest = (
                (named.get("d", others[0]), [value, *others])
                if name == "join" and others
                else (value, others)
            )
            self._pay_ahead(name, subject, rest)
            return self.made(function(*given[:first], value, *others[: len(given) - first - 1], **named))

        return guarded

    def _pay_ahead(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Pay for a filter, a method or a function before it runs. `subject` is what it is applied to."""
        self.spend(OPERATION)
        size, others = self._size(subject), sum(map(self._size, arguments))
        numbers = [abs(each) for each in arguments if isinstance(each, int)]
        number = max(numbers, default=0)
        # Searching and stripping can compare each character with each of the argument's.
        self.spend(size * others / 20_000)
        if name in ("center", "ljust", "rjust", "zfill", "to_bytes", "randbytes", "getrandbits"):
            self._reserve(number)
        elif name in ("batch", "slice", "round"):
            self.spend(min(number, MAX_WORK) * (number if name == "round" else 2))
        elif name == "generate_lorem_ipsum":
            self.spend(min(max(number, 5), MAX_WORK) * min(max(number, 100), MAX_WORK) * 10)
        elif name in ("format", "format_map", "strftime"):
            self._format(arguments[0] if name == "strftime" and arguments else subject, arguments, others)
        elif name in _MAKERS:
            self._reserve(min(_MAKERS[name](subject, arguments, size, number + others), 1 << 60))
        if name in ("pprint", "striptags", "urlize", "wordwrap") or _is_quadratic(name, arguments):
            self.spend(size * size / 500)

    def _format(self, pattern: object, arguments: list[Any], size: int) -> None:
        text = str(pattern)
        fields = text.count("%") + text.count("{")
        self.spend(fields * OPERATION)
        specs = " ".join(re.findall(r"[%)][-+ #\d.]+|:[^{}:]*\}", text))
        widths = sum(int(each[:12]) for each in re.findall(r"(?!0)\d+", specs))
        if re.search(r"%[-+ #\d.]*\*|\{[^{}]*:[^{}]*\{", text):  # An argument gives the width.
            digits = re.findall(r"\d+", str(arguments))
            widths += fields * max((int(each[:12]) for each in digits), default=0)
        self._reserve(widths + fields * size)


def _contents(value: Any) -> tuple[float, Any]:
    """Return what it costs to read a value without its parts, and those parts."""
    if isinstance(value, TEXTS):
        return len(value) / CHARACTERS_READ_A_STEP, ()
    if isinstance(value, int):
        # Long numbers can be chosen so that all have one hash.
        return (LONG_NUMBER + value.bit_length() if value.bit_length() > 60 else 2), ()
    if value is None or isinstance(value, float):
        return 2, ()
    if isinstance(value, range):
        return len(value) * _contents(abs(value.start) + abs(value.stop))[0], ()
    if isinstance(value, dict):
        return CONTAINER, (value.keys(), value.values())
    if isinstance(value, COLLECTIONS):
        return CONTAINER, value
    if isinstance(value, Namespace):
        return OTHER_OBJECT, [object.__getattribute__(value, "__dict__")]
    return OTHER_OBJECT, [value.__self__] if isinstance(value, MethodType) else ()


def listed(value: Any) -> Any:
    """Return a filter's lazy result as a list, whose size is known."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


def _is_quadratic(name: str, arguments: list[Any]) -> bool:
    if name == "sum":
        return any(isinstance(each, COLLECTIONS) for each in arguments)
    return name in ("encode", "decode") and bool(re.search("(?i)puny|idna", str(arguments)))


def _replaced(subject: Any, arguments: list[Any], size: int, added: int) -> int:
    olds = (str(each) for each in arguments) if isinstance(subject, str) else ()
    return max((subject.count(each) for each in olds), default=size) * added


def _indented_json(subject: Any, arguments: list[Any], size: int, _added: int) -> int:
    indent = sum(
        len(each) if isinstance(each, str) else each for each in arguments if isinstance(each, int | str)
    )
    depth, level = 0, [subject]
    while indent and level:
        depth, level = depth + 1, [part for each in level for part in _contents(each)[1]]
    # Each line has an indent for each level above it.
    return size * depth * indent // 4


# For these, the most characters that they can add, from the subject, the arguments, the subject's size, and
# the size of the arguments with the largest number among them.
_MAKERS: dict[str, Callable[[Any, list[Any], int, int], int]] = {
    "replace": _replaced,
    "join": lambda _, arguments, size, __: (
        size * (len(arguments[0]) if arguments and isinstance(arguments[0], Sized) else 0)
    ),
    "indent": lambda subject, _, __, added: (len(str(subject).splitlines()) + 1) * added,
    "tojson": _indented_json,
    **dict.fromkeys(
        ("expandtabs", "translate", "urlize", "wordwrap"), lambda _, __, size, added: size * added
    ),
}


class _Payments(NodeTransformer):
    """Adds payments for the operations that Jinja's sandbox has no hook for."""

    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        size = sum(1 for _ in node.find_all(nodes.Node)) if isinstance(node, nodes.For) else 0
        if isinstance(node, nodes.Compare) and [each.op for each in node.ops] in (["in"], ["notin"]):
            found = _through("contains", self.visit(node.expr), self.visit(node.ops[0].expr))
            return found if node.ops[0].op == "in" else nodes.Not(found, lineno=node.lineno)
        self.generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("loop", node.iter, nodes.Const(3 * size))
            case nodes.Concat():
                node.nodes = [_read(each) for each in node.nodes]
            case nodes.Compare() | nodes.Operand():
                node.expr = _read(node.expr)
            case nodes.Pair():
                node.key = _read(node.key)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
                node.arg = _read(node.arg)
            case nodes.Call() | nodes.Filter() | nodes.Test() if node.dyn_args:
                node.dyn_args = _read(node.dyn_args)
        is_a_copy = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("made", node) if is_a_copy else node


def _through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, f"_budget_{name}", list(arguments), [], None, None, lineno=node.lineno)


def _read(node: nodes.Expr) -> nodes.Expr:
    return node if isinstance(node, nodes.Const) and len(str(node.value)) < 100 else _through("read", node)


def with_payments(tree: nodes.Template, environment: Environment) -> nodes.Template:
    """Return a parsed template that pays for its loops, comparisons and concatenations."""
    _Payments().visit(tree)
    tree.set_environment(environment)
    return tree
