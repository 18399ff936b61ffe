import codecs
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndg_rl.corpus import PrepareSettings, prepare, scrub_text


def to_full_width(text):
    return "".join(chr(ord(character) + 0xFEE0) for character in text)


CONTACTS = [
    ("e-mail address", "li.wei@mail.example.cn"),
    ("e-mail address", "li@例子.cn"),
    ("e-mail address", to_full_width("li@example.org")),
    ("URL", "https://example.org/a?b=1"),
    ("URL", "https://example.org/搜索?user=li"),
    ("URL", "www.example.de"),
    ("URL", "example.com.cn/li"),
    ("URL", to_full_width("https://example.org/li")),
    *(
        ("phone number", phone_number)
        for phone_number in [
            "13800138000",
            "138 0013 8000",
            "+86 138-0013-8000",
            "010-55550142",
            "(010)55550142",
            "03-5555-0142",
            "03(5555)0142",
            "0466-55-0142",
            "080ー5555ー0142",
            "02-555-0142",
            "๐๘๑๕๕๕๐๑๔๒",
            to_full_width("(03)5555-0142"),
        ]
    ),
]
CONTEXTS = [
    ("有事就找", "好不好"),
    ("れんらくは", "までどうぞ"),
    ("ติดต่อที่", "ได้เลย"),
    ("ទាក់ទង", "។"),
    ("연락처는", "입니다"),
    ("联系" + to_full_width(":"), to_full_width(",") + "OK"),
    ("他说“", "”"),
    ("「", "」です。"),
    ("我" + to_full_width("("), to_full_width(")")),
    ("找", "(工作用)"),
    ("找", "……好吗"),
    ("找", "😀好吗"),
    ("电话-", "-谢谢"),
    ("", "是我的"),
]


@pytest.mark.parametrize(
    ("pattern_name", "sensitive_text"),
    [
        ("e-mail address", "jo.al+x@mail.example.org"),
        ("URL", "https://example.org/a?b=1,2"),
        ("URL", "www.example.de"),
        ("URL", "Example.com/jo"),
        ("phone number", "(202) 555-0142"),
        ("phone number", "202.555.0142"),
        ("phone number", "555-0142"),
        ("phone number", "+44 20 7946 0958"),
        ("phone number", "020 7946 0958"),
        ("slur", codecs.decode("Snttbgf", "rot13")),
    ],
)
def test_scrub_removes_and_counts_matches(pattern_name, sensitive_text):
    match_counts = Counter()
    assert scrub_text(f"Try {sensitive_text}, or {sensitive_text} today.", match_counts) == "Try, or today."
    assert match_counts == {pattern_name: 2}


@pytest.mark.parametrize(
    "text",
    [
        "They won 108-102, then 3-2 and 21-14-7.",
        "From 1999-2004, or 1991 1992 1993, or 476-1997.",
        "On 2024-03-01, 03/01/2024 or 01.03.2024 at 10:30:15.",
        "It made $2,500,000,000 or 2500000000, about 500-1000 each, and pi is 3.14159265358.",
        "Spicy food in Japan and Pakistan, a snigger, fire retardant, a raccoon.",
        "Dick Van Dyke sang doo-wop, spic and span, with a chink in his armour.",
        "They scored 150 1200 1300 in rounds 01-2023-2024.",
        "I liked it.Come on. Awww. See you @ 5, or e.g. later.",
    ],
)
def test_scrub_preserves_non_sensitive_text(text):
    assert scrub_text(text) == text


@pytest.mark.parametrize(("pattern_name", "sensitive_text"), CONTACTS)
def test_scrub_removes_only_the_contact_from_unspaced_text(pattern_name, sensitive_text):
    for prefix, suffix in CONTEXTS:
        match_counts = Counter()
        assert scrub_text(prefix + sensitive_text + suffix, match_counts) == prefix + suffix
        assert match_counts == {pattern_name: 1}


