import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ndg_rl import InputError
from ndg_rl.models.tokenizer import Tokenizer, compute_lengths, compute_token_mask, pad_rows
from ndg_rl.words import (
    compute_distinct_n,
    compute_overlap,
    count_repeated_bigrams,
    find_most_common,
    is_repetition,
    words,
)

TOKENIZER = Tokenizer.train(["I don't know what it's for.", "That's a film, isn't it?"] * 20, 400)


@given(st.text() | st.text(" \t\n\u2581<>a's\x00"))
@example("  two  spaces ")
@example("</s> <unk> <0x41>")
@example("I don't, it's \u2581 fine")
def test_tokenizer_round_trips_any_text(text):
    token_ids = TOKENIZER.encode(text)
    assert 0 not in token_ids
    assert TOKENIZER.decode(token_ids) == text


@given(st.lists(st.text(" a'\u2581\ud800é", max_size=6), min_size=1, max_size=4))
def test_multithreaded_encoding_equals_single_threaded(texts):
    assert (
        TOKENIZER.encode_batch(texts * 130, thread_count=2)
        == [TOKENIZER.encode(text) for text in texts] * 130
    )


@given(st.lists(st.integers(0, len(TOKENIZER) - 1)))
def test_decode_returns_valid_utf8_for_any_token_ids(token_ids):
    text = TOKENIZER.decode(token_ids)
    assert text.encode().decode() == text


def test_tokenizer_round_trips_through_json_and_pickle():
    for restored_tokenizer in (
        Tokenizer.from_json(TOKENIZER.to_json()),
        pickle.loads(pickle.dumps(TOKENIZER)),
    ):
        assert restored_tokenizer.pieces == TOKENIZER.pieces


def test_train_rejects_vocab_size_too_small_for_script():
    with pytest.raises(InputError, match="larger --vocab-size"):
        Tokenizer.train([chr(0x4E00 + code_offset) * 3 for code_offset in range(500)], 300)


def test_rows_end_at_first_end_token_or_at_width():
    tokens = pad_rows([[], [5, 6], [7, 8, 9, 4, 4]], 4)
    assert tokens.tolist() == [[0, 0, 0, 0], [5, 6, 0, 0], [7, 8, 9, 4]]
    assert compute_lengths(tokens).tolist() == [1, 3, 4]
    assert compute_token_mask(np.array([3, 0, 3, 0])).tolist() == [True, True, False, False]


def test_word_segmentation_matches_evaluation_protocol():
    assert words("I DON'T know, it_is 2-1!") == ("i", "don't", "know", "it", "is", "2", "1")
    assert words("Don\u2019t, \u00c9ric") == ("don't", "\u00e9ric")
    assert words("\u4f60\u597d ok") == ("\u4f60\u597d", "ok")


@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_fast_path_matches_unicode_segmentation(text):
    assert (*words(text), "\u00e9") == words(text + " \u00e9")


def test_word_metrics_match_hand_computed_values():
    assert compute_overlap({"a", "b"}, {"b", "c", "d"}) == 1 / 3
    assert not is_repetition("a b c d e", "a b c d x y")
    assert is_repetition("a b c d e f", "a b c d e y")
    assert compute_distinct_n(["a b a b", "a b c"], 2) == 3 / 7
    assert find_most_common(["Yes.", "No", "yes!"]) == ("Yes.", 2 / 3)
    assert count_repeated_bigrams(words("a b a b a")) == 2
