"""Planning by rollouts (Lewis et al. 2017): select the candidate reply with the highest mean simulated return."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import SCENARIO_STREAM, Dialogues
from ndg_rl.envs.encoding import DialogueEncoder
from ndg_rl.models.streams import fold_in
from ndg_rl.rewards.contract import RewardArray
from ndg_rl.tasks.runner import TaskRunner, to_object_array

_MAX_BATCH_SIZE = 4096


def plan_replies(
    dialogues: Dialogues,
    candidate_count: int,
    rollout_count: int,
    sample_replies: Callable[[Dialogues], Utterances],
    resample_scenarios: Callable[[Dialogues], Dialogues],
    compute_returns: Callable[[Dialogues, Utterances], RewardArray],
) -> Utterances:
    """Return, for each of `dialogues`, the best of `candidate_count` replies over `rollout_count` rollouts each.

    `resample_scenarios` redraws the information that the speaker does not have. `compute_returns` runs dialogues to
    their end from the given next turns.
    """
    batch_size, texts, tokens = max(_MAX_BATCH_SIZE // (candidate_count * rollout_count), 1), [], []
    for row_indices in np.split(np.arange(len(dialogues)), range(batch_size, len(dialogues), batch_size)):
        states = dialogues.take(row_indices)
        candidates = sample_replies(states.fork(candidate_count))
        # The layout is `[states, rollouts, candidates]`, so all candidates are evaluated on the same scenarios.
        rollout_states = resample_scenarios(states.fork(rollout_count)).fork(candidate_count)
        candidate_indices = (
            np.arange(len(candidates.texts)).reshape(-1, 1, candidate_count).repeat(rollout_count, axis=1)
        )
        returns = compute_returns(rollout_states, candidates.take(candidate_indices.ravel()))
        mean_returns = returns.reshape(candidate_indices.shape).mean(1)
        best_candidates = candidates.take(
            np.arange(len(row_indices)) * candidate_count + mean_returns.argmax(1)
        )
        texts += best_candidates.texts
        tokens.append(best_candidates.tokens)
    return Utterances(np.concatenate(tokens), texts)


def resample_hidden_information(
    encoder: DialogueEncoder, task_runner: TaskRunner, dialogues: Dialogues
) -> Dialogues:
    """Return `dialogues` with scenarios from the task's `redraw`, and without the calls of the side that listens."""
    scenarios, states = task_runner.redraw_scenarios(
        dialogues.scenarios,
        dialogues.histories,
        dialogues.sides.tolist(),
        dialogues.states,
        fold_in(dialogues.keys, SCENARIO_STREAM),
    )
    if tool_history := dialogues.tool_history:
        speaker_calls = [
            tuple(call for call in calls if (call.turn - len(history)) % 2 == 0)
            for history, calls in zip(dialogues.public_histories, dialogues.calls, strict=True)
        ]
        tool_history = tool_history._replace(
            calls=to_object_array(speaker_calls),
            listener_context=encoder.encode_histories(dialogues.public_histories),
        )
    briefs = encoder.build_briefs(task_runner, scenarios)
    return replace(dialogues, scenarios=scenarios, states=states, briefs=briefs, tool_history=tool_history)
