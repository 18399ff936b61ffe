import pytest

from ndg_rl.errors import InputError

BASE_TABLE = "conversation_id,speaker,text\n1,Zoë,NA\n1,Al,None\n2,Al,£5?\n2,Zoë,007\n"
EXPECTED = [["Zoë: NA", "Al: None"], ["Al: £5?", "Zoë: 007"]]
TABLE_VARIANTS = {
    "clean": BASE_TABLE,
    "semicolons": "sep=;\n" + BASE_TABLE.replace(",", ";"),
    "tabs": BASE_TABLE.replace(",", "\t"),
    "spaces": BASE_TABLE.replace(",", " , "),
    "title": "Messages, exported today\n\n" + BASE_TABLE,
    "empty rows": BASE_TABLE.replace("\n", "\n,,\n\n"),
    "trailing separator": BASE_TABLE.replace("\n", ",\n"),
    "other names": BASE_TABLE.replace("conversation_id,speaker,text", "Chat ID,SENDER,Message Text"),
    "plain id": BASE_TABLE.replace("conversation_id", "id"),
    "repeated header": BASE_TABLE.replace("2,Al", "conversation_id,speaker,text\n2,Al"),
    "merged cells": BASE_TABLE.replace("1,Al", ",Al"),
    "letter case": BASE_TABLE.replace("2,Al", "2,AL"),
    "interleaved": "thread,speaker,text\n1,Zoë,NA\n2,Al,£5?\n1,Al,None\n2,Zoë,007\n",
    "shuffled": "chat,turn,speaker,text\n1,10,Al,None\n2,1,Al,£5?\n1,9,Zoë,NA\n2,2,Zoë,007\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", TABLE_VARIANTS.values(), ids=TABLE_VARIANTS)
def test_table_variants_parse_identically(write_file, read_dialogues, content, encoding):
    assert read_dialogues(write_file("chats.csv", content, encoding)) == EXPECTED


def test_windows_1252_table_is_parsed(write_file, read_dialogues):
    assert read_dialogues(write_file("chats.csv", TABLE_VARIANTS["semicolons"], "cp1252")) == EXPECTED


def test_scene_columns_group_dialogues_and_dropped_directions_are_counted(
    write_file, read_dialogues, summary
):
    rows = ["1,Hi,Jo,1,1", "2,(Waves),Scene Directions,1,1", "3,Yo,Al,1,1", "4,Boo,,1,1", "1,Bye,Jo,2,1"]
    path = write_file("show.csv", "\n".join(["utterance,line,character,episode,scene", *rows]))
    assert read_dialogues(path) == [["Jo: Hi", "Al: Yo"], ["Jo: Bye"]]
    assert summary.dropped_turns == {"scene direction": 1, "no speaker": 1}


def test_newest_first_rows_are_reversed_including_equal_timestamps(write_file, read_dialogues):
    path = write_file("c.csv", "time,text\n2024-01-02 10:01,c\n2024-01-02 10:00,b\n2024-01-02 10:00,a\n")
    assert read_dialogues(path) == [["a: a", "b: b", "a: c"]]
    assert read_dialogues(path, order_column="") == [["a: c", "b: b", "a: a"]]


@pytest.mark.parametrize(
    "timestamps",
    [
        ("2/1/2024 9:05", "2/1/2024 9:30", "2/1/2024 10:00"),
        ("12/01/2024", "13/01/2024", "02/02/2024"),
        ("1/12/24 11:00 AM", "1/12/24 1:00 PM", "1/13/24 9:00 AM"),
        ("30.11.2024 23:59", "01.12.2024 00:00", "02.01.2025 00:00"),
        ("9 Apr 2024", "1 May 2024 10:00 +0200", "1 May 2024 09:00 +0000"),
        ("9:58", "9:59", "10:00"),
        ("999", "1000.5", "1738574000"),
    ],
)
@pytest.mark.parametrize("row_order", [(2, 1, 0), (1, 2, 0)])
def test_rows_are_sorted_when_all_date_formats_agree(write_file, read_dialogues, timestamps, row_order):
    path = write_file(
        "c.csv", "timestamp,text\n" + "".join(f"{timestamps[index]},{index}.\n" for index in row_order)
    )
    assert read_dialogues(path) == [["a: 0.", "b: 1.", "a: 2."]]


@pytest.mark.parametrize("timestamps", [("02/01/2024", "01/02/2024"), ("23:59", "00:01"), ("soon", "later")])
def test_ambiguous_timestamps_keep_file_order_and_add_note(write_file, read_dialogues, summary, timestamps):
    assert read_dialogues(write_file("c.csv", "date,text\n{},a\n{},b\n".format(*timestamps))) == [
        ["a: a", "b: b"]
    ]
    assert "file's order" in summary.notes[-1]


def test_undeterminable_row_order_is_rejected(write_file, read_dialogues):
    path = write_file("c.csv", "date,text\n03/03/2024,a\n01/02/2024,b\n02/01/2024,c\n04/04/2024,d\n")
    with pytest.raises(InputError, match=r"line 2: .*'03/03/2024'.*--order-column"):
        read_dialogues(path)
    with pytest.raises(InputError, match="'soon'"):
        read_dialogues(write_file("d.csv", "when,text\nsoon,a\nlater,b\n"), order_column="when")


