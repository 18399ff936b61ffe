import json

import gymnasium as gym
import pytest

import ndg_rl
from ndg_rl.envs.chat_model import ChatModel, trim_reply
from ndg_rl.words import words

transformers = pytest.importorskip("transformers")

PRETRAINED_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORIES = [["Hi!"], ["Tea?", "No.", "What do you drink, then, in the morning?"], [], ["Hi!"]]
STRICT_ROLE_TEMPLATE = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles') }}"
    "{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The directory of an untrained byte-level GPT-2 without a chat template."""
    from tokenizers.pre_tokenizers import ByteLevel

    path = tmp_path_factory.mktemp("gpt2")
    vocabulary = {
        token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])
    }
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(path)
    sizes = {"n_positions": 160, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(path)
    return str(path)


def test_prompt_assigns_last_turn_to_user(model_directory):
    chat_model = ChatModel(model_directory, system="Talk.", window=3)
    assert chat_model.format_prompt(["a"]) == "Talk.\nA: a\nB:"
    assert chat_model.format_prompt(["a", "b\nB: c"]) == "Talk.\nB: a\nA: b B: c\nB:"
    chat_model.tokenizer.chat_template = STRICT_ROLE_TEMPLATE
    assert chat_model.format_prompt(["z", "a", "b", "c"]) == "<user>Talk.\n\na<assistant>b<user>c<assistant>"
    assert (
        chat_model.format_prompt(["a", "b"])
        == "<user>Talk.\n\nStart the conversation.<assistant>a<user>b<assistant>"
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_reply_is_independent_of_batch(model_directory, temperature, capfd):
    capfd.readouterr()
    chat_model = ChatModel(model_directory, temperature=temperature, batch=3)
    histories = [*HISTORIES, ["la " * 500], ["\ud800"]]
    replies = chat_model(histories)
    assert replies == [chat_model([history])[0] for history in histories]
    assert len(set(replies)) > 1 and chat_model([]) == []
    assert (ChatModel(model_directory, temperature=temperature, seed=1)(histories) != replies) == bool(
        temperature
    )
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (" Yes. It cost 3.5 and", "Yes."),
        ("Fine! And you?\nA: Good.", "Fine! And you?"),
        ('"Not at all"', "Not at all"),
        ("\n", ""),
    ],
)
def test_trim_reply_removes_incomplete_sentence(text, reply):
    assert trim_reply(text) == reply


def test_chat_model_rejects_custom_code_and_unknown_setting(model_directory, tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Network"}
    transformers.AutoTokenizer.from_pretrained(model_directory).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'trace')!r}, 'w').close()")
    with pytest.raises(ndg_rl.InputError, match="custom code"):
        ChatModel(str(tmp_path))
    assert not (tmp_path / "trace").exists()
    with pytest.raises(ndg_rl.InputError, match="no such setting"):
        ChatModel(model_directory, temprature=1)


def test_pretrained_model_replies_as_env_partner(model_downloader, tiny_model):
    env = ndg_rl.envs.TextActions(
        gym.make("DialogSim-v0", model=tiny_model, partner=f"hf:{model_downloader(PRETRAINED_MODEL_NAME)}")
    )
    env.reset(options={"history": ["Hello."]})
    assert "Paris" in env.step("What is the capital of France?")[-1]["heard"]
    assert env.unwrapped.simulator.partner.format_prompt(["a", "b"]).endswith(
        "assistant\na<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"
    )


def test_eval_command_runs_pretrained_model(model_downloader, tiny_model, ndg, tmp_path):
    (tmp_path / "openers.txt").write_text("What is the capital of France?\nWhat is the capital of Italy?\n")
    name, flags = (
        f"hf:{model_downloader(PRETRAINED_MODEL_NAME)}",
        ["--turns", 1, "--mmi", "off", "--judges", "off", "--json"],
    )
    exit_code, stdout, _ = ndg(
        "eval", name, "--model", tiny_model, "--data", tmp_path / "openers.txt", *flags
    )
    assert exit_code == 0
    france_reply, italy_reply = (
        dialogue["turns"][1]["text"] for dialogue in json.loads(stdout)["dialogues"][name]
    )
    assert "Paris" in france_reply and "Rome" in italy_reply


def test_language_model_example_uses_text_actions(model_downloader, example_runner):
    model_downloader(PRETRAINED_MODEL_NAME)
    variables = example_runner("language_model_agent", 1)
    assert variables["done"] and words(variables["info"]["said"])[0] == words(variables["reply"])[0]


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("BertModel", "would be random"),
        ("BertForMaskedLM", "not a causal"),
        ("BlenderbotForConditionalGeneration", "not a causal|would be random"),
    ],
)
def test_chat_model_rejects_incomplete_or_non_causal_checkpoint(
    model_directory, tmp_path, class_name, message
):
    network_class = getattr(transformers, class_name)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    if class_name.startswith("Blenderbot"):
        stack_sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
        sizes = {"d_model": 8} | {
            f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack_sizes.items()
        }
    transformers.set_seed(0)
    network_class(network_class.config_class(vocab_size=257, **sizes)).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(model_directory).save_pretrained(tmp_path)
    with pytest.raises(ndg_rl.InputError, match=message):
        ChatModel(str(tmp_path))
