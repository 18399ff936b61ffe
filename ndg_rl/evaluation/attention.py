"""A model's attention weights over the sentences and words of a history, and their plot."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ndg_rl.decoding.agent import Agent
from ndg_rl.errors import InputError
from ndg_rl.evaluation.figures import format_labels, write_figure
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokenizer, compute_lengths

START_LABEL, END_LABEL = "(start)", "(end)"
_CELL_INCHES = 0.2
_MAX_FIGURE_INCHES = 40


@dataclass(frozen=True, eq=False)
class AttentionMap:
    """The attention weights of a reply of R tokens, over W turns that have M tokens in total."""

    turns: list[str]
    """The turns in the window, oldest first. "(start)" represents the padding slots before the dialogue."""
    reply: str
    sentence_weights: NDArray[np.float32] | None
    """`[W]`, summing to 1: the memory network's weights, if the model has one."""
    tokens: list[str]
    """`[M]`: the tokens of all turns, including their end tokens."""
    token_turns: NDArray[np.int64]
    """`[M]`: the index in `turns` of each token's turn."""
    reply_tokens: list[str]
    word_weights: NDArray[np.float32] | None
    """`[R, M]`, each row summing to 1: the word attention at each reply token, if the model has word attention."""

    def build_figure(self) -> Figure:
        """Return a bar chart of the sentence weights and a heat map of the word weights, with math text disabled."""
        panel_heights = []
        if self.sentence_weights is not None:
            panel_heights.append(0.3 * len(self.turns) + 0.6)
        figure_width = 8.0
        if self.word_weights is not None:
            panel_heights.append(_CELL_INCHES * len(self.reply_tokens) + 1.4)
            figure_width = max(figure_width, _CELL_INCHES * len(self.tokens) + 2)
        figure = Figure(
            figsize=np.minimum([figure_width, sum(panel_heights)], _MAX_FIGURE_INCHES).tolist(),
            layout="constrained",
        )
        panels = figure.subfigures(len(panel_heights), height_ratios=panel_heights, squeeze=False)[:, 0]
        if self.sentence_weights is not None:
            self._draw_sentences(panels[0].subplots(), self.sentence_weights)
        if self.word_weights is not None:
            self._draw_words(panels[-1].subplots(), self.word_weights)
        return figure

    def _draw_sentences(self, axes: Axes, weights: NDArray[np.float32]) -> None:
        axes.bar_label(axes.barh(range(len(weights)), weights), fmt="%.2f", padding=3)
        axes.set_yticks(range(len(weights)), format_labels(self.turns), parse_math=False)
        axes.set(xlim=(0, 1.1), xticks=[], title="Attention over sentences")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)

    def _draw_words(self, axes: Axes, weights: NDArray[np.float32]) -> None:
        axes.figure.colorbar(axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto"), pad=0.01)
        axes.set_xticks(range(len(self.tokens)), format_labels(self.tokens), rotation=90, parse_math=False)
        axes.set_yticks(range(len(weights)), format_labels(self.reply_tokens), parse_math=False)
        axes.set(title="Attention over words", xlabel="history", ylabel="reply")
        for boundary in np.flatnonzero(np.diff(self.token_turns)):
            axes.axvline(boundary + 0.5, color="gray", linewidth=0.8)

    def plot(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the figure to `path`, as PNG, SVG or PDF according to its suffix."""
        write_figure(self.build_figure, path, overwrite)


def _decode_tokens(tokenizer: Tokenizer, token_ids: NDArray[np.int64]) -> list[str]:
    """Return the text of each of `token_ids`, through the end token. A partial character becomes a byte escape."""
    return [
        END_LABEL
        if token == END_TOKEN_ID
        else tokenizer.pieces[token].decode(errors="backslashreplace").strip(" ")
        for token in token_ids[: compute_lengths(token_ids)].tolist()
    ]


@torch.inference_mode()
def attention_map(
    agent: Agent,
    history: Sequence[str],
    reply: str | None = None,
    speaker: str | None = None,
    addressee: str | None = None,
) -> AttentionMap:
    """Return the attention of `agent` over `history` for `reply`, or for a generated reply if `reply` is None."""
    model, window_size = agent.model, agent.model.config.window or 0
    if model.config.attention == "none":
        raise InputError(
            "The model has no attention (`config.attention` is 'none'). "
            "Train one with: ndg pretrain DATA --attention both"
        )
    context, speaker_ids = (
        model.encode_histories([history]),
        model.get_speaker_pair_ids(speaker, addressee, 1),
    )
    reply = agent.reply([history], speaker, addressee)[0] if reply is None else reply
    reply_ids = model.encode([reply])
    # All padding slots before the dialogue hold the same empty utterance, so their weights are summed.
    padding_count = max(window_size - len(history), 0)
    slot_turn_indices = np.maximum(np.arange(window_size) - max(padding_count - 1, 0), 0)
    turn_tokens = context.tokens[0, -window_size:][max(padding_count - 1, 0) :]
    token_texts = [_decode_tokens(model.tokenizer, row) for row in turn_tokens]
    turn_lengths = compute_lengths(turn_tokens)
    sentence_weights = word_weights = None
    if model.config.attends_to_sentences:
        weights = model.network.encoder.compute_sentence_log_weights(context.vectors[:, -window_size:]).exp()
        sentence_weights = np.bincount(slot_turn_indices, weights[0].cpu().numpy()).astype(np.float32)
    observation = model.network.build_observation(context, speaker_ids)
    condition = model.network.build_forward_condition(observation, agent.decoder)
    if condition.memory is not None:
        weights = agent.decoder.compute_word_attention(condition, reply_ids)[
            0, : compute_lengths(reply_ids)[0]
        ].float()
        is_valid = condition.memory.prior[0].isfinite().cpu().numpy()
        slot_indices, token_offsets = np.divmod(
            condition.memory.positions[0, is_valid], model.config.max_tokens
        )
        column_indices = (np.cumsum(turn_lengths) - turn_lengths)[
            slot_turn_indices[slot_indices]
        ] + token_offsets
        word_weights = np.zeros((len(weights), turn_lengths.sum()), np.float32)
        np.add.at(word_weights.T, column_indices, weights.cpu().numpy().T[is_valid])
    if padding_count:
        token_texts[0] = [START_LABEL]
    return AttentionMap(
        turns=[START_LABEL] * bool(padding_count) + list(history[-window_size:]),
        reply=reply,
        sentence_weights=sentence_weights,
        tokens=[token for turn in token_texts for token in turn],
        token_turns=np.repeat(np.arange(len(turn_tokens)), turn_lengths),
        reply_tokens=_decode_tokens(model.tokenizer, reply_ids[0]),
        word_weights=word_weights,
    )
