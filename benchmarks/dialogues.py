"""Print the dialogues of docs/dialogues.md as Markdown: python -m benchmarks.dialogues supervised rl"""

from pathlib import Path

import tyro

import ndg_rl


def print_dialogues(agents: list[str], /, count: int = 4) -> None:
    """Print the first `count` dialogues of each of `agents`. The default openers contain no corpus text."""
    for name in agents:
        transcripts = ndg_rl.envs.simulate(ndg_rl.load_agent(name, decode="greedy"), count, max_turns=6)
        texts = [
            "\n  ".join([f"> {transcript.opener[0]}", *transcript.texts, f"({transcript.ending})"])
            for transcript in transcripts
        ]
        print("\n".join([f"\n## {Path(name).name}\n", "```text", *texts, "```"]))


if __name__ == "__main__":
    tyro.cli(print_dialogues)
