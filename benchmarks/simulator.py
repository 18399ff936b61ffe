"""Workloads for each env adapter and for a PPO update, and their baselines in plain PyTorch.

The measured time includes the agent's sampling, the partner, the reward and the resets. Each `build_*_workload`
function returns a function that runs one iteration and returns its number of transitions.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
import torch
from torch import nn

import ndg_rl
from benchmarks.clock import Workload
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.model import Model, build_network
from tests.plain import PlainNetwork, compute_mask
from tests.plain_simulator import PlainSimulator, split_words

# The small learning rate keeps the reply lengths, and therefore the workload, equal in both implementations.
PPO_SETTINGS = TrainSettings(
    max_turns=8,
    algorithm="ppo",
    partner="default",
    batch=256,
    minibatch=256,
    epochs=1,
    discount=0.5,
    temperature=1,
    learning_rate=1e-5,
)


def score_question(turn) -> float:
    return float(turn.text.endswith("?"))


def build_single_env_workload(model: Model) -> Workload:
    env, agent = gym.make("DialogSim-v0", model=model), ndg_rl.load_agent(model=model)
    observation, _ = env.reset(seed=0)

    def run_step() -> int:
        nonlocal observation
        observation, _, terminated, truncated, _ = env.step(agent.act(observation))
        if terminated or truncated:
            observation, _ = env.reset()
        return 1

    return run_step


def build_vector_env_workload(
    model: Model, env_count: int, autoreset_mode: str = "SameStep", **env_options
) -> Workload:
    envs = gym.make_vec("DialogSim-v0", env_count, model=model, autoreset_mode=autoreset_mode, **env_options)
    agent, (observations, _), reset_count = ndg_rl.load_agent(model=model), envs.reset(seed=0), 0

    def run_step() -> int:
        nonlocal observations, reset_count
        observations, _, terminated, truncated, _ = envs.step(agent.act(observations))
        transition_count = env_count - reset_count
        reset_count = int((terminated | truncated).sum()) * (autoreset_mode == "NextStep")
        return transition_count

    return run_step


def build_torchrl_workload(model: Model, env_count: int) -> Workload:
    env, policy = ndg_rl.envs.TorchRLEnv(env_count, model=model), Policy(model)
    env.set_seed(0)
    tensordict = env.reset()

    def run_step() -> int:
        nonlocal tensordict
        _, tensordict = env.step_and_maybe_reset(policy(tensordict))
        return env_count

    return run_step


def build_fixed_depth_workload(model: Model, env_count: int, turn_count: int) -> Workload:
    """Return a workload that repeats one step from `env_count` dialogues of `turn_count` turns."""
    agent = ndg_rl.load_agent(model=model)
    transcripts = ndg_rl.envs.simulate(agent, env_count, stop=False, max_turns=turn_count, reward="question")
    envs = gym.make_vec("DialogSim-v0", env_count, model=model, max_turns=100)
    observations, _ = envs.reset(
        seed=0, options={"history": [transcript.texts for transcript in transcripts]}
    )

    def run_step() -> int:
        envs.fork().step(agent.act(observations))
        return env_count

    return run_step


def build_plain_workload(
    model: Model, env_count: int, plugin: Callable[[str], float] | None = None
) -> Workload:
    simulator = PlainSimulator(model, env_count)

    @torch.inference_mode()
    def run_step() -> int:
        # oneDNN's LSTM repacks its weights at every call, which is amortized only over a large batch.
        with torch.backends.mkldnn.flags(enabled=env_count >= 32, allow_tf32=None):
            simulator.step(
                simulator.network.sample_tokens(*simulator.observe(simulator.dialogue_state)), plugin
            )
        return env_count

    return run_step


def build_update_workload(settings: TrainSettings, device: str = "auto") -> Workload:
    trainer, update_indices = Trainer(settings, Ranks(device)), iter(range(10**9))
    return lambda: int(trainer.run_update(next(update_indices))["replies"])


def build_plain_ppo_workload(model: Model) -> Workload:
    """Return a PPO update in plain PyTorch, with GAE, a KL penalty, minibatches and per-token probability ratios.

    Like ndg_rl's PPO, it steps every env to the turn limit, and trains only on the first dialogue of each env.
    """
    settings = PPO_SETTINGS
    simulator, policy = PlainSimulator(model, settings.batch, settings.max_turns), PlainNetwork(model.network)
    policy.embedding.requires_grad_(False)
    critic = nn.Sequential(nn.Linear(model.config.state_size + 1, 128), nn.ReLU(), nn.Linear(128, 1)).to(
        model.device
    )
    parameters, step_count = [*policy.parameters(), *critic.parameters()], settings.max_turns // 2
    optimizer = torch.optim.Adam(parameters, settings.learning_rate, fused=True)

    def estimate_values(states: torch.Tensor, elapsed_fraction: torch.Tensor) -> torch.Tensor:
        return critic(torch.cat([states, elapsed_fraction], 1))[:, 0]

    @torch.no_grad()
    def collect_rollouts() -> list[torch.Tensor]:
        simulator.dialogue_state = simulator.start_dialogues(settings.batch)
        openers = simulator.decode_tokens(simulator.dialogue_state["tokens"][:, -1])
        simulator.word_histories = [[set(split_words(text))] for text in openers]
        steps, is_first_episode = [], torch.ones(settings.batch, dtype=torch.bool, device=model.device)
        for step in range(step_count):
            state = simulator.observe(simulator.dialogue_state)[0]
            old_log_probs, elapsed_fraction = (
                state.new_zeros(settings.batch, model.config.max_tokens),
                state.new_full((settings.batch, 1), step / step_count),
            )
            actions = policy.sample_tokens(state, log_probs=old_log_probs)
            reference_log_prob = simulator.score_replies(simulator.dialogue_state, actions)
            reward, _, done, next_state = simulator.step(actions)
            is_active = ~done.to(model.device)
            target = reward - settings.kl_weight * (old_log_probs.sum(1) - reference_log_prob)
            target += (
                settings.gamma * estimate_values(next_state, elapsed_fraction + 1 / step_count) * is_active
            )
            value = estimate_values(state, elapsed_fraction)
            steps.append(
                (state, elapsed_fraction, actions, old_log_probs, target, value, is_active, is_first_episode)
            )
            is_first_episode = is_first_episode & is_active
        rows, advantage = [], 0
        for *inputs, target, value, is_active, is_first_episode in reversed(steps):
            advantage = target - value + settings.gamma * settings.gae_lambda * is_active * advantage
            rows.append([tensor[is_first_episode] for tensor in (*inputs, advantage, advantage + value)])
        return [torch.cat(column) for column in zip(*rows, strict=True)]

    def run_update() -> int:
        states, elapsed_fraction, actions, old_log_probs, advantages, targets = collect_rollouts()
        advantages = advantages[:, None] / advantages.square().mean().sqrt()
        for rows in torch.randperm(len(states)).tensor_split(math.ceil(len(states) / settings.minibatch)):
            ratio = (policy.compute_log_probs(states[rows], actions[rows]) - old_log_probs[rows]).exp()
            objective = torch.minimum(
                ratio * advantages[rows], ratio.clamp(1 - settings.clip, 1 + settings.clip) * advantages[rows]
            )
            value_error = estimate_values(states[rows], elapsed_fraction[rows]) - targets[rows]
            loss = value_error.square() - (objective * compute_mask(actions[rows])).sum(1)
            optimizer.zero_grad()
            loss.mean().backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        return len(states)

    return run_update


def build_untrained_model(base_model: Model, **overrides) -> Model:
    """Return a model with random weights and the config of `base_model`, updated with `overrides`.

    Its mean turn length is 14 tokens, as in human dialogue.
    """
    config = replace(base_model.config, **overrides)
    tokenizer = copy.copy(base_model.tokenizer)
    tokenizer.pieces += [b" w%d" % token for token in range(len(tokenizer), config.vocab_size)]
    description = replace(base_model.description, config=config)
    network = build_network(description, seed=0)
    network.decoder.gain.data.mul_(0.1)
    network.decoder.head.bias.data[0] = math.log(config.vocab_size / 15)
    return Model(network.to(base_model.device), tokenizer, description, base_model.precision)
