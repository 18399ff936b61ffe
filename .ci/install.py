"""Run `uv pip install ARGUMENTS` in this interpreter's virtual environment, with pip's index settings.

uv unpacks wheels in parallel and compiles no bytecode, but it reads neither pip.conf nor the PIP_* variables.
"""

import ast
import os
import subprocess
import sys
from pathlib import Path

PIP_COMMAND = [sys.executable, "-m", "pip"]
CONSTRAINTS_PATH = Path(__file__).parents[1] / "constraints.txt"
UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
"""For each pip setting, the environment variable from which uv reads it. Variables keep passwords out of `ps`."""


def parse_pip_settings(config_list: str) -> dict[str, str]:
    """Return the settings of `pip install` from `config_list`, the output of `pip config list`."""
    entries = [line.split("=", 1) for line in config_list.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # In order of increasing precedence.
        for key, value in entries
        if key.startswith(section)
    }


def translate_pip_settings(settings: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Return the flags and the environment variables with which uv finds the same packages as pip does."""
    # Like pip, compare the versions in all indexes, and trust the operating system's certificates.
    flags = ["--index-strategy=unsafe-best-match", "--system-certs"]
    flags += [f"--find-links={location}" for location in settings.get("find-links", "").split()]
    if settings.get("cert"):
        flags.append(f"--cert={settings['cert']}")
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    variables = {
        variable: " ".join(settings[name].split())
        for name, variable in UV_VARIABLES.items()
        if settings.get(name)
    }
    return flags, {"UV_HTTP_TIMEOUT": "180", **variables}


def install_packages(arguments: list[str]) -> int:
    """Install uv with pip, then install `arguments` with uv. Return the exit status of uv."""
    constraint_flags = ["--quiet", "--constraint", str(CONSTRAINTS_PATH)]
    subprocess.run([*PIP_COMMAND, "install", *constraint_flags, "uv"], check=True)
    config_list = subprocess.check_output([*PIP_COMMAND, "config", "list"], text=True)
    flags, variables = translate_pip_settings(parse_pip_settings(config_list))
    uv_command = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    return subprocess.call([*uv_command, *constraint_flags, *flags, *arguments], env=os.environ | variables)


if __name__ == "__main__":
    raise SystemExit(install_packages(sys.argv[1:]))
