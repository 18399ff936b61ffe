"""A reward from a Hugging Face classifier. Use it as `rewards/sentiment.py:Sentiment`.

It requires the transformers extra, and downloads the classifier on first use.
"""

import functools

import ndg_rl
from ndg_rl.errors import import_extra

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
POSITIVE_LABEL = "POSITIVE"


@functools.cache
def load_classifier(device):
    transformers = import_extra("transformers", "transformers")
    return transformers.pipeline("text-classification", CLASSIFIER, device=device, top_k=None)


class Sentiment(ndg_rl.Reward):
    """Scores the classifier's probability that a reply has positive sentiment."""

    name = "sentiment"

    def score(self, turns):
        predictions = load_classifier(turns.model.device)(list(turns.texts), batch_size=32, truncation=True)
        return [
            next(entry["score"] for entry in label_scores if entry["label"] == POSITIVE_LABEL)
            for label_scores in predictions
        ]
