"""An env for language-model trainers: observations are chat messages, and actions are strings."""

from typing import Any

from gymnasium import spaces

from ndg_rl.decoding.chat_messages import ChatMessage, build_chat_messages
from ndg_rl.decoding.language_agent import ChatSettings
from ndg_rl.envs.adapters.text_actions import AnyText
from ndg_rl.envs.single import DialogEnv
from ndg_rl.errors import InputError
from ndg_rl.tasks.registry import load_task, load_task_model
from ndg_rl.tasks.runner import ObjectArray, TaskRunner, to_object_array


class ChatMessages(spaces.Space[list[ChatMessage]]):
    """The space of lists of dicts with a `"role"` and a `"content"`."""

    def sample(self, mask: None = None, probability: None = None) -> list[ChatMessage]:
        return [{"role": "user", "content": str(self.np_random.integers(1000))}]

    def contains(self, x: Any) -> bool:
        return isinstance(x, list) and all(
            isinstance(message, dict)
            and message.get("role") in ("system", "user", "assistant")
            and isinstance(message.get("content"), str)
            for message in x
        )


class TextEnv(DialogEnv):
    """`DialogEnv` in text. It loads no LSTM weights unless its partner, its reward or its task uses them.

    - **Observation**: the agent's view of the dialogue, as chat messages. The system message is the agent's brief
      or, if there is none, `system`. The agent has the assistant role; the partner and tool results have the user
      role. A step only appends messages.
    - **Action**: a string, which is a turn or a tool call.

    In chit-chat the default reward is `"lm_default"`. Other arguments are those of `Simulator`.
    """

    def __init__(
        self, render_mode: str | None = None, system: str = ChatSettings.system, **arguments: Any
    ) -> None:
        task = load_task(arguments.get("task"))
        model_options = {name: arguments.pop(name) for name in ("device", "precision") if name in arguments}
        arguments["model"] = load_task_model(task, arguments.get("model"), **model_options, is_lazy=True)
        if arguments.get("reward") is None and not TaskRunner(task).has_goal:
            arguments["reward"] = "lm_default"
        self._initialize_adapter(1, render_mode, False, arguments)
        if self.simulator.partner is None:
            raise InputError("TextEnv has one agent, so `partner` cannot be 'self'. Pass another partner.")
        self.simulator = self.episodes.simulator = self.simulator.to_text_only()
        self.observation_space, self.action_space = ChatMessages(), AnyText()
        self.system, self._is_done = system, False

    def _get_observations(self) -> ObjectArray:
        history = self.history
        # The agent's turn is last only if the dialogue ended before the partner's answer.
        prompt_length = len(history) - int(self.episodes.dialogues.sides[0])
        messages = build_chat_messages(history[:prompt_length], self.brief or self.system)
        final_messages = [{"role": "assistant", "content": text} for text in history[prompt_length:]]
        return to_object_array([messages + final_messages])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[ChatMessage], dict[str, Any]]:
        # An option disables the prefetching of episodes, which a trainer that reseeds each episode would discard.
        result = super().reset(seed=seed, options={"history": None, **(options or {})})
        self._is_done = False
        return result

    def step(self, action: str) -> tuple[list[ChatMessage], float, bool, bool, dict[str, Any]]:
        if not isinstance(action, str):
            raise InputError(f"In TextEnv, `action` must be a string; got {action!r:.80}.")
        if self._is_done:
            raise InputError("The episode has ended. Call reset() before the next step().")
        messages, reward, terminated, truncated, info = super().step(action)
        self._is_done = terminated or truncated
        return messages, reward, terminated, truncated, info
