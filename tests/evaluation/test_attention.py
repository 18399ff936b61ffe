import numpy as np
import pytest
import torch

import ndg_rl
from ndg_rl.errors import InputError
from ndg_rl.evaluation.attention import START_LABEL, attention_map
from tests.decoding.untrained import build_untrained_model
from tests.plain import PlainNetwork

HISTORY = ["Do you like soup?", "Yeah.", "", "What about tea?", "Tell me about maps."]


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


@pytest.mark.parametrize("turn_count", [0, 1, 3, 5])
@pytest.mark.parametrize("kind", ["memory", "word", "both"])
def test_attention_weights_sum_to_one_over_window(model, kind, turn_count):
    agent = ndg_rl.Agent(build_untrained_model(model, kind))
    attention, window = attention_map(agent, HISTORY[:turn_count], "Yeah."), agent.model.config.window
    assert attention.turns == [START_LABEL, *HISTORY[:turn_count]][-window:]
    assert (attention.sentence_weights is None, attention.word_weights is None) == (
        kind == "word",
        kind == "memory",
    )
    if kind != "word":
        assert attention.sentence_weights.shape == (len(attention.turns),)
        assert attention.sentence_weights.sum() == pytest.approx(1)
    if kind != "memory":
        assert attention.reply_tokens == ["Yeah", ".", "(end)"]
        assert attention.word_weights.shape == (3, len(attention.tokens))
        np.testing.assert_allclose(attention.word_weights.sum(1), 1, atol=1e-5)


def test_attention_weights_match_reference_network(model):
    model = build_untrained_model(model, "both")
    attention, reference_network = (
        attention_map(ndg_rl.Agent(model), HISTORY, "Yeah."),
        PlainNetwork(model.network),
    )
    history = torch.from_numpy(model.encode(HISTORY[-4:]))
    with torch.no_grad():
        expected_sentence_weights = reference_network.compute_sentence_log_weights(
            reference_network.encode_utterances(history)[1][None]
        ).exp()[0]
        source, (values, prior) = reference_network.build_observation(
            history[None], torch.zeros(1, 2, dtype=torch.long)
        )
        state, gate_input, _ = reference_network.apply_bridge(source)
        first_output = reference_network.forward_lstm(
            torch.cat([reference_network.embedding[:1], gate_input], 1)[None], state
        )[0]
        expected_word_weights = (
            reference_network.apply_linear("decoder.query", first_output) @ values.mT + prior
        ).softmax(-1)[0, 0]
    np.testing.assert_allclose(attention.sentence_weights, expected_sentence_weights, atol=1e-4)
    np.testing.assert_allclose(
        attention.word_weights[0], expected_word_weights[prior[0].isfinite()], atol=1e-4
    )
    assert attention.tokens[:5] == ["Yeah", ".", "(end)", "(end)", "What"]
    assert attention.token_turns[:5].tolist() == [0, 0, 0, 1, 2]


@pytest.mark.filterwarnings("error")
def test_plot_escapes_text_and_validates_path(model, tmp_path):
    special_text = r"$\frac{$ <b>猫</b>"
    attention, path = (
        attention_map(ndg_rl.Agent(build_untrained_model(model, "both")), [special_text], "$x^$"),
        tmp_path / "a.svg",
    )
    attention.plot(path)
    assert r"$\frac{$ &lt;b&gt;" in path.read_text(encoding="utf-8")
    with pytest.raises(InputError, match="overwrite"):
        attention.plot(path)
    with pytest.raises(InputError, match="format"):
        attention.plot(tmp_path / "a.txt")
