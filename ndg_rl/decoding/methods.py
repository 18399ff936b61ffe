"""Dispatch to the decoding methods, and generation and scoring of N-best lists."""

from collections.abc import Iterator

import numpy as np

from ndg_rl.decoding.beam import SearchConfig, run_beam_search
from ndg_rl.decoding.hypotheses import Hypotheses, Objective
from ndg_rl.decoding.sampling import GREEDY, Sampler, sample_tokens
from ndg_rl.decoding.scoring import (
    BackwardModel,
    compute_sequence_log_probs,
    iter_batch_slices,
    sum_log_probs,
)
from ndg_rl.decoding.settings import Decoding
from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import Indices, to_device
from ndg_rl.models.decoder import Condition, Decoder
from ndg_rl.models.model import Model
from ndg_rl.models.network import Observation
from ndg_rl.models.streams import Keys, fold_in
from ndg_rl.models.tokenizer import Tokens


def decode_replies(
    model: Model,
    decoder: Decoder,
    observation: Observation,
    messages: Tokens | None,
    keys: Keys,
    decoding_settings: Decoding,
) -> Tokens:
    """Return `[B, T]` reply tokens. `messages` holds the last turn of each dialogue, or None if unavailable."""
    if decoding_settings.decode in ("greedy", "sample"):
        condition = model.network.build_forward_condition(observation, decoder)
        return _sample_replies(model, decoder, condition, keys, decoding_settings)
    objective = Objective.from_decoding(decoding_settings, model.description.mmi)
    hypothesis_batches = generate_hypotheses(
        model, decoder, observation, messages, keys, decoding_settings, best_only=True
    )
    return np.concatenate(
        [hypotheses.select_best_tokens(objective(hypotheses)) for hypotheses in hypothesis_batches]
    )


def generate_hypotheses(
    model: Model,
    decoder: Decoder,
    observation: Observation,
    messages: Tokens | None,
    keys: Keys,
    decoding_settings: Decoding,
    best_only: bool = False,
) -> Iterator[Hypotheses]:
    """Yield N-best lists for one batch of messages at a time, to bound memory.

    With `best_only`, a search may stop as soon as its best hypothesis is determined, and a hypothesis that cannot be
    the best may get a score of −inf.
    """
    objective, beam_width = (
        Objective.from_decoding(decoding_settings, model.description.mmi),
        decoding_settings.width,
    )
    if decoding_settings.decode == "rollouts":
        raise InputError(
            "`decode='rollouts'` runs only inside the simulator. "
            "Use it in ndg simulate, eval or chat --task, or as an env's `partner`."
        )
    if objective.backward and messages is None:
        raise InputError(
            "`decode='mmi-bidi'` requires `message`, the text of the last turn, which an observation does not "
            'contain; got None. Pass it as in agent.act(obs, info["heard"]).'
        )
    use_pruning = best_only and not objective.backward and not objective.bonus
    antilm_threshold = objective.threshold if objective.antilm else 0
    search_config = SearchConfig(
        beam_width,
        1 if use_pruning else beam_width,
        decoding_settings.sibling_penalty,
        objective.antilm,
        antilm_threshold,
        use_pruning,
    )
    sampling_settings = decoding_settings
    if list_temperature := decoding_settings.get_list_temperature(model.description.mmi):
        sampling_settings = Decoding("sample", list_temperature, beam_width=beam_width)
    for batch_slice in iter_batch_slices(model, len(keys), beam_width):
        condition = model.network.build_forward_condition(observation.select_rows(batch_slice), decoder)
        if sampling_settings.decode == "sample":
            hypotheses = _sample_hypotheses(model, decoder, condition, keys[batch_slice], sampling_settings)
        else:
            hypotheses = run_beam_search(model.network, decoder, condition, search_config)
        if objective.backward and messages is not None:
            backward_model = BackwardModel(
                model, hypotheses.tokens, messages[batch_slice][hypotheses.message_indices]
            )
            hypotheses.terms["backward"] = (
                backward_model.score_with_pruning(hypotheses, objective) if best_only else backward_model()
            )
        yield hypotheses


def score_replies(
    model: Model,
    decoder: Decoder,
    observation: Observation,
    messages: Tokens,
    message_indices: Indices,
    tokens: Tokens,
    objective: Objective,
) -> Hypotheses:
    """Return the `[N, T]` reply `tokens` as hypotheses, with the score terms that `objective` requires."""
    network = model.network
    condition = network.build_forward_condition(observation, decoder)
    score_terms = {"forward": compute_sequence_log_probs(model, decoder, condition, tokens, message_indices)}
    if objective.antilm:
        lm_condition, lm_indices = network.get_language_model_condition(), np.zeros_like(message_indices)
        score_terms["language_model"] = compute_sequence_log_probs(
            model, network.decoder, lm_condition, tokens, lm_indices, objective.threshold
        )
    if objective.backward:
        score_terms["backward"] = BackwardModel(model, tokens, messages[message_indices])()
    return Hypotheses.from_tokens(message_indices, tokens, **score_terms)


def _sample_replies(
    model: Model, decoder: Decoder, condition: Condition, keys: Keys, decoding_settings: Decoding
) -> Tokens:
    # The fast decoder's rounding error is negligible in sampling, but it could change an argmax.
    if (
        decoding_settings.decode == "greedy"
        or not decoding_settings.temperature
        or decoding_settings.top_k == 1
    ):
        return sample_tokens(decoder, condition, keys, GREEDY)
    sampler = Sampler(decoding_settings.temperature, decoding_settings.top_k, decoding_settings.top_p)
    return sample_tokens(model.get_fast_decoder(decoder), condition, keys, sampler)


def _sample_hypotheses(
    model: Model, decoder: Decoder, condition: Condition, keys: Keys, decoding_settings: Decoding
) -> Hypotheses:
    message_indices, sample_indices = np.divmod(
        np.arange(len(keys) * decoding_settings.width), decoding_settings.width
    )
    repeated_condition = condition.select_rows(to_device(message_indices, decoder.device))
    sample_keys = fold_in(keys[message_indices], sample_indices)
    tokens = _sample_replies(model, decoder, repeated_condition, sample_keys, decoding_settings)
    forward_scores = sum_log_probs(decoder.compute_log_probs(condition, tokens, message_indices))
    return Hypotheses.from_tokens(message_indices, tokens, forward=forward_scores)
