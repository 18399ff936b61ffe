"""The default openers and partner."""

import gymnasium as gym
import pytest

import ndg_rl
from ndg_rl.models.model import Openers
from ndg_rl.words import words


def test_held_out_openers_are_disjoint_from_training_openers(bundled_model):
    train_openers, test_openers = (
        {*map(words, texts)} for texts in (bundled_model.openers.train, bundled_model.openers.test)
    )
    assert (len(train_openers), len(test_openers), train_openers & test_openers) == (
        len(bundled_model.openers.train),
        500,
        set(),
    )


def test_reset_samples_training_openers(bundled_model):
    openers = set(gym.make_vec("DialogSim-v0", 32, model=bundled_model).reset(seed=0)[1]["heard"])
    assert len(openers) > 28 and openers <= set(bundled_model.openers.train)


def test_default_partner_varies_between_episodes(bundled_model):
    envs = gym.make_vec("DialogSim-v0", 32, model=bundled_model, reward="question")
    envs.reset(seed=0, options={"history": ["I went out for dinner last night."]})
    assert len(set(envs.step(["Nice! What did you eat?"] * 32)[-1]["heard"])) > 8


def test_openers_are_saved_with_model_and_dropped_by_fine_tuning(tiny_model, tiny_data, tmp_path):
    model = ndg_rl.load_model(tiny_model)
    model.openers = Openers(("Tea?",), ("Soup?", "Maps?"))
    model.save(tmp_path / "model")
    assert ndg_rl.load_model(tmp_path / "model").openers == model.openers
    comparison = ndg_rl.evaluate(model=tmp_path / "model", mmi=False, judges=False, max_turns=1)
    assert sorted(transcript.opener for transcript in comparison.transcripts["supervised greedy"]) == [
        ("Maps?",),
        ("Soup?",),
    ]
    ndg_rl.pretrain(tiny_data, tmp_path / "tuned", init=tmp_path / "model", steps=1)
    assert ndg_rl.load_model(tmp_path / "tuned").openers is None


@pytest.mark.parametrize("content", ['{"train": [], "test": ["Hi"]}', '{"train": [1], "test": ["Hi"]}', "[]"])
def test_load_model_rejects_corrupt_openers_file(tiny_model, tmp_path, content):
    ndg_rl.load_model(tiny_model).save(tmp_path)
    (tmp_path / "openers.json").write_text(content)
    with pytest.raises(ndg_rl.InputError, match=r"openers\.json"):
        ndg_rl.load_model(tmp_path)


@pytest.mark.parametrize("text", ["I dont know", "i don't know!", "Im not sure."])
def test_dull_reply_match_ignores_apostrophes(bundled_model, text):
    env = gym.make("DialogSim-v0", model=bundled_model)
    env.reset(seed=0)
    _, reward, terminated, _, info = env.step(text)
    assert (reward, terminated, info["ending"]) == (0, True, "dull")
