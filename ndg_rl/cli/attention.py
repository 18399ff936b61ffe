"""`ndg attention`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import tyro

from ndg_rl.cli.reply import DEFAULT_AGENT_FLAGS, DEFAULT_DECODING_FLAGS, AgentFlags, DecodingFlags
from ndg_rl.errors import InputError
from ndg_rl.terminal import print_json, print_table

_TOP_TOKEN_COUNT = 3


def run_command(
    history: tyro.conf.Positional[list[str]],
    agent_flags: tyro.conf.OmitArgPrefixes[AgentFlags] = DEFAULT_AGENT_FLAGS,
    decoding_flags: tyro.conf.OmitArgPrefixes[DecodingFlags] = DEFAULT_DECODING_FLAGS,
    reply: str | None = None,
    plot: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Show the attention weights over the history of a model that was trained with --attention.

    Args:
        history: The preceding turns, oldest first.
        reply: The reply to compute the weights for. By default the agent generates one.
        plot: A PNG, SVG or PDF file to plot the weights in.
        overwrite: Replace the plot file if it exists.
        json: Print all the weights as JSON.
    """
    if not history:
        raise InputError(
            'HISTORY is empty; expected at least one turn, as in: ndg attention "Hi!" "How are you?" --model MODEL'
        )
    if reply is not None and decoding_flags.overrides:
        raise InputError(
            f"The options {sorted(decoding_flags.overrides)} have no effect with --reply, which disables decoding."
        )
    from ndg_rl.evaluation.attention import attention_map

    attention = attention_map(
        agent_flags.load_lstm_agent(decoding_flags),
        history,
        reply,
        agent_flags.speaker,
        agent_flags.addressee,
    )
    if plot:
        attention.plot(plot, overwrite)
    if json:
        print_json(
            {
                name: value.tolist() if isinstance(value, np.ndarray) else value
                for name, value in asdict(attention).items()
            }
        )
        return
    weights_by_column = {}
    if attention.sentence_weights is not None:
        weights_by_column["sentence weight"] = attention.sentence_weights
    if attention.word_weights is not None:
        weights_by_column["share of word attention"] = np.bincount(
            attention.token_turns, attention.word_weights.mean(0)
        ).astype(np.float32)
    rows = [
        (turn, *(f"{weights[turn_index]:.2f}" for weights in weights_by_column.values()))
        for turn_index, turn in enumerate(attention.turns)
    ]
    print_table(f"Reply: {attention.reply}", ("turn", *weights_by_column), rows)
    if attention.word_weights is not None:
        top_tokens = [
            "  ".join(
                f"{attention.tokens[token_index]} {weights[token_index]:.2f}"
                for token_index in np.argsort(-weights)[:_TOP_TOKEN_COUNT]
            )
            for weights in attention.word_weights
        ]
        print_table(
            "Words", ("reply token", "looks most at"), zip(attention.reply_tokens, top_tokens, strict=True)
        )
