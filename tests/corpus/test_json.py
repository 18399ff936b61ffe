"""JSON records are parsed as table rows, with the same column settings."""

import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ndg_rl.errors import InputError

UNNAMED_DIALOGUES, NAMED_DIALOGUES = [["a: Tea?", "b: No."]], [["Jo: Tea?", "Al: No."]]
CHAT_DIALOGUES = [["user: Tea?", "assistant: No."]]
USER_MESSAGE, PAIR_RECORD = {"role": "user", "content": "Tea?"}, {"question": "Tea?", "answer": "No."}
MESSAGE_ROWS = [{"who": "Jo", "text": "Tea?"}, {"who": "Al", "text": "No."}]
JSON_LAYOUTS = {
    "rows": (MESSAGE_ROWS, NAMED_DIALOGUES),
    "a row of a pair": (PAIR_RECORD, UNNAMED_DIALOGUES),
    "wrapped pairs": ({"version": 1, "data": [PAIR_RECORD, PAIR_RECORD]}, UNNAMED_DIALOGUES * 2),
    "a list as context": (
        {"context": ["Tea?", "No."], "response": "Oh."},
        [[*UNNAMED_DIALOGUES[0], "a: Oh."]],
    ),
    "exchanges": (
        [{"dialogue": [["Tea?", "No."], ["why is that", "Hot."]]}],
        [[*UNNAMED_DIALOGUES[0], "a: why is that", "b: Hot."]],
    ),
    "names and texts": (
        [{"dialogue": [["Dr. Jo Lee", "Tea?"], ["Al", "No."]]}],
        [["Dr. Jo Lee: Tea?", "Al: No."]],
    ),
    "keyed": ({"x": {"messages": MESSAGE_ROWS}, "y": {"messages": MESSAGE_ROWS}}, NAMED_DIALOGUES * 2),
    "wrapped dialogues": ({"conversations": [{"turns": MESSAGE_ROWS}] * 2}, NAMED_DIALOGUES * 2),
    "another key": ([{"tags": ["x"], "log": MESSAGE_ROWS}], NAMED_DIALOGUES),
    "nested authors, newest first": (
        {
            "messages": [
                {"author": {"id": 2, "name": "Al"}, "content": "No.", "ts": "1700000003.5"},
                {"author": {"id": 2, "name": "Al"}, "content": "Al is here", "subtype": "channel_join"},
                {"author": {"id": 1, "name": "Jo"}, "content": "Tea?", "ts": "1700000001.5"},
            ]
        },
        NAMED_DIALOGUES,
    ),
    "durations": (
        {"messages": [MESSAGE_ROWS[0] | {"time": 2.5}, MESSAGE_ROWS[1] | {"time": 0.5}]},
        NAMED_DIALOGUES,
    ),
    "tools": (
        {
            "messages": [
                USER_MESSAGE,
                {"type": "function_call", "arguments": "{}"},
                {"role": "tool_result", "content": "{}"},
                {"role": "assistant", "content": [{"type": "thinking", "text": "Hm."}, {"text": "No."}]},
            ]
        },
        CHAT_DIALOGUES,
    ),
    "inline reasoning": (
        {"messages": [USER_MESSAGE, {"role": "assistant", "content": "<think>Hm.</think>No."}]},
        CHAT_DIALOGUES,
    ),
    "turns under a text key": (
        {"x": {"content": [{"agent": "Jo", "message": "Tea?"}, {"agent": "Al", "message": "No."}]}},
        NAMED_DIALOGUES,
    ),
    "inline spans": (
        {
            "messages": [
                {"from": "Jo", "text": ["T", {"type": "bold", "text": "ea"}, "?"]},
                {"from": "Al", "text": [{"type": "italic", "text": "No"}, {"type": "plain", "text": "."}]},
            ]
        },
        NAMED_DIALOGUES,
    ),
    "blocks of text": (
        {
            "messages": [
                {"role": "Jo", "content": [{"type": "text", "text": text} for text in ("Hi.", "Tea?")]}
            ]
        },
        [["Jo: Hi. Tea?"]],
    ),
    "attachments": (
        [row | {"attachments": [{"author_name": "X", "text": "Ad"}]} for row in MESSAGE_ROWS],
        NAMED_DIALOGUES,
    ),
    "system prompt": (
        {"messages": [{"role": "system", "content": "Be kind."}, USER_MESSAGE]},
        [["user: Tea?"]],
    ),
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(("value", "expected"), JSON_LAYOUTS.values(), ids=JSON_LAYOUTS)
def test_json_layout_is_parsed(write_file, read_dialogues, value, expected, indent):
    assert read_dialogues(write_file("c.json", json.dumps(value, indent=indent))) == expected


def test_unrecognized_keys_are_read_with_column_settings(write_file, read_dialogues):
    message_rows = [{"wer": "Jo", "was": "Tea?"}, {"wer": "Al", "was": "No."}]
    path = write_file("c.json", json.dumps([{"zeilen": ["Tea?", "No."], "verlauf": message_rows}]))
    with pytest.raises(InputError, match=r"\['zeilen', 'verlauf'\].*--text-column"):
        read_dialogues(path)
    assert read_dialogues(path, text_column="zeilen") == UNNAMED_DIALOGUES
    assert read_dialogues(path, text_column="was", speaker_column="wer") == NAMED_DIALOGUES
    with pytest.raises(InputError, match=r"\['wer', 'was'\].*--text-column"):
        read_dialogues(path, text_column="verlauf")
    with pytest.raises(InputError, match="Unknown column 'wann'"):
        read_dialogues(path, text_column="zeilen", order_column="wann")


@pytest.mark.parametrize("content", ['[\n "sizes": [1]\n]', '["red", "green"]'])
def test_auxiliary_json_file_is_skipped(write_file, read_dialogues, summary, content):
    write_file("c/labels.json", content)
    assert (
        read_dialogues(write_file("c/chat.json", json.dumps({"messages": MESSAGE_ROWS})).parent)
        == NAMED_DIALOGUES
    )
    assert summary.files["Skipped"] == ["c/labels.json"]


def test_python_dialogues_keep_placeholders(read_dialogues):
    assert read_dialogues([["[deleted]", "No."]]) == [["a: [deleted]", "b: No."]]


TURN_STRATEGY = st.tuples(st.sampled_from(["Jo", "Al", "Zoë"]), st.text('a猫",;{1', min_size=1, max_size=5))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(TURN_STRATEGY, min_size=1, max_size=4), min_size=1, max_size=3),
    st.randoms(),
    st.booleans(),
)
def test_shuffled_rows_parse_identically_from_csv_and_json(
    write_file, read_dialogues, dialogues, rng, use_standard_names
):
    column_names = ("chat", "turn", "sender", "text") if use_standard_names else ("p", "q", "r", "s")
    column_settings = {
        "dialogue_columns": ("p",),
        "order_column": "q",
        "speaker_column": "r",
        "text_column": "s",
    }
    rows = [
        (chat_id, turn_index, *turn)
        for chat_id, turns in enumerate(dialogues)
        for turn_index, turn in enumerate(turns)
    ]
    rng.shuffle(rows)
    records = [dict(zip(column_names, row, strict=True)) for row in rows]
    csv.writer(csv_buffer := io.StringIO()).writerows([column_names, *rows])
    files = {
        "c.csv": csv_buffer.getvalue(),
        "c.jsonl": "\n".join(map(json.dumps, records)),
        "array.json": json.dumps(records, indent=1),
        "wrapped.json": json.dumps({"messages": records}),
    }
    expected = sorted([f"{speaker}: {text}" for speaker, text in turns] for turns in dialogues)
    for name, content in files.items():
        assert (
            sorted(
                read_dialogues(write_file(name, content), **({} if use_standard_names else column_settings))
            )
            == expected
        )
