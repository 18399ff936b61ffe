"""The command-line interface and the timing code shared by the peers. The last line of stdout is one JSON object.

    train WORK --seconds S
        seconds, steps, tokens, tokens_per_second, and curve: pairs of seconds and perplexity per word
    decode WORK --method sample|beam --width W --messages N [--rerank]
        seconds, messages, tokens
    selfchat WORK --utterances N
        seconds, utterances, tokens, utterances_per_second

WORK is a directory written by `export.py`. A "line" is an utterance as space-separated token ids.
Token counts include the end token, unless the utterance fills all `max_tokens` slots.
"""

import argparse
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Protocol, TypeVar

import sentencepiece

EMBEDDING_SIZE, HIDDEN_SIZE = 256, 384
END_TOKEN = "0"
WARMUP_STEPS = 10
CURVE_POINT_COUNT = 10
WARMUP_ROWS = 200
WARMUP_UTTERANCES = 20

Batch = TypeVar("Batch")
ValidateFunction = Callable[[], tuple[float, int]]
ScoredReplies = list[tuple[str, float]]
"""Pairs of a line and its log-probability, in descending order of log-probability."""


class Workspace:
    """A directory written by `export.py`, with conversions between raw text and lines."""

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory).resolve()
        fields = json.loads((self.directory / "export.json").read_text())
        self.max_tokens, self.messages = fields["max_tokens"], fields["messages"]
        self.valid_words, self.valid_tokens = fields["valid_words"], fields["valid_tokens"]
        self._tokenizer = sentencepiece.SentencePieceProcessor(self.get_path("sentencepiece.model"))

    def get_path(self, name: str) -> str:
        return str(self.directory / name)

    def encode(self, text: str) -> str:
        return " ".join(map(str, self._tokenizer.encode(text)[: self.max_tokens]))

    def decode(self, line: str) -> str:
        """Return the text of `line`, skipping the peer's special tokens."""
        return self._tokenizer.decode([int(token) for token in line.split() if token.isdigit()])

    def format_source(self, line: str) -> str:
        return " ".join([*line.split(), END_TOKEN][: self.max_tokens])

    def count_tokens(self, lines: Iterable[str]) -> int:
        return sum(min(len(line.split()) + 1, self.max_tokens) for line in lines)


class TimeBudget:
    """Stops training `seconds` after the first batch, and measures the throughput."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.report: dict[str, float] = {}
        self.losses: list[tuple[float, float, int]] = []
        """For each validation: the training time in seconds, the total loss and the target token count."""
        self.elapsed_fraction = 0.0
        """The fraction of the time budget that has elapsed."""

    def limit_batches(
        self,
        batches: Iterable[Batch],
        get_token_count: Callable[[], int],
        validate: ValidateFunction | None = None,
    ) -> Iterator[Batch]:
        """Yield from the infinite `batches` until the time budget is exhausted, excluding time spent in `validate`.

        The reported throughput excludes the first `WARMUP_STEPS` steps.
        """
        paused_seconds = 0.0
        for step, batch in enumerate(batches):
            now = perf_counter() - paused_seconds
            if step == 0:
                start_time = now
            self.elapsed_fraction = (now - start_time) / self._seconds
            if step == WARMUP_STEPS:
                warmup_end_time, warmup_token_count = now, get_token_count()
            elif step > WARMUP_STEPS and self.elapsed_fraction >= 1:
                token_count = get_token_count()
                self.report = {"seconds": now - start_time, "steps": step, "tokens": token_count}
                self.report["tokens_per_second"] = (token_count - warmup_token_count) / (
                    now - warmup_end_time
                )
                return
            elif validate and self.elapsed_fraction * CURVE_POINT_COUNT >= len(self.losses) + 1:
                self.losses.append((now - start_time, *validate()))
                paused_seconds = perf_counter() - now
            yield batch


class Decoder(Protocol):
    def generate_replies(self, sources: list[str]) -> list[ScoredReplies]:
        """Return the reply to each of `sources`, or its N-best list when reranking."""

    def score_pairs(self, sources: list[str], targets: list[str]) -> list[float]:
        """Return log p(target | source) for each pair of `sources` and `targets`."""


TrainFunction = Callable[[Workspace, TimeBudget], tuple[float, int]]
"""Trains and saves a model. Returns the total validation loss and the validation token count."""
DecoderFactory = Callable[[Workspace, str, int, bool], Decoder]
"""Loads the saved model's decoder for a method and a beam width, with or without N-best lists."""
SelfChatFunction = Callable[[Workspace], Iterator[str]]
"""Yields an infinite sequence of self-play lines from the saved model."""


