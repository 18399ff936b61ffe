"""`ndg reply`."""

import codecs
import functools
import itertools
import json as json_module
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from ndg_rl.decoding.settings import Decoding, Method, split_method_suffix
from ndg_rl.errors import InputError
from ndg_rl.models.config import PrecisionName
from ndg_rl.plugins import is_file_spec
from ndg_rl.settings import require_range
from ndg_rl.terminal import print_table, printable

if TYPE_CHECKING:
    from ndg_rl.decoding.agent import Agent
    from ndg_rl.decoding.candidates import Candidate
    from ndg_rl.decoding.protocol import ReplyGenerator

type _BatchReplyFunction = Callable[[list[list[str]]], Iterator[tuple[str, list[Candidate]]]]
"""A function from histories to the reply and the N-best list of each."""

_GREEDY_DECODING = Decoding("greedy")
_READ_CHUNK_SIZE = 2**16
_SEARCH_OPTIONS = ("temperature", "top_k", "top_p", "beam_width", "sibling_penalty", "mmi_temperature")


@dataclass(frozen=True)
class DecodingFlags(Decoding):
    """Flags that override the agent's decoding settings."""

    decode: Method | None = None  # type: ignore[assignment]
    """The decoding method. None means greedy, except that a supervised model samples in ndg chat."""
    temperature: float | None = None  # type: ignore[assignment]
    """The sampling temperature; below 1 sharpens the distribution. None means the agent's training temperature."""

    def __post_init__(self) -> None:
        """Skip validation, which runs after the flags are merged with the agent's settings."""

    @property
    def overrides(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != getattr(DecodingFlags, name)}


DEFAULT_DECODING_FLAGS = DecodingFlags()


@dataclass(frozen=True)
class AgentFlags:
    """Flags that select and configure the agent."""

    agent: str | None = None
    """supervised, rl, a model or run directory, hf:NAME, openai:MODEL or file.py:name. None: that of --model."""
    model: str | None = None
    """The model that `supervised` refers to. None means the bundled model."""
    speaker: str | None = None
    """The speaker to reply as. `ndg speakers` lists the choices."""
    addressee: str | None = None
    """The speaker to reply to, if the model was trained with addressees."""
    seed: int = 0
    """The random seed for sampling."""
    device: str = "auto"
    """`auto`, `cpu` or `cuda`."""
    precision: PrecisionName = "auto"
    """`auto` selects the fastest precision that the hardware supports: int8, bf16, int16 or fp32."""

    def load_agent(
        self, decoding_flags: DecodingFlags, supervised_decoding: Decoding = _GREEDY_DECODING
    ) -> ReplyGenerator:
        """Load the agent, apply `decoding_flags`, and validate the speaker and the addressee.

        `supervised_decoding` is the default for an agent that was not trained by RL.
        """
        from ndg_rl.decoding.agent import get_default_agent_name, load_agent
        from ndg_rl.decoding.function_agent import load_plugin_agent

        agent_name, decoding_options = split_method_suffix(
            self.agent or get_default_agent_name(self.model), decoding_flags.overrides
        )
        agent = (
            load_plugin_agent(agent_name)
            if is_file_spec(agent_name)
            else load_agent(
                agent_name, model=self.model, device=self.device, precision=self.precision, seed=self.seed
            )
        )
        agent.validate_speakers(self.speaker, self.addressee)
        return agent.with_supervised_decoding(supervised_decoding).using(**decoding_options)

    def load_lstm_agent(self, decoding_flags: DecodingFlags, caller: str = "This command") -> Agent:
        """Return the result of `load_agent`, or raise an `InputError` that names `caller` if it is not an LSTM."""
        from ndg_rl.decoding.agent import require_lstm_agent

        return require_lstm_agent(self.load_agent(decoding_flags), caller)


DEFAULT_AGENT_FLAGS = AgentFlags()


def run_command(
    agent_flags: tyro.conf.OmitArgPrefixes[AgentFlags] = DEFAULT_AGENT_FLAGS,
    decoding_flags: tyro.conf.OmitArgPrefixes[DecodingFlags] = DEFAULT_DECODING_FLAGS,
    nbest: int | None = None,
    candidates: Path | None = None,
    reward: str | None = None,
    separator: str | None = None,
    json: bool = False,
) -> None:
    """Print one reply for each line of stdin. A blank input line produces a blank output line.

    Args:
        nbest: The number of best replies to show, with each term of their scores.
        candidates: A file of replies, one per line, to rank by the decoder's objective instead of searching.
        reward: A reward by which to rerank the decoder's N-best list or the candidates.
        separator: A string at which to split each line into a history of several turns.
        json: Print a JSON object for each line.
    """
    if nbest is not None:
        require_range("nbest", nbest, 1)
    if candidates is not None and (
        unused_options := [name for name in _SEARCH_OPTIONS if name in decoding_flags.overrides]
    ):
        raise InputError(
            f"--{unused_options[0].replace('_', '-')} has no effect with --candidates, which disables the search."
        )
    candidate_texts = None if candidates is None else _read_candidates(candidates)
    if nbest or candidate_texts or reward is not None:
        generate_replies = _create_ranker(agent_flags, decoding_flags, nbest, candidate_texts, reward)
    else:
        agent = agent_flags.load_agent(decoding_flags)

        def generate_replies(histories: list[list[str]]) -> Iterator[tuple[str, list[Candidate]]]:
            return ((text, []) for text in agent.reply(histories, agent_flags.speaker, agent_flags.addressee))

    for lines in read_stdin_batches():
        histories = [line.split(separator) if separator else [line] for line in lines if line]
        replies = generate_replies([[turn.strip() for turn in history] for history in histories])
        for line in lines:
            text, nbest_list = next(replies) if line else ("", [])
            _print_reply(line, text, nbest_list if nbest else None, json)
        sys.stdout.flush()


