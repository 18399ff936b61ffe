"""The start-up work that the `fork_server` fixture does once, so that a child process starts in milliseconds."""

import gc
import importlib

MODULE_NAMES = [
    "ndg_rl.agents.training",
    "ndg_rl.cli.pretrain",
    "ndg_rl.cli.train",
    "ndg_rl.envs.single",
    "ndg_rl.tasks.supervised",
    "filelock",
    "pydantic.type_adapter",
    "tensorboard.summary.writer.record_writer",
    "torch.distributed.run",
    "tests.conftest",
]

gc.disable()
for module_name in MODULE_NAMES:
    importlib.import_module(module_name)
importlib.import_module("numba").njit(lambda: 0)()  # The first compilation initializes Numba and LLVM.
gc.freeze()
gc.enable()
