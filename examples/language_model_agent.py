"""Run a Hugging Face chat model as the agent, with text actions. Requires the transformers extra and a download.

Usage: python examples/language_model_agent.py [DIALOGUE_COUNT]
"""

import sys

import gymnasium as gym

from ndg_rl.envs import TextActions
from ndg_rl.envs.chat_model import ChatModel

DIALOGUE_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 3

agent = ChatModel("HuggingFaceTB/SmolLM2-135M-Instruct")
env = TextActions(gym.make("DialogSim-v0", max_turns=4, render_mode="human"))

for seed in range(DIALOGUE_COUNT):
    env.reset(seed=seed)
    episode_return, done = 0.0, False
    while not done:
        [reply] = agent([env.unwrapped.history])
        _, reward, terminated, truncated, info = env.step(reply)
        episode_return, done = episode_return + reward, terminated or truncated
    print(f"return {episode_return:.3f}, ending: {info['ending']}\n")
