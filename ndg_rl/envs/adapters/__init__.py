"""Adapters from the simulator to the Gymnasium, TorchRL and PettingZoo interfaces.

Gymnasium's entry points, `single.py` and `vector.py`, are in the parent package, because stored Minari datasets
refer to those module paths.
"""
