"""This module supports SkyPilot's `any_of` and `ordered` when the choices differ only in accelerators."""

from airflow_provider_konduktor._core.spec.fields import as_list
from airflow_provider_konduktor._core.spec.resources import Resources
from airflow_provider_konduktor._core.spec.tree import Node, dig

MAX_CHOICES = 64


def merge_alternatives(tree: Node) -> Node:
    """Return the tree with the choices under `any_of` and `ordered` merged into `resources`.

    If the choices cannot be merged, their key stays in the tree, and validation refuses it later.
    """
    for key in ("ordered", "any_of"):
        resources = dig(tree.value, "resources")
        choices = resources and dig(resources.value, key)
        if not choices or not isinstance(choices.value, list) or len(choices.value) > MAX_CHOICES:
            continue
        if all(isinstance(choice.value, dict) for choice in choices.value):
            common = {name: node for name, node in resources.value.items() if name != key}
            if merged := _merge_choices([common | choice.value for choice in choices.value]):
                tree = tree.with_value(tree.value | {"resources": resources.with_value(merged)})
    return tree


def _merge_choices(choices: list[dict[str, Node]]) -> dict[str, Node] | None:
    """Return one `resources` map that covers every choice, or None if they differ beyond accelerators."""
    merged = {}
    for key in dict.fromkeys(key for choice in choices for key in choice):
        # Keep an unknown or refused key, so that validation reports it by name.
        if key not in Resources.supported_keys() and key not in Resources.ignored:
            merged[key] = next(choice[key] for choice in choices if key in choice)
            continue
        nodes = [choice[key] for choice in choices if key in choice and choice[key].value is not None]
        if not nodes:
            continue
        if key in Resources.ignored:
            merged[key] = next((node for node in nodes if Resources.normalize({key: node.plain()})), nodes[0])
        elif len(nodes) < len(choices):
            return None
        elif all(node is nodes[0] or node.plain() == nodes[0].plain() for node in nodes):
            merged[key] = nodes[0]
        elif key == "accelerators":
            accelerators = [item for node in nodes for item in as_list(node.plain())]
            merged[key] = Node.of(accelerators, nodes[0].location)
        else:
            return None
    return merged or None
