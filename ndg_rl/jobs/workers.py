"""Concurrent calls of a function, each in a new Python process.

Unlike the "spawn" method of `multiprocessing`, a worker does not import the caller's main module, so a script needs no
`__main__` guard. A worker raises SIGTERM when its stdin closes, so it also stops if its parent is killed.
"""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from ndg_rl import errors
from ndg_rl.terminal import log_message

_INTERRUPTED_STATUS = 130
_WORKER_SCRIPT = (
    "import sys; call_path, *sys.path[:] = sys.argv[1:]; "
    "from ndg_rl.jobs.workers import run_worker; sys.exit(run_worker(call_path))"
)


def run_in_workers(
    function: Callable[..., object],
    calls: Mapping[str, Mapping[str, Any]],
    worker_count: int,
    initial_worker_count: int,
) -> None:
    """Call the module-level `function` with each of `calls`, which maps a name to JSON keyword arguments.

    `initial_worker_count` calls start at once, and a later one starts when fewer than `worker_count` are running.
    Their stderr is logged after their names. After an error, SIGINT or SIGTERM, this stops the other workers, waits for
    them, and raises.
    """
    pending_calls, limit = [*enumerate(calls.items())], initial_worker_count
    running: set[futures.Future[None]] = set()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
            )
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ndg-")))
        executor = stack.enter_context(futures.ThreadPoolExecutor(len(calls)))
        while pending_calls or running:
            while pending_calls and len(running) < limit:
                index, (name, arguments) = pending_calls.pop(0)
                call_path = directory / f"{index}.json"
                call_path.write_text(json.dumps([f"{function.__module__}:{function.__name__}", arguments]))
                process = subprocess.Popen(
                    [sys.executable, "-c", _WORKER_SCRIPT, call_path, *sys.path],
                    stdin=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="backslashreplace",
                )
                assert process.stdin is not None
                stack.enter_context(process.stdin)
                running.add(executor.submit(_wait_for_worker, name, process, call_path))
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                running.remove(future)
                future.result()
            limit = worker_count


def _wait_for_worker(name: str, process: subprocess.Popen[str], call_path: Path) -> None:
    assert process.stderr is not None
    with process:
        for line in process.stderr:
            log_message(f"[{name}] {line.rstrip()}")
        status = process.wait()
    if (error_path := call_path.with_suffix(".error")).exists():
        type_name, message = json.loads(error_path.read_text())
        raise getattr(errors, type_name, OSError)(f"{name}: {message}")
    if status == _INTERRUPTED_STATUS:
        raise KeyboardInterrupt
    if status:
        raise ChildProcessError(
            f"The process of {name} exited with status {status}; expected 0. If memory ran out, lower --jobs."
        )


def run_worker(call_path: str) -> int:
    """Make the call that the file `call_path` describes, and return the exit status of the worker."""

    def terminate_at_end_of_input() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=terminate_at_end_of_input, daemon=True).start()
        function_name, arguments = json.loads(Path(call_path).read_text())
        pkgutil.resolve_name(function_name)(**arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except (errors.InputError, OSError) as error:
        Path(call_path).with_suffix(".error").write_text(json.dumps([type(error).__name__, str(error)]))
        return 1
    return 0
