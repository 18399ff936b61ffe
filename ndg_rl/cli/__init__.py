"""The `ndg` command. Each subcommand is a module whose `run_command` function defines its flags and help.

An explicitly passed flag overrides recipes, tasks and stored settings; a flag's default does not. A `run_command`
with the parameter `explicit_flags` therefore receives the names of the flags that were passed. A flag may occur
once, unless the module lists it in `REPEATABLE_FLAGS`. A module's `FLAG_ALIASES` maps each alias to its parameter.
If a module sets `ACCEPTS_PARTNER_POOL`, its `--partner` flags are joined into the formula of one pool.
"""

import functools
import importlib
import inspect
import io
import itertools
import os
import sys
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from ndg_rl.endpoint import format_usage, get_usage
from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.terminal import log_message

COMMANDS = {
    "demo": "train an agent in two minutes, and show its dialogues before and after",
    "prepare": "convert a corpus into train, valid and test splits",
    "pretrain": "train a tokenizer and the supervised models",
    "tune": "fit a model's MMI weights on validation data",
    "train": "train an agent by reinforcement learning",
    "sweep": "train several recipes over several seeds, and compare them",
    "simulate": "write an agent's dialogues with itself or a partner",
    "reply": "reply to each line of stdin",
    "chat": "chat with an agent",
    "serve": "serve the text env to OpenEnv clients",
    "speakers": "list a model's speakers, find neighbours, test consistency",
    "attention": "show a model's attention weights over the history",
    "score": "rescore saved dialogues under a reward",
    "audit": "test whether a reward can be exploited",
    "eval": "compare agents, with confidence intervals",
    "benchmark": "evaluate an agent on the fixed episodes that published returns use",
    "report": "write an HTML page about runs",
    "judge": "write a blind pairwise comparison page, or a sense sheet, for raters",
    "tally": "aggregate the raters' verdicts, and export their preferences",
    "fit-reward": "fit a reward to exported preferences",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        command_list = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: ndg COMMAND [--help]\n\nReinforcement learning on dialogue.\n\n{command_list}")
        return 0 if arguments else 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    initial_usage = get_usage()
    try:
        _dispatch_command(arguments[0], arguments[1:])
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Python flushes stdout once more on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        log_message(f"ndg: {error}")
        return 1
    except KeyboardInterrupt:
        log_message("ndg: interrupted.")
        return 130
    finally:
        if usage := get_usage() - initial_usage:
            log_message(format_usage(usage))
    return 0


def _dispatch_command(command_name: str, arguments: list[str]) -> None:
    if command_name == "--version":
        from importlib.metadata import version

        print(version("ndg_rl"))
        return
    if command_name not in COMMANDS:
        raise make_unknown_name_error("command", command_name, COMMANDS)
    import tyro

    module = importlib.import_module(f"ndg_rl.cli.{command_name.replace('-', '_')}")
    run_command = module.run_command
    if getattr(module, "ACCEPTS_PARTNER_POOL", False):
        arguments = _join_partner_flags(arguments)
    explicit_flags = _parse_flag_names(
        arguments, getattr(module, "FLAG_ALIASES", {}), getattr(module, "REPEATABLE_FLAGS", ())
    )
    if "explicit_flags" in inspect.signature(run_command).parameters:
        run_command = functools.update_wrapper(
            functools.partial(run_command, explicit_flags=explicit_flags), run_command, updated=()
        )
        del run_command.__wrapped__
    tyro.cli(run_command, args=arguments, prog=f"ndg {command_name}", config=(tyro.conf.FlagCreatePairsOff,))


def _join_partner_flags(arguments: list[str]) -> list[str]:
    """Return `arguments` with all `--partner` flags replaced by one, whose value is the formula of their pool."""
    from ndg_rl.pools import TERM_SEPARATOR

    other_arguments, partners, iterator = list[str](), list[str](), iter(arguments)
    for argument in iterator:
        flag, equals_sign, value = argument.partition("=")
        if flag != "--partner":
            other_arguments += [argument, *(iterator if argument == "--" else ())]
        elif (value := value if equals_sign else next(iterator, "")) and not value.startswith("--"):
            partners.append(value)
        else:
            raise InputError(f"--partner needs the name of a partner; got {value!r}.")
    return [f"--partner={TERM_SEPARATOR.join(partners)}", *other_arguments] if partners else other_arguments


def _parse_flag_names(
    arguments: Sequence[str], aliases: Mapping[str, str], repeatable_flags: Container[str]
) -> frozenset[str]:
    """Return the parameter names of the flags in `arguments`. Raise on a repeat, of which tyro keeps only the last."""
    option_arguments = itertools.takewhile(lambda argument: argument != "--", arguments)
    flag_names = (
        argument[2:].partition("=")[0].replace("-", "_")
        for argument in option_arguments
        if argument.startswith("--")
    )
    flag_counts = Counter(aliases.get(flag_name, flag_name) for flag_name in flag_names)
    for flag_name, occurrence_count in flag_counts.items():
        if occurrence_count > 1 and flag_name not in repeatable_flags:
            raise InputError(
                f"--{flag_name.replace('_', '-')} was passed {occurrence_count} times. Pass it once; "
                "a flag that accepts several values takes them all after one occurrence."
            )
    return frozenset(flag_counts)
