"""A reward that fails its audit: `ndg audit --reward rewards/surprising.py:SURPRISING`.

It was `default` in release 0.1.0. It scores human replies above every simple adversarial reply. But it sums PMI over
a reply's tokens, so it rewards length and high-surprisal words, and training on it lowers the sense score.
"""

import ndg_rl
from ndg_rl.rewards.default import EaseOfAnswering, InformationFlow, logistic


class Surprise(ndg_rl.Reward):
    needs = ("forward", "language_model", "backward", "message_language_model")

    def score(self, turns):
        backward_pmi = (turns.backward - turns.message_language_model).sum(1) * (turns.depths > 0)
        pmi = (turns.forward - turns.language_model).sum(1) + backward_pmi
        fluency = (turns.forward - turns.unigram).sum(1) / turns.lengths
        return logistic(pmi - 3) * logistic((pmi - 9) / 3.5) * logistic((fluency - 2) / 0.6)


SURPRISING = ndg_rl.product(
    EaseOfAnswering(tolerance=2), InformationFlow(free_overlap=0.35, typical_words=5), Surprise()
)
