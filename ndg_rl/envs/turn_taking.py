"""The effect of an utterance: a turn passes the dialogue to the other side, and a tool call does not."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.encoding import DialogueEncoder
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import END_TOKEN_ID
from ndg_rl.tasks.runner import TaskRunner, to_object_array

CALL_LIMIT_ENDING = "call_limit"


class UtteranceResult(NamedTuple):
    dialogues: Dialogues
    """The dialogues, with the utterances appended."""
    utterances: Utterances
    """The utterances that were appended. A call beyond the limit is replaced by an empty turn."""
    tool_results: list[str | None]
    """The result of each call, or None for a turn."""
    over_limit_rows: list[int]
    """The indices of the rows whose call exceeded the task's `max_calls`."""
    truncated_counts: Indices
    """`[B]`: the number of utterances and results that reached `max_tokens` without an end token."""
    reply_context: Context
    """For rewards: the addressee's encoder state if each utterance were a turn."""


def apply_utterances(
    encoder: DialogueEncoder, task_runner: TaskRunner, dialogues: Dialogues, utterances: Utterances
) -> UtteranceResult:
    """Append each of `utterances` to its dialogue, as a tool call with its result or as a turn."""
    if utterances.states is not None:
        dialogues = replace(dialogues, states=utterances.states)
    results: list[str | None] = [None] * len(dialogues)
    over_limit_rows, call_rows = [], np.zeros(0, np.int64)
    if task_runner.has_tools:
        results, states = task_runner.call_tools(
            dialogues.scenarios, dialogues.states, dialogues.sides.tolist(), utterances.texts
        )
        over_limit_rows = _find_over_limit_rows(dialogues, results, task_runner.task.max_calls)
        utterances = _clear_rows(utterances, over_limit_rows)
        for row in over_limit_rows:
            results[row], states[row] = None, dialogues.states[row]
        dialogues = replace(dialogues, states=states)
        call_rows = np.flatnonzero([result is not None for result in results])
    turns = utterances
    if task_runner.has_placeholders:
        turns = _fill_turns(encoder.model, task_runner, dialogues, utterances, results)
        utterances = utterances._replace(texts=turns.texts)
    next_dialogues = encoder.append_turns(dialogues, turns, utterances.tokens)
    reply_context, truncated_counts = next_dialogues.context, _count_truncated(utterances)
    if len(call_rows):
        call_results = Utterances.from_texts(encoder.model, [results[row] or "" for row in call_rows])
        callers = encoder.append_calls(dialogues.take(call_rows), utterances.take(call_rows), call_results)
        next_dialogues = next_dialogues.put(call_rows, callers)
        truncated_counts[call_rows] += _count_truncated(call_results)
        for row, text in zip(call_rows.tolist(), call_results.texts, strict=True):
            results[row] = text
    return UtteranceResult(
        next_dialogues, utterances, results, over_limit_rows, truncated_counts, reply_context
    )


def _find_over_limit_rows(dialogues: Dialogues, results: list[str | None], max_calls: int) -> list[int]:
    rows = zip(results, dialogues.public_histories, dialogues.calls, strict=True)
    return [
        row
        for row, (result, history, calls) in enumerate(rows)
        if result is not None and len(calls) >= max_calls and calls[-max_calls].turn == len(history)
    ]


def _clear_rows(utterances: Utterances, rows: list[int]) -> Utterances:
    tokens, texts = utterances.tokens.copy(), list(utterances.texts)
    for row in rows:
        tokens[row], texts[row] = END_TOKEN_ID, ""
    return Utterances(tokens, texts)


def _fill_turns(
    model: Model,
    task_runner: TaskRunner,
    dialogues: Dialogues,
    utterances: Utterances,
    results: list[str | None],
) -> Utterances:
    """Return `utterances` after the task's `fill_turn`. Calls, which are the rows with `results`, are unchanged."""
    rows = np.flatnonzero([result is None for result in results])
    texts = to_object_array(utterances.texts)
    texts[rows] = task_runner.fill_turns(
        dialogues.scenarios[rows], dialogues.states[rows], dialogues.sides[rows].tolist(), [*texts[rows]]
    )
    changed_rows = np.flatnonzero(texts != to_object_array(utterances.texts))
    tokens = utterances.tokens.copy()
    if len(changed_rows):
        tokens[changed_rows], texts[changed_rows], _ = Utterances.from_texts(model, [*texts[changed_rows]])
    return Utterances(tokens, [*texts])


def _count_truncated(utterances: Utterances) -> Indices:
    return (utterances.tokens[:, -1] != END_TOKEN_ID).astype(np.int64)


def complete_turns(
    encoder: DialogueEncoder,
    task_runner: TaskRunner,
    dialogues: Dialogues,
    generate_utterances: Callable[[Dialogues], Utterances],
) -> UtteranceResult:
    """Apply the speakers' utterances until each has taken a turn. The result describes those turns, not the calls."""
    result = apply_utterances(encoder, task_runner, dialogues, generate_utterances(dialogues))
    if not task_runner.has_tools:
        return result
    dialogues, (tokens, texts, _) = result.dialogues, result.utterances
    over_limit_rows, truncated_counts = list(result.over_limit_rows), result.truncated_counts
    rows = np.flatnonzero([tool_result is not None for tool_result in result.tool_results])
    while len(rows):
        callers = dialogues.take(rows)
        next_result = apply_utterances(encoder, task_runner, callers, generate_utterances(callers))
        dialogues = dialogues.put(rows, next_result.dialogues)
        tokens[rows], truncated_counts[rows] = next_result.utterances.tokens, next_result.truncated_counts
        for row, text in zip(rows.tolist(), next_result.utterances.texts, strict=True):
            texts[row] = text
        over_limit_rows += rows[next_result.over_limit_rows].tolist()
        rows = rows[[tool_result is not None for tool_result in next_result.tool_results]]
    return UtteranceResult(
        dialogues,
        Utterances(tokens, texts),
        [None] * len(texts),
        over_limit_rows,
        truncated_counts,
        dialogues.context,
    )


def find_endings(task_runner: TaskRunner, result: UtteranceResult) -> list[str]:
    """Return the termination reason of each row of `result`, or "". A call within the limit never terminates."""
    dialogues = result.dialogues
    histories, speaker_sides = dialogues.public_histories, 1 - dialogues.sides
    if not task_runner.has_tools:
        return task_runner.get_endings(
            dialogues.scenarios, histories, speaker_sides.tolist(), dialogues.states
        )
    rows = [row for row, tool_result in enumerate(result.tool_results) if tool_result is None]
    endings = np.full(len(dialogues), "", object)
    endings[rows] = task_runner.get_endings(
        dialogues.scenarios[rows],
        [histories[row] for row in rows],
        speaker_sides[rows].tolist(),
        dialogues.states[rows],
    )
    endings[result.over_limit_rows] = CALL_LIMIT_ENDING
    return [*endings]
