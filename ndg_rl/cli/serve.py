"""`ndg serve`."""

import ipaddress
from pathlib import Path

from ndg_rl.models.config import PrecisionName
from ndg_rl.terminal import log_message

ACCEPTS_PARTNER_POOL = True


def run_command(
    *,
    task: str | None = None,
    partner: str | None = None,
    reward: str | None = None,
    data: Path | None = None,
    turns: int | None = None,
    system: str | None = None,
    model: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_sessions: int = 256,
    device: str = "auto",
    precision: PrecisionName = "auto",
) -> None:
    """Serve the text env to OpenEnv clients, until interrupted. This requires the openenv extra.

    Args:
        task: A name or file.py:name. The default is chit-chat.
        partner: A script of the task, an agent, file.py:name, hf:MODEL or openai:MODEL. The default is the env's.
            Repeat the flag for a pool, with weights as in --partner "0.7 * greedy".
        reward: A name, a formula, file.py:name or openai:MODEL. The default is the task's, or lm_default.
        data: A data directory, whose train split gives a task's scenarios or else the openers, or a file of openers.
        turns: The number of turns after the opener. The default is the task's: 8 in chit-chat.
        system: The agent's system message, unless a brief replaces it. The default requests one short sentence.
        model: The supervised model, for a partner, a reward or a task that uses one. The default is the task's.
        host: The address to listen on. The server has no authentication, so the default is the loopback address.
        port: The port to listen on. 0 selects a free one.
        max_sessions: The maximum number of simultaneous connections. Each has its own episode.
        device: auto, cpu or cuda.
        precision: auto selects the fastest precision that the hardware supports.
    """
    from ndg_rl.envs.adapters.openenv_server import create_server, open_socket
    from ndg_rl.envs.adapters.text_env import TextEnv
    from ndg_rl.envs.openers import load_start_arguments
    from ndg_rl.tasks.registry import load_task
    from ndg_rl.tasks.runner import TaskRunner

    with open_socket(host, port) as server_socket:
        loaded_task = load_task(task)
        env = TextEnv(
            task=loaded_task,
            partner=partner,
            reward=reward,
            max_turns=turns,
            model=model,
            device=device,
            precision=precision,
            **load_start_arguments(data, TaskRunner(loaded_task), "train"),
            **({} if system is None else {"system": system}),
        )
        server = create_server(env, max_sessions)
        address, bound_port = server_socket.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            log_message(f"The server has no authentication: anyone who can reach {address} can use it.")
        url_host = f"[{address}]" if ":" in address else address
        log_message(f"Serving {env.simulator.task_runner.name} at http://{url_host}:{bound_port}")
        server.run([server_socket])