def _create_ranker(
    agent_flags: AgentFlags,
    decoding_flags: DecodingFlags,
    nbest: int | None,
    candidate_texts: list[str] | None,
    reward: str | None,
) -> _BatchReplyFunction:
    """Return a function that ranks `candidate_texts` or the decoder's N-best lists, by `reward` if it is given."""
    from ndg_rl.decoding.candidates import rerank_by
    from ndg_rl.rewards.registry import resolve_reward
    from ndg_rl.rewards.scoring import score

    agent = agent_flags.load_lstm_agent(decoding_flags, "Each of --nbest, --candidates and --reward")
    speaker, addressee = agent_flags.speaker, agent_flags.addressee
    if reward is not None:
        if not candidate_texts and agent.decoding.width == 1:
            raise InputError(
                "--reward needs several replies to choose from, and the decoder returns 1. "
                "Pass --decode beam, --decode sample or --candidates."
            )
        score_replies = functools.partial(
            score, reward=resolve_reward(reward), model=agent.model, speakers=speaker, addressees=addressee
        )

    def rank_replies(histories: list[list[str]]) -> Iterator[tuple[str, list[Candidate]]]:
        if candidate_texts:
            nbest_lists = agent.rerank(histories, [candidate_texts] * len(histories), speaker, addressee)
        else:
            nbest_lists = agent.nbest(histories, speaker, addressee, nbest if reward is None else None)
        nbest_lists = nbest_lists if reward is None else rerank_by(score_replies, histories, nbest_lists)
        return ((nbest_list[0].text, nbest_list[:nbest]) for nbest_list in nbest_lists)

    return rank_replies


def read_stdin_batches() -> Iterator[list[str]]:
    """Yield the stripped lines of stdin in batches of those available: one from a terminal, many from a file."""
    from ndg_rl.corpus.source import detect_encoding

    chunks = iter(functools.partial(sys.stdin.buffer.read1, _READ_CHUNK_SIZE), b"")  # type: ignore[union-attr,attr-defined,unused-ignore]
    leading_bytes = bytearray()
    for chunk in chunks:
        leading_bytes += chunk
        if b"\n" in chunk:
            break
    # The detection sample ends at a line break, so that it does not split a multi-byte character.
    encoding, partial_line = detect_encoding(bytes(leading_bytes.rpartition(b"\n")[0] or leading_bytes)), ""
    try:
        for text in codecs.iterdecode(itertools.chain([bytes(leading_bytes)], chunks), encoding):
            if "\0" in text:
                raise UnicodeError
            *complete_lines, partial_line = (partial_line + text.replace("\ufeff", "")).split("\n")
            if complete_lines:
                yield [line.strip() for line in complete_lines]
    except UnicodeError:
        raise InputError(f"Standard input is not {encoding} text. Convert it to UTF-8.") from None
    if partial_line:
        yield [partial_line.strip()]


def _read_candidates(path: Path) -> list[str]:
    from ndg_rl.corpus.source import Source

    source = Source.from_required_file(path, "file for --candidates")
    if not (candidate_texts := [line for _, line in source.read_lines()]):
        raise InputError(f"{path} has no candidates; expected one reply per line.")
    return candidate_texts


def _print_reply(message: str, reply: str, nbest_list: list[Candidate] | None, use_json: bool) -> None:
    if use_json:
        nbest_fields = (
            {} if nbest_list is None else {"nbest": [candidate._asdict() for candidate in nbest_list]}
        )
        print(json_module.dumps({"message": message, "reply": reply, **nbest_fields}))
    elif nbest_list:
        rows = [
            (
                candidate.text,
                *(f"{round(value, 2):g}" for value in (candidate.score, *candidate.terms.values())),
            )
            for candidate in nbest_list
        ]
        print_table(message, ("reply", "score", *nbest_list[0].terms), rows)
    else:
        print(printable(reply))
