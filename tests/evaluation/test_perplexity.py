import numpy as np
import pytest

import ndg_rl
from ndg_rl.corpus import Turn, read_split
from ndg_rl.errors import InputError
from ndg_rl.evaluation import perplexity
from ndg_rl.evaluation.perplexity import dialogue_losses
from ndg_rl.models.tuned_decoder import copy_decoder
from tests.decoding.untrained import KINDS, build_untrained_model

TEXTS = ["Do you like soup?", "I love soup a lot.", "What about tea?", "Yeah.", "Tell me about maps."]
LONG_DIALOGUE = tuple(map(Turn, ["ann", "bob", "bob", "unknown", "cy"], TEXTS, strict=False))
SHORT_DIALOGUE = (Turn("cy", "Yeah."), Turn("ann", "What about rain?"))


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


@pytest.mark.parametrize("batch_size", [2, 1024])
@pytest.mark.parametrize("kind", KINDS)
def test_dialogue_losses_match_per_reply_log_probs(model, kind, batch_size, monkeypatch):
    monkeypatch.setattr(perplexity, "_TURN_BATCH_SIZE", batch_size)
    model = build_untrained_model(model, kind)
    histories = [TEXTS[:index] for index in range(1, 5)]
    long_log_prob = model.log_prob(
        histories, TEXTS[1:], ["bob", "bob", None, "cy"], ["ann", "ann", "bob", None]
    ).sum()
    short_log_prob = model.log_prob([["Yeah."]], ["What about rain?"], "ann", "cy").sum()
    result = dialogue_losses(model, [LONG_DIALOGUE, (), SHORT_DIALOGUE, SHORT_DIALOGUE[:1]])
    np.testing.assert_allclose(result.losses, [-long_log_prob, 0, -short_log_prob, 0], atol=1e-3)
    # Each reply counts its words plus one for its end token.
    assert result.word_counts.tolist() == [6 + 4 + 2 + 5, 0, 4, 0]
    assert result.perplexity().value == pytest.approx(
        np.exp(-(long_log_prob + short_log_prob) / 21), rel=1e-3
    )


@pytest.mark.parametrize("kind", ["recurrent", "both"])
def test_shuffle_context_replaces_all_turns_before_last_message(model, kind):
    model = build_untrained_model(model, kind)
    substitute_turns = ["Yeah.", "What about rain?", "Yeah."]
    histories = [[*substitute_turns[:index], TEXTS[index]] for index in range(4)]
    expected = -model.log_prob(histories, TEXTS[1:], ["bob", "bob", None, "cy"]).sum()
    losses = dialogue_losses(model, [LONG_DIALOGUE, SHORT_DIALOGUE], shuffle_context=True).losses
    np.testing.assert_allclose(
        losses, [expected, dialogue_losses(model, [SHORT_DIALOGUE]).losses[0]], atol=1e-3
    )


def test_shuffle_speakers_changes_losses_only_with_multiple_speakers(model, tiny_data):
    dialogues = list(read_split(tiny_data, "valid"))
    single_speaker_dialogues = [tuple(Turn("ann", text) for _, text in dialogue) for dialogue in dialogues]
    for inputs, should_match in ((single_speaker_dialogues, True), (dialogues, False)):
        original_losses, shuffled_losses = (
            dialogue_losses(model, inputs, shuffle_speakers=use_shuffle).losses
            for use_shuffle in (False, True)
        )
        assert np.array_equal(original_losses, shuffled_losses) == should_match


def test_dialogue_losses_use_decoder_argument(model):
    uniform_decoder = copy_decoder(model, is_frozen=True)
    uniform_decoder.gain.zero_()
    uniform_decoder.head.bias.zero_()
    token_count = len(model.tokenizer.encode(SHORT_DIALOGUE[1].text)) + 1
    assert dialogue_losses(model, [SHORT_DIALOGUE], uniform_decoder).losses == pytest.approx(
        [token_count * np.log(len(model.tokenizer))]
    )


def test_dialogue_losses_reject_insufficient_data(model):
    with pytest.raises(InputError, match="two turns"):
        dialogue_losses(model, [SHORT_DIALOGUE[:1]])
    with pytest.raises(InputError, match="two dialogues"):
        dialogue_losses(model, [LONG_DIALOGUE], shuffle_context=True)
