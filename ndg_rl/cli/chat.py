"""`ndg chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Literal

import tyro

from ndg_rl.cli.reply import (
    DEFAULT_AGENT_FLAGS,
    DEFAULT_DECODING_FLAGS,
    AgentFlags,
    DecodingFlags,
    read_stdin_batches,
)
from ndg_rl.decoding.settings import Decoding
from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.terminal import log_message, printable

_SUPERVISED_DECODING = Decoding(temperature=0.7)
_COMMANDS = {
    "/decode": "METHOD: greedy, sample, beam, mmi-antilm or mmi-bidi",
    "/speaker": "NAME: reply as this speaker; without NAME, use no persona",
    "/rewards": "REWARD: print this reward for each reply; without REWARD, toggle the rewards",
    "/undo": "remove the last message and its reply",
    "/reset": "start a new dialogue",
    "/help": "list these commands",
    "/quit": "exit, as Ctrl-D does",
}


def run_command(
    agent_flags: tyro.conf.OmitArgPrefixes[AgentFlags] = DEFAULT_AGENT_FLAGS,
    decoding_flags: tyro.conf.OmitArgPrefixes[DecodingFlags] = DEFAULT_DECODING_FLAGS,
    reward: str | None = None,
    task: str | None = None,
    side: Literal[0, 1] = 1,
    show_calls: bool = False,
) -> None:
    """Chat with an agent, which may also be `file.py:name`, `hf:MODEL` or `openai:MODEL`. Type /help for the commands.

    Args:
        reward: A reward to print for each reply, with its components.
        task: The task to play: a name or file.py:name. The default is the task that the agent was trained on.
        side: Your side in a task. Agents train as side 0. With --side 0, the default agent is the task's partner.
        show_calls: Print the agent's tool calls and their results, which are otherwise private.
    """
    from ndg_rl.tasks.registry import infer_task, load_task
    from ndg_rl.tasks.runner import TaskRunner

    task_runner = TaskRunner(load_task(infer_task(task, agent_flags.agent, agent_flags.model)))
    if show_calls and not task_runner.has_tools:
        raise InputError(f"--show-calls needs a task that defines `call_tool`; {task_runner.name} does not.")
    if task_runner.has_goal:
        from ndg_rl.cli.task_chat import run_task_chat

        log_message("Type your turns. /reset starts a new episode, and /quit exits.")
        run_task_chat(task_runner, agent_flags, decoding_flags, reward, side, show_calls, _read_input_lines())
        return
    session = ChatSession(agent_flags, decoding_flags, reward)
    log_message("Type a message, or /help.")
    for line in _read_input_lines():
        if line == "/quit":
            break
        try:
            if line.startswith("/"):
                command, _, argument = line.partition(" ")
                session.handle_command(command, argument.strip())
            elif line:
                session.handle_message(line)
        except InputError as error:
            log_message(str(error))


def _read_input_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line for lines in read_stdin_batches() for line in lines)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing and history.
    try:
        while True:
            yield input("you> ").strip()
    except EOFError:
        print()


class ChatSession:
    """The state of one interactive dialogue. A command or a reply that raises leaves the state unchanged."""

    def __init__(self, agent_flags: AgentFlags, decoding_flags: DecodingFlags, reward: str | None) -> None:
        from ndg_rl.rewards.registry import resolve_reward
        from ndg_rl.tasks.registry import load_task, load_task_model

        self.history: list[str] = []
        self.speaker, self.addressee = agent_flags.speaker, agent_flags.addressee
        self.reward = resolve_reward("default" if reward is None else reward)
        self.should_print_rewards = reward is not None
        self.agent = self.initial_agent = agent_flags.load_agent(decoding_flags, _SUPERVISED_DECODING)
        self.model = self.agent.model or load_task_model(
            load_task(), agent_flags.model, agent_flags.device, agent_flags.precision, is_lazy=True
        )

    def handle_message(self, message: str) -> None:
        from ndg_rl.rewards.scoring import score_components

        history = [*self.history, message]
        (reply,) = self.agent.reply([history], self.speaker, self.addressee)
        self.history = [*history, reply]
        print(printable(f"{self.speaker or 'agent'}> {reply}"), flush=True)
        if self.should_print_rewards:
            reward_scores = score_components(
                [history], [reply], self.reward, self.model, speakers=self.speaker, addressees=self.addressee
            )
            rewards = {"reward": reward_scores.total, **reward_scores.components}
            print(
                printable("".join(f"  {name} {values[0]:.2f}" for name, values in rewards.items())),
                flush=True,
            )

    def handle_command(self, command: str, argument: str) -> None:
        from ndg_rl.rewards.registry import resolve_reward

        if command == "/decode":
            self.agent = self.initial_agent.using(decode=argument)
        elif command == "/speaker":
            self.agent.validate_speakers(argument or None, self.addressee)
            self.speaker = argument or None
        elif command == "/rewards":
            self.reward = resolve_reward(argument) if argument else self.reward
            self.should_print_rewards = bool(argument) or not self.should_print_rewards
            log_message(f"Rewards are {'on' if self.should_print_rewards else 'off'}.")
        elif command in ("/undo", "/reset"):
            self.history = self.history[:-2] if command == "/undo" else []
            log_message(f"The dialogue has {len(self.history)} turns.")
        elif command == "/help":
            log_message("\n".join(f"  {name:<9}{summary}" for name, summary in _COMMANDS.items()))
        else:
            raise make_unknown_name_error("command", command, _COMMANDS)
