import atexit
import dataclasses
import gc
import multiprocessing
import os
import random

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# oneDNN compiles a kernel for each matrix shape, and the tests use more shapes than the 1,024 that it caches.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")

import pytest
from hypothesis import settings

import ndg_rl
from ndg_rl.cli import main
from ndg_rl.kernels import compiled, products
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.rewards.turns import Turns
from tests.tiny_reward_model import REAL_RATINGS, install_tiny_reward_model

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("quick")
install_tiny_reward_model()
# oneDNN also accepts an unpacked weight. Packing a tiny one takes as long as ten products, and speeds up none.
PACK_WEIGHT = products._pack_weight
products._pack_weight = lambda weight: weight.contiguous() if weight.numel() < 2**15 else PACK_WEIGHT(weight)
# It matters only after a power failure, and each checkpoint would wait for it.
os.fsync = lambda descriptor: None
atexit.register(gc.unfreeze)  # Otherwise, Triton reports its frozen objects as leaks.

TOPICS = [
    "films",
    "music",
    "tennis",
    "soup",
    "trains",
    "cats",
    "poems",
    "maps",
    "chess",
    "rain",
    "tea",
    "boats",
]
TINY_CONFIG = ModelConfig(
    vocab_size=400, embedding_size=24, hidden_size=40, max_tokens=12, persona="speaker", persona_size=6
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the objects that imports create, about a million, from garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def generate_dialogues(dialogue_count, seed=0):
    """Yield dialogues between "ann", "bob" and "cy" in which a reply often repeats the topic of the question."""
    rng = random.Random(seed)
    for _ in range(dialogue_count):
        speakers, topic, turns = rng.sample(["ann", "bob", "cy"], 2), rng.choice(TOPICS), []
        for index in range(rng.randint(3, 7)):
            if index % 2 == 0:
                topic = rng.choice(TOPICS)
                text = rng.choice(["Do you like {}?", "What about {}?", "Tell me about {}."]).format(topic)
            else:
                templates = [
                    "I love {} a lot.",
                    "No, {} bore me.",
                    "My aunt sells {}.",
                    "I don't know.",
                    "Yeah.",
                ]
                text = rng.choice(templates).format(topic)
            turns.append((speakers[index % 2], text))
        yield turns


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny") / "data"
    ndg_rl.prepare(generate_dialogues(400), directory)
    return directory


@pytest.fixture(scope="session")
def tiny_model(tiny_data):
    directory = tiny_data.parent / "model"
    ndg_rl.pretrain(
        tiny_data,
        directory,
        TINY_CONFIG,
        PretrainSettings(steps=150, batch_tokens=600, learning_rate=0.02),
        device="cpu",
        precision="fp32",
    )
    return directory


@pytest.fixture(scope="session")
def bundled_model():
    return ndg_rl.load_model()


@pytest.fixture
def real_reward_model(monkeypatch):
    """Rate the replies of a tiny LSTM with the real reward model, instead of `tests.tiny_reward_model`."""
    monkeypatch.setattr(Turns, "ratings", REAL_RATINGS)


@pytest.fixture
def packed_weights(monkeypatch):
    """Pack tiny weights too, as the package does outside the tests."""
    monkeypatch.setattr(products, "_pack_weight", PACK_WEIGHT)


@pytest.fixture(scope="session")
def fork_server():
    """Return the "forkserver" context of `multiprocessing`, whose server has imported `tests.preload`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    process = context.Process()
    process.start()
    process.join()
    return context


@pytest.fixture(params=["loops", "torch"])
def kernel_backend(request, monkeypatch):
    """Parametrize a test over the compiled CPU kernels and the torch implementations that a GPU runs."""
    if request.param == "torch":
        monkeypatch.setattr(compiled, "uses_compiled_kernels", lambda tensor: False)


@pytest.fixture
def ndg(capsys):
    """Return a function that runs `ndg` in this process and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def attention_model(tiny_data):
    """Return a model directory with both attention types and addressees, whose observations are dicts."""
    directory = tiny_data.parent / "attentive"
    config = dataclasses.replace(TINY_CONFIG, attention="both", window=3, persona="speaker-addressee")
    ndg_rl.pretrain(
        tiny_data, directory, config, PretrainSettings(steps=60, batch_tokens=600, learning_rate=0.02)
    )
    return directory


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Return the path of an untrained byte-level Llama with a repetition penalty and the date in its chat template."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    from tokenizers.pre_tokenizers import ByteLevel

    path = tmp_path_factory.mktemp("llama")
    vocabulary = {
        token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])
    }
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.chat_template = (
        "{{ strftime_now('%d %b %y') }}"
        "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<|endoftext|>{% endfor %}<a>"
    )
    tokenizer.save_pretrained(path)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
    }
    attention_config = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.25}
    transformers.set_seed(0)
    network = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=257, bos_token_id=0, eos_token_id=0, **sizes, **attention_config)
    )
    network.generation_config.repetition_penalty = 5.0
    network.save_pretrained(path)
    return str(path)
