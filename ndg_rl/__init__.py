"""Reinforcement learning on dialogue. Importing this registers `DialogSim-v0`, and does not import torch."""

import gymnasium
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

gymnasium.register(
    "DialogSim-v0",
    entry_point="ndg_rl.envs.single:DialogEnv",
    vector_entry_point="ndg_rl.envs.vector:DialogVectorEnv",
)
