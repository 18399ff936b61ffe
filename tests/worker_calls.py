"""A function for the worker processes of tests. This module does not import torch, so a worker starts quickly."""

import os
import signal
import time
from pathlib import Path

from ndg_rl.errors import PluginError


def run_action(action, directory):
    """Create the file `action`. Then wait for an interrupt, or fail once the action "wait" has started."""
    try:
        Path(directory, action).touch()
        for _ in range(6000):
            if action != "wait" and Path(directory, "wait").exists():
                break
            time.sleep(0.01)
    except KeyboardInterrupt:
        Path(directory, "interrupted").touch()
        raise
    if action == "raise":
        raise PluginError("The reward failed.")
    if action == "exit":
        os._exit(3)
    if action == "terminate":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.kill(os.getppid(), signal.SIGTERM)
