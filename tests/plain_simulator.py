"""A dialogue simulator on the plain network: the reference for the default reward, and the speed baseline.

It is idiomatic PyTorch: batched, with each distinct text encoded once, and no score that nothing reads.
"""

import copy
import math
import random
import re
from itertools import pairwise

import torch
from torch.nn import functional as F

from ndg_rl.envs.default_partner import load_default_partner
from tests.plain import PlainNetwork
from tests.plain_reward_model import PlainRewardModel


def split_words(text):
    return re.findall(r"(?:[^\W_]|')+", text.lower())


def compute_overlap(first_words, second_words):
    return len(first_words & second_words) / max(len(first_words), len(second_words), 1)


class PlainSimulator:
    """A batch of envs with same-step autoreset. An observation is a state vector and an attention memory."""

    def __init__(self, model, env_count, max_turns=8):
        self.model, self.network, self.max_turns = (
            model,
            PlainNetwork(model.network).requires_grad_(False),
            max_turns,
        )
        self.config, self.device = model.config, model.device
        self.dull_tokens = torch.as_tensor(model.encode(model.dull_replies), device=self.device)
        self.dull_words = [[], *map(split_words, model.dull_replies)]
        self.reward_model = PlainRewardModel(self.device) if model.is_english else None
        self.dull_log_prior = self.compute_lm_log_probs(self.dull_tokens).sum(1).logsumexp(0)
        partner, network = load_default_partner(model), copy.deepcopy(model.network)
        network.decoder = partner.decoder
        self.partner, self.temperature = (
            PlainNetwork(network).requires_grad_(False),
            partner.decoding.temperature,
        )
        self.dialogue_state = self.start_dialogues(env_count)
        self.word_histories = [
            [set(split_words(text))] for text in self.decode_tokens(self.dialogue_state["tokens"][:, -1])
        ]

    def decode_tokens(self, tokens):
        return self.model.decode(tokens.cpu().numpy())

    def compute_lm_log_probs(self, tokens):
        return self.network.compute_log_probs(
            torch.zeros(len(tokens), self.config.state_size, device=self.device), tokens
        )

    def create_empty_state(self, dialogue_count):
        """Return the state of empty dialogues: a dict of the last turns' tensors and the context LSTM's state."""
        config, window = self.config, self.config.window or 1
        tokens = torch.zeros(dialogue_count, window, config.max_tokens, dtype=torch.long, device=self.device)
        token_states, vector = self.network.encode_utterances(tokens[:1, 0])
        zeros = torch.zeros(dialogue_count, config.hidden_size, device=self.device)
        state = {
            "tokens": tokens,
            "vectors": vector.expand(dialogue_count, window, -1),
            "hidden": zeros,
            "cell": zeros,
        }
        if config.attends_to_words:
            state["states"] = F.pad(token_states, (0, 0, 0, config.max_tokens - 1)).expand(
                dialogue_count, window, -1, -1
            )
        if self.reward_model:
            state["rated_tokens"] = tokens[:, :1].expand(-1, 3, -1)
        return self.append_turn(state, tokens[:, 0])

    def append_turn(self, state, tokens):
        token_states, vector = self.network.encode_utterances(tokens)
        turn_tensors = {"tokens": tokens, "vectors": vector}
        if self.config.attends_to_words:
            turn_tensors["states"] = F.pad(
                token_states, (0, 0, 0, self.config.max_tokens - token_states.shape[1])
            )
        if self.reward_model:
            turn_tensors["rated_tokens"] = tokens
        next_state = {
            name: torch.cat([state[name][:, 1:], tensor[:, None]], 1) for name, tensor in turn_tensors.items()
        }
        if self.config.window:
            return next_state | {
                "hidden": self.network.summarize_context(next_state["vectors"]),
                "cell": state["cell"],
            }
        _, (hidden, cell) = self.network.dialogue(
            vector[:, None], (state["hidden"][None], state["cell"][None])
        )
        return next_state | {"hidden": hidden[0], "cell": cell[0]}

    def observe(self, state):
        speaker_ids = torch.zeros(len(state["hidden"]), 2, dtype=torch.long, device=self.device)
        observation = torch.cat(
            [state["vectors"][:, -1], state["hidden"], self.network.embed_speakers(speaker_ids)], 1
        )
        if not self.config.attends_to_words:
            return observation, None
        return observation, self.network.build_word_memory(state["tokens"], state["states"], state["vectors"])

    def start_dialogues(self, dialogue_count):
        state = self.create_empty_state(dialogue_count)
        if self.model.openers is not None:
            tokens = self.model.encode(random.choices(self.model.openers.train, k=dialogue_count))
            return self.append_turn(state, torch.as_tensor(tokens, device=self.device))
        return self.append_turn(state, self.network.sample_tokens(*self.observe(state)))

    def score_replies(self, state, tokens):
        """Return log p(a | history) of each row of `tokens`."""
        observation, memory = self.observe(state)
        return self.network.compute_log_probs(observation, tokens, memory).sum(1)

    def compute_reward_components(self, state, next_state, texts, word_histories):
        """Return the default reward's three components.

        `word_histories` holds a word set for each earlier turn of each dialogue.
        """
        reply, message = next_state["tokens"][:, -1], state["tokens"][:, -1]
        max_overlaps = [
            max(compute_overlap(set(split_words(text)), word_set) for word_set in word_history[-16:])
            for text, word_history in zip(texts, word_histories, strict=True)
        ]
        if self.reward_model:
            rated_texts = self.decode_tokens(next_state["rated_tokens"].flatten(0, 1))
            vectors = self.reward_model.get_cached_vectors(rated_texts).unflatten(0, (-1, 3))
            sensible, specific, relevant = self.reward_model.rate_replies(vectors)
            coherence = sensible**4 * relevant * (0.4 + 0.6 * specific)
        else:
            backward_pmi = self.network.compute_log_probs(
                next_state["vectors"][:, -1], message, is_backward=True
            ) - self.compute_lm_log_probs(message)
            coherence = torch.sigmoid((0.3 * self.score_replies(state, reply) + backward_pmi.sum(1) - 2) / 4)
        observation, memory = self.observe(next_state)
        rows = torch.arange(len(observation), device=self.device).repeat_interleave(len(self.dull_tokens))
        dull_log_probs = self.network.compute_log_probs(
            observation[rows],
            self.dull_tokens.repeat(len(observation), 1),
            memory and [tensor[rows] for tensor in memory],
        )
        dull_log_probs = dull_log_probs.sum(1).view(len(observation), -1).T
        ease = 1 / (1 + (dull_log_probs.logsumexp(0) - self.dull_log_prior).exp() / 20)
        flow_scores, brevity_scores = [], []
        for reply_words, max_overlap in zip(map(split_words, texts), max_overlaps, strict=True):
            bigrams = list(pairwise(reply_words))
            repeat_count = (
                len(bigrams)
                - len(set(bigrams))
                + sum(first_word == second_word for first_word, second_word in bigrams)
            )
            flow_scores.append(
                min(max((0.8 - max_overlap) / 0.4, 0), 1)
                * (1 - math.exp(-len(set(reply_words)) / 2))
                * 0.15 ** (repeat_count * (5 / max(len(reply_words), 5)) ** 2)
            )
            brevity_scores.append((reply_words not in self.dull_words) / (1 + (len(reply_words) / 40) ** 4))
        return ease * ease.new_tensor(brevity_scores), ease.new_tensor(flow_scores), coherence

    def _record_turns(self, texts):
        """Append `texts` to `word_histories`, and return a mask of the turns that terminate their dialogue."""
        terminated = []
        for turn_words, history in zip(map(split_words, texts), self.word_histories, strict=True):
            terminated.append(
                turn_words in self.dull_words
                or (len(history) > 1 and compute_overlap(set(turn_words), history[-2]) > 0.8)
            )
            history.append(set(turn_words))
        return torch.tensor(terminated)

    def step(self, actions, plugin=None):
        """Return the reward, terminated, done, and the observation before any reset."""
        next_state, texts = self.append_turn(self.dialogue_state, actions), self.decode_tokens(actions)
        components = self.compute_reward_components(
            self.dialogue_state, next_state, texts, self.word_histories
        )
        reward = torch.stack(components).prod(0)
        if plugin:
            reward = reward + reward.new_tensor([plugin(text) for text in texts])
        terminated = self._record_turns(texts)
        partner_tokens = self.partner.sample_tokens(*self.observe(next_state), temperature=self.temperature)
        terminated |= self._record_turns(self.decode_tokens(partner_tokens))
        self.dialogue_state = self.append_turn(next_state, partner_tokens)
        done = terminated | torch.tensor([len(history) > self.max_turns for history in self.word_histories])
        observation = self.observe(self.dialogue_state)[0]
        if len(rows := done.nonzero()[:, 0]):
            initial_state = self.start_dialogues(len(rows))
            for name, tensor in initial_state.items():
                self.dialogue_state[name] = self.dialogue_state[name].index_copy(
                    0, rows.to(self.device), tensor
                )
            for row, text in zip(
                rows.tolist(), self.decode_tokens(initial_state["tokens"][:, -1]), strict=True
            ):
                self.word_histories[row] = [set(split_words(text))]
        return reward, terminated, done, observation
