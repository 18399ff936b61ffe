"""A reference implementation of the network in plain PyTorch: batched, fp32, `nn.LSTM` and `torch.multinomial`.

The LSTMs take padded rows. No logits are computed on padding, and sampling drops finished rows.

It is the test oracle and the speed baseline for the optimized implementation, so the two share no code.
"""

import torch
from torch import nn
from torch.nn import functional as F


def compute_mask(tokens):
    """Return a `[B, T]` mask of `tokens` that is true through each row's first end token."""
    is_end = (tokens == 0).long()
    return (is_end.cumsum(-1) - is_end) == 0


def trim_padding(tokens):
    return tokens[..., : int(compute_mask(tokens).sum(-1).max())]


class PlainNetwork(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.config = config = network.config
        weights = {name: parameter.detach().clone() for name, parameter in network.named_parameters()}
        self.weights = nn.ParameterDict({name.replace(".", "/"): weight for name, weight in weights.items()})
        hidden_size, embedding_size = config.hidden_size, config.embedding_size
        self.utterance = nn.LSTM(embedding_size, hidden_size, config.layers, batch_first=True)
        self.dialogue = nn.LSTM(hidden_size, hidden_size, batch_first=True)
        self.forward_lstm = nn.LSTM(
            embedding_size + hidden_size + config.persona_width, hidden_size, config.layers, batch_first=True
        )
        self.backward_lstm = nn.LSTM(
            embedding_size + hidden_size, hidden_size, config.layers, batch_first=True
        )
        self.to(network.device)
        for depth in range(config.layers):
            self._load_layer(self.utterance, depth, f"encoder.utterance.layers.{depth}")
            self._load_layer(self.forward_lstm, depth, f"decoder.lstm.layers.{depth}", "decoder.bridge")
            self._load_layer(self.backward_lstm, depth, f"decoder.lstm.layers.{depth}", "backward_bridge")
        if not config.attends_to_sentences:
            self._load_layer(self.dialogue, 0, "encoder.dialogue")

    def get_weight(self, name):
        return self.weights.get(name.replace(".", "/"))

    def apply_linear(self, name, inputs):
        return F.linear(inputs, self.get_weight(f"{name}.weight"), self.get_weight(f"{name}.bias"))

    @torch.no_grad()
    def _load_layer(self, lstm, depth, name, bridge_name=None):
        input_weight = self.get_weight(f"{name}.input.weight")
        if bridge_name and depth == 0:
            input_weight = torch.cat([input_weight, self.get_weight(f"{bridge_name}.gates.weight")], 1)
        # The optimized implementation stores the candidate gate's pre-activation doubled.
        scale = input_weight.new_tensor([1, 1, 0.5, 1]).repeat_interleave(lstm.hidden_size)
        getattr(lstm, f"weight_ih_l{depth}").copy_(input_weight * scale[:, None])
        getattr(lstm, f"weight_hh_l{depth}").copy_(
            self.get_weight(f"{name}.recurrent.weight") * scale[:, None]
        )
        getattr(lstm, f"bias_ih_l{depth}").copy_(self.get_weight(f"{name}.input.bias") * scale)
        getattr(lstm, f"bias_hh_l{depth}").zero_()

    @property
    def embedding(self):
        return self.get_weight("decoder.lstm.embedding")

    def encode_utterances(self, tokens):
        """Return the `[B, T', H]` hidden states and `[B, H]` final states of `tokens`."""
        tokens = trim_padding(tokens)
        states, _ = self.utterance(F.embedding(tokens, self.embedding))
        return states, states[torch.arange(len(tokens)), compute_mask(tokens).sum(1) - 1]

    def compute_sentence_log_weights(self, vectors):
        scores = torch.einsum("bwh,bh->bw", vectors, self.apply_linear("encoder.query", vectors[:, -1]))
        return (scores + self.get_weight("encoder.sentence_recency")).log_softmax(-1)

    def summarize_context(self, vectors):
        """Return the `[B, H]` context vectors for the `[B, W, H]` `vectors` of a window or an entire dialogue."""
        if self.config.attends_to_sentences:
            return torch.einsum("bw,bwh->bh", self.compute_sentence_log_weights(vectors).exp(), vectors)
        return self.dialogue(vectors)[0][:, -1]

    def embed_speakers(self, speaker_ids):
        if self.config.persona == "none":
            return self.embedding.new_zeros(len(speaker_ids), 0)
        vectors = self.get_weight("personas.table")[speaker_ids]
        pre_activations = (
            vectors[:, 0]
            if self.config.persona == "speaker"
            else self.apply_linear("personas.pair", vectors.flatten(1))
        )
        return pre_activations.tanh()

    def build_word_memory(self, history, states, vectors):
        """Return the attention values and priors for a `[B, W, T]` `history`, given its `[B, W, T', H]` `states`."""
        history = history[..., : states.shape[2]]
        values = self.apply_linear("encoder.word", states) + F.embedding(history, self.embedding)
        prior = self.get_weight("encoder.word_recency").expand(len(history), -1)
        if self.config.attends_to_sentences:
            prior = prior + self.compute_sentence_log_weights(vectors)
        prior = prior[:, :, None].expand(history.shape).masked_fill(~compute_mask(history), -torch.inf)
        return values.flatten(1, 2), prior.flatten(1)

    def build_observation(self, history, speaker_ids):
        """Return the state and the word memory for a `[B, turns, T]` `history`."""
        window = self.config.window
        history = F.pad(history, (0, 0, window or 1, 0))[:, -(window or 0) :]
        states, vectors = (
            tensor.unflatten(0, history.shape[:2]) for tensor in self.encode_utterances(history.flatten(0, 1))
        )
        state = torch.cat(
            [vectors[:, -1], self.summarize_context(vectors), self.embed_speakers(speaker_ids)], 1
        )
        return state, self.build_word_memory(
            history, states, vectors
        ) if self.config.attends_to_words else None

    def apply_bridge(self, source, is_backward=False):
        """Return the initial LSTM state, the per-step conditioning input and the output bias for `source`."""
        bridge_name = "backward_bridge" if is_backward else "decoder.bridge"
        cell = self.apply_linear(f"{bridge_name}.start", source) / 2
        conditioning = (
            cell.tanh()
            if is_backward
            else torch.cat([cell.tanh(), source[:, 2 * self.config.hidden_size :]], 1)
        )
        state = tuple(
            tensor.expand(self.config.layers, -1, -1).contiguous() for tensor in (cell.tanh(), cell)
        )
        return state, conditioning, self.apply_linear(f"{bridge_name}.features", source)

    def compute_logits(self, inputs, state, conditioning, bias, memory=None, is_backward=False, mask=...):
        """Return the logits and the new state. Logits are `[B, T, V]`, or `[N, V]` at the true entries of `mask`."""
        embeddings = F.embedding(inputs, self.embedding)
        lstm_inputs = torch.cat([embeddings, conditioning[:, None].expand(-1, inputs.shape[1], -1)], 2)
        outputs, state = (self.backward_lstm if is_backward else self.forward_lstm)(lstm_inputs, state)
        features = self.apply_linear("decoder.output", outputs) + bias[:, None]
        if memory is not None:
            values, prior = memory
            weights = (self.apply_linear("decoder.query", outputs) @ values.mT + prior[:, None]).softmax(-1)
            features = features + self.apply_linear("decoder.attended", weights @ values)
        features = F.layer_norm(features[mask], features.shape[-1:], self.get_weight("decoder.gain"))
        return F.linear(features, self.embedding, self.get_weight("decoder.head.bias")), state

    def compute_log_probs(self, source, tokens, memory=None, is_backward=False, temperature=1.0):
        """Return the `[B, T]` log-probabilities of `tokens`, with 0 on padding."""
        targets = trim_padding(tokens)
        inputs, mask = F.pad(targets[:, :-1], (1, 0)), compute_mask(targets)
        logits, _ = self.compute_logits(
            inputs, *self.apply_bridge(source, is_backward), memory, is_backward, mask
        )
        losses = F.cross_entropy(
            logits if temperature == 1 else logits / temperature, targets[mask], reduction="none"
        )
        return losses.new_zeros(tokens.shape).masked_scatter(compute_mask(tokens), -losses)

    @torch.no_grad()
    def sample_tokens(self, source, memory=None, log_probs=None, temperature=1.0):
        """Sample `[B, T]` tokens. If `log_probs` is given, write their log-probabilities to it."""
        state, conditioning, bias = self.apply_bridge(source)
        tokens = torch.zeros(len(source), self.config.max_tokens, dtype=torch.long, device=source.device)
        active_rows, last_tokens = torch.arange(len(source), device=source.device), tokens[:, :1]
        for position in range(self.config.max_tokens):
            logits, state = self.compute_logits(last_tokens, state, conditioning, bias, memory)
            probabilities = (logits[:, 0] if temperature == 1 else logits[:, 0] / temperature).softmax(-1)
            last_tokens = torch.multinomial(probabilities, 1)
            if log_probs is not None:
                log_probs[active_rows, position] = probabilities.gather(1, last_tokens).log()[:, 0]
            tokens[active_rows, position] = last_tokens[:, 0]
            if not (is_active := last_tokens[:, 0] != 0).all():
                active_rows, last_tokens, conditioning, bias = (
                    tensor[is_active] for tensor in (active_rows, last_tokens, conditioning, bias)
                )
                state, memory = (
                    tuple(tensor[:, is_active] for tensor in state),
                    memory and [tensor[is_active] for tensor in memory],
                )
                if not len(active_rows):
                    break
        return tokens
