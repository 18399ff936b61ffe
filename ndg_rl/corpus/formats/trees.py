"""Split reply trees, represented as nested records or by parent ids, into branches that become dialogues."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ndg_rl.corpus import limits
from ndg_rl.corpus.formats.columns import is_text_key, normalize_column_name
from ndg_rl.corpus.source import Source

_REPLIES_KEYS = frozenset(("replies", "children", "comments", "responses", "answers"))


class Node(NamedTuple):
    id: str
    parent_id: str | None
    line_number: int


def split_branches(nodes: Sequence[Node], source: Source) -> Iterator[tuple[int, list[int]]]:
    """Yield (root index, node indices) for branches that together contain each reply in `nodes` once.

    A node's first reply continues its branch, and each later reply starts a new branch at that node. A node is a
    root if its parent is missing or is the node itself.
    """
    indices_by_id = {node.id: index for index, node in enumerate(nodes)}
    child_indices_by_parent = defaultdict(list)
    for index, node in enumerate(nodes):
        parent_index = None if node.parent_id in (None, node.id) else indices_by_id.get(node.parent_id or "")
        child_indices_by_parent[parent_index].append(index)
    branches = [(root_index, [root_index]) for root_index in child_indices_by_parent.pop(None, [])]
    for root_index, branch_indices in branches:
        while reply_indices := child_indices_by_parent.pop(branch_indices[-1], None):
            branches += ((root_index, [branch_indices[-1], reply_index]) for reply_index in reply_indices[1:])
            branch_indices.append(reply_indices[0])
        yield root_index, branch_indices
    for index in itertools.chain(*child_indices_by_parent.values()):
        raise source.make_error(
            nodes[index].line_number, f"the replies that lead to {nodes[index].id!r} form a cycle."
        )


def contains_reply_text(name: str, cell: object) -> bool:
    """Return whether `cell`, under the dotted key `name` of a flattened record, contains the text of a reply."""
    outer_name, _, inner_name = name.partition(".")
    if normalize_column_name(outer_name) not in (*_REPLIES_KEYS, "reply"):
        return False
    pending_items = [(inner_name, cell)]
    for key, value in pending_items:
        if isinstance(value, Mapping):
            pending_items += value.items()
        elif isinstance(value, list):
            pending_items += (("text", item) for item in value)
        elif value and isinstance(value, str) and is_text_key(key):
            return True
    return False


def find_replies_key(record: object) -> Any:
    """Return the key under which `record` has a list of replies (possibly empty), or None if there is none."""
    for key, value in record.items() if isinstance(record, Mapping) else ():
        is_list = isinstance(value, list | tuple) and normalize_column_name(key) in _REPLIES_KEYS
        if is_list and all(isinstance(item, Mapping) for item in value):
            return key
    return None


def split_nested_branches(root: Mapping[Any, Any], source: Source, line_number: int) -> Iterator[list[Any]]:
    """Yield the branches of the tree under `root`, as lists of records without their replies."""
    records, nodes = [dict(root)], [Node("0", None, line_number)]
    for index, record in enumerate(records):
        if (replies_key := find_replies_key(record)) is not None:
            for reply in record.pop(replies_key):
                nodes.append(Node(str(len(nodes)), str(index), line_number))
                records.append(dict(reply))
        if len(records) > limits.MAX_DIALOGUE_TURNS:
            raise source.make_error(line_number, limits.TOO_MANY_TURNS_MESSAGE)
    for _, branch_indices in split_branches(nodes, source):
        yield [records[index] for index in branch_indices]
