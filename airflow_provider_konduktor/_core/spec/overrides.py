"""This module applies the parts of `overrides` and `envs` that do not simply replace the file's keys."""

from typing import Any

from airflow_provider_konduktor._core.spec.tree import Node, dig


def take_pod_config(overrides: Node) -> Node | None:
    """Remove `pod_config` from the overrides, and return it as a configuration layer of its own.

    An override replaces a whole list, whereas a pod_config must merge into the lists of earlier ones. Only
    the keys that are None stay in the overrides, where they remove the file's keys.
    """
    section: Any = overrides
    for key in ("config", "kubernetes"):
        section = section and dig(section.value, key)
    node = section and dig(section.value, "pod_config")
    if not (node and isinstance(node.value, dict)):
        return None
    section.value["pod_config"] = _removals(node)
    return Node.of({"config": {"kubernetes": {"pod_config": node.plain()}}}, node.location)


def _removals(node: Node) -> Node:
    """Return only the keys, at any depth, whose value is None."""
    kept = {key: each for key, each in node.value.items() if each.value is None}
    maps = {key: _removals(each) for key, each in node.value.items() if isinstance(each.value, dict)}
    return Node(kept | {key: each for key, each in maps.items() if each.value}, node.location)


def with_envs(tree: Node, envs: Node) -> Node:
    """Return the tree with the operator's `envs` added to its own.

    A None here does not remove the variable, as it would in an override. It most often means that an XCom is
    missing, so it is kept for validation to refuse.
    """
    if not envs.value:
        return tree
    own = tree.value.get("envs")
    if own and own.value is not None:
        envs = Node(own.value | envs.value, own.location) if isinstance(own.value, dict) else own
    return tree.with_value(tree.value | {"envs": envs})
