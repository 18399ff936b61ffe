"""The contract that every kind of `ReplyGenerator` satisfies."""

import numpy as np
import pytest

import ndg_rl
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.simulator import Simulator
from ndg_rl.models.streams import seeded

KEYS = seeded(0, np.arange(3))


class EchoTask(ndg_rl.Task):
    def brief(self, scenario, side):
        return f"You are side {side}."

    def answer(self, scenario, history):
        return history[-1]

    def outcome(self, scenario, history, side):
        return len(history[-1])


def append_brief(histories, briefs):
    return [f"{history[-1]} {brief}" for history, brief in zip(histories, briefs, strict=True)]


@pytest.fixture(scope="module")
def simulator(tiny_model):
    return Simulator(tiny_model, task=EchoTask, precision="fp32")


@pytest.fixture(params=["supervised", "function", "scripted", "language_model"])
def generator(request, simulator):
    if request.param == "language_model":
        return simulator.resolve_agent(f"hf:{request.getfixturevalue('tiny_llama')}")
    return simulator.resolve_agent(append_brief if request.param == "function" else request.param)


def test_turns_are_independent_of_batch_and_encoding(simulator, generator):
    histories = [("Hi!",), ("Do you like tea?", "Yes."), ("Why?",)]
    dialogues = simulator.start(KEYS, histories)
    utterances = simulator.generate_replies(generator, dialogues, KEYS)
    assert isinstance(generator, ReplyGenerator)
    assert utterances.tokens.shape == (3, simulator.model.config.max_tokens)
    single_turn = simulator.generate_replies(generator, dialogues.take(np.array([1])), KEYS[1:2])
    assert single_turn.texts == utterances.texts[1:2]
    text_dialogues = simulator.replace(is_text_only=True).start(KEYS, histories)
    assert dialogues.is_encoded and not text_dialogues.is_encoded
    assert simulator.generate_replies(generator, text_dialogues, KEYS).texts == utterances.texts


def test_generator_rejects_unknown_option_and_speaker(generator):
    with pytest.raises(ndg_rl.InputError, match="temprature"):
        generator.using(temprature=1)
    with pytest.raises(ndg_rl.InputError, match="nobody"):
        generator.validate_speakers("nobody", None)


@pytest.mark.parametrize(
    ("arguments", "is_text_only"),
    [
        ({}, True),
        ({"reward": "outcome + question"}, True),
        ({"reward": lambda turn: len(turn.answer)}, True),
        ({"reward": lambda turn: len(turn.answer), "partner": "self"}, False),
        ({"reward": "outcome + mmi"}, False),
        ({"partner": "supervised"}, False),
    ],
)
def test_simulator_is_text_only_unless_a_part_uses_the_network(tiny_model, arguments, is_text_only):
    model = ndg_rl.load_model(tiny_model, is_lazy=True)
    simulator = Simulator(model, task=EchoTask, **arguments).to_text_only()
    simulator.step(simulator.start(KEYS, [("Hi!",)] * 3), simulator.utter(["Tea?"] * 3, (3,)))
    assert (simulator.is_text_only, model.is_loaded) == (is_text_only, not is_text_only)
