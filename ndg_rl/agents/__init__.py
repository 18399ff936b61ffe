"""Reinforcement learning: the TorchRL policy, the algorithms, the training loop and the run directory."""
