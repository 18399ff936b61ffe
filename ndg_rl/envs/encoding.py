"""Construction and extension of `Dialogues`, which keeps each side's encoder state consistent with its texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ndg_rl.corpus import ToolCall
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import NEXT_TURN_STREAM, Briefs, Dialogues, ToolHistory
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys, fold_in
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokens
from ndg_rl.tasks.contract import History
from ndg_rl.tasks.runner import ObjectArray, TaskRunner, to_object_array


@dataclass(frozen=True)
class DialogueEncoder:
    model: Model
    is_text_only: bool
    """Whether encoding is skipped, so that all vectors have width 0 and the model's weights are not read."""

    def encode_histories(self, histories: Sequence[History]) -> Context:
        if not self.is_text_only:
            return self.model.encode_histories(histories)
        empty_state = torch.zeros(len(histories), 0)
        return Context(
            np.zeros((len(histories), 0, 0), np.int64), empty_state[:, None], empty_state, empty_state
        )

    def build_briefs(self, task_runner: TaskRunner, scenarios: ObjectArray) -> Briefs | None:
        if not task_runner.has_briefs:
            return None
        texts = task_runner.get_briefs(scenarios)
        vectors = torch.zeros(len(texts), 0) if self.is_text_only else self.model.encode_briefs(texts)
        return Briefs(to_object_array(texts).reshape(-1, 2), vectors.unflatten(0, (len(scenarios), 2)))

    def create_dialogues(
        self,
        task_runner: TaskRunner,
        histories: list[History],
        speaker_ids: Indices,
        keys: Keys,
        scenarios: ObjectArray,
    ) -> Dialogues:
        """Return dialogues whose openers are `histories`, and in which side 0 speaks next."""
        context = self.encode_histories(histories)
        return Dialogues(
            histories,
            context,
            speaker_ids,
            turn_counts=np.zeros(len(keys), np.int64),
            keys=keys,
            scenarios=scenarios,
            vector_caches=[{} for _ in histories],
            states=np.full(len(keys), None),
            episode_keys=keys,
            briefs=self.build_briefs(task_runner, scenarios),
            tool_history=ToolHistory.from_histories(histories, context) if task_runner.has_tools else None,
        )

    def _extend_context(self, context: Context, tokens: Tokens) -> Context:
        return context if self.is_text_only else self.model.network.encoder.extend_context(context, tokens)

    def _keep_turn_ends(self, utterances: Utterances) -> Tokens:
        """Return the tokens of `utterances`. A row that omits the end of its text is replaced by that end."""
        tokens = utterances.tokens
        if self.is_text_only or not len(full_rows := np.flatnonzero(tokens[:, -1] != END_TOKEN_ID)):
            return tokens
        texts, tokens = [utterances.texts[row] for row in full_rows], tokens.copy()
        for row, text, token_ids in zip(full_rows, texts, self.model.encode_untruncated(texts), strict=True):
            # A sampled row is complete, although its text may be encoded as other and more tokens.
            if token_ids[: tokens.shape[1]] == tokens[row].tolist():
                tokens[row] = self.model.encode([self.model.truncate_start(text)])[0]
        return tokens

    def append_turns(
        self, dialogues: Dialogues, utterances: Utterances, speaker_tokens: Tokens | None = None
    ) -> Dialogues:
        """Append `utterances` to the views of both sides, and make the other side the next speaker.

        In a task with tools, the speakers' encoder states read `speaker_tokens` instead, if they are given.
        """
        dialogues, tokens = dialogues.swap_views(), self._keep_turn_ends(utterances)
        context, tool_history = dialogues.context, dialogues.tool_history
        if tool_history is None:
            context = self._extend_context(context, tokens)
        else:
            # The encoder computes equal rows of tokens once, so one call extends both views.
            contexts = self._extend_context(
                Context.concatenate([context, tool_history.listener_context]),
                np.concatenate([tokens, tokens if speaker_tokens is None else speaker_tokens]),
            )
            context, listener_context = map(contexts.select_rows, np.split(np.arange(2 * len(dialogues)), 2))
            public_histories = to_object_array(_append_items(dialogues.public_histories, utterances.texts))
            tool_history = ToolHistory(public_histories, tool_history.calls, listener_context)
        return replace(
            dialogues,
            histories=_append_items(dialogues.histories, utterances.texts),
            context=context,
            speaker_ids=dialogues.speaker_ids[:, ::-1],
            turn_counts=dialogues.turn_counts + 1,
            keys=fold_in(dialogues.keys, NEXT_TURN_STREAM),
            tool_history=tool_history,
        )

    def append_calls(self, dialogues: Dialogues, calls: Utterances, results: Utterances) -> Dialogues:
        """Append `calls` and `results` to the views of the callers only, who remain the next speakers."""
        assert dialogues.tool_history is not None
        new_calls = [
            *map(ToolCall, map(len, dialogues.public_histories), calls.texts, results.texts, strict=True)
        ]
        return replace(
            dialogues,
            histories=_append_items(_append_items(dialogues.histories, calls.texts), results.texts),
            context=self._extend_context(
                self._extend_context(dialogues.context, calls.tokens), results.tokens
            ),
            keys=fold_in(dialogues.keys, NEXT_TURN_STREAM),
            tool_history=dialogues.tool_history._replace(
                calls=to_object_array(_append_items(dialogues.calls, new_calls))
            ),
        )


def _append_items[T](sequences: Sequence[tuple[T, ...]], items: Sequence[T]) -> list[tuple[T, ...]]:
    return [(*sequence, item) for sequence, item in zip(sequences, items, strict=True)]
