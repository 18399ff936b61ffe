"""Tiny checkpoints of real architectures, with random weights and a byte-level tokenizer."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CPU = torch.device("cpu")
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 272,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
}


def create_tokenizer(template=CHATML):
    """Return a byte-level tokenizer with `template`. As in Qwen3, its reasoning tags are not special tokens."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: index for index, token in enumerate(["<eos>", *sorted(byte_level.alphabet())])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = (
        byte_level(add_prefix_space=False),
        tokenizers.decoders.ByteLevel(),
    )
    backend.add_special_tokens(["<eos>", "<|start|>", "<|stop|>", "<|body|>", "<|user|>"])
    backend.add_tokens(["<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", chat_template=template
    )


def save_checkpoint(
    directory, model_type="llama", auto_class="AutoModelForCausalLM", template=CHATML, seed=0, **overrides
):
    fields = {name: value for name, value in (SIZES | overrides).items() if value is not None}
    torch.manual_seed(seed)
    network = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(model_type, **fields)
    )
    network.save_pretrained(directory)
    create_tokenizer(template).save_pretrained(directory)
    return str(directory)


def compute_plain_log_probs(network, prompt, reply):
    """Return the log-probabilities of `reply` after `prompt`, computed without padding or a token tree."""
    logits = network(torch.tensor([[*prompt, *reply]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(reply)), reply]
