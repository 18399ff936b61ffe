"""A minimal loop with random actions in one env. Every sample of the action space is a valid utterance."""

import gymnasium as gym

import ndg_rl  # noqa: F401  (registers the env)

env = gym.make("DialogSim-v0", render_mode="human")
env.action_space.seed(0)
observation, info = env.reset(seed=0)
episode_return, done = 0.0, False
while not done:
    observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
    episode_return, done = episode_return + float(reward), terminated or truncated
print(f"Return {episode_return:.4f}, ended by {info['ending']}.")
