"""Wrappers that replace the action space with a space of strings."""

import string
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from ndg_rl.envs.vector import DialogVectorEnv
from ndg_rl.errors import InputError

_MAX_SAMPLE_LENGTH = 80


class AnyText(spaces.Text):
    """A space that contains every Unicode string. Samples are printable ASCII."""

    def __init__(self) -> None:
        super().__init__(_MAX_SAMPLE_LENGTH, min_length=0, charset=string.printable.strip() + " ")

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class TextActions(gymnasium.ActionWrapper[Any, str, Any], gymnasium.utils.RecordConstructorArgs):
    """Declares a text action space for a single or vector env. The unwrapped env also accepts strings."""

    def __new__(cls, env: Any = None) -> Any:
        return VectorTextActions(env) if isinstance(env, VectorEnv) else super().__new__(cls)

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.ActionWrapper.__init__(self, env)
        self.action_space = AnyText()

    def action(self, action: str) -> Any:
        if not isinstance(action, str):
            raise InputError(f"Under TextActions, `action` must be a string; got {type(action).__name__}.")
        return action


class VectorTextActions(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        if not isinstance(env.unwrapped, DialogVectorEnv):
            raise InputError(
                f"TextActions requires a DialogVectorEnv; got {type(env.unwrapped).__name__}. "
                "Wrap each sub-env in TextActions, or use the default vectorization mode of gym.make_vec."
            )
        super().__init__(env)
        self.single_action_space = AnyText()
        self.action_space = spaces.Tuple([AnyText() for _ in range(env.num_envs)])
