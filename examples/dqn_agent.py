"""DQN from TorchRL's modules. It learns to select one of eight sampled replies, and is compared with random selection.

python examples/dqn_agent.py [STEPS]
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical, LazyTensorStorage, TensorDictReplayBuffer
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from ndg_rl.envs import CandidateActions

step_count = int(sys.argv[1]) if sys.argv[1:] else 300
ENV_COUNT, CANDIDATE_COUNT = 64, 8
torch.manual_seed(0)
envs = CandidateActions(gym.make_vec("DialogSim-v0", ENV_COUNT), CANDIDATE_COUNT)
vector_size = envs.unwrapped.model.config.hidden_size
state_size = envs.single_observation_space.shape[0] - CANDIDATE_COUNT * vector_size


class QNetwork(nn.Module):
    """Scores each candidate against the state, with the same weights for every index."""

    def __init__(self, hidden_size=128):
        super().__init__()
        self.state_encoder = nn.Sequential(nn.LayerNorm(state_size), nn.Linear(state_size, hidden_size))
        self.candidate_encoder = nn.Sequential(nn.LayerNorm(vector_size), nn.Linear(vector_size, hidden_size))
        self.value_head = nn.Linear(2 * hidden_size, 1)

    def forward(self, observation):
        state = self.state_encoder(observation[..., None, :state_size])
        candidates = self.candidate_encoder(
            observation[..., state_size:].unflatten(-1, (CANDIDATE_COUNT, -1))
        )
        features = [(state + candidates).relu(), state.tanh() * candidates.tanh()]
        return self.value_head(torch.cat(features, dim=-1))[..., 0]


def measure_return(select_actions):
    """Return the mean episode return of `select_actions` and its 95% interval as text, over fixed seeds."""
    returns = []
    for seed in range(10**6, 10**6 + max(step_count // 40, 1) * ENV_COUNT, ENV_COUNT):
        observation, _ = envs.reset(seed=seed)
        episode_returns, is_active = np.zeros(ENV_COUNT), np.ones(ENV_COUNT, bool)
        while is_active.any():
            observation, reward, terminated, truncated, _ = envs.step(select_actions(observation))
            episode_returns += reward * is_active
            is_active &= ~(terminated | truncated)
        returns += episode_returns.tolist()
    return f"{np.mean(returns):.2f} ± {1.96 * np.std(returns) / len(returns) ** 0.5:.2f}"


actor = QValueActor(QNetwork(), in_keys=["observation"], spec=Categorical(CANDIDATE_COUNT))
exploration_module = EGreedyModule(
    Categorical(CANDIDATE_COUNT), eps_init=1.0, eps_end=0.2, annealing_num_steps=step_count
)
loss_module = DQNLoss(actor, action_space="categorical", double_dqn=True)
loss_module.make_value_estimator(gamma=0.5)
target_updater, optimizer = (
    SoftUpdate(loss_module, eps=0.98),
    torch.optim.AdamW(loss_module.parameters(), 5e-4, weight_decay=0.1),
)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(step_count * ENV_COUNT), batch_size=128)

observation, was_done = envs.reset(seed=0)[0], np.zeros(ENV_COUNT, bool)
for _ in range(step_count):
    with torch.no_grad():
        transition = exploration_module(actor(TensorDict(observation=observation, batch_size=ENV_COUNT)))
    observation, reward, terminated, truncated, _ = envs.step(transition["action"].numpy())
    done_flags = {"terminated": terminated[:, None], "done": (terminated | truncated)[:, None]}
    transition["next"] = {"observation": observation, "reward": np.float32(reward[:, None]), **done_flags}
    # The step after a terminal step only resets the env, so it is not stored as a transition.
    buffer.extend(transition[torch.from_numpy(~was_done)])
    was_done = terminated | truncated
    for _ in range(4):
        optimizer.zero_grad()
        loss_module(buffer.sample())["loss"].backward()
        optimizer.step()
        target_updater.step()
    exploration_module.step()

envs.action_space.seed(0)
print("random selection:", measure_return(lambda _: envs.action_space.sample()))
with torch.no_grad():
    print("DQN:", measure_return(lambda observation: actor(torch.from_numpy(observation))[0].numpy()))
