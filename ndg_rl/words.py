"""Word tokenization and word statistics, shared by the termination rules, the rewards and the metrics."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Sequence, Set
from itertools import pairwise, takewhile

import regex

# Matches the scripts that are written without spaces between words. Line_Break=SA covers Thai, Lao, Khmer, Burmese
# and related scripts. The code points are the length and voicing marks that hiragana and katakana share.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=SA}\u30fc\uff70\uff9e\uff9f]"
_UNSPACED_RUN = regex.compile(rf"(?:{UNSPACED}\p{{M}}*)+")
# Combining accents and vowel signs are part of the word. U+2139 is excluded because it is an emoji that Unicode
# classifies as a letter.
_WORD = regex.compile(r"(?:[\p{L}\p{N}'--\u2139][\p{Mn}\p{Mc}]*)+", regex.V1)
_APOSTROPHE = regex.compile(r"[\u2018\u2019\u02bc]")
# Matches soft hyphens, joiners and variation selectors. U+200B (zero-width space) is excluded because it separates
# words.
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.V1)
_ASCII_SEPARATOR_TABLE = bytes(code if chr(code).isalnum() or chr(code) == "'" else 32 for code in range(256))

REPETITION_THRESHOLD = 0.8


def words(text: str) -> tuple[str, ...]:
    """Split `text` into lowercase runs of letters, digits and apostrophes.

    Scripts that are written without spaces are first segmented by `segment_words`.
    """
    if text.isascii():
        return tuple(text.lower().encode().translate(_ASCII_SEPARATOR_TABLE).decode().split())
    text = _APOSTROPHE.sub("'", _INVISIBLE.sub("", text.lower()))
    return tuple(_WORD.findall(segment_words(unicodedata.normalize("NFC", text))))


def segment_words(text: str) -> str:
    """Return `text` with spaces around each word of Chinese, Japanese, Thai or another unspaced script.

    Word boundaries come from ICU's dictionaries.
    """
    return _UNSPACED_RUN.sub(_segment_run, text)


def _segment_run(match: regex.Match[str]) -> str:
    from icu4py.breakers import WordBreaker  # Lazy import: ICU is large, and only unspaced scripts need it.

    return f" {' '.join(WordBreaker(match[0], 'und'))} "


@functools.lru_cache(maxsize=2**16)
def get_word_set(text: str) -> frozenset[str]:
    """Return the set of words in `text`. It is cached because each turn is compared with later turns."""
    return frozenset(words(text))


def compute_overlap(first_words: Set[str], second_words: Set[str]) -> float:
    """Return the size of the sets' intersection divided by the size of the larger set, or 0 if either is empty."""
    return len(first_words & second_words) / (max(len(first_words), len(second_words)) or 1)


def is_repetition(text: str, previous_text: str) -> bool:
    """Return whether the word overlap of `text` and `previous_text` exceeds `REPETITION_THRESHOLD`."""
    return compute_overlap(get_word_set(text), get_word_set(previous_text)) > REPETITION_THRESHOLD


def compute_distinct_n(texts: Sequence[str], n: int) -> float:
    """Return the number of distinct `n`-grams in `texts` divided by the word count (Li et al. 2016).

    The value decreases as `texts` grows.
    """
    word_sequences = [words(text) for text in texts]
    ngrams = {
        sequence[start : start + n] for sequence in word_sequences for start in range(len(sequence) - n + 1)
    }
    return len(ngrams) / max(sum(map(len, word_sequences)), 1)


def find_most_common(texts: Sequence[str]) -> tuple[str, float]:
    """Return the text whose word sequence is the most frequent in `texts`, and its relative frequency."""
    word_sequences = [words(text) for text in texts]
    most_common_sequence, occurrence_count = Counter(word_sequences).most_common(1)[0]
    return texts[word_sequences.index(most_common_sequence)], occurrence_count / len(texts)


def find_common_prefix(texts: Sequence[str]) -> str:
    columns = takewhile(lambda characters: len(set(characters)) == 1, zip(*texts, strict=False))
    return "".join(characters[0] for characters in columns)


def count_repeated_bigrams(word_sequence: tuple[str, ...]) -> int:
    """Return the number of bigrams in `word_sequence` that repeat an earlier bigram."""
    return max(len(word_sequence) - 1, 0) - len(set(pairwise(word_sequence)))
