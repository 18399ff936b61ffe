"""Requests to a chat model at `OPENAI_BASE_URL`, with a disk cache and usage counts.

The `openai` client implements retries and timeouts. The API key is read from the environment for each batch, and is
never an attribute of an object that can be stored.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ndg_rl.errors import EndpointError, InputError, import_extra
from ndg_rl.settings import Settings, bounded_field, parse_settings

ENDPOINT_PREFIX = "openai:"
USAGE_NAMES = ("calls", "cache_hits", "prompt_tokens", "completion_tokens", "invalid_ratings")

_VARIABLE_PREFIX = "NDG_OPENAI_"
_REASONING_PATTERN = re.compile(r"\A.*</think>|\A\s*<think>.*", re.DOTALL)
_usage, _usage_lock = Counter[str](), threading.Lock()
_held_lock = ContextVar[threading.Lock | None]("held_lock", default=None)


@dataclass(frozen=True)
class ClientSettings(Settings):
    """The settings that do not affect replies. Each is set by an environment variable, as in `NDG_OPENAI_TIMEOUT`."""

    concurrency: int = bounded_field(16, low=1)
    """The maximum number of simultaneous requests per batch."""
    timeout: float = bounded_field(120.0, low=0, exclude_low=True)
    """The timeout of one attempt, in seconds."""
    retries: int = bounded_field(5, low=0)
    """The number of retries after a timeout, a connection error, a rate limit or a server error."""
    cache: str = ""
    """The path of the SQLite cache, or "off". The default is in the user's cache directory."""


class Completion(NamedTuple):
    text: str
    """The message, without a reasoning block."""
    is_truncated: bool
    """Whether generation stopped at the token limit."""


def add_usage(**counts: int) -> None:
    with _usage_lock:
        _usage.update(counts)


def get_usage() -> Counter[str]:
    """Return a copy of this process's cumulative counts of `USAGE_NAMES`."""
    with _usage_lock:
        return _usage.copy()


def format_usage(usage: Mapping[str, int]) -> str:
    return "Chat endpoint: " + ", ".join(
        f"{usage[name]:,} {name.replace('_', ' ')}" for name in USAGE_NAMES if usage[name] or name == "calls"
    )


def require_endpoint(model_name: str) -> None:
    """Raise `InputError` if a request to `model_name` is not configured. This makes no request."""
    if not model_name:
        raise InputError(f"'{ENDPOINT_PREFIX}' has no model name; expected {ENDPOINT_PREFIX}MODEL.")
    # The client's default host is not used, so that a missing variable cannot send dialogues to a third party.
    if not re.match(r"https?://[^/]", os.environ.get("OPENAI_BASE_URL", "")):
        raise InputError(
            f"{ENDPOINT_PREFIX}{model_name} requires an HTTP URL in the environment variable OPENAI_BASE_URL, "
            "such as http://127.0.0.1:8000/v1, or https://api.openai.com/v1 for OpenAI."
        )
    _read_client_settings()
    import_extra("openai", "openai")


def request_completions(model_name: str, bodies: Sequence[Mapping[str, Any]]) -> list[Completion]:
    """Return the completion of `model_name` for each request body in `bodies`. Equal bodies share one request.

    The cache key is a hash of the server's URL and the entire body, which includes any `seed`. Each response is
    cached as it arrives, so after an `EndpointError` only the unanswered requests are sent again.
    """
    require_endpoint(model_name)
    settings = _read_client_settings()
    base_url, api_key = os.environ["OPENAI_BASE_URL"], os.environ.get("OPENAI_API_KEY", "").strip()

    def get_completion(encoded_body: str) -> Completion:
        cache_key = hashlib.sha256(f"{base_url}\n{encoded_body}".encode(errors="replace")).hexdigest()
        with _open_cache(settings.cache) as cache:
            query = "SELECT text, is_truncated FROM completions WHERE key = ?"
            if row := cache.execute(query, [cache_key]).fetchone():
                add_usage(cache_hits=1)
                return Completion(row[0], bool(row[1]))
            completion = _send_request(base_url, api_key, settings, json.loads(encoded_body))
            cache.execute("INSERT OR IGNORE INTO completions VALUES (?, ?, ?)", [cache_key, *completion])
            return completion

    encoded_bodies = [
        _replace_surrogates(json.dumps({**body, "model": model_name}, sort_keys=True, ensure_ascii=False))
        for body in bodies
    ]
    distinct_bodies = [*dict.fromkeys(encoded_bodies)]
    # After an exception, `map` cancels the requests that have not started.
    with _release_held_lock(), ThreadPoolExecutor(settings.concurrency) as executor:
        completions = dict(zip(distinct_bodies, executor.map(get_completion, distinct_bodies), strict=True))
    return [completions[encoded_body] for encoded_body in encoded_bodies]


