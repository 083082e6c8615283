"""YAML to a tree in which every scalar is the text as typed: 1.10, 007 and no do not change."""

import yaml

from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.spec.templates import Rendered
from airflow_provider_konduktor.spec.tree import Node, check_depth

NULLS = ("", "~", "null", "Null", "NULL")
# What aliases may add in all, in characters, where each part counts for at least PART_WEIGHT.
MAX_ALIASED = 8 << 20
PART_WEIGHT = 64


def read_yaml(source: Rendered, name: str) -> Node:
    reader = _Reader(source, name)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        lines = source.text.split("\n")
        if "\t" in "".join(lines[line : line + 1]):
            cause += ". This line has a tab, and YAML indents with spaces only"
        # Text pasted from a web page has these, and YAML trips a line later.
        for index in range(max(line - 1, 0), min(line + 1, len(lines))):
            if "\xa0" in lines[index]:
                cause += (
                    f". Line {source.source_line(index)} has a no-break space, where YAML needs a plain one"
                )
        raise SpecError(f"{reader.place(line)}: not valid YAML: {cause}.") from None
    except yaml.reader.ReaderError as error:
        line = source.text.count("\n", 0, error.position)
        raise SpecError(
            f"{reader.place(line)}: not valid YAML: the character U+{error.character:04X} is not allowed."
        ) from None
    except (OverflowError, ValueError):
        place = reader.place(source.text.count("\n", 0, max(source.text.find("\\U"), 0)))
        raise SpecError(f"{place}: not valid YAML: a \\U escape names no character.") from None


class _Reader:
    def __init__(self, source: Rendered, name: str) -> None:
        self._source = source
        self._name = name
        self._events = yaml.parse(source.text, Loader=yaml.SafeLoader)
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._weight = self._aliased = self._deepest = 0

    def place(self, line: int) -> str:
        return f"{self._name}:{self._source.source_line(line)}"

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        documents = [self._node(next(self._events), 0) for _ in starts]
        documents = [document for document in documents if document.value is not None]
        if not documents:
            raise SpecError(f"{self._name}:1: the task file is empty. It needs at least run and an image.")
        if len(documents) > 1:
            raise SpecError(f"{documents[1].place}: a second YAML document. Give each task its own file.")
        return documents[0]

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert event.start_mark is not None
        place = self.place(event.start_mark.line)
        check_depth(depth, place)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        tag = getattr(event, "tag", None)
        if tag and tag.removeprefix("tag:yaml.org,2002:") not in (
            "str",
            "int",
            "float",
            "bool",
            "map",
            "seq",
        ):
            raise SpecError(
                f"{place}: the YAML tag {tag} is not supported. Quote a value that starts with !."
            )
        weight_before, deepest_before, self._deepest = self._weight, self._deepest, depth
        self._weight += PART_WEIGHT
        node = Node(self._content(event, depth + 1), place)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = node, self._weight - weight_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _content(self, event: yaml.Event, depth: int) -> object:
        if isinstance(event, yaml.ScalarEvent):
            self._weight += len(event.value)
            is_null = event.value in NULLS and not event.style and not event.tag
            return None if is_null else self._source.fill(event.value)
        if isinstance(event, yaml.MappingStartEvent):
            return self._mapping(depth)
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, depth))
        return items

    def _alias(self, anchor: str, place: str, depth: int) -> Node:
        if anchor not in self._anchors:
            raise SpecError(f"{place}: *{anchor} names no anchor that is complete above it.")
        node, weight, height = self._anchors[anchor]
        self._weight += weight
        self._aliased += weight
        self._deepest = max(self._deepest, depth + height)
        check_depth(self._deepest, place)
        if self._aliased > MAX_ALIASED:
            raise SpecError(f"{place}: aliases expand to more than the limit of {MAX_ALIASED >> 20} MiB.")
        return node

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            place = self._node(event, depth).place
            if not isinstance(event, yaml.ScalarEvent):
                raise SpecError(f"{place}: a key must be plain text. Quote a value that starts with {{ or [.")
            key = event.value
            if self._source.nonce in key:
                raise SpecError(f"{place}: a Jinja expression can give a value, but not a key.")
            node = self._node(next(self._events), depth)
            if key == "<<" and not event.style:
                inherited = _merged_maps(node, place) | inherited
            elif key in own:
                raise SpecError(f"{place}: {key} is given twice. The first is at {own[key].place}.")
            else:
                own[key] = Node(node.value, place)
        return inherited | own


def _merged_maps(node: Node, place: str) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    for source in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(source.value, dict):
            raise SpecError(f"{place}: << takes a map, or a list of maps.")
        merged = source.value | merged
    return merged
