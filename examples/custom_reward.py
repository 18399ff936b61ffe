"""Write a reward, check it, and train on it.

python examples/custom_reward.py [UPDATES]
"""

import sys
import tempfile

import ndg_rl


@ndg_rl.reward
def score_exclamation(turn: ndg_rl.Turn) -> float:
    return float(turn.text.endswith("!"))


ndg_rl.check_reward(score_exclamation)
with tempfile.TemporaryDirectory() as run_directory:
    update_count = int(sys.argv[1]) if sys.argv[1:] else 20
    run = ndg_rl.train(
        run_directory,
        reward={"default": 1.0, score_exclamation: 0.5},
        updates=update_count,
        batch=64,
        validation_dialogues=16,
    )
    print(
        "Share of replies that exclaim:", [round(row["rewards/score_exclamation"], 2) for row in run.updates]
    )
    print(ndg_rl.load_agent(run, decode="greedy").reply([["I saw the game last night."]]))