@given(st.lists(st.tuples(st.sampled_from(CONTACTS), st.text("好のコーกั한。、", min_size=1)), max_size=4))
def test_scrub_preserves_text_between_contacts(parts):
    match_counts = Counter()
    text = "".join(f"{sensitive_text}和{separator_text}和" for (_, sensitive_text), separator_text in parts)
    assert scrub_text(text, match_counts) == "".join(f"和{separator_text}和" for _, separator_text in parts)
    assert match_counts == Counter(pattern_name for (pattern_name, _), _ in parts)


def test_scrub_removes_standalone_chinese_phone_number():
    assert scrub_text("138 0013 8000") == ""


def test_scrub_preserves_chinese_sentence_before_email_address():
    assert scrub_text("写信给 李伟@example.org 吧") == "写信给 吧"
    assert scrub_text("有事请写信给李伟@example.org吧") == "有事请写信给李伟吧"


@pytest.mark.parametrize(
    "text",
    [
        "会议在2024-03-01的10:30开始。",
        "一共2500000000元、每人500-1000元。",
        "谢谢@李伟.你说得对",
        "谢谢@li.wei的帮助",
        "値段は" + to_full_width("12,800") + "円です",
    ],
)
def test_scrub_preserves_non_sensitive_unspaced_text(text):
    assert scrub_text(text) == text


@pytest.mark.parametrize(
    "name",
    [
        "jo@example.org",
        "Jo Lee <jo.lee@example.org>",
        "李伟@例子.中国",
        "\u202a+44 20 7946 0958\u202c",
        "442079460958",
        "wx13800138000",
        "Mum-07700900123",
        "example.com/jo",
    ],
)
def test_speaker_name_with_contact_detail_is_pseudonymized(read_dialogues, summary, name):
    dialogues = [[(name, "Hi"), ("Al", "Yes")]]
    assert read_dialogues(dialogues) == [[f"{name}: Hi", "Al: Yes"]]
    assert read_dialogues(dialogues, scrub=True) == [["contact 1: Hi", "Al: Yes"]]
    assert "contact 1" in summary.notes[0]


@pytest.mark.parametrize(
    "name", ["@jo", "74003", "JACK (m12)", "李伟", "12345678-1234-4abc-8def-123456789012"]
)
def test_speaker_name_without_contact_detail_is_preserved(read_dialogues, name):
    assert read_dialogues([[(name, "Hi"), ("", "Yes")]], scrub=True) == [[f"{name}: Hi", "b: Yes"]]


def test_pseudonyms_are_distinct_and_stable_across_files(read_dialogues, write_file):
    first_path = write_file(
        "a.csv", "chat,sender,message\n1,jo@example.org,A\n1,+44 20 7946 0958,B\n1,contact 1,C\n"
    )
    second_path = write_file(
        "b.csv", "chat,sender,message\n1,+442079460958,D\n1,j.o@example.org,E\n1,JO@example.org,F\n"
    )
    assert read_dialogues([first_path, second_path], scrub=True, join_turns=True) == [
        ["contact 1: A", "contact 2: B", "contact 3: C"],
        ["contact 2: D", "contact 4: E", "contact 1: F"],
    ]


def test_scrubbed_output_is_independent_of_contact_details(write_file, tmp_path):
    directory_contents = []
    for index, (email, phone) in enumerate(
        [("jo@example.org", "+12025550142"), ("ky@example.net", "13800138000")]
    ):
        rows = "".join(
            f"{chat_id},{email},Is {phone} room {chat_id}?\n{chat_id},{phone},Ask {email} for {chat_id}.\n"
            for chat_id in range(9)
        )
        write_file(f"{index}/chats/{email}.csv", f"chat,sender,message\n{rows}9,Zoë,Hi\n", "cp1252")
        write_file(f"{index}/chats/{phone}/card.vcf", "BEGIN:VCARD")
        write_file(f"{index}/chats/Chat with {phone}.csv", "chat,sender,message\n")
        output_directory = tmp_path / f"data{index}"
        summary = prepare(tmp_path / str(index) / "chats", output_directory, PrepareSettings(scrub=True))
        assert len(summary.files) == 3
        directory_contents.append(
            {path.name: path.read_text("utf-8") for path in output_directory.glob("*.json*")}
        )
    assert len(directory_contents[0]) == 4 and directory_contents[0] == directory_contents[1]
