"""Reply trees, nested or linked by ids, are parsed into branches that together contain each reply once."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndg_rl.corpus import SPLITS, PrepareSettings, prepare, read_corpus, read_split
from ndg_rl.errors import InputError


def make_node(role, text, *replies, key="replies"):
    return {"role": role, "text": text, key: [*replies]}


TREE = make_node("Jo", "Tea?", make_node("Al", "No.", make_node("Jo", "Oh.")), make_node("Bo", "Yes."))
BRANCHES = [["Jo: Tea?", "Al: No.", "Jo: Oh."], ["Jo: Tea?", "Bo: Yes."]]
ROWS = "id,parent_id,author,text\n3,2.0,Jo,Oh.\n1,,Jo,Tea?\n2,1.0,Al,No.\n4,1.0,Bo,Yes.\n"


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(TREE),
        json.dumps({"tree_id": 1, "prompt": TREE}),
        json.dumps({"posts": [TREE]}),
        json.dumps(TREE).replace("replies", "children").replace(', "children": []', ""),
    ],
)
def test_nested_tree_is_parsed_as_branches(write_file, read_dialogues, content):
    assert read_dialogues(write_file("c.jsonl", content)) == BRANCHES


def test_rows_with_parent_ids_are_parsed_as_branches(write_file, read_dialogues):
    assert read_dialogues(write_file("c.csv", ROWS)) == BRANCHES
    assert read_dialogues(write_file("c.csv", ROWS.replace("parent_id", "in_reply_to"))) == BRANCHES


def test_chat_with_few_quoted_messages_stays_linear(write_file, read_dialogues):
    rows = "chat,id,parent_id,author,text\n1,1,,Jo,Tea?\n1,2,,Al,No.\n1,3,1,Bo,Yes.\n"
    assert read_dialogues(write_file("c.csv", rows)) == [["Jo: Tea?", "Al: No.", "Bo: Yes."]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", ROWS.replace(".0", "x"), "no value of 'parent_id' is in 'id'"),
        ("c.csv", ROWS.replace("id,", "message_id,", 1) + "1,,Al,Hi\n", "'1' is also on line 3"),
        ("c.csv", ROWS.replace("1,,", "1,3,"), "form a cycle"),
        ("c.jsonl", '{"text": "Tea?", "replies": ["No.", "Yes."]}', "nested turns in 'replies'"),
        ("c.jsonl", '{"text": "Tea?", "reply": {"text": "No."}}', "nested turns in 'reply.text'"),
        ("c.jsonl", '{"body": "Tea?", "replies": {"data": [{"body": "No."}]}}', "turns in 'replies.data'"),
        ("c.jsonl", '{"query": "Tea?", "answers": [{"text": "No."}, {"text": "Yes."}]}', "--text-column"),
        ("c.jsonl", json.dumps(TREE).replace("replies", "reactions"), "nested turns in 'reactions'"),
        (
            "c.jsonl",
            json.dumps({"messages": [{"role": "Al", "text": "Hi"}, TREE]}),
            "nested turns in 'replies'",
        ),
    ],
)
def test_invalid_or_ambiguous_tree_is_rejected(write_file, read_dialogues, name, content, message):
    with pytest.raises(InputError, match=message):
        read_dialogues(write_file(name, content))


@given(st.lists(st.integers(0, 99), min_size=1, max_size=12))
def test_nested_and_linked_trees_contain_each_reply_once(parent_draws):
    parent_indices = [None, *(parent_draw % (index + 1) for index, parent_draw in enumerate(parent_draws))]
    nodes = [make_node("Jo", f"n{index}") for index in range(len(parent_indices))]
    for node, parent_index in zip(nodes[1:], parent_indices[1:], strict=True):
        nodes[parent_index]["replies"].append(node)
    rows = [
        {"id": node_index, "parent_id": parent_index, "role": "Jo", "text": f"n{node_index}"}
        for node_index, parent_index in enumerate(parent_indices)
    ]
    branches = [*read_corpus(nodes[:1])]
    edges = [
        (parent_turn.text, reply_turn.text)
        for branch in branches
        for parent_turn, reply_turn in itertools.pairwise(branch)
    ]
    assert sorted(edges) == sorted(
        (f"n{parent_index}", f"n{node_index}")
        for node_index, parent_index in enumerate(parent_indices)
        if node_index
    )
    assert sorted(read_corpus(rows)) == sorted(branches)


def test_nested_tree_branches_are_assigned_to_one_split(tmp_path):
    trees = [
        make_node(
            "Jo",
            f"root {tree_index}",
            *(make_node("Al", f"reply {tree_index} {index}") for index in range(3)),
        )
        for tree_index in range(20)
    ]
    prepare(trees, tmp_path, PrepareSettings(valid=0.3, test=0.3))
    assert sum(len({dialogue[0].text for dialogue in read_split(tmp_path, split)}) for split in SPLITS) == 20
