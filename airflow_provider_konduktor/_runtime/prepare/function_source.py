"""Find what a function needs from its DAG file: the imports, constants, helpers and classes that it uses.

The pod's Python may be another version than the worker's, so code goes as source and not as a pickle. A
constant that is plain data goes as its value, since the worker may have computed it. Any other name goes as
the statements that define it, and what those use is followed in turn.
"""

import __future__

import ast
import dis
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn, TypeGuard

from airflow_provider_konduktor.exceptions import SpecError

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
CONTROL_FLOW = (ast.If, ast.For, ast.While, ast.Try, ast.Match)
SCALARS = (type(None), bool, int, float, complex, str, bytes)
COLLECTIONS = (list, tuple, set, frozenset, dict)
WORKER_ONLY = ("airflow", "airflow_provider_konduktor")


@dataclass(frozen=True, order=True)
class Statement:
    """The source of one statement, which begins on the file's line `line`. It may be indented."""

    line: int
    text: str


class FunctionSource:
    """Collects the parts of a function's file that must be in the pod.

    Attributes:
        definition: The function itself, without its decorators.
        statements: The other statements to run, in any order.
        constants: The values of the names that hold plain data.
    """

    def __init__(self, function: FunctionType) -> None:
        self.statements: set[Statement] = set()
        self.constants: dict[str, Any] = {}
        self.has_lazy_annotations = bool(function.__code__.co_flags & __future__.annotations.compiler_flag)
        self._function = function
        try:
            self._lines, _ = inspect.findsource(function)
        except OSError:
            raise SpecError(
                f"The source of {function.__name__} cannot be read. Define it in a .py file."
            ) from None
        tree = ast.parse("".join(self._lines))
        self._node = next(node for node in ast.walk(tree) if _defines(node, function))
        enclosing = [
            node for node in ast.walk(tree) if isinstance(node, FUNCTIONS) and _contains(node, self._node)
        ]
        self._scopes = [list(_statements_in(scope)) for scope in (*reversed(enclosing), tree)]
        self._seen: dict[str, Any] = {}
        self.definition = self._source(self._node, self._node.lineno)
        self._add_closure(function)
        for name in sorted(_global_names(function.__code__)):
            self._add_name(name)

    def add_object(self, value: Any) -> bool:
        """Add the definition of a function or a class of this file, and return whether it is one."""
        if not isinstance(value, FunctionType | type) or value.__module__ != self._function.__module__:
            return False
        if not any(self._bindings(value.__name__, scope) for scope in self._scopes):
            return False
        self._add(value.__name__, value)
        return True

    def _add_closure(self, function: FunctionType) -> None:
        if any(
            isinstance(node, ast.Nonlocal) and {*node.names} & {*function.__code__.co_freevars}
            for node in self._nodes_of(function)
        ):
            self._refuse(function.__name__, "changes a variable of the function around it, with nonlocal")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                if name != "__class__":
                    self._add(name, cell.cell_contents)

    def _nodes_of(self, function: FunctionType) -> Iterator[ast.AST]:
        definitions = (node for scope in self._scopes for node in scope if _defines(node, function))
        return (each for node in definitions for each in ast.walk(node))

    def _add_name(self, name: str) -> None:
        """Add a name that a statement reads. One with no value here is a builtin, or is set in the pod."""
        if name in self._seen or name.startswith("__"):
            return
        if name in self._function.__globals__:
            self._add(name, self._function.__globals__[name])
        elif any(self._bindings(name, scope) for scope in self._scopes[:-1]):
            self._add(name, ...)  # Only its statement shows what a variable of a finished call was.

    def _add(self, name: str, value: Any) -> None:
        if name == self._function.__name__:
            return
        if name in self._seen:
            if self._seen[name] is not value and self._seen[name] is not ...:
                self._refuse(name, "has different values in the file and in a function of it. Rename one")
            return
        self._seen[name] = value
        # After `except ImportError: torch = None`, the pod must try the import for itself.
        if _is_plain(value) and not (value is None and self._is_imported(name)):
            self.constants[name] = value
        else:
            self._add_definition(name, value)

    def _is_imported(self, name: str) -> bool:
        nodes = [node for scope in self._scopes for node in self._bindings(name, scope)]
        return len(nodes) > 1 and any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)

    def _add_definition(self, name: str, value: Any) -> None:
        scope = next((scope for scope in self._scopes if self._bindings(name, scope)), [])
        if not (nodes := self._bindings(name, scope)):
            self._refuse(
                name, "is not set by an import, a def, a class or an assignment. Pass it as an argument"
            )
        if imports := [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]:
            self._add_imports(name, value, imports)
            if any(_imports(node, name, value) for node in imports):
                return
        for member in _members(value):
            if self._shares_scope(member):
                self._add_closure(member)
        # A decorator may have put functions or classes of this file in a collection.
        for item in (
            (value.values() if isinstance(value, dict) else value) if type(value) in COLLECTIONS else ()
        ):
            self.add_object(item)
        own = [node for node in nodes if node not in imports]
        if named := [node for node in own if _defines(node, getattr(value, "__wrapped__", value))]:
            own = [*named]
        for node in (*own, *(node for node in scope if _changes(node, name))):
            self._add_statement(node if node in named else self._with_control_flow(node, scope), name)

    def _with_control_flow(self, node: ast.stmt, scope: list[ast.stmt]) -> ast.stmt:
        """Return the `if`, the loop or the `try` around a statement, or else the statement."""
        around = (each for each in scope if isinstance(each, CONTROL_FLOW) and _contains(each, node))
        return next((each for each in around if not _contains(each, self._node)), node)

    def _shares_scope(self, other: Any) -> bool:
        """Return whether `other` was defined within a function that is also around the task's function."""
        if (
            not isinstance(other, FunctionType)
            or other.__code__.co_filename != self._function.__code__.co_filename
        ):
            return False
        scope = other.__code__.co_qualname.rpartition(".<locals>.")[0]
        return self._function.__code__.co_qualname.startswith(f"{scope}.<locals>.")

    def _add_imports(self, name: str, value: Any, nodes: list[ast.Import | ast.ImportFrom]) -> None:
        """Add each import that gave the name its value, without the other names that it imports."""
        for node in nodes:
            if alias := _imports(node, name, value):
                module = alias.name if isinstance(node, ast.Import) else node.module or ""
                if module.partition(".")[0] in WORKER_ONLY:
                    self._refuse(
                        name, f"comes from {module}, which the pod lacks. Pass a value as an argument"
                    )
                only = (
                    ast.Import([alias])
                    if isinstance(node, ast.Import)
                    else ast.ImportFrom(module, [alias], 0)
                )
                self.statements.add(Statement(node.lineno, f"{ast.unparse(only)}\n"))

    def _add_statement(self, node: ast.stmt, name: str) -> None:
        first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
        self.statements.add(self._source(node, first))
        flags = __future__.annotations.compiler_flag if self.has_lazy_annotations else 0
        code = compile(ast.Module([node], []), name, "exec", flags, dont_inherit=True)
        names = _global_names(code)
        if isinstance(node, ast.ClassDef):  # Dataclasses and pydantic read the annotations of the fields.
            fields = (each.annotation for each in node.body if isinstance(each, ast.AnnAssign))
            names |= {each.id for field in fields for each in ast.walk(field) if isinstance(each, ast.Name)}
        for each in sorted(names):
            self._add_name(each)

    def _source(self, node: ast.stmt, first: int) -> Statement:
        lines = self._lines[first - 1 : node.end_lineno]
        is_alone = isinstance(node, DEFINITIONS) or lines[0][: node.col_offset].strip() == ""
        return Statement(first, "".join(lines) if is_alone else f"{ast.unparse(node)}\n")

    @staticmethod
    def _bindings(name: str, scope: list[ast.stmt]) -> list[ast.stmt]:
        return [node for node in scope if name in _bound_names(node)]

    def _refuse(self, name: str, problem: str) -> NoReturn:
        where = f"{Path(self._function.__code__.co_filename).name}:{self._node.lineno}"
        subject = "" if name == self._function.__name__ else f" needs {name}, which"
        raise SpecError(f"{where}: {self._function.__name__}{subject} {problem}.")


