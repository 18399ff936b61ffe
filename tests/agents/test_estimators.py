"""Tests of each algorithm's gradient against the exact gradient, on an MDP that is small enough to enumerate.

With three tokens and a maximum length of two, there are seven utterances. A dialogue has one to three steps.
"""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import ndg_rl
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.envs import Simulator
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.model import Description, Model, build_network
from ndg_rl.models.observations import to_tensordict_entries
from ndg_rl.words import is_repetition

UTTERANCES = ["", "tea", "cats", "tea tea", "tea cats", "cats tea", "cats cats"]
REWARDS = dict(zip(UTTERANCES, [0.0, -1.0, 0.5, -0.8, -0.2, 1.0, 1.5], strict=True))
OPENER, DISCOUNT, KL_WEIGHT = "soup", 0.7, 0.3
TOPICS = ["soup", "rain", "maps", "boats"]


def compute_step_reward(history, text):
    """Return the reward of `text`, with a bonus after "cats" that requires multi-turn credit assignment."""
    return REWARDS[text] + 3 * (history[-1] == "cats")


def compute_dense_reward(turn):
    return compute_step_reward(turn.history, turn.text)


def compute_episode_reward(turns):
    """Return the reward of `turns`, which end with the agent's. "tea" is the best first and the worst last action."""
    return 0.4 * REWARDS[turns[-1]] + 4 * turns[1].startswith("tea")


def compute_terminal_reward(turn):
    return compute_episode_reward([*turn.history, turn.text]) if turn.done else 0.0


def generate_scripted_replies(histories):
    """Return partner replies that depend on the last turn of `histories` and never terminate a dialogue."""
    return [
        f"{'yes' if 'cats' in history[-1] else 'no'} {TOPICS[len(history) // 2]}" for history in histories
    ]


parametrize_partner = pytest.mark.parametrize(
    "partner", ["self", generate_scripted_replies], ids=["self", "scripted"]
)


def get_three_step_options(partner):
    return {"partner": partner, "reward": compute_terminal_reward, "max_turns": 3 if partner == "self" else 6}


def build_three_token_model(model_directory, max_tokens):
    tokenizer = ndg_rl.load_model(model_directory).tokenizer
    config = ModelConfig(len(tokenizer), 6, 8, max_tokens=max_tokens)
    description = Description(config, dull_replies=("never",))
    network = build_network(description, seed=0)
    network.decoder.gain.data.fill_(2)
    network.decoder.head.bias.data.fill_(-40)
    network.decoder.head.bias.data[[0, *tokenizer.encode("tea cats")]] = 0
    return Model(network, tokenizer, description, "fp32")


@pytest.fixture(scope="module")
def model(tiny_model):
    return build_three_token_model(tiny_model, max_tokens=2)


def add_logit_bias(policy, word, bias):
    policy.decoder.head.bias.data[policy.model.tokenizer.encode(word)] += bias


def build_algorithm(
    model, batch_size, reward=compute_dense_reward, partner="self", temperature=1.0, **overrides
):
    defaults = {"discount": DISCOUNT, "kl_weight": KL_WEIGHT, "gae_lambda": 1.0, "temperature": temperature}
    # GiGPO weights a turn by whether other forks share its state, so only "episode" estimates the exact gradient.
    defaults["credit"] = "episode"
    # A reward name other than "default" disables the frequency penalty, as a custom reward does.
    settings = replace(TrainSettings(reward="<custom>"), **defaults | overrides)
    simulator = Simulator(model, reward, partner, [OPENER], settings.max_turns)
    algorithm = ALGORITHMS[settings.algorithm](simulator, Policy(model, temperature), settings, batch_size)
    # The policy must differ from the reference for the KL penalty to have a gradient.
    add_logit_bias(algorithm.policy, "tea", 0.8)
    return algorithm


def randomize_critic(critic):
    """Make `critic` output incorrect values near 1, which differ between states and between steps."""
    critic.value.weight.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    critic.value.bias.data.fill_(1)


