"""The reward model on the BERT of transformers: the reference for its values, and the speed baseline."""

import itertools

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F

from ndg_rl.models.reward_model import ENCODER_NAME, ENCODER_REVISION, WEIGHTS_PATH


class PlainRewardModel:
    def __init__(self, device="cpu"):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            ENCODER_NAME, revision=ENCODER_REVISION, truncation_side="left"
        )
        self.bert = transformers.AutoModel.from_pretrained(ENCODER_NAME, revision=ENCODER_REVISION)
        self.vector_cache = {}
        self.bert.to(device).requires_grad_(False)
        self.weights = {name: tensor.float().to(device) for name, tensor in load_file(WEIGHTS_PATH).items()}
        for index, layer in enumerate(self.bert.encoder.layer):
            attention = layer.attention.self
            for name, modules in {
                "query": [attention.query],
                "key_value": [attention.key, attention.value],
                "output": [layer.attention.output.dense],
                "expand": [layer.intermediate.dense],
                "contract": [layer.output.dense],
            }.items():
                prefix = f"encoder.layers.{index}.{name}.weight"
                update = self.weights[f"{prefix}.up"] @ self.weights[f"{prefix}.down"]
                for module, rows in zip(modules, update.chunk(len(modules)), strict=True):
                    module.weight += rows

    def apply_linear(self, name, inputs):
        return F.linear(inputs, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def encode_turns(self, texts):
        """Return `[B, 2, D]`: the sentence vector and the syntax features of each text."""
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt")
        states = self.bert(**inputs.to(self.bert.device), output_hidden_states=True).hidden_states
        mask = inputs["attention_mask"][:, :, None]
        features = F.gelu(self.apply_linear("encoder.token_projection", states[4]))
        sentence_vectors = F.normalize((states[6] * mask).sum(1))
        return torch.stack([sentence_vectors, (features * mask).sum(1) / mask.sum(1).sqrt()], 1)

    def get_cached_vectors(self, texts):
        """Return `encode_turns(texts)`. Each new text is encoded once, in a batch of texts of similar length."""
        for batch in itertools.batched(
            sorted(set(texts) - self.vector_cache.keys(), key=len), 64, strict=False
        ):
            self.vector_cache.update(zip(batch, self.encode_turns([*batch]), strict=True))
        return torch.stack([self.vector_cache[text] for text in texts])

    def apply_mlp(self, name, vectors):
        features = (vectors * vectors.new_tensor([[384**0.5], [1]])).flatten(1)
        outputs = self.apply_linear(f"{name}.output", F.gelu(self.apply_linear(f"{name}.hidden", features)))
        weighted_sums = self.weights[f"{name}.turn_weights"] @ vectors[:, :, 0]
        return F.normalize(weighted_sums + outputs[:, :384] / 384**0.5), outputs[:, 384:]

    def rate_replies(self, vectors):
        """Return `[3, B]` ratings, from the `[B, 3, 2, D]` vectors of two turns and the reply."""
        history_embeddings, history_terms = self.apply_mlp("head.history_mlp", vectors[:, :2])
        reply_embeddings, reply_terms = self.apply_mlp("head.reply_mlp", vectors[:, 2:])
        products = self.weights["head.log_scale"].exp() * history_embeddings * reply_embeddings
        match_scores = products.sum(1, keepdim=True)
        hidden = F.gelu(history_terms + reply_terms + self.apply_linear("head.interaction", 8 * products))
        logits = self.apply_linear("head.output", torch.cat([hidden, match_scores / 2], 1))
        thresholds = (reply_embeddings @ self.weights["head.reference_embeddings"].T).sort().values[:, [-20]]
        return torch.cat([logits, 6 * (match_scores - thresholds)], 1).sigmoid().T
