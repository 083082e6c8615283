"""This module bounds the time and the memory that Jinja's expressions take.

Jinja's sandbox limits neither. So every operation is charged to one budget, for the size of what it reads and
of what it creates. An operation whose result can be far larger than its input, such as `center(10**9)`, is
charged before it runs. The budget counts steps and not seconds, so a template gives the same result on any
machine.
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
# These costs are in steps. Reading one item of a list takes one step.
CONTAINER_COST, OPERATION_COST, OBJECT_COST, LONG_NUMBER_COST = 5, 10, 50, 200
# One step reads this many characters, or creates this many.
READ_RATE, CREATE_RATE = 2, 24
# These filters do not look inside their value.
SHALLOW_FILTERS = {"attr", "count", "d", "default", "first", "last", "length", "random"}
SHALLOW_TESTS = {"defined", "undefined", "none", "string", "number", "mapping", "iterable", "sequence"}
# These filters run in C. Jinja's other filters iterate over their value in Python.
FAST_FILTERS = {"float", "indent", "int", "lower", "replace", "safe", "string", "tojson", "trim", "upper"}
TEXTS = (str, bytes)
COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView, ItemsView)


class Budget:
    """This class counts the work left to one task's templates, and raises ValueError past a limit."""

    def __init__(self) -> None:
        self._left: float = MAX_WORK

    def guard(self, environment: Any) -> None:
        """Make an overlay of a sandboxed environment charge for its operators, calls, filters and tests."""
        environment.intercepted_binops = frozenset(environment.binop_table)
        environment.call_binop = lambda _, name, *operands: self._binop(environment, name, *operands)
        environment.call = functools.partial(self._call, environment.call)
        environment.filters = {name: self._metered(name, each) for name, each in environment.filters.items()}
        environment.tests = {
            name: self._metered("default" if name in SHALLOW_TESTS else "string", each)
            for name, each in environment.tests.items()
        }
        # Jinja does not evaluate a filter that takes the context while it compiles a template.
        environment.filters |= {
            f"_budget_{each.__name__}": pass_context(lambda _, *arguments, each=each: each(*arguments))
            for each in (self.read, self.created, self.loop, self.contains)
        }

    def spend(self, steps: float) -> None:
        self._left -= steps
        if self._left < 0:
            raise ValueError(TOO_MUCH_WORK)

    def read(self, value: Any) -> Any:
        """Charge for reading all of a value, and return the value."""
        self.spend(OPERATION_COST)
        self._size(value)
        return value

    def created(self, value: Any) -> Any:
        """Charge for the memory of a new value, and return the value."""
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
        """Charge for a search, and return whether `item in container`."""
        self.spend(OPERATION_COST)
        size = self._size(item)
        if isinstance(container, TEXTS):
            self.spend(len(container) / CREATE_RATE)
        elif isinstance(container, list | tuple | range | ValuesView):
            self.spend(len(container) * max(size, 100) / (1000 if isinstance(item, str) else 100))
        elif isinstance(container, GeneratorType):
            return self.contains(item, list(container))
        return item in container

    def loop(self, items: Iterable[Any], steps_each: int) -> Iterator[Any]:
        """Yield the items, and charge for each one."""
        for item in items:
            self.spend(steps_each)
            yield self.created(item)

    def _reserve(self, characters: float) -> None:
        if characters > MAX_RENDERED_CHARACTERS:
            raise ValueError(TOO_LARGE)
        self.spend(characters / CREATE_RATE)

    def _size(self, value: object) -> int:
        """Charge for reading a value, and return roughly how many characters it has when printed."""
        before = self._left
        unread = [value]
        while unread:
            steps, parts = _contents(unread.pop())
            self.spend(steps + len(parts))
            unread.extend(parts)
        return math.ceil((before - self._left) * READ_RATE)

    def _binop(self, environment: Any, name: str, left: Any, right: Any) -> Any:
        self.spend(OPERATION_COST)
        self._size(left)
        size = self._size(right)
        if name == "**" and isinstance(left, int) and isinstance(right, int):
            if (abs(left).bit_length() - 1) * right > MAX_NUMBER_BITS:
                raise ValueError(NUMBER_TOO_LARGE)
        elif name == "*":
            for items, times in ((left, right), (right, left)):
                is_repetition = isinstance(items, Sized) and isinstance(times, int)
                if is_repetition and len(items) * times > MAX_RENDERED_CHARACTERS:
                    raise ValueError(TOO_LARGE)
        elif name == "%" and isinstance(left, TEXTS):
            self._charge_format(left, list(right) if isinstance(right, tuple) else [right], size)
        return self.created(environment.binop_table[name](left, right))

    def _call(
        self, call: Callable[..., Any], context: object, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        # The sandbox wraps `str.format`, so look at the method inside.
        method = getattr(function, "__wrapped__", function)
        name = str(getattr(method, "__name__", ""))
        owner = getattr(method, "__self__", None)
        if not isinstance(owner, (*TEXTS, *COLLECTIONS)) or name in ("append", "extend", "add"):
            owner = None
        args = tuple(map(materialize, args))
        own = {key: each for key, each in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if name == "dumps" and args:
            self._precharge("tojson", args[0], [own.get("indent"), *(own.get("separators") or ())])
        else:
            self._precharge(name, owner, [*args, *own.values()])
        return self.created(call(context, function, *args, **kwargs))

    def _metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a filter or a test wrapped so that each call is charged as the filter `name`."""
        first = 1 if hasattr(function, "jinja_pass_arg") else 0

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            self.spend(OPERATION_COST)
            if name in SHALLOW_FILTERS:
                return function(*args, **kwargs)
            value, *others = *map(materialize, args[first:]), *kwargs.values()
            is_slow = name in FILTERS and name not in FAST_FILTERS
            if is_slow and isinstance(value, (*TEXTS, *COLLECTIONS, dict, range)):
                # An argument such as attribute="a.b.c" is processed again for each item.
                words = sum(len(each) for each in others if isinstance(each, str) and name not in _MAX_GROWTH)
                self.spend(len(value) * (4 + words / 2))
            if name == "join" and others:
                # The `join` filter takes the separator last. It is charged like `separator.join(items)`.
                self._precharge(name, kwargs.get("d", others[0]), [value, *others])
            else:
                self._precharge(name, value, others)
            return self.created(function(*args[:first], value, *others[: len(args) - first - 1], **kwargs))

        return guarded

    def _precharge(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Charge for a filter, a method or a function that is applied to `subject`, before it runs."""
        self.spend(OPERATION_COST)
        size = self._size(subject)
        others = sum(map(self._size, arguments))
        number = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
        # Searching and stripping can compare each character with each of the argument's.
        self.spend(size * others / 20_000)
        if name in ("center", "ljust", "rjust", "zfill", "to_bytes", "randbytes", "getrandbits"):
            self._reserve(number)
        elif name in ("batch", "slice", "round"):
            self.spend(min(number, MAX_WORK) * (number if name == "round" else 2))
        elif name == "generate_lorem_ipsum":
            self.spend(min(max(number, 5), MAX_WORK) * min(max(number, 100), MAX_WORK) * 10)
        elif name in ("format", "format_map", "strftime"):
            pattern = arguments[0] if name == "strftime" and arguments else subject
            self._charge_format(pattern, arguments, others)
        elif name in _MAX_GROWTH:
            self._reserve(min(_MAX_GROWTH[name](subject, arguments, size, number + others), 1 << 60))
        if name in ("pprint", "striptags", "urlize", "wordwrap") or _is_quadratic(name, arguments):
            self.spend(size * size / 500)

    def _charge_format(self, pattern: object, arguments: list[Any], size: int) -> None:
        """Charge for the longest text that a % or {} format can produce from arguments of this size."""
        text = str(pattern)
        fields = text.count("%") + text.count("{")
        self.spend(fields * OPERATION_COST)
        specs = " ".join(re.findall(r"[%)][-+ #\d.]+|:[^{}:]*\}", text))
        widths = sum(int(each[:12]) for each in re.findall(r"(?!0)\d+", specs))
        if re.search(r"%[-+ #\d.]*\*|\{[^{}]*:[^{}]*\{", text):  # An argument gives the width.
            digits = re.findall(r"\d+", str(arguments))
            widths += fields * max((int(each[:12]) for each in digits), default=0)
        self._reserve(widths + fields * size)


def _contents(value: Any) -> tuple[float, Any]:
    """Return what it costs to read a value without its parts, and those parts."""
    if isinstance(value, TEXTS):
        return len(value) / READ_RATE, ()
    if isinstance(value, int):
        # Long numbers cost more, because many can be chosen to share a hash, which makes a set slow.
        return (LONG_NUMBER_COST + value.bit_length() if value.bit_length() > 60 else 2), ()
    if value is None or isinstance(value, float):
        return 2, ()
    if isinstance(value, range):
        return len(value) * _contents(abs(value.start) + abs(value.stop))[0], ()
    if isinstance(value, dict):
        return CONTAINER_COST, (value.keys(), value.values())
    if isinstance(value, COLLECTIONS):
        return CONTAINER_COST, value
    if isinstance(value, Namespace):
        return OBJECT_COST, [object.__getattribute__(value, "__dict__")]
    return OBJECT_COST, [value.__self__] if isinstance(value, MethodType) else ()


def materialize(value: Any) -> Any:
    """Return a filter's lazy result as a list, whose size is known."""
    return list(value) if isinstance(value, Iterator) and not isinstance(value, LoopContext) else value


def _is_quadratic(name: str, arguments: list[Any]) -> bool:
    if name == "sum":
        return any(isinstance(each, COLLECTIONS) for each in arguments)
    return name in ("encode", "decode") and bool(re.search("(?i)puny|idna", str(arguments)))


def _replace_growth(subject: Any, arguments: list[Any], size: int, added: int) -> int:
    counts = [subject.count(str(argument)) for argument in arguments] if isinstance(subject, str) else []
    return max(counts, default=size) * added


def _json_growth(subject: Any, arguments: list[Any], size: int, _added: int) -> int:
    indent = sum(len(argument) for argument in arguments if isinstance(argument, str))
    indent += sum(argument for argument in arguments if isinstance(argument, int))
    depth = 0
    level = [subject]
    while indent and level:
        depth += 1
        level = [part for each in level for part in _contents(each)[1]]
    # Each line has an indent for each level above it.
    return size * depth * indent // 4


# These operations can make text much longer. Each function returns the most characters that its operation
# can add. Its arguments are the subject, the operation's arguments, the subject's size, and the size of the
# arguments plus the largest number among them.
_MAX_GROWTH: dict[str, Callable[[Any, list[Any], int, int], int]] = {
    "replace": _replace_growth,
    "join": lambda _, arguments, size, __: (
        size * (len(arguments[0]) if arguments and isinstance(arguments[0], Sized) else 0)
    ),
    "indent": lambda subject, _, __, added: (len(str(subject).splitlines()) + 1) * added,
    "tojson": _json_growth,
    **dict.fromkeys(
        ("expandtabs", "translate", "urlize", "wordwrap"), lambda _, __, size, added: size * added
    ),
}


class _ChargeInserter(NodeTransformer):
    """This transformer adds charges for the operations that Jinja's sandbox has no hook for."""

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
        return _through("created", node) if is_a_copy else node


def _through(name: str, node: nodes.Node, *arguments: nodes.Node) -> nodes.Expr:
    """Return an expression that passes `node` through the Budget method of this name."""
    return nodes.Filter(node, f"_budget_{name}", list(arguments), [], None, None, lineno=node.lineno)


def _read(node: nodes.Expr) -> nodes.Expr:
    return node if isinstance(node, nodes.Const) and len(str(node.value)) < 100 else _through("read", node)


def add_charges(tree: nodes.Template, environment: Environment) -> nodes.Template:
    """Return a parsed template that is charged for its loops, comparisons and concatenations."""
    _ChargeInserter().visit(tree)
    tree.set_environment(environment)
    return tree
