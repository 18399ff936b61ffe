"""Tests of the training loop, including bugs that users of other toolkits report."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensordict import TensorDict

import ndg_rl
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.run import Run
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.stages import select_easiest_openers
from ndg_rl.agents.trainer import Trainer
from ndg_rl.envs import Simulator, TorchRLEnv
from ndg_rl.errors import InputError
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.tokenizer import compute_token_mask
from ndg_rl.models.tuned_decoder import save_decoder

BASE_SETTINGS = TrainSettings(
    batch=8, minibatch=8, candidates=2, max_turns=3, updates=2, mixer_updates=1, validation_dialogues=4
)


def build_trainer(model_directory, reward=None, partner=None, **overrides):
    return Trainer(replace(BASE_SETTINGS, model=str(model_directory), **overrides), Ranks(), reward, partner)


def has_equal_weights(decoder, other_decoder):
    return all(
        weight.equal(other_decoder.state_dict()[name]) for name, weight in decoder.state_dict().items()
    )


def score_keyword(turn):
    return float("soup" in turn.text)


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_algorithm_increases_reward(tiny_model, tiny_data, algorithm_name):
    overrides = {
        "batch": 64,
        "minibatch": 64,
        "candidates": 4,
        "learning_rate": 0.01,
        # This is the default for a custom reward. The frequency penalty would penalize the few rewarded replies.
        "stock_weight": 0,
        "mixer_updates": 0,
        "data": str(tiny_data),
    }
    trainer = build_trainer(tiny_model, score_keyword, algorithm=algorithm_name, **overrides)
    rewards = [trainer.run_update(update_index)["reward"] for update_index in range(16)]
    assert np.mean(rewards[-3:]) > 2 * np.mean(rewards[:3])


@pytest.mark.parametrize("partner", ["self", "supervised"])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_algorithm_trains_persona_model_with_attention(
    attention_model, tiny_data, tmp_path, algorithm_name, partner
):
    overrides = {"speaker": "ann", "partner_speaker": "bob", "depth": 2, "data": tiny_data}
    run = ndg_rl.train(
        tmp_path, BASE_SETTINGS, model=attention_model, algorithm=algorithm_name, partner=partner, **overrides
    )
    assert {"reward", "kl", "entropy", "rewards/coherence"} <= run.updates[-1].keys()
    assert run.best["dialogues"][0]["turns"][1]["speaker"] == "ann"
    # The saved agent may be the initial policy, so the weight change is checked in the checkpoint.
    agent, checkpoint = ndg_rl.load_agent(run), load_file(tmp_path / "checkpoint.safetensors")
    initial_bias = agent.model.network.decoder.head.bias
    assert not checkpoint["head.bias"].equal(initial_bias)
    assert agent.decoder.head.bias.equal(checkpoint["head.bias"] if run.best["update"] else initial_bias)


@pytest.mark.parametrize("temperature", [1.0, 0.7, 1.3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.15)])
def test_initial_ratio_is_one_and_initial_kl_is_zero(precision, tolerance, temperature):
    algorithm = build_trainer(
        "bundled", "question", algorithm="ppo", precision=precision, temperature=temperature
    ).algorithm
    samples = algorithm.collect(0, seed=0)
    log_prob_errors = (
        algorithm.policy.get_dist(samples).log_prob(samples["action"]) - samples["action_log_prob"]
    ).abs()
    assert log_prob_errors.max() < tolerance
    assert log_prob_errors[samples["token_mask"]].mean() < tolerance / 20
    assert abs(algorithm.statistics.sums["kl"]) / len(samples) < tolerance / 5


def test_gradient_includes_end_token_and_excludes_padding(tiny_model):
    policy = Policy(ndg_rl.load_model(tiny_model, precision="fp32"), is_per_token=True)
    action = policy.model.encode(["tea cats"])
    corrupted_action = np.where(compute_token_mask(action), action, 300)

    def compute_bias_gradient(tokens, positions):
        policy.zero_grad()
        log_probs = policy.decoder.compute_log_probs(
            policy.compute_condition(policy.model.build_observation([["Hi"]])), tokens
        )
        log_probs[:, positions].sum().backward()
        return policy.decoder.head.bias.grad.clone()

    assert compute_bias_gradient(action, slice(2, 3))[0] > 0
    assert not compute_bias_gradient(corrupted_action, slice(3, None)).any()
    assert compute_bias_gradient(corrupted_action, slice(None)).equal(
        compute_bias_gradient(action, slice(None))
    )


@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_training_uses_only_agent_tokens_and_policy_weights(tiny_model, algorithm_name):
    trainer = build_trainer(
        tiny_model,
        partner=lambda histories: [f"partner {len(history)}" for history in histories],
        algorithm=algorithm_name,
        mixer_updates=0,
    )
    initial_weights = {key: weight.clone() for key, weight in trainer.model.network.state_dict().items()}
    actions = trainer.algorithm.collect(0, seed=0)["action"].flatten(0, -2).cpu().numpy()
    assert not any("partner" in text for text in trainer.model.decode(actions))
    trainer.run_update(0)
    assert all(
        weight.equal(initial_weights[key]) for key, weight in trainer.model.network.state_dict().items()
    )


@pytest.mark.parametrize("batch_case", ["empty reply", "batch of one", "constant reward"])
@pytest.mark.parametrize("algorithm_name", ALGORITHMS)
def test_degenerate_batches_give_finite_losses(tiny_model, tiny_data, algorithm_name, batch_case):
    overrides = {"batch": 1, "max_turns": 1} if batch_case == "batch of one" else {"kl_weight": 0}
    trainer = build_trainer(
        tiny_model,
        (lambda turn: 1) if batch_case == "constant reward" else None,
        algorithm=algorithm_name,
        data=str(tiny_data),
        **overrides,
    )
    trainer.algorithm.policy.decoder.head.bias.data[0] += 100 * (batch_case == "empty reply")
    for update_index in range(2):
        assert all(map(math.isfinite, trainer.run_update(update_index).values()))
    assert all(parameter.isfinite().all() for parameter in trainer.algorithm.parameters())


def test_initial_kl_is_zero_at_reduced_precision():
    """The frozen model may score in int8, but the KL reference must be computed at the policy's precision."""
    for precision in ("auto", "bf16", "int8"):
        trainer = build_trainer(
            "bundled", "question", algorithm="reinforce", temperature=1, precision=precision
        )
        samples = trainer.algorithm.collect(0, seed=0)
        log_probs = trainer.algorithm.policy.get_dist(samples).log_prob(samples["action"])
        tolerance = 1e-4 if trainer.model.dtype == torch.float32 else 0.03
        assert (log_probs - samples["reference_log_prob"]).abs().mean() < tolerance
        assert abs(trainer.algorithm.statistics.sums["kl"]) / len(samples) < tolerance


