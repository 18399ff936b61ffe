"""A custom training loop on the vector env: REINFORCE with the batch mean reward as its baseline.

python examples/own_loop.py [STEPS]
"""

import sys

import gymnasium as gym
import torch

from ndg_rl.agents.policy import Policy

envs = gym.make_vec("DialogSim-v0", num_envs=128, autoreset_mode="SameStep")
policy = Policy(envs.unwrapped.model)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-4)
observations, _ = envs.reset(seed=0)
for step in range(int(sys.argv[1]) if sys.argv[1:] else 100):
    distribution = policy.distribution(observations)
    actions = distribution.sample()
    observations, rewards, _, _, info = envs.step(actions)
    advantages = torch.as_tensor(rewards - rewards.mean(), device=actions.device)
    optimizer.zero_grad()
    (-advantages * distribution.log_prob(actions)).mean().backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:3}  reward {rewards.mean():.3f}")
print(policy.agent(decode="greedy").reply([["Have you seen any good films lately?"]]))
