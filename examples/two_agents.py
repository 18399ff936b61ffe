"""Train two policies with REINFORCE in PettingZoo: a host that asks questions, and a guest that makes statements.

Usage: python examples/two_agents.py [UPDATES]
"""

import sys

import numpy as np
import torch

import ndg_rl
from ndg_rl.agents.policy import Policy

UPDATE_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 20
DIALOGUE_COUNT = 8


def score_role(turn):
    is_host = len(turn.history) % 2 == 1
    return float(turn.text.endswith("?") == is_host)


env = ndg_rl.envs.aec_env(reward=ndg_rl.product("default", score_role), max_turns=6, render_mode="ansi")
policies = {
    agent_name: Policy(env.unwrapped.model, seed=seed) for seed, agent_name in enumerate(env.possible_agents)
}
optimizers = {
    agent_name: torch.optim.Adam(policy.parameters(), 1e-3) for agent_name, policy in policies.items()
}

for update in range(UPDATE_COUNT):
    transitions = {agent_name: [] for agent_name in policies}
    for dialogue_index in range(DIALOGUE_COUNT):
        env.reset(seed=update * DIALOGUE_COUNT + dialogue_index)
        for agent_name in env.agent_iter():
            observation, _, terminated, truncated, _ = env.last()
            if terminated or truncated:
                env.step(None)
                continue
            with torch.no_grad():
                action = policies[agent_name].distribution(observation).sample().cpu().numpy()
            env.step(action)
            transitions[agent_name].append(
                (observation, action, env.rewards[agent_name], env.infos[agent_name]["said"].endswith("?"))
            )

    for agent_name, policy in policies.items():
        observations, actions, rewards, is_question = map(
            np.array, zip(*transitions[agent_name], strict=True)
        )
        log_probs = policy.distribution(observations).log_prob(actions)
        advantages = log_probs.new_tensor(rewards - rewards.mean())
        optimizers[agent_name].zero_grad()
        (-advantages * log_probs).mean().backward()
        optimizers[agent_name].step()
        print(
            f"update {update + 1:>2}  {agent_name}  reward {rewards.mean():.3f}  questions {is_question.mean():.0%}"
        )

print(env.render())
