"""A custom task: the agent's brief contains a topic, and the last turn of the dialogue must mention it.

ndg train --task examples/topic_task.py:Topic --minutes 5 --out runs/topic
"""

import numpy as np

import ndg_rl


class Topic(ndg_rl.Task):
    def draw(self, rng: np.random.Generator) -> str:
        return str(rng.choice(["movie", "team"]))

    def brief(self, scenario: str, side: int) -> str:
        return f"Talk about a {scenario}." if side == 0 else ""

    def outcome(self, scenario: str, history: tuple[str, ...], side: int) -> float:
        return float(scenario in history[-1])
