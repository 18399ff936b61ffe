"""An OpenEnv server for `TextEnv`. Importing this module requires the `openenv` extra."""

# ruff: noqa: E402

import functools
import os
import socket
import threading
import uuid
from typing import Any

import numpy as np

from ndg_rl.decoding.chat_messages import ChatMessage
from ndg_rl.endpoint import lock_except_during_requests
from ndg_rl.envs.adapters.text_env import TextEnv
from ndg_rl.errors import InputError, import_extra
from ndg_rl.settings import require_range

# OpenEnv imports Gradio and FastMCP, which this server does not use.
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
os.environ.setdefault("FASTMCP_CHECK_FOR_UPDATES", "off")
import_extra("openenv", "openenv")

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from openenv.core.env_server import Action, Environment, HTTPEnvServer, Observation, State


class DialogueAction(Action):
    text: str
    """A turn or a tool call."""


class DialogueObservation(Observation):
    messages: list[ChatMessage]
    truncated: bool = False
    """Whether `done` results from the turn limit."""
    info: dict[str, Any]


class DialogueEnvironment(Environment):
    """The episodes of one client connection, in a fork of `template_env`.

    All forks share one simulator, whose models and plugins are not thread-safe, so they share `lock` too.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, template_env: TextEnv, lock: threading.Lock) -> None:
        super().__init__()
        self._env, self._lock, self._state = template_env.fork(), lock, State()
        # A fork copies the random state, so unseeded sessions would otherwise have equal episodes.
        self._env.np_random = np.random.default_rng()

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, **options: Any
    ) -> DialogueObservation:
        state = State(episode_id=episode_id or str(uuid.uuid4()))
        with lock_except_during_requests(self._lock):
            messages, info = self._env.reset(seed=seed, options=options)
        self._state = state
        return DialogueObservation(messages=messages, info=info)

    def step(self, action: DialogueAction) -> DialogueObservation:
        if self._state.episode_id is None:
            raise InputError(
                "This connection has no episode. Call reset() first, on the same WebSocket connection; "
                "OpenEnv's HTTP routes keep no state."
            )
        with lock_except_during_requests(self._lock):
            messages, reward, terminated, truncated, info = self._env.step(action.text)
        self._state.step_count += 1
        return DialogueObservation(
            messages=messages, reward=reward, done=terminated or truncated, truncated=truncated, info=info
        )

    @property
    def state(self) -> State:
        """The episode's id and step count. The scenario and the task's state are private."""
        return self._state


def create_server(env: TextEnv, max_sessions: int) -> uvicorn.Server:
    """Return a server of `env` for up to `max_sessions` simultaneous connections. It has no web UI or telemetry."""
    require_range("max_sessions", max_sessions, 1)
    app = FastAPI(
        title="ndg_rl",
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_exception_handler(InputError, lambda _, error: JSONResponse({"detail": str(error)}, 400))
    HTTPEnvServer(
        functools.partial(DialogueEnvironment, env, threading.Lock()),
        DialogueAction,
        DialogueObservation,
        max_sessions,
        env_name=env.simulator.task_runner.name,
    ).register_routes(app)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning"))


def open_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Port 0 selects a free port."""
    require_range("port", port, 0, 65535)
    if not host:
        raise InputError("`host` is empty; expected an address, such as 127.0.0.1.")
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