def test_minibatches_cover_every_sample_in_each_epoch(tiny_model):
    minibatches = build_trainer(tiny_model, algorithm="ppo", epochs=2)._build_minibatches(
        TensorDict({}, [21]), seed=0
    )
    assert sorted(torch.cat(minibatches).tolist()) == sorted([*range(21)] * 2)


def test_entropy_is_masked_and_matches_sampled_estimate(tiny_model):
    env = TorchRLEnv(2000, model=tiny_model, openers=["Do you like tea?"], reward="question")
    policy = Policy(env.model)
    samples = policy(env.reset())
    distribution = policy.get_dist(TensorDict({"observation": samples["observation"]}, [2000]))
    negative_log_probs = -distribution.log_prob(samples["action"])
    assert distribution.entropy().mean().item() == pytest.approx(negative_log_probs.mean().item(), rel=0.1)


def test_adaptive_kl_converges_to_target(tiny_model, tmp_path):
    overrides = {
        "batch": 64,
        "minibatch": 192,
        "candidates": 4,
        "learning_rate": 0.005,
        "updates": 60,
        "validate_every": 60,
        "kl_weight": 0.2,
    }
    final_kls = []
    for kl_target in (0.2, 1.5):
        run = ndg_rl.train(
            tmp_path / str(kl_target),
            BASE_SETTINGS,
            model=tiny_model,
            reward=score_keyword,
            kl_target=kl_target,
            **overrides,
        )
        final_kls.append(np.mean([row["kl"] for row in run.updates[-25:]]))
    assert final_kls == pytest.approx([0.2, 1.5], rel=0.5)


def test_reply_collapse_is_logged(tiny_model, tmp_path, capsys):
    overrides = {
        "batch": 64,
        "candidates": 4,
        "learning_rate": 0.02,
        "updates": 5,
        "kl_weight": 0,
        "minibatch": 64,
    }
    run = ndg_rl.train(
        tmp_path, BASE_SETTINGS, model=tiny_model, reward=lambda turn: turn.text == "Yeah.", **overrides
    )
    assert run.validations[-1]["collapsed"]
    assert "Replies have collapsed: 100% are 'Yeah.'" in capsys.readouterr().err


def test_constant_reward_is_logged(tiny_model, tmp_path, capsys):
    ndg_rl.train(tmp_path, BASE_SETTINGS, model=tiny_model, reward=lambda turn: 0.3, validate_every=2)
    assert "Every reply has the same reward" in capsys.readouterr().err


