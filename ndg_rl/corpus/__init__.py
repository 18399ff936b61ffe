"""Read corpora in many formats, clean them, and write their splits to a data directory."""

from ndg_rl.corpus.data_directory import compute_data_fingerprint, read_episodes, read_split
from ndg_rl.corpus.dialogue import Dialogue, Episode, ToolCall, Turn, dialogue_to_json
from ndg_rl.corpus.preparation import prepare
from ndg_rl.corpus.reading import read_corpus, read_openers
from ndg_rl.corpus.sampling import sample_items
from ndg_rl.corpus.scrubbing import scrub_text
from ndg_rl.corpus.settings import SPLITS, PrepareSettings
from ndg_rl.corpus.summary import Summary

__all__ = [
    "SPLITS",
    "Dialogue",
    "Episode",
    "PrepareSettings",
    "Summary",
    "ToolCall",
    "Turn",
    "compute_data_fingerprint",
    "dialogue_to_json",
    "prepare",
    "read_corpus",
    "read_episodes",
    "read_openers",
    "read_split",
    "sample_items",
    "scrub_text",
]
