"""An adapter from ndg_rl rewards to the reward functions of TRL's trainers."""

from collections.abc import Callable, Sequence
from typing import Any

from ndg_rl.errors import InputError
from ndg_rl.models.model import ModelSource, load_model
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.rewards.scoring import score


def trl_reward(reward: RewardSource = "lm_default", model: ModelSource = None) -> Callable[..., list[float]]:
    """Return a function for TRL's `reward_funcs` that scores each completion's last message with `reward`.

    The preceding messages are the history. Prompts and completions are strings or lists of messages, and system
    messages are ignored.
    The function can be pickled if `reward` can, as TRL's asynchronous trainers require.
    """
    return _TrlReward(reward, model)


class _TrlReward:
    def __init__(self, reward: RewardSource, model: ModelSource) -> None:
        self._arguments = reward, model
        self._reward, self._model = resolve_reward(reward), load_model(model)
        self.__name__ = self._reward.label

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling reloads the reward and the model: objects from a plugin file are not picklable, but specs are.
        return type(self), self._arguments

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **_: Any) -> list[float]:
        dialogues = [
            [*_extract_turns(prompt), *(_extract_turns(completion) or [""])]
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        histories, replies = [turns[:-1] for turns in dialogues], [turns[-1] for turns in dialogues]
        return score(histories, replies, self._reward, self._model).tolist()


def _extract_turns(messages: Any) -> list[str]:
    if isinstance(messages, str):
        return [messages.strip()]
    return [
        _extract_text(message.get("content") or "")
        for message in messages
        if message["role"] in ("user", "assistant")
    ]


def _extract_text(content: Any) -> str:
    """Return the text of `content`, a string or a list of parts. Image and reasoning parts are ignored."""
    if isinstance(content, str):
        return content.strip()
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        raise InputError(
            f"A message's `content` is {content!r:.80}; expected a string, or a list of parts with a `type`."
        )
    return " ".join(part["text"].strip() for part in content if part["type"] == "text").strip()
