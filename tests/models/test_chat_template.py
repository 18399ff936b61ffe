"""Prompts, training targets and replies, as derived from chat templates of each convention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ndg_rl import InputError
from ndg_rl.envs.chat_model import ChatModel
from ndg_rl.models.chat_template import ChatTemplate
from ndg_rl.models.text_encoder import TextEncoder
from tests.models.checkpoints import CHATML, create_tokenizer, save_checkpoint, tokenizers, transformers


def create_template(reply, generation_prompt, ending=""):
    """Return a Jinja chat template. `reply` is the format of a finished reply, with REPLY in place of its text."""
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}"
        + reply.replace("REPLY", "{{ m.content }}")
        + "{% else %}<|user|>{{ m.content }}{% endif %}{% endfor %}"
        + f"{{% if add_generation_prompt %}}{generation_prompt}{{% else %}}{ending}{{% endif %}}"
    )


CONVENTIONS = {
    "end token is not eos": (("<|start|>REPLY<|stop|>", "<|start|>", "<eos>"), "<|start|>", "Yes.<|stop|>"),
    "no end token": (("<|start|>REPLY", "<|start|>"), "<|start|>", "Yes.<|user|>"),
    "end in plain text": (("<|start|>REPLY [done]", "<|start|>"), "<|start|>", "Yes. [done]<|user|>"),
    "space before the reply": (("Bot: REPLY<|stop|>", "Bot:"), "Bot:", " Yes.<|stop|>"),
    "channel header": (
        ("<|start|>final<|body|>REPLY<|stop|>", "<|start|>"),
        "<|start|>final<|body|>",
        "Yes.<|stop|>",
    ),
    "line break before the reply": (("<|start|>\nREPLY<|stop|>", "<|start|>"), "<|start|>\n", "Yes.<|stop|>"),
    "open reasoning block": (
        ("<|start|><think></think>REPLY<|stop|>", "<|start|><think>\n"),
        "<|start|><think></think>",
        "Yes.<|stop|>",
    ),
    "reasoning block that replies omit": (
        ("<|start|>REPLY<|stop|>", "<|start|><think>"),
        "<|start|><think>\n</think>\n\n",
        "Yes.<|stop|>",
    ),
    "closed block that replies omit": (
        ("<|start|>REPLY<|stop|>", "<|start|><think></think>"),
        "<|start|><think></think>",
        "Yes.<|stop|>",
    ),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A byte-level checkpoint with a context length of 256 tokens."""
    return save_checkpoint(tmp_path_factory.mktemp("chatml"))


@pytest.fixture(scope="module")
def chat_model(checkpoint):
    return ChatModel(checkpoint, system="", max_tokens=64)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_prompt_target_and_reply_match_template(checkpoint, convention):
    template_parts, expected_header, expected_target = CONVENTIONS[convention]
    chat_model = ChatModel(checkpoint, system="")
    chat_model.tokenizer.chat_template = create_template(*template_parts)
    (target_ids,) = chat_model.encode_replies(["Yes."])
    assert chat_model.format_prompt(["Tea?"]) == "<|user|>Tea?" + expected_header
    assert chat_model.tokenizer.decode(target_ids) == expected_target
    assert target_ids[-1] in chat_model.language_model.end_tokens
    assert chat_model.decode_replies([target_ids]) == ["Yes."]


@pytest.mark.parametrize(
    ("convention", "generated_text", "expected"),
    [
        ("open reasoning block", "They offer tea.\n</think>\n\nYes.<|stop|>", "Yes."),
        ("channel header", "notes<|body|>An offer.<|stop|><|start|>final<|body|>Yes.<|stop|>", "Yes."),
        ("no end token", "Yes.<think>They offer tea", "Yes."),
        ("no end token", "<think>They offer tea", ""),
    ],
)
def test_decode_reply_strips_reasoning(convention, generated_text, expected):
    tokenizer = create_tokenizer(create_template(*CONVENTIONS[convention][0]))
    assert ChatTemplate(tokenizer).decode_reply(tokenizer.encode(generated_text)) == expected


def test_prompt_prefills_empty_block_for_reasoning_model(chat_model, tmp_path):
    name = save_checkpoint(tmp_path, "phi")
    network = transformers.AutoModelForCausalLM.from_pretrained(name)
    with torch.no_grad():
        network.lm_head.bias[chat_model.tokenizer.convert_tokens_to_ids("<think>")] = 30
    network.save_pretrained(name)
    assert ChatModel(name).format_prompt(["Tea?"]).endswith("assistant\n<think>\n\n</think>\n\n")
    assert chat_model.format_prompt(["Tea?"]).endswith("assistant\n")


def test_build_prompt_retains_brief_if_template_drops_system_role():
    source = CHATML.replace("in messages", "in messages if m.role != 'system'")
    prompt = ChatTemplate(create_tokenizer(source)).build_prompt("Sell it.", ["Hi"], 99)
    assert prompt.text == "<|start|>user\nSell it.\n\nHi<|stop|>\n<|start|>assistant\n"


