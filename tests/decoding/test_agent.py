import gymnasium as gym
import numpy as np
import pytest

import ndg_rl
from ndg_rl.decoding import scoring
from ndg_rl.decoding.agent import Agent
from ndg_rl.decoding.candidates import rerank_by
from ndg_rl.decoding.hypotheses import Objective
from ndg_rl.decoding.settings import METHODS, Decoding
from ndg_rl.errors import InputError, PluginError
from ndg_rl.models.config import MmiWeights
from tests.decoding.untrained import KINDS, build_untrained_model

HISTORIES = [["Do you like soup?"], [], ["What about tea?", "Yeah.", "Tell me about maps."], ["Yeah."]]
SEARCH_METHODS = ("beam", "mmi-antilm", "mmi-bidi")


@pytest.fixture(scope="module")
def agent(tiny_model):
    return ndg_rl.load_agent(tiny_model, device="cpu", precision="fp32", beam_width=6)


@pytest.mark.parametrize("method", SEARCH_METHODS)
@pytest.mark.parametrize("architecture", KINDS)
def test_sliced_batch_matches_single_history_decoding(agent, architecture, method, monkeypatch):
    configured_agent = Agent(
        build_untrained_model(agent.model, architecture), None, Decoding(method, beam_width=4)
    )
    single_replies = [configured_agent.reply([history], "ann", "bob")[0] for history in HISTORIES]
    monkeypatch.setattr(scoring, "_MAX_BATCH_SIZE", 12)
    assert configured_agent.reply(HISTORIES, "ann", "bob") == single_replies
    assert [
        candidates[0].text for candidates in configured_agent.nbest(HISTORIES, "ann", "bob")
    ] == single_replies


@pytest.mark.parametrize("method", ["sample", *SEARCH_METHODS])
def test_rerank_reproduces_nbest_terms(agent, method):
    configured_agent = agent.using(temperature=0.5).using(decode=method)
    nbest_lists = configured_agent.nbest(HISTORIES, "bob", count=2)
    reranked_lists = configured_agent.rerank(
        HISTORIES,
        [[candidate.text for candidate in reversed(candidates)] for candidates in nbest_lists],
        "bob",
    )
    for expected, actual in zip(sum(nbest_lists, []), sum(reranked_lists, []), strict=True):  # noqa: RUF017
        assert expected.text == actual.text
        assert expected.terms == pytest.approx(actual.terms, abs=1e-3)


def test_rerank_scores_match_reward_log_probs(agent):
    from ndg_rl.rewards.batches import iterate_turn_batches

    (turn_batch,) = iterate_turn_batches(agent.model, HISTORIES[2:3], ["I love maps a lot."])
    forward_score, length = turn_batch.forward.sum(), turn_batch.lengths[0]
    expected = {
        "mmi-bidi": 0.7 * forward_score + 0.3 * turn_batch.backward.sum() + 0.25 * length,
        "mmi-antilm": forward_score - 0.3 * turn_batch.language_model[0, :2].sum() + 0.25 * length,
        "beam": forward_score + 0.25 * length,
    }
    antilm_agent = agent.using(decode="mmi-antilm", mmi_lambda=0.3, mmi_threshold=2, length_bonus=0.25)
    for method, score in expected.items():
        configured_agent = antilm_agent.using(decode=method)
        assert configured_agent.rerank(HISTORIES[2:3], [turn_batch.texts])[0][0].score == pytest.approx(
            score, abs=1e-3
        )


@pytest.mark.parametrize("weight", [0.3, 1.0])
def test_bidi_pruning_skips_most_replies_and_preserves_best(bundled_model, weight, monkeypatch):
    configured_agent = Agent(bundled_model).using(decode="mmi-bidi", beam_width=20, mmi_lambda=weight)
    histories = [["Do you like pizza?"], ["Hi", "Zoroastrian xylophones intrigue me."], [""], ["Who won?"]]
    expected, recorded_scores, original_method = (
        [candidates[0].text for candidates in configured_agent.nbest(histories)],
        [],
        scoring.BackwardModel.score_with_pruning,
    )
    monkeypatch.setattr(
        scoring.BackwardModel,
        "score_with_pruning",
        lambda *arguments: recorded_scores.append(original_method(*arguments)) or recorded_scores[-1],
    )
    assert configured_agent.reply(histories) == expected
    assert np.isinf(recorded_scores[0]).mean() > 0.5


def test_bidi_reranks_samples_at_mmi_temperature(agent):
    bidi_agent = agent.using(decode="mmi-bidi", mmi_temperature=0.9)
    sample_lists = agent.using(decode="sample", temperature=0.9).nbest(HISTORIES)
    expected_lists = bidi_agent.rerank(
        HISTORIES, [[sample.text for sample in samples] for samples in sample_lists]
    )
    for expected, actual in zip(expected_lists, bidi_agent.using().nbest(HISTORIES), strict=True):
        assert {candidate.text for candidate in actual} == {candidate.text for candidate in expected}
        assert actual[0].score == pytest.approx(expected[0].score, abs=1e-3)
    assert bidi_agent.using().reply(HISTORIES) == [candidates[0].text for candidates in expected_lists]


