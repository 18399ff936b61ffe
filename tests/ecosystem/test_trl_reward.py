import pickle
import runpy
import sys

import pytest

import ndg_rl
from tests.models.checkpoints import save_checkpoint, transformers


def count_characters(turn):
    return len(turn.text) + 100 * len(turn.history[-1])


def test_trl_reward_scores_text_of_content_parts(tiny_model):
    content_parts = [{"type": "text", "text": "Tea"}, {"type": "image"}, {"type": "text", "text": "now?"}]
    prompts = [[{"role": "user", "content": content_parts}], "Tea now?"]
    completions = [[{"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}], "Yes."]
    reward_function = ndg_rl.trl_reward(count_characters, tiny_model)
    assert reward_function(prompts, completions) == [804, 804]
    with pytest.raises(ndg_rl.InputError, match="`content` is 7"):
        reward_function([[{"role": "user", "content": 7}]], ["Yes."])


def test_trl_reward_from_file_plugin_is_picklable(tiny_model, tmp_path):
    (tmp_path / "length.py").write_text("def count_characters(turn):\n    return len(turn.text)\n")
    reward_function = ndg_rl.trl_reward(f"{tmp_path}/length.py:count_characters", tiny_model)
    clone = pickle.loads(pickle.dumps(reward_function))
    assert (clone(["Tea?"], ["Yes."]), clone.__name__) == ([4], reward_function.__name__)


def test_trl_example_samples_from_unmodified_logits(pytestconfig, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    name = save_checkpoint(tmp_path / "base", max_position_embeddings=1024)
    transformers.GenerationConfig(do_sample=True, temperature=0.7, top_p=0.8, min_p=0.1).save_pretrained(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "1", name])
    monkeypatch.setattr(trl.GRPOTrainer, "train", lambda trainer: None)
    variables = runpy.run_path(str(pytestconfig.rootpath / "examples" / "trl_grpo.py"))
    generate, outputs = variables["trainer"].model.generate, []

    def record_output(*arguments, **options):
        options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
        outputs.append(generate(*arguments, **options))
        return outputs[-1].sequences

    monkeypatch.setattr(variables["trainer"].model, "generate", record_output)
    variables["run_episode"]([{"role": "user", "content": "Hi!"}], variables["trainer"])
    assert outputs[0].scores[0].equal(outputs[0].logits[0])
