"""PPO built from TorchRL's collector, advantage estimator and loss module.

python examples/torchrl_agent.py [BATCHES]
"""

import sys

import torch
from torchrl.collectors import Collector
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from ndg_rl.agents.policy import Critic, Policy
from ndg_rl.envs import TorchRLEnv

batch_count = int(sys.argv[1]) if sys.argv[1:] else 30
env = TorchRLEnv(num_envs=64, reference_temperature=1.0)
env.set_seed(0)
policy, critic = Policy(env.model), Critic(env.model)
collector = Collector(
    env, policy, frames_per_batch=256, total_frames=256 * batch_count, auto_register_policy_transforms=False
)
advantage_estimator = GAE(gamma=0.5, lmbda=0.9, value_network=critic, deactivate_vmap=True, device=env.device)
ppo_loss = ClipPPOLoss(policy, critic, functional=False, entropy_bonus=False, normalize_advantage=True)
optimizer = torch.optim.Adam(ppo_loss.parameters(), lr=3e-4)

for batch in collector:
    reward = batch["next", "reward"]
    kl = batch["action_log_prob"].unsqueeze(-1) - batch["next", "reference_log_prob"]
    batch["next", "reward"] = reward - 0.02 * kl
    with torch.no_grad():
        advantage_estimator(batch)  # on [B, T], before flattening
    for minibatch in batch.reshape(-1).split(128):
        losses = ppo_loss(minibatch)
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()
    print(f"reward {reward.mean():.3f}  KL {kl.mean():.2f}")
