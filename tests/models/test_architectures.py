"""Scoring, sampling and LoRA on each tested architecture, against plain transformers and peft."""

import numpy as np
import pytest
import torch

from ndg_rl import InputError
from ndg_rl.models.adapter import Adapter, load_adapter
from ndg_rl.models.language_model import Generator, LanguageModel
from ndg_rl.models.text_encoder import TextEncoder
from tests.models.checkpoints import CPU, compute_plain_log_probs, save_checkpoint, transformers

peft = pytest.importorskip("peft")

SLIDING_WINDOW_CONFIG = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MOE_CONFIG = {"num_local_experts": 2, "num_experts_per_tok": 2}
TREE_ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "gpt2": {"head_dim": None},
    "mistral": {"sliding_window": 4},
    "gemma2": {**SLIDING_WINDOW_CONFIG, "attn_logit_softcapping": 0.5},
    "gemma3_text": SLIDING_WINDOW_CONFIG,
    "gpt_oss": SLIDING_WINDOW_CONFIG | MOE_CONFIG,
    "mixtral": MOE_CONFIG,
    "phimoe": MOE_CONFIG,
    "llama4_text": {**MOE_CONFIG, "attention_chunk_size": 4, "intermediate_size_mlp": 16},
}
SEQUENCE_ARCHITECTURES = {"lfm2": {"layer_types": ["conv", "full_attention"]}}
PROMPTS = [[*range(40, 49)], [*range(40, 46), 90], [70, 71]]


def compute_unbatched_log_probs(network, replies):
    return torch.stack(
        [compute_plain_log_probs(network, *pair) for pair in zip(PROMPTS, replies, strict=True)]
    )


@pytest.mark.parametrize("model_type", [*TREE_ARCHITECTURES, *SEQUENCE_ARCHITECTURES])
def test_scoring_sampling_and_adapter_match_transformers_and_peft(model_type, tmp_path):
    fields = (TREE_ARCHITECTURES | SEQUENCE_ARCHITECTURES)[model_type]
    name = save_checkpoint(tmp_path / "base", model_type, **fields)
    model = LanguageModel(name, CPU, "fp32")
    assert (model.context_length, model.use_token_trees) == (256, model_type in TREE_ARCHITECTURES)
    adapter = Adapter(model, 2)
    for weight in adapter.get_weights().values():
        weight.add_(0.1 * torch.randn(weight.shape))
    adapter.save(tmp_path)
    base_network = transformers.AutoModelForCausalLM.from_pretrained(name)
    replies = [[50, 51, 52], [50, 53, 54], [55, 56, 57]]
    expected = compute_unbatched_log_probs(
        peft.PeftModel.from_pretrained(base_network, tmp_path).eval(), replies
    )

    log_probs = model.compute_log_probs(PROMPTS, replies, 3)
    continuations = Generator(model)(PROMPTS, np.zeros((3, 3), np.float32), 1.0, np.ones(3, bool), replies)
    reloaded_log_probs = load_adapter(tmp_path, CPU, "fp32").model.compute_log_probs(PROMPTS, replies, 3)
    for actual in (log_probs, continuations.log_probs, reloaded_log_probs):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    log_probs.sum().backward()
    assert all(weight.grad is not None for weight in adapter.network.parameters() if weight.requires_grad)


def test_convolution_disables_token_trees_despite_bf16_rounding(tmp_path):
    name = save_checkpoint(tmp_path, "lfm2", initializer_range=0.01, **SEQUENCE_ARCHITECTURES["lfm2"])
    assert not LanguageModel(name, CPU, "bf16").use_token_trees


def test_language_model_uses_token_trees_when_loaded_in_inference_mode(tmp_path):
    name = save_checkpoint(tmp_path)
    with torch.inference_mode():
        assert LanguageModel(name, CPU, "bf16").use_token_trees


def test_adapter_rejects_mamba_with_single_line_error(tmp_path):
    model = LanguageModel(save_checkpoint(tmp_path, "mamba", num_hidden_layers=1), CPU, "fp32")
    with pytest.raises(InputError, match=r"\A[^\n]*\(mamba\) cannot be trained with a LoRA adapter[^\n]*\Z"):
        Adapter(model, 2)


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForTextEncoding"])
def test_text_encoder_uses_t5_encoder(auto_class, tmp_path):
    name = save_checkpoint(tmp_path, "t5", auto_class, num_layers=1, d_ff=16, d_kv=8)
    encoder = TextEncoder(name)
    token_ids = torch.tensor([encoder.tokenizer.encode("Tea?")])
    mean_state = transformers.T5EncoderModel.from_pretrained(name)(token_ids).last_hidden_state[0].mean(0)
    expected = (mean_state / mean_state.norm()).tolist()
    assert encoder.embed(["Tea?", "A longer text."])[0] == pytest.approx(expected, abs=1e-5)


def test_text_encoder_truncates_to_context_length(tmp_path):
    # RoBERTa's first position is pad_token_id + 1, so 12 positions hold 11 tokens.
    encoder = TextEncoder(save_checkpoint(tmp_path, "roberta", "AutoModel", max_position_embeddings=12))
    overlong_vector, exact_vector, shorter_vector = encoder.embed(
        ["abcdefghijklmnop", "abcdefghijk", "abcdefghij"]
    )
    assert overlong_vector == pytest.approx(exact_vector) and overlong_vector != pytest.approx(shorter_vector)


def test_text_encoder_rejects_unsupported_model_at_load(tmp_path):
    name = save_checkpoint(tmp_path, "longt5", "AutoModel", num_layers=1, d_ff=16, d_kv=8)
    with pytest.raises(InputError, match="LongT5Model, which cannot embed text"):
        TextEncoder(name)
