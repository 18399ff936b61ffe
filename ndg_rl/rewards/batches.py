"""Conversion of text histories and replies into `Turns` batches, for scoring outside an env."""

from collections.abc import Iterator, Sequence

import numpy as np

from ndg_rl.errors import InputError
from ndg_rl.models.model import Model, SpeakerNames
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.rewards.turns import Turns

_BATCH_SIZE = 1024


def iterate_turn_batches(
    model: Model,
    histories: Sequence[Sequence[str]],
    replies: Sequence[str],
    *,
    speakers: SpeakerNames = None,
    addressees: SpeakerNames = None,
    answers: Sequence[str | None] | None = None,
    done: Sequence[bool] | None = None,
    dull_replies: Sequence[str] | None = None,
) -> Iterator[Turns]:
    """Encode `histories` and `replies` with `model`, and yield `Turns` batches of at most `_BATCH_SIZE` rows."""
    for name, argument in (("replies", replies), ("histories", histories)):
        if isinstance(argument, str):
            raise InputError(
                f"`{name}` is the string {argument!r:.60}; expected a list of histories and a list of replies, "
                'such as [["Hi!"]] and ["Hello."].'
            )
    for name, values in (("histories", histories), ("answers", answers), ("done", done)):
        if values is not None and len(values) != len(replies):
            raise InputError(
                f"`{name}` has length {len(values)}; expected {len(replies)}, the length of `replies`."
            )
    dull_reply_set = DullReplies(model, dull_replies)
    speaker_ids = model.get_speaker_pair_ids(speakers, addressees, len(replies))
    done_flags = np.zeros(len(replies), bool) if done is None else np.array(done, bool)
    for start in range(0, len(replies), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        context_before, tokens = model.encode_histories(histories[rows]), model.encode(replies[rows])
        context_after = model.network.encoder.extend_context(context_before, tokens)
        batch_histories = [tuple(history) for history in histories[rows]]
        partner_texts = None if answers is None else answers[rows]
        yield Turns(
            model,
            dull_reply_set,
            list(replies[rows]),
            batch_histories,
            tokens,
            context_before,
            context_after,
            speaker_ids[rows],
            done_flags[rows],
            partner_texts,
        )
