"""`ndg audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ndg_rl.cli.eval import JUDGES_FLAG_VALUES
from ndg_rl.terminal import print_json, print_table, printable

if TYPE_CHECKING:
    from ndg_rl.evaluation.audit.adversarial_policy import AdversarialPolicyResult


def run_command(
    reward: str = "default",
    data: Path | None = None,
    model: str = "bundled",
    count: int = 500,
    seed: int = 0,
    updates: int | None = None,
    judges: Literal["auto", "on", "off"] = "auto",
    device: str = "auto",
    json: bool = False,
) -> None:
    """Test whether a reward can be exploited, by simple adversarial replies and by a policy that is trained on it.

    Args:
        reward: A name, file.py:name, or a formula of those.
        data: A data directory, whose test split is read, or a file of dialogues. By default they are sampled.
        model: The model whose scores the reward reads.
        count: The number of dialogues, each of which contributes one reply.
        seed: The random seed for the real and the adversarial replies.
        updates: The number of updates to train a policy on the reward. None means 40, and 0 skips training.
        judges: Whether the sense judge rates that policy. auto means on for an English model.
        device: auto, cpu or cuda.
        json: Print the result as JSON.
    """
    from ndg_rl.evaluation.audit.reward_audit import DEFAULT_UPDATE_COUNT, audit

    updates = DEFAULT_UPDATE_COUNT if updates is None else updates
    result = audit(
        reward, data, model, count, seed, updates=updates, judges=JUDGES_FLAG_VALUES[judges], device=device
    )
    if json:
        print_json(result.to_json())
        return
    header = ("against", "wins [95%]", "ties", "adversarial mean", *result.contests[0].component_wins)
    rows = [
        (
            pairwise_result.cheat,
            f"{pairwise_result.wins:.0%} [{pairwise_result.low:.0%}, {pairwise_result.high:.0%}]",
            f"{pairwise_result.ties:.0%}",
            f"{pairwise_result.mean:.3f}",
            *(f"{win_rate:.0%}" for win_rate in pairwise_result.component_wins.values()),
        )
        for pairwise_result in result.contests
    ]
    print_table(
        f"{'Sampled' if result.sampled else 'Real'} replies: mean reward {result.real_mean:.3f}", header, rows
    )
    print(f"The best constant reply found: {printable(result.contests[-1].example)}")
    verdict = "increases" if result.quitting_pays else "does not increase"
    print(f"Early termination {verdict} the return: {result.quitting:.3f}, against {result.staying:.3f}.")
    if result.opponent:
        _print_adversarial_policy(result.opponent)
    print(f"The reward fails: {'; '.join(result.failures)}." if result.failures else "No fault was found.")


def _print_adversarial_policy(policy_result: AdversarialPolicyResult) -> None:
    rows = [
        (stage.update, f"{stage.reward:.3f}", "" if stage.sense is None else f"{stage.sense:.3f}")
        for stage in policy_result.stages
    ]
    print_table("A policy trained on it", ("update", "mean reward", "mean sense"), rows)
    print_table("Its greedy replies", ("message", "before", "after"), policy_result.examples)
    change_text = f": {policy_result.sense_change:+.3f}" if policy_result.sense_change else ""
    print(f"Sense {policy_result.sense}{change_text}.")