@pytest.mark.parametrize("source", ["{{ messages[0].content[0].text }}", "{{ raise_exception('no') }}"])
def test_chat_template_rejects_source_that_cannot_render_text(source):
    with pytest.raises(InputError, match="cannot render a dialogue of text"):
        ChatTemplate(create_tokenizer(source))


def test_prompt_includes_all_turns_within_context_length(chat_model):
    assert "user\nA<|stop|>" in chat_model.format_prompt(list("ABCDEFGHIJKLM"))


@given(st.lists(st.integers(0, 250), max_size=8))
def test_prompt_truncation_retains_brief_and_latest_turns(chat_model, turn_lengths):
    turns = ["x" * length + f"#{index}" for index, length in enumerate(turn_lengths)]
    (token_ids,) = chat_model.encode_prompts([turns], ["Sell it."])
    text = chat_model.tokenizer.decode(token_ids)
    assert len(token_ids) <= 256 - 64 and text == chat_model.format_prompt(turns, "Sell it.")
    assert text.startswith("<|start|>system\nSell it.<|stop|>\n<|start|>user\n")
    assert text.endswith("<|stop|>\n<|start|>assistant\n")
    retained_indices = [index for index in range(len(turns)) if f"#{index}" in text]
    assert retained_indices == [*range(len(turns))][-max(len(retained_indices), 1) :]
    assert len(retained_indices) == 1 or all(f"\n{turns[index]}<" in text for index in retained_indices)


def test_prompt_truncation_is_minimal(chat_model):
    # Of 192 tokens, the generation prompt takes 11, and the markup of a user's turn 8 and of a reply 13.
    turns = ["a" * 50, "b" * 50, "c" * 50, "d" * 50, "e" * 50]
    assert [turn in chat_model.format_prompt(turns) for turn in turns] == [False, False, True, True, True]
    assert chat_model.format_prompt(["a" * 99 + "z" * 173]).startswith(
        "<|start|>user\n" + "z" * 173 + "<|stop|>"
    )


@pytest.mark.parametrize("length", [200, 10**6])
def test_prompt_rejects_brief_exceeding_context_length(chat_model, length):
    with pytest.raises(InputError, match="no tokens for a turn in a prompt of 192 tokens"):
        chat_model([["Hi"]], ["x" * length])


CONTROL_TOKEN_TEXTS = st.lists(
    st.sampled_from(["<|stop|>", "<|start|>", "<eos>", "<think>", "<", "a", "ndgplaceholder0x"]), max_size=3
).map("".join)


@given(CONTROL_TOKEN_TEXTS, CONTROL_TOKEN_TEXTS)
def test_chat_template_escapes_control_tokens_in_input(chat_model, turn, brief):
    def get_control_ids(token_ids):
        return [token_id for token_id in token_ids if token_id in chat_model.tokenizer.added_tokens_decoder]

    escaped_ids, reference_ids = chat_model.encode_prompts([[turn], ["a"]], [f"a{brief}", "a"])
    assert get_control_ids(escaped_ids) == get_control_ids(reference_ids)
    assert f"system\na{brief}<|stop|>\n<|start|>user\n{turn}<|stop|>" in chat_model.tokenizer.decode(
        escaped_ids
    )
    (target_ids,) = chat_model.encode_replies([turn])
    assert get_control_ids(target_ids) == chat_model.tokenizer.encode("<|stop|>")
    assert chat_model.decode_replies([target_ids]) == [turn]


def test_sentencepiece_inserts_no_space_in_prompt_or_target():
    vocabulary = {token: index for index, token in enumerate(["</s>", *"▁\n<>/sab"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    source = "{% for m in messages %}\n\n{{ m.content }}</s>{% endfor %}{{ '\n' * add_generation_prompt }}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=source
    )
    template = ChatTemplate(tokenizer)
    prompt = template.build_prompt("", ["a</s>b"], 99)
    assert tokenizer.convert_ids_to_tokens(prompt.token_ids) == [*"▁\na</s>b", "</s>", "\n"]
    assert tokenizer.convert_ids_to_tokens(template.encode_reply("ab", {0}, 9)) == ["a", "b", "</s>"]


def test_long_turn_is_truncated_before_tokenization(checkpoint, monkeypatch):
    chat_model, encoder, lengths = ChatModel(checkpoint), TextEncoder(checkpoint), []
    encode_plus = type(chat_model.tokenizer)._encode_plus

    def record_lengths(tokenizer, text, *arguments, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return encode_plus(tokenizer, text, *arguments, **options)

    monkeypatch.setattr(type(chat_model.tokenizer), "_encode_plus", record_lengths)
    long_text = "tea " * 250_000 + "now"
    assert "tea now<|stop|>" in chat_model.format_prompt([long_text, long_text, long_text])
    chat_model.format_prompt(["tea"] * 100_000)
    chat_model.encode_replies([long_text])
    chat_model.language_model.encode([long_text])
    encoder.embed([long_text])
    assert 0 < max(lengths) < 10_000
