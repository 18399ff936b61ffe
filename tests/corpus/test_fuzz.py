"""For any file content, reading yields cleaned dialogues or raises an `InputError` that names the file."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ndg_rl.corpus import SPLITS, PrepareSettings, prepare, read_corpus, read_split
from ndg_rl.errors import InputError
from tests.corpus.test_formats import FORMAT_CASES
from tests.corpus.test_limits import ARCHIVES
from tests.corpus.test_tables import TABLE_VARIANTS

fuzz_settings = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 8)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SEED_FILES = {
    **{label: (name, content.encode()) for label, (name, content, _) in FORMAT_CASES.items()},
    **{name: (name, content) for name, content in ARCHIVES.items()},
    **{label: ("c.csv", TABLE_VARIANTS[label].encode()) for label in ("tabs", "shuffled")},
    "self-dialogue": ("c.csv", b"WorkerId,Answer.sentence1,Answer.sentence2,Reject\nW1,a,b,\n"),
    "cornell": ("c.txt", b"u0 +++$+++ u1 +++$+++ m0 +++$+++ ['L1', 'L1']\n"),
    "li2016": ("speaker.txt", b"1 2|2 1\n1 1|1 2\n"),
}
SYNTAX_TOKENS = [
    *(bytes([byte]) for byte in b'\n\t\r ",:|[]{}<>-0\\'),
    b"null",
    b"\\ud800",
    b"\xff\xfe",
    b"9" * 5000,
]
EDITS = st.tuples(
    st.integers(0, 999), st.integers(0, 9), st.sampled_from(SYNTAX_TOKENS) | st.binary(max_size=3)
)
JSON_KEYS = st.from_regex(
    "turns|messages|text|content|speaker|sender|role|id|root|reply_to|split", fullmatch=True
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(JSON_KEYS, children, max_size=4),
)


def assert_parses_or_names_file(path, **overrides):
    try:
        dialogues = list(read_corpus(path, PrepareSettings(**overrides)))
    except InputError as error:
        assert path.name in str(error)
        return
    for dialogue in dialogues:
        assert dialogue
        for speaker, text in dialogue:
            assert speaker.encode() and text.encode() and text == " ".join(text.split())


@pytest.mark.parametrize(("name", "content"), SEED_FILES.values(), ids=SEED_FILES)
@fuzz_settings
@given(edits=st.lists(EDITS, min_size=1, max_size=4))
def test_mutated_file_parses_or_raises_input_error(write_file, name, content, edits):
    write_file("movie_25000", "a\nb\n")
    write_file("movie_lines.txt", "L1|u0|m0|JO|Hi".replace("|", " +++$+++ "))
    for offset, deleted_length, inserted_bytes in edits:
        offset %= len(content) + 1
        content = content[:offset] + inserted_bytes + content[offset + deleted_length :]
    assert_parses_or_names_file(write_file(name, content), scrub=True)


@pytest.mark.parametrize("format", ["jsonl", "convokit", "chitchat"])
@fuzz_settings
@given(values=st.lists(JSON_VALUES, min_size=1, max_size=2))
def test_arbitrary_json_parses_or_raises_input_error(write_file, format, values):
    assert_parses_or_names_file(write_file("c.jsonl", "\n".join(map(json.dumps, values))), format=format)


@fuzz_settings
@given(st.lists(st.lists(st.sampled_from(["a", "A!", "b", "c", "d"]), min_size=2, max_size=5), min_size=3))
def test_every_dialogue_is_stored_once_or_counted_as_dropped(tmp_path, dialogues):
    summary = prepare(dialogues, tmp_path, PrepareSettings(valid=0.2, test=0.2), overwrite=True)
    stored_dialogues = [dialogue for split in SPLITS for dialogue in read_split(tmp_path, split)]
    assert len({tuple(turn.text[0].lower() for turn in dialogue) for dialogue in stored_dialogues}) == len(
        stored_dialogues
    )
    assert len(stored_dialogues) + summary.dropped_dialogues.total() == len(dialogues)
    assert all(summary.dialogues.values()) or len(stored_dialogues) < 3
