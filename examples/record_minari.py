"""Record episodes as a Minari dataset, with their text, and load them back. Requires the minari extra.

Usage: python examples/record_minari.py [EPISODE_COUNT]

Each run adds a version under ~/.minari/datasets, or under MINARI_DATASETS_PATH if that is set.
"""

import sys
import warnings

import gymnasium as gym
import minari
from minari.data_collector import EpisodeBuffer

import ndg_rl
from ndg_rl.terminal import printable

EPISODE_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 50


def to_columns(rows):
    """Transpose `rows`, a list of nested dicts, into nested dicts of lists."""
    if not isinstance(rows[0], dict):
        return list(rows)
    return {key: to_columns([row[key] for row in rows]) for key in rows[0]}


def record_episode(env, agent, seed):
    """Run `agent` in `env` for one episode and return its buffer. `minari.DataCollector` would require JAX."""
    observation, info = env.reset(seed=seed)
    observations, infos, steps, done = [observation], [info], [], False
    while not done:
        action = agent.act(observation)
        observation, reward, terminated, truncated, info = env.step(action)
        observations.append(observation)
        infos.append(info)
        steps.append(
            {"actions": action, "rewards": reward, "terminations": terminated, "truncations": truncated}
        )
        done = terminated or truncated
    return EpisodeBuffer(
        seed=seed, observations=to_columns(observations), infos=to_columns(infos), **to_columns(steps)
    )


env, agent = gym.make("DialogSim-v0"), ndg_rl.load_agent("supervised")
episodes = [record_episode(env, agent, seed) for seed in range(EPISODE_COUNT)]

name = f"dialog/supervised-v{len(minari.list_local_datasets(prefix='dialog'))}"
with warnings.catch_warnings(action="ignore"):  # Minari warns if author, email and URL are missing.
    minari.create_dataset_from_buffers(name, episodes, env, algorithm_name="supervised sampling")

dataset = minari.load_dataset(name)
print(f"{name}: {dataset.total_episodes} episodes, {dataset.total_steps} steps. The first:")
for agent_text, partner_text in zip(dataset[0].infos["said"], dataset[0].infos["heard"], strict=True):
    for text in filter(None, (agent_text, partner_text)):
        print(" ", printable(text.decode()))  # HDF5 returns text as UTF-8 bytes.