@contextlib.contextmanager
def lock_except_during_requests(lock: threading.Lock) -> Iterator[None]:
    """Hold `lock`, but release it while `request_completions` waits, so that the requests of threads overlap."""
    with lock, _held_lock.set(lock):
        yield


@contextlib.contextmanager
def _release_held_lock() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if lock := _held_lock.get():
            lock.release()
            stack.callback(lock.acquire)
        yield


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def _read_client_settings() -> ClientSettings:
    fields = {
        name.removeprefix(_VARIABLE_PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(_VARIABLE_PREFIX) and value
    }
    return parse_settings(ClientSettings, fields, f"The environment variables {_VARIABLE_PREFIX}*")


@contextlib.contextmanager
def _open_cache(location: str) -> Iterator[sqlite3.Connection]:
    """Yield a connection to the cache at `location`, as in `ClientSettings.cache`, for use by one thread."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    path = Path(location or cache_directory / "ndg_rl" / "openai.sqlite").expanduser()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(":memory:" if location == "off" else path, timeout=60, autocommit=True)
        with contextlib.closing(connection):
            connection.execute(
                "CREATE TABLE IF NOT EXISTS completions (key TEXT PRIMARY KEY, text TEXT, is_truncated INTEGER)"
            )
            yield connection
    except (sqlite3.Error, OSError) as error:
        raise EndpointError(
            f"The cache {path} cannot be used: {error}. Set {_VARIABLE_PREFIX}CACHE to another path, or to 'off'."
        ) from error


@functools.lru_cache(maxsize=1)
def _create_client(base_url: str, api_key: str, settings: ClientSettings) -> Any:
    # The client requires a key, even for a server that does not.
    return import_extra("openai", "openai").OpenAI(
        base_url=base_url, api_key=api_key or "none", timeout=settings.timeout, max_retries=settings.retries
    )


def _send_request(base_url: str, api_key: str, settings: ClientSettings, body: dict[str, Any]) -> Completion:
    label = f"{ENDPOINT_PREFIX}{body['model']}"
    try:
        response = _create_client(base_url, api_key, settings).chat.completions.create(
            model=body.pop("model"), messages=body.pop("messages"), extra_body=body
        )
        if not getattr(response, "choices", None):
            raise ValueError(f"expected a chat completion with `choices`; got {response!r}")
        choice, usage = response.choices[0], response.usage
        text = _REASONING_PATTERN.sub("", choice.message.content or "").strip()
        token_counts = {
            name: int(getattr(usage, name, 0) or 0) for name in ("prompt_tokens", "completion_tokens")
        }
    except Exception as error:
        # A server may echo the key, so it is redacted, and the original exception is not chained.
        description = f"{type(error).__name__}: {error}"
        description = description.replace(api_key, "[OPENAI_API_KEY]") if api_key else description
        raise EndpointError(f"A request to {label} at OPENAI_BASE_URL failed. {description:.400}") from None
    add_usage(calls=1, **token_counts)
    if choice.finish_reason == "length" and not text:
        raise EndpointError(
            f"{label} reached its limit of {body.get('max_completion_tokens')} tokens before it wrote a reply. "
            "For a reasoning model, raise `max_tokens` of EndpointModel or EndpointJudge."
        )
    return Completion(_replace_surrogates(text), choice.finish_reason == "length")
