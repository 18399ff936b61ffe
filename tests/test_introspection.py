"""Tests that `get_lambda_source` returns only the lambda expression, wherever it is defined."""

import subprocess
import sys

from ndg_rl.introspection import get_lambda_source


def test_lambda_source_is_read_from_a_command_line():
    program = (
        "from ndg_rl.introspection import get_lambda_source\n"
        "print(*map(get_lambda_source, [lambda: 1, lambda a, b='x': (a,\n b)]), sep='\\n')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["lambda: 1", "lambda a, b='x': (a, b)"]


def test_lambda_source_is_empty_if_it_is_unavailable():
    assert get_lambda_source(eval(compile("lambda: 1", "<generated>", "eval"))) == ""