def compute_gradient(policy, objective):
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(objective, parameters, retain_graph=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_utterance_log_probs(policy, history):
    condition = policy.compute_condition(policy.model.build_observation([history] * len(UTTERANCES)))
    return policy.decoder.compute_log_probs(
        condition, policy.model.encode(UTTERANCES), temperature=policy.temperature
    ).sum(1)


def compute_exact_value(policy, history, turn_count, kl_weight=KL_WEIGHT):
    """Return the expected return over `turn_count` turns. Only the first turn has a gradient and a KL penalty."""
    log_probs = compute_utterance_log_probs(policy, history)
    assert log_probs.exp().sum().item() == pytest.approx(1, abs=1e-5)
    reference_log_probs = torch.from_numpy(policy.model.log_prob([history] * len(UTTERANCES), UTTERANCES))
    rewards = torch.tensor([compute_step_reward(history, text) for text in UTTERANCES])
    q_values = rewards - kl_weight * (log_probs - reference_log_probs)
    if turn_count > 1:
        next_values = [
            compute_exact_value(policy, [*history, text], turn_count - 1, 0).item() if text else 0.0
            for text in UTTERANCES
        ]
        q_values = q_values + DISCOUNT * torch.tensor(next_values)
    return (log_probs.exp() * q_values).sum()


@pytest.mark.parametrize(
    ("algorithm_name", "turn_count"),
    [("reinforce", 1), ("reinforce", 2), ("ppo", 1), ("ppo", 2), ("grpo", 1), ("grpo", 2), ("paper", 1)],
)
def test_gradient_estimate_approximates_exact_gradient(model, algorithm_name, turn_count):
    batch_size = 12_000
    overrides = {"max_turns": turn_count, "depth": turn_count, "candidates": 3, "mixer_updates": 0}
    algorithm = build_algorithm(model, batch_size, algorithm=algorithm_name, **overrides)
    samples, policy = algorithm.collect(0, seed=0), algorithm.policy
    first_step_samples = samples[samples["elapsed"] == 0]
    assert len(first_step_samples) == batch_size
    estimated_gradient = compute_gradient(policy, -algorithm(first_step_samples) / batch_size)
    exact_gradient = compute_gradient(policy, compute_exact_value(policy, [OPENER], turn_count))
    assert (estimated_gradient - exact_gradient).norm() < 0.05 * exact_gradient.norm()
    if turn_count == 2:
        one_step_gradient = compute_gradient(policy, compute_exact_value(policy, [OPENER], 1))
        assert (one_step_gradient - exact_gradient).norm() > 0.15 * exact_gradient.norm(), (
            "the one-step and two-step gradients must differ by more than 15%"
        )


@pytest.mark.parametrize("algorithm_name", ["reinforce", "ppo", "grpo", "paper"])
def test_gradient_estimate_aligns_with_exact_gradient_at_default_settings(model, algorithm_name):
    """The temperature, clipping, GAE's λ, KL weight and greedy candidate are the defaults of `ndg train`."""
    settings = TrainSettings(algorithm=algorithm_name, reward="<custom>", max_turns=1)
    simulator = Simulator(model, compute_dense_reward, "self", [OPENER], 1)
    algorithm = ALGORITHMS[algorithm_name](simulator, Policy(model, settings.temperature), settings, 2000)
    policy = algorithm.policy
    estimated_gradient = compute_gradient(policy, -algorithm(algorithm.collect(10_000, seed=0)))
    probabilities = compute_utterance_log_probs(policy, [OPENER]).exp()
    exact_gradient = compute_gradient(policy, probabilities @ torch.tensor([*REWARDS.values()]))
    assert estimated_gradient @ exact_gradient > 0.9 * estimated_gradient.norm() * exact_gradient.norm()


def compute_next_state(history, text, partner, step):
    """Return the history at the agent's next turn, or None if `text` ends the dialogue, without using `Simulator`."""
    if step == 2 or not text or (len(history) > 1 and is_repetition(text, history[-2])):
        return None
    return (*history, text) if partner == "self" else (*history, text, *partner([[*history, text]]))


def observe_histories(model, histories):
    """Return the observations of `histories` as the env builds them, from the end of each long turn."""
    return model.build_observation([[*map(model.truncate_start, history)] for history in histories])


class TabularMdp:
    """An enumeration of the states of a three-step dialogue, for exact policy evaluation at a discount of 1."""

    def __init__(self, policy, partner, utterances=UTTERANCES):
        self.policy, self.partner, self.utterances = policy, partner, utterances
        self.state_steps, frontier_states = {}, [(OPENER,)]
        for step in range(3):
            self.state_steps |= dict.fromkeys(frontier_states, step)
            frontier_states = [
                state for history in frontier_states for state in self.get_next_states(history) if state
            ]
        self.state_indices = {history: index for index, history in enumerate(self.state_steps)}

    def get_next_states(self, history):
        step = self.state_steps[history]
        return [compute_next_state(history, text, self.partner, step) for text in self.utterances]

    def compute_log_probs(self, decoder):
        """Return the `[states, utterances, T]` token log-probabilities under `decoder`."""
        model, states = self.policy.model, self.state_steps
        observation = observe_histories(model, [history for history in states for _ in self.utterances])
        tokens = model.encode(self.utterances * len(states))
        condition = model.network.build_forward_condition(observation, decoder)
        log_probs = decoder.compute_log_probs(condition, tokens, temperature=self.policy.temperature)
        return log_probs.view(len(states), len(self.utterances), -1)

    def evaluate_policy(self, weights, reply_penalties):
        """Return V(s) = Σ w(a | s) Q(s, a) and Q(s, a) = reward − cost + V(s').

        `weights` and `reply_penalties` are `[states, utterances]`. A cost adds to the gradient of V, not to its value.
        """
        values, q_values = {}, {}
        for history, index in reversed(self.state_indices.items()):
            next_values = [
                values[next_state] if next_state else torch.tensor(compute_episode_reward([*history, text]))
                for text, next_state in zip(self.utterances, self.get_next_states(history), strict=True)
            ]
            q_values[history] = torch.stack(next_values) - reply_penalties[index]
            mean_penalty = (weights[index] @ reply_penalties[index]).detach()
            values[history] = weights[index] @ q_values[history] + mean_penalty
        return values, torch.stack([q_values[history] for history in self.state_indices])

    def get_state_action_indices(self, samples):
        """Return the `[N]` indices of `samples` in a flattened `[states, utterances]` tensor."""
        model = self.policy.model
        state_entries = to_tensordict_entries(model, observe_histories(model, list(self.state_indices)))
        distances = torch.cdist(samples["observation"].double(), state_entries["observation"].double())
        action_indices = [self.utterances.index(text) for text in model.decode(samples["action"].numpy())]
        return distances.argmin(1) * len(self.utterances) + torch.tensor(action_indices)

    def compute_occupancy(self, probabilities):
        """Return the `[states, utterances]` probabilities that a dialogue contains each state-action pair."""
        reach_probs, indexed_states = {(OPENER,): 1.0}, self.state_indices.items()
        for history, index in indexed_states:
            next_probs = reach_probs[history] * probabilities[index]
            reach_probs |= dict(zip(self.get_next_states(history), next_probs, strict=True))
        return torch.stack([reach_probs[history] * probabilities[index] for history, index in indexed_states])


@parametrize_partner
@pytest.mark.parametrize("algorithm_name", ["reinforce", "ppo", "grpo", "paper"])
def test_update_gradient_matches_exact_gradient_of_terminal_reward(model, algorithm_name, partner):
    """A GAE λ below 1 and clipping both bias the gradient, so both are disabled.

    A large group reduces the variance of GRPO's baseline, so that fewer dialogues suffice.
    """
    # PPO's error after the policy changes is sampling noise: in self-play 6-13% at 6,000 rows, and under 2% at 24,000.
    batch_size = 24_000 if algorithm_name == "ppo" else 6000
    overrides = {"discount": 1, "temperature": 0.8, "clip": 0.99, "candidates": 200}
    algorithm = build_algorithm(
        model, batch_size, algorithm=algorithm_name, **get_three_step_options(partner), **overrides
    )
    if algorithm.critic is not None:
        randomize_critic(algorithm.critic)
    # By update 10,000, the paper's curriculum has reached `max_turns`.
    samples, policy = algorithm.collect(10_000, seed=0), algorithm.policy
    mdp = TabularMdp(policy, partner)
    old_log_probs = mdp.compute_log_probs(policy.decoder)
    probabilities = old_log_probs.sum(-1).exp()
    kl = (old_log_probs - mdp.compute_log_probs(model.network.decoder)).sum(-1)
    assert probabilities.sum(1).tolist() == pytest.approx([1] * len(probabilities), abs=1e-5)
    values, q_values = mdp.evaluate_policy(probabilities, KL_WEIGHT * kl)
    occupancy = mdp.compute_occupancy(probabilities.detach())
    pair_indices = mdp.get_state_action_indices(samples)
    frequencies = pair_indices.bincount(minlength=occupancy.numel()) / batch_size
    tolerances = 4 * (occupancy.flatten() / batch_size).sqrt() + 2 / batch_size
    assert ((frequencies - occupancy.flatten()).abs() < tolerances).all()
    # Reweighting the empirical frequencies to the exact occupancy removes most of the sampling noise.
    samples["advantage"] = samples["advantage"] * (occupancy.flatten() / frequencies)[pair_indices, None]
    exact_gradient = compute_gradient(policy, values[OPENER,])
    estimated_gradient = compute_gradient(policy, -algorithm(samples) / batch_size)
    assert (estimated_gradient - exact_gradient).norm() < 0.08 * exact_gradient.norm()
    first_step_gradient = compute_gradient(policy, probabilities[0] @ q_values[0].detach())
    assert (first_step_gradient - exact_gradient).norm() > 0.15 * exact_gradient.norm(), (
        "the steps after the first must contribute more than 15% of the gradient"
    )
    if not algorithm.reuses_samples:
        return
    # PPO's surrogate objective is the old policy's occupancy and Q, times each token's probability ratio.
    add_logit_bias(policy, "tea", -0.93)
    ratios = (mdp.compute_log_probs(policy.decoder) - old_log_probs.detach()).exp()
    assert 1.3 < ratios.max() < 1.99
    surrogate_gradient = compute_gradient(policy, (occupancy * q_values.detach() * ratios.sum(-1)).sum())
    estimated_gradient = compute_gradient(policy, -algorithm(samples) / batch_size)
    assert (estimated_gradient - surrogate_gradient).norm() < 0.08 * surrogate_gradient.norm()
    advantages = (q_values - torch.stack([values[state] for state in mdp.state_indices])[:, None]).detach()
    unweighted_gradient = compute_gradient(policy, (occupancy * advantages * ratios.log().sum(-1)).sum())
    assert (unweighted_gradient - surrogate_gradient).norm() > 0.16 * surrogate_gradient.norm(), (
        "omitting `ratios` must change the gradient by more than 16%"
    )


@pytest.mark.parametrize("algorithm_name", ["ppo", "grpo"])
def test_clipped_tokens_have_no_gradient(model, algorithm_name):
    algorithm = build_algorithm(
        model, 200, algorithm=algorithm_name, discount=1, clip=0.2, **get_three_step_options("self")
    )
    samples, policy = algorithm.collect(0, seed=0), algorithm.policy
    add_logit_bias(policy, "cats", 1.5)
    ratios = (policy.get_dist(samples).log_prob(samples["action"]) - samples["action_log_prob"]).exp()
    advantages, token_mask = samples["advantage"], samples["token_mask"]
    is_above_range, is_below_range = ratios > 1.2, ratios < 0.8
    assert all(
        (token_mask & range_mask & sign_mask).any()
        for range_mask in (is_above_range, is_below_range)
        for sign_mask in (advantages > 0, advantages < 0)
    )
    is_unclipped = token_mask & ~(is_above_range & (advantages > 0)) & ~(is_below_range & (advantages < 0))
    expected = compute_gradient(policy, (ratios * advantages)[is_unclipped].sum())
    torch.testing.assert_close(compute_gradient(policy, -algorithm(samples)), expected, atol=1e-3, rtol=1e-3)


@parametrize_partner
@pytest.mark.parametrize(("algorithm_name", "gae_lambda"), [("reinforce", 1), ("ppo", 0.9), ("paper", 1)])
def test_value_target_does_not_bootstrap_at_turn_limit(model, algorithm_name, gae_lambda, partner):
    """The critic outputs 10 in every state, and the last reward is 1, so G_t = r + γ ((1 − λ) 10 + λ G_{t+1})."""
    options = get_three_step_options(partner) | {"reward": lambda turn: float(turn.done)}
    algorithm = build_algorithm(model, 200, algorithm=algorithm_name, kl_weight=0, gae_lambda=0.9, **options)
    algorithm.critic.value.bias.data.fill_(10)
    samples = algorithm.collect(10_000, seed=0)
    last_samples = samples[samples["elapsed"] > 0.6]
    assert not last_samples["terminated"].all(), "at least one dialogue must be truncated at `max_turns`"
    assert last_samples["value_target"].flatten().tolist() == pytest.approx([1] * len(last_samples), abs=1e-5)
    # `PaperStages` also subtracts the critic's mean error, which is the entire error here.
    expected_advantages = [0 if algorithm_name == "paper" else 1 - 10] * len(last_samples)
    assert last_samples["advantage"].flatten().tolist() == pytest.approx(expected_advantages, abs=1e-5)
    two_step_target = DISCOUNT * ((1 - gae_lambda) * 10 + gae_lambda)
    three_step_target = DISCOUNT * ((1 - gae_lambda) * 10 + gae_lambda * two_step_target)
    # A dialogue may also terminate at its first or second step.
    targets = samples["value_target"][samples["elapsed"] == 0].round(decimals=4).unique()
    assert targets.tolist() == pytest.approx(sorted([1, two_step_target, three_step_target]), abs=1e-4)


@parametrize_partner
def test_lookahead_gradient_matches_three_step_objective(tiny_model, partner):
    """With `max_tokens=1` there are three utterances, and 16 candidates include all of them.

    An update has one tree for each state on the path of the first candidates.
    """
    model, utterances = build_three_token_model(tiny_model, max_tokens=1), UTTERANCES[:3]
    algorithm = build_algorithm(
        model, 1, algorithm="lookahead", discount=1, candidates=16, **get_three_step_options(partner)
    )
    policy = algorithm.policy
    add_logit_bias(policy, "tea", -0.6)
    trees, mdp = algorithm.collect(0, seed=0), TabularMdp(policy, partner, utterances)
    log_probs = mdp.compute_log_probs(policy.decoder).sum(-1)
    kl = log_probs.detach() - mdp.compute_log_probs(model.network.decoder).sum(-1)
    values, _ = mdp.evaluate_policy(log_probs.softmax(1), KL_WEIGHT * kl)
    first_actions = [utterances.index(text) for text in model.decode(trees["action"][:, 0].numpy())]
    *roots, final_state = accumulate(
        first_actions, lambda state, action: mdp.get_next_states(state)[action], initial=(OPENER,)
    )
    assert len(roots) > 1 and final_state is None
    expected = compute_gradient(policy, sum(values[root] for root in roots))
    torch.testing.assert_close(compute_gradient(policy, -algorithm(trees)), expected, atol=1e-4, rtol=1e-3)


@parametrize_partner
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_undiscounted_training_learns_first_action_from_terminal_reward(
    model, ndg, tmp_path, algorithm_name, partner
):
    model.save(tmp_path / "model")
    (tmp_path / "openers.txt").write_text(OPENER)
    flags = {
        "algorithm": algorithm_name,
        "model": tmp_path / "model",
        "data": tmp_path / "openers.txt",
        "reward": f"{__file__}:compute_terminal_reward",
        "partner": partner if partner == "self" else f"{__file__}:generate_scripted_replies",
        "max-turns": get_three_step_options(partner)["max_turns"],
        "batch": 64,
        "candidates": 4,
        "learning-rate": 0.05,
        "temperature": 0.6,
        "kl-weight": 0.01,
        "updates": 16,
        "validation-dialogues": 16,
        **({"mixer-updates": 0, "curriculum-updates": 1} if algorithm_name == "paper" else {}),
    }
    arguments = [argument for flag, value in flags.items() for argument in (f"--{flag}", value)]
    exit_code, _, stderr = ndg("train", "--out", tmp_path / "run", "--discount", 1, *arguments)
    assert not exit_code, stderr
    agent = ndg_rl.load_agent(tmp_path / "run", precision="fp32")
    tea_mask = [text.startswith("tea") for text in UTTERANCES]
    initial_probability, trained_probability = (
        compute_utterance_log_probs(Policy(source, 0.6), [OPENER]).exp()[tea_mask].sum()
        for source in (model, agent)
    )
    assert agent.reply([[OPENER]])[0].startswith("tea")
    assert initial_probability < 0.4 and trained_probability > 0.6


def test_lookahead_gradient_matches_enumerated_objective(model):
    """The 120 candidates include every utterance, so the sampled objective equals the enumerated one."""
    algorithm = build_algorithm(model, 120, algorithm="lookahead", max_turns=1, depth=1, candidates=120)
    algorithm.kl_weight, policy = 0, algorithm.policy
    estimated_gradient = compute_gradient(policy, -algorithm(algorithm.collect(0, seed=0)))
    weights = (compute_utterance_log_probs(policy, [OPENER]) / torch.tensor([1, 2, 2, 2, 2, 2, 2])).softmax(0)
    expected = compute_gradient(policy, weights @ torch.tensor([*REWARDS.values()]))
    torch.testing.assert_close(estimated_gradient, expected, atol=1e-5, rtol=1e-3)


def test_mixer_uses_likelihood_loss_on_prefix_and_policy_gradient_on_suffix(model):
    algorithm = build_algorithm(model, 200, algorithm="paper", max_turns=1, mixer_updates=11)
    algorithm._examples = [((OPENER,), "cats cats")]
    samples, policy = algorithm.collect(9, seed=0), algorithm.policy
    assert set(model.decode(samples["action"].numpy())) == {"cats", "cats tea", "cats cats"}
    log_probs = policy.get_dist(samples).log_prob(samples["action"])
    expected = compute_gradient(policy, log_probs[:, 0].sum() + log_probs[:, 1] @ samples["advantage"][:, 0])
    torch.testing.assert_close(compute_gradient(policy, -algorithm(samples)), expected, atol=1e-3, rtol=1e-3)


def test_curriculum_increases_turn_limit_from_two(model):
    algorithm = build_algorithm(
        model, 4, algorithm="paper", max_turns=5, mixer_updates=1, curriculum_updates=2, candidates=2
    )
    turn_limits = []
    for update_index in range(1, 10):
        algorithm.collect(update_index, seed=0)
        turn_limits.append(algorithm.simulator.max_turns)
    assert turn_limits == [2, 2, 3, 3, 4, 4, 5, 5, 5]


def test_greedy_candidate_is_first_in_each_group(model):
    algorithm = build_algorithm(model, 60, algorithm="grpo", max_turns=1, candidates=3, greedy_candidate="on")
    replies = model.decode(algorithm.collect(0, seed=0)["action"].numpy())
    assert set(replies[::3]) == set(algorithm.policy.agent(decode="greedy").reply([[OPENER]]))
    assert len(set(replies[1::3])) > 1