def test_list_temperature_defaults_to_model_weights_without_sibling_penalty():
    decodings = [
        Decoding("mmi-bidi", **options) for options in ({}, {"mmi_temperature": 0}, {"sibling_penalty": 1})
    ]
    weights = MmiWeights(bidi_temperature=0.7)
    assert [decoding.get_list_temperature(weights) for decoding in (*decodings, Decoding("beam"))] == [
        0.7,
        0,
        0,
        0,
    ]


def test_objective_defaults_to_model_weights():
    model_weights = MmiWeights(0.1, 0.2, 3, 0.4, 0.5)
    assert Objective.from_decoding(Decoding("beam"), model_weights) == Objective()
    assert Objective.from_decoding(Decoding("mmi-antilm", length_bonus=0), model_weights) == Objective(
        0.1, 3, 0, 0
    )
    assert Objective.from_decoding(Decoding("mmi-bidi", mmi_lambda=0), model_weights) == Objective(
        0, 0, 0, 0.5
    )


@pytest.mark.parametrize("method", SEARCH_METHODS[1:])
def test_mmi_with_zero_weights_matches_beam_search(agent, method):
    unweighted_agent = agent.using(decode=method, mmi_lambda=0, length_bonus=0)
    assert unweighted_agent.reply(HISTORIES) == agent.using(decode="beam").reply(HISTORIES)


def test_antilm_differs_from_greedy_at_width_one(agent):
    width_one_agent = agent.using(decode="mmi-antilm", beam_width=1, mmi_lambda=3.0)
    assert width_one_agent.reply(HISTORIES) != agent.using(decode="greedy").reply(HISTORIES)


def test_antilm_ranks_on_topic_reply_first(bundled_model):
    configured_agent = Agent(bundled_model).using(
        decode="mmi-antilm", mmi_lambda=1.0, mmi_threshold=12, length_bonus=0
    )
    histories, candidates = [["Do you like pizza?"]], [["The Lakers won.", "Yeah.", "I love pizza."]]
    (ranked_candidates,) = configured_agent.rerank(histories, candidates)
    assert [candidate.text for candidate in ranked_candidates] == [
        "I love pizza.",
        "Yeah.",
        "The Lakers won.",
    ]


@pytest.mark.parametrize("method", [method for method in METHODS if method != "rollouts"])
def test_act_and_env_partner_match_reply(agent, method):
    configured_agent = agent.using(decode=method, temperature=0)
    env = gym.make("DialogSim-v0", model=agent.model, partner=configured_agent, dull_replies=["Yeah."])
    observation, info = env.reset(seed=0, options={"history": HISTORIES[0]})
    assert agent.model.decode(
        configured_agent.act(observation, info["heard"])[None]
    ) == configured_agent.reply(HISTORIES[:1])
    *_, info = env.step(agent.model.encode(["What about chess?"])[0])
    assert [info["heard"]] == configured_agent.reply([[*HISTORIES[0], "What about chess?"]])


def test_bidi_act_requires_one_message_per_observation(agent):
    configured_agent = agent.using(decode="mmi-bidi")
    observations, info = gym.make_vec("DialogSim-v0", num_envs=3, model=agent.model).reset(seed=0)
    assert configured_agent.act(observations, info["heard"]).shape == (3, 12)
    with pytest.raises(InputError, match="heard"):
        configured_agent.act(observations)
    with pytest.raises(InputError, match="1 messages for 3"):
        configured_agent.act(observations, "Hi!")


def test_rerank_by_sorts_by_custom_score(agent):
    nbest_lists = agent.rerank(HISTORIES[:2], [["Yeah.", "a bc", "Yeah.", "ab"], ["x"]])
    reranked_lists = rerank_by(
        lambda histories, replies: [-len(text) for text in replies], HISTORIES[:2], nbest_lists
    )
    assert [
        [(candidate.text, candidate.score) for candidate in candidates] for candidates in reranked_lists
    ] == [
        [("ab", -2), ("a bc", -4), ("Yeah.", -5)],
        [("x", -1)],
    ]
    with pytest.raises(PluginError, match="finite"):
        rerank_by(lambda histories, replies: [np.nan] * len(replies), HISTORIES[:2], nbest_lists)


def test_empty_batch_returns_empty_lists(agent):
    configured_agent = agent.using(decode="mmi-bidi")
    assert configured_agent.reply([]) == configured_agent.nbest([]) == configured_agent.rerank([], []) == []


@pytest.mark.parametrize("candidates", [[], [[]], ["Yeah."], [[1]]])
def test_rerank_rejects_invalid_candidates(agent, candidates):
    with pytest.raises(InputError):
        agent.rerank(HISTORIES[:1], candidates)


@pytest.mark.parametrize(
    "options",
    [
        {"beam_width": 0},
        {"sibling_penalty": -1},
        {"decode": "mmi-bidi", "mmi_lambda": 1.5},
        {"length_bonus": np.nan},
        {"decode": "mmi-bidi", "mmi_temperature": -1},
    ],
)
def test_decoding_rejects_out_of_range_options(options):
    with pytest.raises(InputError, match=list(options)[-1]):
        Decoding(**options)