def _defines(node: ast.AST, function: Any) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    if not (isinstance(node, FUNCTIONS) and isinstance(function, FunctionType)):
        return False
    first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
    return (node.name, first) == (function.__code__.co_name, function.__code__.co_firstlineno)


def _contains(outer: ast.AST, inner: ast.AST) -> bool:
    return outer is not inner and any(node is inner for node in ast.walk(outer))


def _statements_in(scope: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements of a module or a function, including those under `with`, `if` and `try`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*DEFINITIONS, ast.expr)):
            yield from _statements_in(node)


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
        return [node.target]
    return node.targets if isinstance(node, ast.Assign) else []


def _bound_names(node: ast.stmt) -> set[str]:
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {name for alias in node.names for name in _imported_names(node, alias)}
    names = (each for target in _targets(node) for each in ast.walk(target) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}


def _imported_names(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> list[str]:
    if isinstance(node, ast.ImportFrom) and alias.name == "*":
        return dir(sys.modules.get(node.module or ""))
    return [alias.asname or alias.name.partition(".")[0]]


def _imports(node: ast.Import | ast.ImportFrom, name: str, value: Any) -> ast.alias | None:
    """Return the part of an import that gave the name this value. Of try and except, only one has run."""
    for alias in (alias for alias in node.names if name in _imported_names(node, alias)):
        found: ModuleType | None
        if isinstance(node, ast.Import):
            found = (
                sys.modules.get(alias.name if alias.asname else name) if alias.name in sys.modules else None
            )
        else:
            found = getattr(
                sys.modules.get(node.module or ""), name if alias.name == "*" else alias.name, None
            )
        if found is value or (value is ... and found is not None):
            return alias
    return None


def _changes(node: ast.stmt, name: str) -> bool:
    """Return whether the statement is like `name[key] = value`, `name.key = value` or `name.add(value)`."""
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    for target in [node.value.func] if is_call else _targets(node):  # type: ignore[attr-defined]
        root = target
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if root is not target and isinstance(root, ast.Name) and root.id == name:
            return True
    return False


def _members(value: Any) -> list[Any]:
    members = list(vars(value).values()) if isinstance(value, type) else [value]
    return [inspect.unwrap(getattr(each, "__func__", each)) for each in members if callable(each)]


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) not in COLLECTIONS:
        return type(value) in SCALARS
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return depth < 50 and all(_is_plain(item, depth + 1) for item in items)


def _global_names(outer: CodeType) -> set[str]:
    """Return the global names that the code reads, in itself and in the functions and classes within it."""
    read, codes = set[str](), [outer]
    for code in codes:
        codes += (const for const in code.co_consts if isinstance(const, CodeType))
        names = defaultdict(set)
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
                names[instruction.opname].add(instruction.argval)
        # The body of a class may read a global of the same name as one of its own, as in `rate = rate`.
        read |= names["LOAD_GLOBAL"] | names["LOAD_NAME"] | names["LOAD_FROM_DICT_OR_GLOBALS"]
    return read
