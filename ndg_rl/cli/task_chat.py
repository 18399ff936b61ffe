"""`ndg chat --task`, in which the user plays one side of a task."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ndg_rl.cli.reply import AgentFlags, DecodingFlags
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.agent_loading import load_agent_and_model
from ndg_rl.envs.dialogues import AGENT_STREAM, Dialogues
from ndg_rl.envs.simulator import Simulator
from ndg_rl.models.streams import Keys, fold_in, seeded
from ndg_rl.tasks.runner import TaskRunner
from ndg_rl.terminal import log_message, printable


def run_task_chat(
    task_runner: TaskRunner,
    agent_flags: AgentFlags,
    decoding_flags: DecodingFlags,
    reward: str | None,
    user_side: int,
    should_print_calls: bool,
    input_lines: Iterator[str],
) -> None:
    """Run episodes until the user quits. The agent's brief is private, as are its calls unless `should_print_calls`."""
    agent, model = load_agent_and_model(
        agent_flags.agent,
        agent_flags.model,
        agent_flags.device,
        agent_flags.precision,
        task_runner.task,
        decode=None,
    )
    agent = agent.using(**decoding_flags.overrides)
    speaker, addressee = agent_flags.speaker, agent_flags.addressee
    personas = (addressee, speaker) if user_side == 0 else (speaker, addressee)
    simulator = Simulator(model, reward, "self", None, None, *personas, task=task_runner.task)
    if user_side == 0 and agent_flags.agent is None and task_runner.scripts:
        default_partner = task_runner.get_default_partner("supervised")
        if default_partner != "supervised":
            agent = simulator.resolve_partner(default_partner) or agent
    for episode_index in itertools.count():
        dialogues = _start_episode(simulator, agent, seeded(agent_flags.seed, episode_index), user_side)
        if not _run_episode(
            simulator, agent, dialogues, user_side, input_lines, reward is not None, should_print_calls
        ):
            return


def _start_episode(simulator: Simulator, agent: ReplyGenerator, keys: Keys, user_side: int) -> Dialogues:
    """Return a new dialogue. If side 1 opens it and is the user's, it is empty and the user speaks next."""
    if user_side == 1 and simulator.task_runner.task.partner_opens:
        dialogues = simulator.start(keys, [()])
        if simulator.task_runner.get_openings(dialogues.scenarios)[0] is None:
            return replace(
                dialogues, turn_counts=dialogues.turn_counts - 1, speaker_ids=dialogues.speaker_ids[:, ::-1]
            )
    return simulator.replace(partner=agent).start(keys)


def _run_episode(
    simulator: Simulator,
    agent: ReplyGenerator,
    dialogues: Dialogues,
    user_side: int,
    input_lines: Iterator[str],
    should_print_rewards: bool,
    should_print_calls: bool,
) -> bool:
    """Run one episode between the user and `agent`. Return False if the user quits, and True otherwise."""
    if dialogues.briefs and (brief_text := dialogues.briefs.texts[0, user_side]):
        print(f"Your brief: {printable(brief_text)}")
    for text in dialogues.public_histories[0]:
        print(f"opener> {printable(text)}", flush=True)
    while True:
        if is_user_turn := dialogues.sides[0] == user_side:
            if (line := next(filter(None, input_lines), "/quit")) in ("/quit", "/reset"):
                return line == "/reset"
            if line.startswith("/"):
                log_message(f"Unknown command {line!r}. In a task, the commands are /reset and /quit.")
                continue
            utterances = Utterances.from_texts(simulator.model, [line])
        else:
            utterances = simulator.generate_replies(agent, dialogues, fold_in(dialogues.keys, AGENT_STREAM))
        transition = simulator.step(dialogues, utterances)
        text, result = transition.turns.texts[0], transition.tool_results[0]
        if result is None and not is_user_turn:
            print(f"agent> {printable(text)}", flush=True)
        if result is not None and should_print_calls and not is_user_turn:
            print(f"  call> {printable(text)}", flush=True)
        if result is not None and (should_print_calls or is_user_turn):
            print(f"  result> {printable(result)}", flush=True)
        if should_print_rewards and not is_user_turn:
            print(f"  reward {transition.reward[0]:.2f}", flush=True)
        if transition.done[0]:
            last_moves = transition.last_moves[0]
            user_outcome, agent_outcome = transition.outcomes[0, [user_side, 1 - user_side]]
            moves_text = (
                f" Last moves: yours {last_moves[user_side]!r}, the agent's {last_moves[1 - user_side]!r}."
                if last_moves
                else ""
            )
            outcomes_text = f"You earn {user_outcome:g}, and the agent {agent_outcome:g}."
            print(printable(f"The end ({transition.endings[0]}).{moves_text} {outcomes_text}"), end="\n\n")
            return True
        dialogues = transition.dialogues
