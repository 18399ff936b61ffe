import json

import pytest

from ndg_rl.errors import InputError


def to_json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def make_utterance(utterance_id, parent_id, conversation_id="c", parent_key="reply-to"):
    return {
        "id": utterance_id,
        "conversation_id": conversation_id,
        "speaker": utterance_id.upper(),
        "text": utterance_id,
        parent_key: parent_id,
    }


EXPECTED_DIALOGUES = [["a: Tea?", "b: Café, please."]]
MESSAGES = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": [{"type": "text", "text": "Tea?"}, {"type": "image_url", "image_url": {}}]},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    {"role": "assistant", "content": "Café, please."},
]
SHAREGPT = {"conversations": [{"from": "human", "value": "Tea?"}, {"from": "gpt", "value": "Café, please."}]}
CHITCHAT = {
    "one": {"messages": [[{"text": "Anyone?", "sender": "x"}]]},
    "two": {
        "messages": [
            [{"text": "Hi.", "sender": "x"}, {"text": "Tea?", "sender": "x"}],
            [{"text": "No.", "sender": "y"}],
        ]
    },
}
SRT = "1\n00:00:01,000 --> 00:00:02,000\n<i>Tea?</i>\n\n2\n00:00:03,000 --> 00:00:04,000\nCafé,\nplease.\n"
VTT = """WEBVTT

NOTE not speech

first
00:01.000 --> 00:02.000 align:left
<v Ann>Tea &amp; cake?

second
00:03.000 --> 00:04.000
- Yes.
- [sighs]
- No.
"""
FORMAT_CASES = {
    "native": (
        "c.jsonl",
        to_json_lines({"turns": [{"speaker": "Z", "text": "Hi"}], "extra": 1}),
        [["Z: Hi"]],
    ),
    "strings": ("c.jsonl", to_json_lines(["Tea?", "Café, please."]), EXPECTED_DIALOGUES),
    "pairs": ("c.jsonl", to_json_lines([["a", "Tea?"], ["b", "Café, please."]]), EXPECTED_DIALOGUES),
    "array of lists": ("c.json", json.dumps([["Tea?", "Café, please."]]), EXPECTED_DIALOGUES),
    "lines in .json": (
        "c.json",
        to_json_lines(*[{"turns": ["Tea?", "Café, please."]}] * 2),
        EXPECTED_DIALOGUES * 2,
    ),
    "messages": (
        "c.jsonl",
        to_json_lines({"messages": MESSAGES}),
        [["user: Tea?", "assistant: Café, please."]],
    ),
    "sharegpt": ("c.json", json.dumps([SHAREGPT], indent=1), [["human: Tea?", "gpt: Café, please."]]),
    "chitchat": ("dataset.json", json.dumps(CHITCHAT), [["x: Hi. Tea?", "y: No."]]),
    "convokit": (
        "utterances.jsonl",
        to_json_lines(
            make_utterance("p", None),
            make_utterance("x", None, "other"),
            make_utterance("q", "p"),
            make_utterance("r", "p", parent_key="reply_to"),
            make_utterance("y", "x", "other"),
            make_utterance("s", "q"),
        ),
        [["P: p", "Q: q", "S: s"], ["P: p", "R: r"], ["X: x", "Y: y"]],
    ),
    "dailydialog": (
        "d.txt",
        'Well , I \u2019 ll pay $ 5 ( cash ) now.Okay ? __eou__ " Fine " , she said ... __eou__\n',
        [["a: Well, I'll pay $5 (cash) now. Okay?", 'b: "Fine", she said...']],
    ),
    "parlai": (
        "p.txt",
        "text:your persona: shy.\\nTea?\tlabels:Café, please.|No.\tepisode_done:True\n"
        "text:x__PIPE__y\teval_labels:z\n",
        [*EXPECTED_DIALOGUES, ["a: x|y", "b: z"]],
    ),
    "convai2": (
        "c.txt",
        "1 your persona: shy.\n2 Tea?\tCafé, please.\t\tNo.|Café, please.\n1 __SILENCE__\tHi\n2 Yo\tBye\n",
        [*EXPECTED_DIALOGUES, ["b: Hi", "a: Yo", "b: Bye"]],
    ),
    "srt": ("s.srt", SRT, EXPECTED_DIALOGUES),
    "vtt": ("s.vtt", VTT, [["Ann: Tea & cake?", "b: Yes.", "a: No."]]),
    "text": (
        "t.txt",
        "Tea?\nCafé, please.\n\n\nNA\nNote: None\n",
        [*EXPECTED_DIALOGUES, ["a: NA", "b: Note: None"]],
    ),
    "double spaced": ("t.txt", "Tea?\n\nCafé, please.\n", EXPECTED_DIALOGUES),
    "names in any script": ("t.txt", "मीरा: चाय?\nD\u2019Arcy: No.\n", [["मीरा: चाय?", "D\u2019Arcy: No."]]),
    "script": (
        "t.txt",
        "SCENE 1\nJo (cold): Tea?\n[A kettle sings]\nAl: Yes,\nplease.\nINT. SHOP\nAl: Milk?\nJo: No.\n",
        [["Jo: Tea?", "Al: Yes, please."], ["Al: Milk?", "Jo: No."]],
    ),
    "android log": (
        "t.txt",
        "1/5/24, 9:00 PM - Jo made a group\n1/5/24, 9:01 PM - Jo: Buy\n\nfirst: tea\n"
        "1/5/24, 9:02 PM - Al: <Media omitted>\n1/5/24, 9:03 PM - Al: No.\n",
        [["Jo: Buy first: tea", "Al: No."]],
    ),
    "iphone log": (
        "t.txt",
        "[05.01.24, 21:00:01] Jo: Tea?\n\u200e[05.01.24, 21:00:09] Al: \u200eimage omitted\n"
        "[05.01.24, 21:01:00] +44 20 7946 0958: No.\n",
        [["Jo: Tea?", "+44 20 7946 0958: No."]],
    ),
    "empty srt cue": (
        "s.srt",
        SRT.replace("\n2\n", "\n7\n00:00:02,000 --> 00:00:03,000\n\n8\n"),
        EXPECTED_DIALOGUES,
    ),
    "multi-line and empty vtt cues": (
        "s.vtt",
        "WEBVTT\n\n00:01.000 --> 00:02.000\nRoom<00:01.500> is\n101\n\n00:02.000 --> 00:03.000\n\nNOTE hm\n\n"
        "00:03.000 --> 00:04.000\n<v Al>{x} D:\\notes</v> <v Jo>Oh</v>\n",
        [["a: Room is 101", "Al: {x} D:\\notes", "Jo: Oh"]],
    ),
    "root with self-reference": (
        "utterances.jsonl",
        to_json_lines(
            make_utterance("p", "p"),
            make_utterance("q", "p") | {"text": "[removed]"},
            make_utterance("r", "q"),
        ),
        [["P: p", "R: r"]],
    ),
    "silence": ("c.txt", "1 Tea?\t<SILENCE>\n2 <SILENCE>\tCafé, please.\n", EXPECTED_DIALOGUES),
    "labelled text": ("t", "Jo: At 10:30?\nAl: No.\nJO: Oh.\n", [["Jo: At 10:30?", "Al: No.", "Jo: Oh."]]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "content", "expected"), FORMAT_CASES.values(), ids=FORMAT_CASES)
