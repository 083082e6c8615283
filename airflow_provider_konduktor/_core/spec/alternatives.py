"""SkyPilot's `any_of` and `ordered`, where they come down to a choice of accelerators."""

from airflow_provider_konduktor._core.spec.fields import listed
from airflow_provider_konduktor._core.spec.resources import Resources
from airflow_provider_konduktor._core.spec.tree import Node, dig

MAX_CHOICES = 64


def flattened(tree: Node) -> Node:
    """With those keys folded into `resources`. One that cannot be stays, and is refused."""
    for key in ("ordered", "any_of"):
        resources = dig(tree.value, "resources")
        choices = resources and dig(resources.value, key)
        if (
            choices
            and isinstance(choices.value, list)
            and len(choices.value) <= MAX_CHOICES
            and all(isinstance(c.value, dict) for c in choices.value)
        ):
            common = {name: node for name, node in resources.value.items() if name != key}
            if (folded := _folded([common | each.value for each in choices.value])) is not None:
                tree = Node(tree.value | {"resources": Node(folded, resources.place)}, tree.place)
    return tree


def _folded(choices: list[dict[str, Node]]) -> dict[str, Node] | None:
    folded, honoured = {}, Resources.honoured()
    for key in dict.fromkeys(key for choice in choices for key in choice):
        if key not in honoured and key not in Resources.ignored:  # It gets its own message.
            folded[key] = next(choice[key] for choice in choices if key in choice)
            continue
        given = [choice[key] for choice in choices if key in choice and choice[key].value is not None]
        if not given:
            continue
        if key in Resources.ignored:
            folded[key] = next((node for node in given if Resources.given({key: node.plain()})), given[0])
        elif len(given) < len(choices):
            return None
        elif all(node is given[0] or node.plain() == given[0].plain() for node in given):
            folded[key] = given[0]
        elif key == "accelerators":
            folded[key] = Node.of([item for node in given for item in listed(node.plain())], given[0].place)
        else:
            return None
    return folded or None
