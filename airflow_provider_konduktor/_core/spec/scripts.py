"""Keep the values of templates from being parsed as shell, in `setup`, `run` and a container's `sh -c`."""

import re
from collections.abc import Iterator

from airflow_provider_konduktor._core.shell.contexts import CannotBeData
from airflow_provider_konduktor._core.shell.parser import TooManyCommands
from airflow_provider_konduktor._core.shell.programs import script_arguments
from airflow_provider_konduktor._core.shell.values import PLAIN, as_data
from airflow_provider_konduktor._core.spec.sections import Remark
from airflow_provider_konduktor._core.spec.text import Spliced, XComText
from airflow_provider_konduktor._core.spec.tree import KeyPath, Node, dig

# A Secret holds 1 MiB, and our own scripts take their share.
MAX_SCRIPT_BYTES = 1_000_000
REMEDY = (
    """Put the value in a variable that the last shell expands itself, as in: bash -c 'train "$NAME"'. """
    "If it is meant to be code, and you trust its source, add the filter `| shell_code`."
)


class ScriptQuoting:
    """Quotes the values in every script of a spec. `envs` is the node of the spec's variables."""

    def __init__(self, envs: Node | None) -> None:
        self.problems: list[Remark] = []
        self._envs = {name: node.value for name, node in envs.value.items()} if _is_map(envs) and envs else {}

    def applied(self, node: Node, path: KeyPath = ()) -> Node:
        if isinstance(node.value, list):
            return Node([self.applied(each, (*path, i)) for i, each in enumerate(node.value)], node.place)
        if not _is_map(node):
            return node
        children = {key: self.applied(each, (*path, key)) for key, each in node.value.items()}
        for key in children.keys() & {"setup", "run"} if not path else ():
            children[key] = self._script(children[key], self._envs, (key,))
        for key, index in _shell_arguments(children):
            items, place = children[key].value, (*path, key, index)
            entries = env.plain() if (env := children.get("env")) and isinstance(env.value, list) else ()
            variables = {str(dig(each, "name")): dig(each, "value") for each in entries} | self._envs
            self._check_references(items[index].value, variables, place)
            items[index] = self._script(items[index], variables, place)
        return Node(children, node.place)

    def _script(self, node: Node, variables: dict[str, object], path: KeyPath) -> Node:
        # A script that is too long, or is no text, is refused later.
        if not isinstance(script := node.value, str) or len(script) > MAX_SCRIPT_BYTES:
            return node
        if isinstance(script, XComText):  # The DAG's author gave that XCom as the whole script.
            return node
        names = (
            name for name, each in variables.items() if _has_syntax(each) and not isinstance(each, XComText)
        )
        try:
            pieces = as_data(script.pieces if isinstance(script, Spliced) else [script], names)
            return Node(Spliced.of(pieces), node.place) if isinstance(script, Spliced) else node
        except CannotBeData as error:
            self.problems.append((path, f"gets shell syntax from a template {error}. {REMEDY}"))
        except TooManyCommands as error:
            self.problems.append((path, f"{error}."))
        return node

    def _check_references(self, script: object, variables: dict[str, object], path: KeyPath) -> None:
        """Kubernetes writes a variable's value into the script at $(NAME), before the shell parses it."""
        names = _references(script)
        for name in names:
            value = variables.get(name)
            names += [each for each in _references(value) if each not in names]
            if _has_syntax(value):
                cause = (
                    f"gets shell syntax from a template through $({name}), which Kubernetes writes into it"
                )
                self.problems.append((path, f'{cause}. Write "${name}", so that the shell reads it as data.'))


def _has_syntax(text: object) -> bool:
    """Return whether a template has put shell syntax into a text, without the filter that allows it."""
    return isinstance(text, Spliced) and not all(
        each.is_code or PLAIN.fullmatch(each.text) for each in text.values
    )


def _is_map(node: Node | None) -> bool:
    return node is not None and isinstance(node.value, dict)


def _references(text: object) -> list[str]:
    written = text.escaped if isinstance(text, Spliced) else str(text)
    return list(dict.fromkeys(filter(None, re.findall(r"\$\$|\$\(([\w.-]+)\)", written))))


def _shell_arguments(container: dict[str, Node]) -> Iterator[tuple[str, int]]:
    """Yield the key and the index of each script that a container, a probe or a hook gives to a shell."""
    lists = {key: node.value for key in ("command", "args") if (node := container.get(key))}
    places = [(key, i) for key, items in lists.items() if isinstance(items, list) for i in range(len(items))]
    words = [str(lists[key][index].value) for key, index in places]
    # With no command, the image's entrypoint gets the arguments, and only a shell is commonly given -c first.
    entrypoint = [] if lists.get("command") else ["sh"]
    yield from (places[each - len(entrypoint)] for each in sorted(script_arguments(entrypoint + words)))