def time_training(train: TrainFunction, workspace: Workspace, seconds: float) -> dict[str, object]:
    budget = TimeBudget(seconds)
    loss, token_count = train(workspace, budget)
    if token_count != workspace.valid_tokens:
        raise SystemExit(
            f"The peer scored {token_count} validation tokens; expected {workspace.valid_tokens}."
        )
    points = [*budget.losses, (budget.report["seconds"], loss, token_count)]
    return budget.report | {
        "curve": [
            (elapsed_seconds, math.exp(loss / workspace.valid_words)) for elapsed_seconds, loss, _ in points
        ]
    }


def reply_to_messages(
    decoder: Decoder, workspace: Workspace, messages: list[str], use_reranking: bool
) -> tuple[list[str], int]:
    """Return the reply texts for `messages` and their token count.

    Reranking gives equal weight to the forward and backward log-probabilities.
    """
    lines = [workspace.encode(message) for message in messages]
    nbest_lists = decoder.generate_replies([workspace.format_source(line) for line in lines])
    if use_reranking:
        sources = [workspace.format_source(reply) for candidates in nbest_lists for reply, _ in candidates]
        targets = [line for line, candidates in zip(lines, nbest_lists, strict=True) for _ in candidates]
        backward_scores = iter(decoder.score_pairs(sources, targets))
        nbest_lists = [
            [(reply, score + next(backward_scores)) for reply, score in candidates]
            for candidates in nbest_lists
        ]
    best_lines = [max(candidates, key=lambda candidate: candidate[1])[0] for candidates in nbest_lists]
    return [workspace.decode(line) for line in best_lines], workspace.count_tokens(best_lines)


def time_decoding(
    load_decoder: DecoderFactory,
    workspace: Workspace,
    method: str,
    beam_width: int,
    message_count: int,
    use_reranking: bool,
) -> dict[str, float]:
    beam_width = beam_width if method == "beam" else 1
    decoder = load_decoder(workspace, method, beam_width, use_reranking)
    texts = list(itertools.islice(itertools.cycle(workspace.messages), message_count))
    reply_to_messages(decoder, workspace, texts[: max(WARMUP_ROWS // beam_width, 1)], use_reranking)
    start_time = perf_counter()
    replies, token_count = reply_to_messages(decoder, workspace, texts, use_reranking)
    return {"seconds": perf_counter() - start_time, "messages": len(replies), "tokens": token_count}


def time_chat(chat: SelfChatFunction, workspace: Workspace, utterance_count: int) -> dict[str, float]:
    lines = chat(workspace)
    workspace.count_tokens(itertools.islice(lines, WARMUP_UTTERANCES))
    start_time = perf_counter()
    token_count = workspace.count_tokens(itertools.islice(lines, utterance_count))
    seconds = perf_counter() - start_time
    rate = utterance_count / seconds
    return {
        "seconds": seconds,
        "utterances": utterance_count,
        "tokens": token_count,
        "utterances_per_second": rate,
    }


def main(train: TrainFunction, load_decoder: DecoderFactory, chat: SelfChatFunction | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)

    def add_command(
        name: str, measure: Callable[..., dict[str, float]], **peer_functions: object
    ) -> Callable[..., object]:
        subparser = commands.add_parser(name)
        subparser.set_defaults(measure=measure, **peer_functions)
        subparser.add_argument("workspace", metavar="work", type=Workspace)
        return subparser.add_argument

    add_command("train", time_training, train=train)("--seconds", type=float, required=True)
    add_option = add_command("decode", time_decoding, load_decoder=load_decoder)
    add_option("--method", choices=["sample", "beam"], required=True)
    add_option(
        "--width",
        dest="beam_width",
        metavar="WIDTH",
        type=int,
        default=1,
        help="the beam width; ignored by --method sample",
    )
    add_option("--messages", dest="message_count", metavar="MESSAGES", type=int, required=True)
    add_option(
        "--rerank",
        dest="use_reranking",
        action="store_true",
        help="rerank each N-best list with log p(message | reply)",
    )
    if chat:
        add_command("selfchat", time_chat, chat=chat)(
            "--utterances", dest="utterance_count", metavar="UTTERANCES", type=int, required=True
        )
    arguments = vars(parser.parse_args())
    print(json.dumps(arguments.pop("measure")(**arguments)))
