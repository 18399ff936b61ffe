"""Tests for word tokenization across scripts, and for the word overlap and BLEU that are based on it."""

import subprocess
import sys
import unicodedata

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from ndg_rl.evaluation.metrics.bleu import compute_bleu_statistics, compute_corpus_bleu
from ndg_rl.words import compute_overlap, is_repetition, segment_words, words

ASCII_TEXT = st.text(st.characters(max_codepoint=127))
ENGLISH_TEXT = st.text("abeEZ019 '\".,:_-")
SENTENCES = ["我们明天一起去公园散步", "私は毎朝コーヒーを飲みます", "ฉันชอบกินข้าวผัดกับไข่"]


def test_overlap_is_fraction_of_larger_set():
    assert compute_overlap({"a", "b"}, {"b", "c", "d"}) == 1 / 3
    assert compute_overlap(set(), {"a"}) == compute_overlap(set(), set()) == 0
    assert not is_repetition("Sure, we can go on Monday.", "Sure.")
    assert not is_repetition("a b c d", "a b c d e")  # 4 / 5 is not over 80%.
    assert is_repetition("a b c d e", "a b c d e f")  # 5 / 6 is.


@given(st.frozensets(st.sampled_from("abcd"), min_size=1), st.frozensets(st.sampled_from("abcd")))
def test_overlap_is_symmetric_and_one_only_for_equal_sets(first_words, second_words):
    assert compute_overlap(first_words, second_words) == compute_overlap(second_words, first_words)
    assert (compute_overlap(first_words, second_words) == 1) == (first_words == second_words)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("我们喜欢音乐。", "我们 喜欢 音乐"),
        ("喜欢iPhone15", "喜欢 iphone15"),
        ("コーヒーと音楽", "コーヒー と 音楽"),
        ("ฉันชอบแมว", "ฉัน ชอบ แมว"),
        ("ພາສາລາວ", "ພາສາ ລາວ"),
        ("ខ្ញុំស្រលាញ់អ្នក", "ខ្ញុំ ស្រលាញ់ អ្នក"),
        ("ذَهَبَ الوَلَدُ؟", "ذَهَبَ الوَلَدُ"),
        ("שָׁלוֹם לְךָ", "שָׁלוֹם לְךָ"),
        ("मुझे चाय पसंद है।", "मुझे चाय पसंद है"),
        ("만나서 반가워요!", "만나서 반가워요"),
    ],
)
def test_words_tokenizes_non_latin_scripts(text, expected):
    assert words(text) == tuple(unicodedata.normalize("NFC", expected).split())


@pytest.mark.parametrize(
    ("first_text", "second_text"),
    [
        ("นายมากับยาย", "ยามนับนาก"),
        ("たいこをかう", "かたいこうを"),
        ("كَتَبَ عَلِمَ", "عَمِلَ بَكَتْ"),
    ],
)
def test_shared_letters_do_not_count_as_repetition(first_text, second_text):
    assert not is_repetition(first_text, second_text)
    assert is_repetition(first_text, f"{first_text}!")


@given(
    ASCII_TEXT,
    st.sampled_from(["😀", "❤\ufe0f", "👩\u200d💻", "👍🏽", "\u2139\ufe0f", "\u2014", "\u200b"]),
    ASCII_TEXT,
)
def test_emoji_and_dash_separate_words(prefix, symbol, suffix):
    assert words(prefix + symbol + suffix) == words(f"{prefix} {suffix}")


@given(ENGLISH_TEXT, st.sampled_from("\u2018\u2019\u02bc"), st.sampled_from("“”"))
def test_curly_quotes_tokenize_as_straight_quotes(text, single_quote, double_quote):
    assert words(text.replace("'", single_quote).replace('"', double_quote)) == words(text)


@given(ENGLISH_TEXT, st.sampled_from(["é", "e\u0301"]))
def test_accents_preserve_word_boundaries(text, accented_letter):
    assert words(text.lower().replace("e", accented_letter)) == tuple(
        word.replace("e", "é") for word in words(text)
    )


def test_words_ignores_invisible_characters():
    assert words("co\u00adoperate 1\ufe0f\u20e3") == ("cooperate", "1")


@given(st.text(st.characters() | st.sampled_from("我们のコーฉัน𠮷\ud800\u0301")))
def test_segment_words_only_adds_spaces(text):
    assert segment_words(text).replace(" ", "") == text.replace(" ", "")
    assert all(word.split() == [word] for word in words(text))


@pytest.mark.parametrize("sentence", SENTENCES)
def test_bleu_of_an_identical_sentence_is_100(sentence):
    assert compute_corpus_bleu([sentence], [sentence]) == pytest.approx(100)


def test_bleu_counts_chinese_words_and_punctuation():
    # 我们|喜欢|音乐|。 against 我们|喜欢|电影|。: 3 of 4 tokens match, and 1 of 3 pairs.
    statistics = compute_bleu_statistics(["我们喜欢音乐。"], ["我们喜欢电影。"])
    assert statistics.tolist() == [[4, 4, 3, 1, 0, 0, 4, 3, 2, 1]]


@given(*[st.lists(st.sampled_from(["I", "don\u2019t", "café,", "3.5", "😀", "“so”"])).map(" ".join)] * 2)
def test_english_bleu_matches_sacrebleu(reply, reference):
    expected = sacrebleu.corpus_bleu([reply], [[reference]], lowercase=True).score
    assert compute_corpus_bleu([reply], [reference]) == pytest.approx(expected)


def test_english_does_not_load_icu():
    code = "import sys, ndg_rl.words; ndg_rl.words.words('caf\\xe9'); assert 'icu4py' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