def test_format_is_detected_and_parsed(write_file, read_dialogues, name, content, expected, encoding):
    assert read_dialogues(write_file(name, content.replace("\n", "\r\n"), encoding)) == expected


@pytest.mark.parametrize("text", ["é", "Grüße", "¿Qué?", "Well, it\u2019s £5 at the café"])
def test_short_windows_1252_file_is_detected(write_file, read_dialogues, summary, text):
    assert read_dialogues(write_file("t.txt", text, "cp1252")) == [[f"a: {text}"]]
    assert "Windows-1252" in summary.format_messages()[0]


@pytest.mark.parametrize("text", ["é", "你好", "Привет", "مرحبا", "नमस्ते", "👩\u200d🎨 ♥♥ ÃÃ ©®"])
def test_short_utf_8_file_is_detected_in_any_script(write_file, read_dialogues, text):
    assert read_dialogues(write_file("t.txt", text)) == [[f"a: {text}"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Добрый вечер", "cp1251"), ("你要不要喝一杯茶", "gb18030"), ("Proszę usiąść, już idę", "cp1250")],
)
def test_other_encodings_require_explicit_encoding_setting(write_file, read_dialogues, text, encoding):
    path = write_file("t.txt", f"Tea?\n{text}\n", encoding)
    with pytest.raises(InputError, match=r"line 2: .*--encoding"):
        read_dialogues(path)
    assert read_dialogues(path, encoding=encoding) == [["a: Tea?", f"b: {text}"]]


@pytest.mark.parametrize("slice_step", [1, -1])
def test_mixed_encodings_are_rejected(write_file, read_dialogues, slice_step):
    with pytest.raises(InputError, match="--encoding"):
        read_dialogues(
            write_file(
                "t.txt", b"".join(["A crème brûlée?\n".encode(), "Touché.\n".encode("cp1252")][::slice_step])
            )
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encoding_detection_handles_truncated_sample(write_file, read_dialogues, monkeypatch, encoding):
    monkeypatch.setattr("ndg_rl.corpus.source._SAMPLE_BYTES", 64)
    assert read_dialogues(write_file("t.txt", "\ufeff" + "你好吗\n" * 20, encoding))[0][-1] == "b: 你好吗"


def test_dropped_non_speech_is_counted_in_summary(write_file, read_dialogues, summary):
    read_dialogues(write_file("c.jsonl", to_json_lines({"messages": MESSAGES}, ["\x1b[31m \t\x07"])))
    assert summary.dropped_turns == {
        "system or tool message": 2,
        "part of a message that is not speech": 1,
        "empty": 1,
    }
    assert summary.dropped_dialogues == {"no text": 1}


def test_json_array_is_parsed_across_chunk_boundaries(write_file, read_dialogues, monkeypatch):
    monkeypatch.setattr("ndg_rl.corpus.formats.json_values._CHUNK_SIZE", 7)
    assert (
        len(read_dialogues(write_file("c.json", json.dumps([{**SHAREGPT, "ok": False}] * 9, indent=1)))) == 9
    )


def test_cornell_reader_accepts_directory_or_either_file(write_file, read_dialogues, summary):
    rows = ["L2|u1|m0|AL|<u>Café</u>", "L1|u0|m0|JO|Tea?", "L3|u0|m0|JO|"]
    lines_file = write_file("c/movie_lines.txt", "\n".join(rows).replace("|", " +++$+++ "), "latin-1")
    conversations_file = write_file(
        "c/movie_conversations.txt", "u0|u1|m0|['L1', 'L2']".replace("|", " +++$+++ ")
    )
    write_file("c/movie_titles_metadata.txt", "m0 +++$+++ a film\nm1 +++$+++ another")
    assert read_dialogues(conversations_file.parent) == [["JO (m0): Tea?", "AL (m0): Café"]]
    assert summary.dropped_turns == {"in no conversation": 1}
    assert summary.files == {"Skipped": ["c/movie_titles_metadata.txt"]}
    assert (
        read_dialogues(conversations_file)
        == read_dialogues(lines_file)
        == read_dialogues(conversations_file.parent)
    )


def test_li2016_ids_are_one_based_and_count_blank_lines(write_file, read_dialogues):
    vocabulary_path = write_file("li/movie_25000", "UNknown\nhi\n\nyou\n")
    assert read_dialogues(write_file("li/t_given_s.txt", "2 4|1\n")) == [["a: hi you", "b: UNknown"]]
    assert read_dialogues(write_file("li/s_given_t.txt", "2|4\n")) == [["a: you", "b: hi"]]
    assert read_dialogues(write_file("li/speaker_addressee.txt", "7 2|9 4\n")) == [["7: hi", "9: you"]]
    assert read_dialogues(write_file("far.txt", "2|4\n"), vocabulary=str(vocabulary_path)) == [
        ["a: hi", "b: you"]
    ]
    with pytest.raises(InputError, match="line 2: id '5'"):
        read_dialogues(write_file("li/bad.txt", "2|4\n2|5\n"))
    with pytest.raises(InputError, match="--vocabulary"):
        read_dialogues(write_file("far.txt", "2|4\n"))


def test_self_dialogue_sorts_sentences_and_drops_rejected_or_blocked_rows(
    write_file, read_dialogues, summary
):
    directory = write_file("s/blocked_workers.txt", "W2\n").parent
    header = "WorkerId,Answer.sentence1,Answer.sentence10,Answer.sentence2,Answer.sentence3,Reject\n"
    write_file("s/corpus/pop/batch.csv", header + "W1,one,ten,two,{}\nW2,x,y,z,w,\nW3,x,y,z,w,spam\n")
    assert read_dialogues(directory) == [["a: one", "b: two", "a: ten"]]
    assert summary.dropped_dialogues == {"by a blocked worker": 1, "rejected by the corpus's makers": 1}


def test_non_corpus_files_are_skipped_and_listed(write_file, read_dialogues, summary):
    directory = write_file("f/chats.jsonl", to_json_lines(["Tea?", "Café, please."])).parent
    for name, content in {"README.txt": "a\nb", "config.json": '{"a": 1}', "logo.png": b"\x89\0"}.items():
        write_file(f"f/{name}", content)
    write_file("f/.hidden.jsonl", "damaged")
    assert read_dialogues(directory) == EXPECTED_DIALOGUES
    assert summary.files == {"Skipped": ["f/README.txt", "f/config.json", "f/logo.png"]}


@pytest.mark.parametrize(
    ("setting_overrides", "flag"),
    [
        ({"text_column": "x"}, "--text-column"),
        ({"order_column": ""}, "--order-column"),
        ({"vocabulary": "x"}, "--vocabulary"),
    ],
)
def test_inapplicable_flag_is_rejected(write_file, read_dialogues, setting_overrides, flag):
    with pytest.raises(InputError, match=f"{flag} does not apply to subtitles"):
        read_dialogues(write_file("s.srt", SRT), **setting_overrides)


def test_format_setting_overrides_detection(write_file, read_dialogues):
    path = write_file("x.csv", "Tea?\nCafé, please.\n")
    assert read_dialogues(path, format="text") == EXPECTED_DIALOGUES
    with pytest.raises(InputError, match="Did you mean 'cornell'"):
        read_dialogues(path, format="cornel")


MALFORMED_CASES = {
    "truncated line": ("c.jsonl", '["a"]\n\n["a", "b', 3),
    "number as text": ("c.jsonl", '["a"]\n{"turns": [{"speaker": "a", "text": 5}]}', 2),
    "no turns": ("c.jsonl", '{"prompt": "a"}', 1),
    "lists for columns": ("c.json", '{"speaker": ["A", "B"], "text": ["a", "b"]}', 1),
    "record without text key": ("c.jsonl", '{"text": "a"}\n{"said": "b"}', 2),
    "timestamps without speakers": ("t.txt", "[10:00] <al> hi\n[10:01] <jo> yo\n", 1),
    "list in a cell": ("t.csv", "dialog\n\"['a', 'b']\"\n", 2),
    "truncated array": ("c.json", '[\n{"turns": ["a"]},\n{"turns": ["a"]}', 3),
    "item of array": ("c.json", '[\n{"turns": ["a"]},\n{"turns": 1}\n]', 3),
    "two arrays": ("c.json", '[\n{"turns": ["a"]}]\n[]', 2),
    "bytes": ("t.txt", b"fine\nnot \x81 text\n", 2),
    "cycle": (
        "utterances.jsonl",
        to_json_lines(make_utterance("o", None), make_utterance("p", "q"), make_utterance("q", "p")),
        2,
    ),
    "dailydialog": ("d.txt", "a __eou__\nb\n", 2),
    "parlai": ("p.txt", "text:a\tlabels:b\njust words\n", 2),
    "skipped line number": ("c.txt", "1 a\tb\n3 a\tb\n", 2),
    "time": ("s.srt", SRT.replace("00:00:04,000", "00:0"), 5),
    "open quote": ("t.csv", 'speaker,text\nA,one\nB,"two\nA,three\n', 3),
    "unquoted comma": ("t.csv", 'speaker,text\nA,"one\ntwo"\nB,three, four\n', 4),
    "truncated row": ("t.csv", "speaker,text\nA,one\nB", 3),
}


@pytest.mark.parametrize(("name", "content", "line_number"), MALFORMED_CASES.values(), ids=MALFORMED_CASES)
def test_malformed_input_error_reports_file_and_line(write_file, read_dialogues, name, content, line_number):
    with pytest.raises(InputError, match=f"{name}, line {line_number}: "):
        read_dialogues(write_file(name, content))
