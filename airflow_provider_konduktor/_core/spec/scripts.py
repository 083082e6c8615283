"""This module quotes template values in `setup`, `run` and a container's `sh -c` script.

A value may come from an XCom or a run's `conf`, so the shell must never parse it as code. This module finds
the scripts in a spec, and `shell.values` quotes the values in each.
"""

import re
from collections.abc import Iterator

from airflow_provider_konduktor._core.shell.contexts import UnquotableValue
from airflow_provider_konduktor._core.shell.parser import TooManyCommands
from airflow_provider_konduktor._core.shell.programs import script_arguments
from airflow_provider_konduktor._core.shell.values import PLAIN, quote_values
from airflow_provider_konduktor._core.spec.sections import Issue
from airflow_provider_konduktor._core.spec.text import TemplatedText, XComText
from airflow_provider_konduktor._core.spec.tree import KeyPath, Node, dig

# A Secret holds 1 MiB, and our own scripts take their share.
MAX_SCRIPT_BYTES = 1_000_000
REMEDY = (
    """Put the value in a variable that the last shell expands itself, as in: bash -c 'train "$NAME"'. """
    "If it is meant to be code, and you trust its source, add the filter `| shell_code`."
)


class ScriptQuoting:
    """This class quotes the template values in a spec's scripts, given the node of the spec's `envs`."""

    def __init__(self, envs: Node | None) -> None:
        self.problems: list[Issue] = []
        entries = envs.value if envs and isinstance(envs.value, dict) else {}
        self._envs = {name: node.value for name, node in entries.items()}

    def apply(self, node: Node, path: KeyPath = ()) -> Node:
        """Return a copy of the tree with the values quoted, and add to `problems` those that cannot be."""
        if isinstance(node.value, list):
            return node.with_value([self.apply(item, (*path, i)) for i, item in enumerate(node.value)])
        if not isinstance(node.value, dict):
            return node
        children = {key: self.apply(each, (*path, key)) for key, each in node.value.items()}
        if not path:
            for key in children.keys() & {"setup", "run"}:
                children[key] = self._quote_script(children[key], self._envs, (key,))
        for key, index in _shell_arguments(children):
            items = children[key].value
            item_path = (*path, key, index)
            env = children.get("env")
            entries = env.plain() if env and isinstance(env.value, list) else ()
            variables = {str(dig(each, "name")): dig(each, "value") for each in entries} | self._envs
            self._check_references(items[index].value, variables, item_path)
            items[index] = self._quote_script(items[index], variables, item_path)
        return node.with_value(children)

    def _quote_script(self, node: Node, variables: dict[str, object], path: KeyPath) -> Node:
        script = node.value
        # Validation later refuses a script that is too long or is not text.
        if not isinstance(script, str) or len(script) > MAX_SCRIPT_BYTES:
            return node
        if isinstance(script, XComText):  # The DAG's author gave that XCom as the whole script.
            return node
        checked = {name: text for name, text in variables.items() if not isinstance(text, XComText)}
        unsafe = [name for name, text in checked.items() if _has_syntax(text)]
        try:
            pieces = quote_values(script.pieces if isinstance(script, TemplatedText) else [script], unsafe)
            return node.with_value(TemplatedText.of(pieces)) if isinstance(script, TemplatedText) else node
        except UnquotableValue as error:
            self.problems.append((path, f"gets shell syntax from a template {error}. {REMEDY}"))
        except TooManyCommands as error:
            self.problems.append((path, f"{error}."))
        return node

    def _check_references(self, script: object, variables: dict[str, object], path: KeyPath) -> None:
        """Refuse each $(NAME) in a script that leads to a template value with shell syntax.

        Kubernetes replaces $(NAME) with the variable's value before the shell parses the script.
        """
        names = _references(script)
        for name in names:
            value = variables.get(name)
            names += [each for each in _references(value) if each not in names]
            if _has_syntax(value):
                cause = f"gets shell syntax from a template through $({name}), which Kubernetes expands"
                self.problems.append((path, f'{cause}. Write "${name}", so that the shell reads it as data.'))


def _has_syntax(text: object) -> bool:
    """Return whether a template has put shell syntax into a text, without the filter that allows it."""
    values = text.values if isinstance(text, TemplatedText) else []
    return not all(value.is_code or PLAIN.fullmatch(value.text) for value in values)


def _references(text: object) -> list[str]:
    """Return the distinct names that Kubernetes would expand as $(NAME) in a text."""
    written = text.escaped if isinstance(text, TemplatedText) else str(text)
    return list(dict.fromkeys(filter(None, re.findall(r"\$\$|\$\(([\w.-]+)\)", written))))


def _shell_arguments(container: dict[str, Node]) -> Iterator[tuple[str, int]]:
    """Yield the key and the index of each script that a container, a probe or a hook gives to a shell."""
    lists = {key: container[key].value for key in ("command", "args") if key in container}
    words: dict[tuple[str, int], str] = {}
    for key, items in lists.items():
        if isinstance(items, list):
            words |= {(key, index): str(item.value) for index, item in enumerate(items)}
    # With no command, the image's entrypoint gets the arguments. If they start with -c, it is likely a shell.
    entrypoint = [] if lists.get("command") else ["sh"]
    positions = list(words)
    for index in sorted(script_arguments([*entrypoint, *words.values()])):
        yield positions[index - len(entrypoint)]