def test_run_saves_agent_with_best_validation_score(tiny_model, tmp_path, monkeypatch):
    score_offset, run_update = [0], Trainer.run_update

    def run_update_with_bonus(trainer, update_index):
        score_offset[0] = (0, 5, -5)[update_index // 2]
        return run_update(trainer, update_index)

    monkeypatch.setattr(Trainer, "run_update", run_update_with_bonus)
    arguments = {
        "model": tiny_model,
        "reward": lambda turn: score_keyword(turn) + score_offset[0],
        "validate_every": 2,
    }
    ndg_rl.train(tmp_path, BASE_SETTINGS, **arguments)
    ndg_rl.train(tmp_path, BASE_SETTINGS, updates=4, resume=True, **arguments)
    best_weights = (tmp_path / "agent.safetensors").read_bytes()
    run = ndg_rl.train(tmp_path, BASE_SETTINGS, updates=6, resume=True, **arguments)
    assert [row["kept"] for row in run.validations[2:]] == [True, False]
    assert run.best["update"] == 4
    assert (tmp_path / "agent.safetensors").read_bytes() == best_weights


def test_validation_selects_by_episode_reward_not_turn_reward(tiny_model, tmp_path):
    """A terminating reply has reward 1 and any other reply 0.8, so a discount of 0 favors terminating."""
    overrides = {"batch": 64, "minibatch": 64, "candidates": 4, "learning_rate": 0.02, "kl_weight": 0}
    run = ndg_rl.train(
        tmp_path,
        BASE_SETTINGS,
        model=tiny_model,
        reward=lambda turn: 1.0 if turn.text == "Yeah." else 0.8,
        dull_replies=("Yeah.",),
        discount=0,
        temperature=0.6,
        updates=8,
        validation_dialogues=16,
        **overrides,
    )
    initial_metrics, final_metrics = run.validations
    assert final_metrics["greedy_reward"] == 1 > initial_metrics["greedy_reward"]
    assert final_metrics["score"] == pytest.approx(1, abs=0.1) and initial_metrics["score"] > 1.3
    assert run.best["update"] == 0
    agent = ndg_rl.load_agent(run)
    assert has_equal_weights(agent.decoder, agent.model.network.decoder)


def test_default_settings_learn_constant_reply(tiny_model, tmp_path):
    """The reward is small, so any additive penalty on a constant reply would outweigh it."""
    run = ndg_rl.train(
        tmp_path,
        model=tiny_model,
        reward=lambda turn: 0.2 * (turn.text == "I love tea a lot."),
        max_turns=1,
        updates=40,
        validate_every=40,
    )
    assert run.validations[0]["sampled_reward"] < 0.2 * 0.1
    assert run.best["commonest_reply"] == "I love tea a lot."
    assert run.best["commonest_share"] > 0.9


@pytest.fixture(scope="module")
def trained_run(tiny_model, tmp_path_factory):
    """A run whose agent differs from its supervised model."""
    run_directory = tmp_path_factory.mktemp("trained")
    trainer = build_trainer(tiny_model)
    run = ndg_rl.train(run_directory, BASE_SETTINGS, model=tiny_model, reward="question", updates=1)
    trainer.algorithm.policy.decoder.head.bias.data[trainer.model.tokenizer.encode("tea")] += 3
    save_decoder(trainer.algorithm.policy.decoder, run_directory)
    return run


def test_init_loads_agent_and_resume_does_not_require_it(trained_run, ndg, tmp_path):
    init_directory = shutil.copytree(trained_run, tmp_path / "start")
    arguments = {"init": init_directory, "reward": "question", "algorithm": "ppo"}
    policy = Trainer(replace(BASE_SETTINGS, init=str(init_directory)), Ranks()).algorithm.policy
    assert has_equal_weights(policy.decoder, ndg_rl.load_agent(init_directory).decoder)
    assert not has_equal_weights(policy.decoder, policy.model.network.decoder)
    run = ndg_rl.train(tmp_path / "uninterrupted", BASE_SETTINGS, updates=3, **arguments)
    assert abs(run.updates[0]["kl"]) < 0.02, "KL must be measured from the `init` agent"
    ndg_rl.train(tmp_path / "resumed", BASE_SETTINGS, updates=1, **arguments)
    shutil.rmtree(init_directory)
    ndg_rl.train(tmp_path / "resumed", resume=True, updates=2)
    assert not ndg("train", "--out", tmp_path / "resumed", "--resume", "--updates", 3)[0]
    expected, actual = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert all(tensor.equal(actual[name]) for name, tensor in expected.items() if name != "record")


def test_model_setting_rejects_run_directory(trained_run, tmp_path):
    with pytest.raises(InputError, match=r"would drop its agent.*--init"):
        ndg_rl.train(tmp_path / "run", BASE_SETTINGS, model=trained_run)
    assert not (tmp_path / "run").exists()


def test_reply_budget_stops_at_first_update_that_reaches_it(tiny_model, tmp_path):
    run = ndg_rl.train(tmp_path, BASE_SETTINGS, model=tiny_model, reward="question", updates=None, replies=70)
    reply_counts = [row["replies"] for row in run.updates]
    assert sum(reply_counts[:-1]) < 70 <= sum(reply_counts)


@pytest.mark.parametrize("use_cli", [False, True], ids=["python", "command"])
def test_resume_uses_stored_settings_and_new_budget_in_any_unit(tiny_model, ndg, tmp_path, use_cli):
    """Each update samples 8 replies."""
    run = ndg_rl.train(tmp_path, BASE_SETTINGS, model=tiny_model, reward="question", max_turns=1, seed=7)
    stored_settings = run.settings

    def resume_run(**budget_settings):
        if use_cli:
            flags = [argument for name, value in budget_settings.items() for argument in (f"--{name}", value)]
            assert not ndg("train", "--out", tmp_path, "--resume", *flags)[0]
        else:
            ndg_rl.train(tmp_path, resume=True, **budget_settings)
        assert not budget_settings or run.settings == replace(
            stored_settings, model=run.settings.model, **{"updates": None} | budget_settings
        )
        return len(run.updates)

    assert resume_run() == 2
    assert resume_run(replies=32) == 4
    assert resume_run(minutes=1e-9) == 4
    assert resume_run(updates=5) == 5
    assert resume_run(replies=48) == 6


def test_checkpoint_without_critic_clock_resumes(tiny_model, tmp_path):
    """A checkpoint of release 0.1.0 has no `critic.clock.weight`, which is the optimizer's last parameter."""
    ndg_rl.train(tmp_path, BASE_SETTINGS, model=tiny_model, reward="question", algorithm="ppo")
    checkpoint_path = tmp_path / "checkpoint.safetensors"
    old_tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint_path).items()}
    last_index = max(int(name.split(".")[1]) for name in old_tensors if name.startswith("optimizer."))
    assert (
        old_tensors[f"optimizer.{last_index}.exp_avg"].shape == old_tensors.pop("critic.clock.weight").shape
    )
    save_file(
        {
            name: tensor
            for name, tensor in old_tensors.items()
            if not name.startswith(f"optimizer.{last_index}.")
        },
        checkpoint_path,
    )
    run = ndg_rl.train(tmp_path, resume=True, updates=3)
    assert [row["update"] for row in run.updates] == [1, 2, 3]
    new_tensors = load_file(checkpoint_path)
    step_count = new_tensors[f"optimizer.{last_index}.step"]
    assert step_count > 0 and new_tensors["optimizer.0.step"] == old_tensors["optimizer.0.step"] + step_count


