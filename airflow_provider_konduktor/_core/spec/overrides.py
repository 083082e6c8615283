"""The parts of the operator's `overrides` and `envs` that do not simply replace the file's keys."""

from typing import Any

from airflow_provider_konduktor._core.spec.tree import Node, dig


def take_pod_config(overrides: Node) -> Node | None:
    """It merges as any other pod_config does, where the rest of the overrides would replace a list."""
    section: Any = overrides
    for key in ("config", "kubernetes"):
        section = section and dig(section.value, key)
    node = section and dig(section.value, "pod_config")
    if not (node and isinstance(node.value, dict)):
        return None
    section.value["pod_config"] = _removals(node)
    return Node.of({"config": {"kubernetes": {"pod_config": node.plain()}}}, node.place)


def _removals(node: Node) -> Node:
    """Only its keys that are None, which take those of the file away."""
    kept = {key: each for key, each in node.value.items() if each.value is None}
    maps = {key: _removals(each) for key, each in node.value.items() if isinstance(each.value, dict)}
    return Node(kept | {key: each for key, each in maps.items() if each.value}, node.place)


def with_envs(tree: Node, envs: Node) -> Node:
    """Unlike an override, a None here stays, to be refused: it most often means a missing XCom."""
    if not envs.value:
        return tree
    own = tree.value.get("envs")
    if own and own.value is not None:
        envs = Node(own.value | envs.value, own.place) if isinstance(own.value, dict) else own
    return Node(tree.value | {"envs": envs}, tree.place)