ONE_DIALOGUE = [["Jo: Tea?", "Al: No."]]
TWO_DIALOGUES = [*ONE_DIALOGUE, ["Al: Why?", "Jo: Hot."]]
LAYOUTS = {
    "date and time": ("date,time,user,text\n2024-01-02,00:01,Al,No.\n2024-01-01,23:59,Jo,Tea?", ONE_DIALOGUE),
    "purchase order number": ("chat,order,time,user,text\n1,88,1,Jo,Tea?\n1,17,2,Al,No.", ONE_DIALOGUE),
    "order as turn counter": (
        "chat,order,date,user,text\n1,2,2024-01-01,Al,No.\n1,1,2024-01-01,Jo,Tea?",
        ONE_DIALOGUE,
    ),
    "a dialogue act": ("chat,act,user,text\n1,ask,Jo,Tea?\n1,deny,Al,No.", ONE_DIALOGUE),
    "ids restart per season": (
        "season,chat,user,text\n1,1,Jo,Tea?\n1,1,Al,No.\n2,1,Al,Why?\n2,1,Jo,Hot.",
        TWO_DIALOGUES,
    ),
    "no thread": ("room,thread,user,text\nx,5,Jo,Tea?\nx,5,Al,No.\nx,,Al,Why?\nx,,Jo,Hot.", TWO_DIALOGUES),
    "dialogues in cells": ('n,transcript\n1,"Jo: Tea?\nAl: No."\n2,"Al: Why?\nJo: Hot."', TWO_DIALOGUES),
    "system as participant": ("chat,role,text\n1,usr,Tea?\n1,System,No.", [["usr: Tea?", "System: No."]]),
    "system notice": ("chat,user,text\n1,Jo,Tea?\n1,system,Al joined\n1,Al,No.", ONE_DIALOGUE),
    "context of turns": (
        "context,response\nTea? __eou__ No. __eou__,Why?",
        [["a: Tea?", "b: No.", "a: Why?"]],
    ),
    "chained rows": ("chat,prompt,reply\n1,Tea?,No.\n1,No.,Why?", [["a: Tea?", "b: No.", "a: Why?"]]),
    "unbalanced quotation marks": ('user\ttext\nJo\t"Tea?\nAl\tNo."', [['Jo: "Tea?', 'Al: No."']]),
}


@pytest.mark.parametrize(("content", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_table_layout_is_parsed(write_file, read_dialogues, content, expected):
    assert read_dialogues(write_file("c.csv", content)) == expected


def test_missing_text_column_error_lists_header_names(write_file, read_dialogues):
    with pytest.raises(InputError, match=r"line 2: none of \['Wer', 'Was'\]"):
        read_dialogues(write_file("c.csv", "Export,,\n,Wer,Was\n0,Jo,Tea\n"))


def test_transcript_is_chunked_without_single_turn_remainder(write_file, read_dialogues):
    path = write_file("c.csv", "text\n" + "".join(f"well, {index}\n" for index in range(9)))
    assert [len(dialogue) for dialogue in read_dialogues(path, piece_turns=4)] == [4, 5]


def test_pair_columns_produce_two_turn_dialogues(write_file, read_dialogues):
    assert read_dialogues(write_file("c.csv", "Question,Answer\nTea?,No.\nWhy?,Hot.\n")) == [
        ["a: Tea?", "b: No."],
        ["a: Why?", "b: Hot."],
    ]


def test_tsv_quoting_is_detected(write_file, read_dialogues):
    assert read_dialogues(write_file("q.tsv", 'speaker\ttext\nA\t"one\n""two"""\n')) == [['A: one "two"']]
    assert read_dialogues(write_file("r.tsv", 'speaker\ttext\nA\t"Hi" I said\nB\t"So\n')) == [
        ['A: "Hi" I said', 'B: "So']
    ]


def test_join_turns_preserves_all_text(write_file, read_dialogues):
    path = write_file("c.csv", "speaker,text\nA,one\nA,two\nB,three\n")
    assert read_dialogues(path) == [["A: one", "A: two", "B: three"]]
    assert read_dialogues(path, join_turns=True) == [["A: one two", "B: three"]]
    assert read_dialogues([["one", "two"]], join_turns=True) == [["a: one", "b: two"]]


def test_unrecognized_columns_are_read_with_column_settings(write_file, read_dialogues):
    path = write_file("c.csv", BASE_TABLE.replace("conversation_id,speaker,text", "Gespräch,Wer,Inhalt"))
    with pytest.raises(InputError, match=r"'Inhalt'.*--text-column"):
        read_dialogues(path)
    with pytest.raises(InputError, match="Did you mean 'Wer'"):
        read_dialogues(path, text_column="inhalt", speaker_column="Werr")
    assert (
        read_dialogues(path, text_column="inhalt", speaker_column="Wer", dialogue_columns=("Gespräch",))
        == EXPECTED
    )