def test_first_release_run_recovers_reply_count_and_omits_incomparable_score(tiny_model, ndg, tmp_path):
    """Release 0.1.0 checkpointed no reply count and logged a per-turn score. Each update samples 8 replies."""
    ndg_rl.train(tmp_path, BASE_SETTINGS, model=tiny_model, reward="question", max_turns=1)
    log_path, checkpoint_path = tmp_path / "log.jsonl", tmp_path / "checkpoint.safetensors"
    log_path.write_text(log_path.read_text().replace('"kept": true', '"kept":false', 1))
    old_tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint_path).items()}
    checkpoint_metadata = json.loads(old_tensors["record"].numpy().tobytes())
    del checkpoint_metadata["progress"]["replies"], checkpoint_metadata["progress"]["best_score"]
    save_file(
        old_tensors
        | {"record": torch.tensor(list(json.dumps(checkpoint_metadata).encode()), dtype=torch.uint8)},
        checkpoint_path,
    )
    exit_code, stdout, _ = ndg("train", "--out", tmp_path, "--resume", "--replies", 24)
    assert (exit_code, len(Run(tmp_path).updates)) == (0, 3)
    assert "reward a turn" in stdout and "reward a dialogue" not in stdout


def test_opener_filter_selects_lowest_dull_reply_probability(tiny_model):
    openers = ["Do you like tea?", "I love tea a lot.", "What about cats?", "Tell me about rain."]
    simulator = Simulator(tiny_model, openers=openers, dull_replies=["Yeah."])
    assert select_easiest_openers(simulator, 0.25, seed=0) == [("I love tea a lot.",)]
