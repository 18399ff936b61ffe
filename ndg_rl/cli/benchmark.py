"""`ndg benchmark`."""

import tyro

from ndg_rl.terminal import print_json


def run_command(
    agent: tyro.conf.Positional[str], task: str | None = None, model: str | None = None, json: bool = False
) -> None:
    """Run 500 fixed episodes in fp32, and print the mean return and the env's fingerprint.

    Args:
        agent: rl, supervised, a run or model directory, file.py:name, hf:MODEL or openai:MODEL. It decodes greedily
            unless the name has a suffix such as @sample.
        task: A name or file.py:name. The default is the task that a run was trained on, or chit-chat.
        model: The env's model. The default is the task's or, in a task such as deal, the agent's own.
        json: Print the result as JSON, with each episode's return.
    """
    from ndg_rl.evaluation.benchmark import run_benchmark

    result = run_benchmark(agent, task, model=model)
    if json:
        print_json(result.to_json())
        return
    lower_bound, upper_bound = result.interval
    print(
        f"Mean return {result.mean_return:.3f} [{lower_bound:.3f}, {upper_bound:.3f}] "
        f"over {len(result.returns)} episodes."
    )
    print(f"Task {result.task}, env fingerprint {result.fingerprint}.")
