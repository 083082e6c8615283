"""`$VAR` and `${VAR}` in `workdir` and `file_mounts`."""

import re
from collections.abc import Collection, Iterator

from airflow_provider_konduktor._core.spec.fields import MAX_PATH
from airflow_provider_konduktor._core.spec.sections import Remark
from airflow_provider_konduktor._core.spec.text import as_text
from airflow_provider_konduktor._core.spec.tree import KeyPath, Node, dig

VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.A)
# Far more than the paths of any task that is within the limits.
MAX_ADDED = 100 * MAX_PATH
MAX_WARNINGS = 20


class Substitution:
    """One pass, from the task's `envs` alone. An unknown name stays as it is written, with a warning."""

    def __init__(self, envs: object, secret_names: Collection[str]) -> None:
        self.problems: list[Remark] = []
        self.warnings: list[Remark] = []
        self._envs = envs
        self._secret_names = secret_names
        self._added = 0

    def applied(self, tree: Node) -> Node:
        keys = (key for key in ("workdir", "file_mounts") if key in tree.value)
        return Node(tree.value | {key: self._node(tree.value[key], (key,)) for key in keys}, tree.place)

    def _node(self, node: Node, path: KeyPath) -> Node:
        if isinstance(node.value, dict):
            return Node(dict(self._entries(node.value, path)), node.place)
        if isinstance(node.value, list):
            return Node([self._node(each, path) for each in node.value], node.place)
        return Node(self._text(node.value, path), node.place) if isinstance(node.value, str) else node

    def _entries(self, entries: dict[str, Node], path: KeyPath) -> Iterator[tuple[str, Node]]:
        seen = set()
        for written, child in entries.items():
            if (key := self._text(written, path)) in seen:
                self.problems.append(((*path, key), "is given twice, once its variables are put in."))
            seen.add(key)
            yield key, self._node(child, (*path, key))

    def _text(self, text: str, path: KeyPath) -> str:
        def value_of(found: re.Match[str]) -> str:
            if (name := found[1] or found[2]) in self._secret_names:
                self.problems.append((path, f"uses the secret {name}, which logs would show. Use envs."))
            if (value := dig(self._envs, name)) in (None, "") and len(self.warnings) < MAX_WARNINGS:
                remedy = "Write ~ for it" if name == "HOME" else "Only envs are put in"
                unknown = f"has ${name}, which stays as it is written. {remedy}."
                self.warnings.append((path, unknown if value is None else f"has ${name}, which is empty."))
            if value is None or self._added > MAX_ADDED:
                return found[0]
            self._added += len(value := as_text(value))
            if self._added > MAX_ADDED:
                self.problems.append((path, f"has variables that add over {MAX_ADDED:,} characters in all."))
            return value

        return VARIABLE.sub(value_of, text)
