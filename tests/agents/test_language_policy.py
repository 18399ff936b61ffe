"""Tests of a pretrained language model as the policy, including bugs that users of other toolkits report."""

import copy
import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import ndg_rl
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.corpus import read_split
from ndg_rl.envs.chat_model import ChatModel
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels.token_tree import TokenTree
from ndg_rl.models import language_model
from ndg_rl.models.language_model import Generator, LanguageModel
from ndg_rl.models.model import StoredNetwork
from ndg_rl.models.streams import draw_uniforms, seeded
from ndg_rl.tasks.twenty_questions import parse_topic
from tests.models.test_oracle import needs_int16

transformers = pytest.importorskip("transformers")

CPU = torch.device("cpu")


def score_vowels(turn):
    return sum(letter in "aeiou" for letter in turn.text) / 4


@pytest.fixture(scope="module")
def base_options(tiny_llama, tiny_model):
    sizes = {"batch": 8, "max_turns": 3, "reply_tokens": 6, "validation_dialogues": 2, "lora_rank": 4}
    return {
        "policy": f"hf:{tiny_llama}",
        "model": tiny_model,
        "system": "Talk.",
        "precision": "fp32",
        **sizes,
    }


def build_trainer(base_options, **overrides):
    train_settings, plugins = resolve_settings(None, **{"reward": score_vowels} | base_options | overrides)
    return Trainer(train_settings, Ranks(), **plugins)


def perturb_weights(policy):
    generator = torch.Generator().manual_seed(0)
    for weight in policy.get_trainable_weights().values():
        weight.add_(0.05 * torch.randn(weight.shape, generator=generator))


def compute_unbatched_log_probs(network, prompt, reply, temperature=1.0):
    """Return the token log-probabilities of `reply` after `prompt`, without padding or a token tree."""
    logits = network(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def iterate_prompt_reply_pairs(samples):
    for sample in samples:
        prompt, reply = sample["prompt"][: sample["prompt_length"]], sample["action"][sample["token_mask"]]
        yield prompt.tolist(), reply.tolist()


def record_uncached_node_counts(monkeypatch):
    """Return a list to which each call of `TokenTree.compute_logits` appends its number of uncached nodes."""
    node_counts, compute_logits = [], TokenTree.compute_logits

    def record_node_count(tree, *arguments):
        node_counts.append(len(tree) - tree.cached_node_count)
        return compute_logits(tree, *arguments)

    monkeypatch.setattr(TokenTree, "compute_logits", record_node_count)
    return node_counts


@pytest.fixture(scope="module")
def llama(tiny_llama):
    model = LanguageModel(tiny_llama, CPU, "fp32")
    assert model.use_token_trees
    return model


@pytest.fixture(scope="module")
def reference_network(tiny_llama):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)


TOKEN_LISTS = st.lists(st.integers(1, 3), min_size=1, max_size=5)


@settings(max_examples=15)
@given(st.lists(st.tuples(TOKEN_LISTS, TOKEN_LISTS), min_size=1, max_size=6))
def test_log_probs_are_invariant_to_prefix_sharing_and_padding(llama, reference_network, pairs):
    log_probs = llama.compute_log_probs(*zip(*pairs, strict=True), 7, 0.7)
    for row, (prompt, reply) in zip(log_probs, pairs, strict=True):
        expected = compute_unbatched_log_probs(reference_network, prompt, reply, 0.7)
        torch.testing.assert_close(row[: len(reply)], expected, atol=1e-4, rtol=0)
        assert not row[len(reply) :].any()


def test_padded_fallback_matches_token_tree(llama):
    prompts = [[5, 6, 7], [5, 6], [9], [5, 6, 7], [4, 4], [1, 2, 3, 4]]
    padded_model = copy.copy(llama)
    padded_model.use_token_trees = False
    sampling_arguments = draw_uniforms(seeded(0, np.arange(6)), 5), 0.9, np.arange(6) == 2
    tree_output, padded_output = (
        Generator(model)(prompts, *sampling_arguments) for model in (llama, padded_model)
    )
    assert tree_output.tokens == padded_output.tokens and tree_output.tokens[0] != tree_output.tokens[3]
    padded_log_probs = padded_model.compute_log_probs(prompts, tree_output.tokens, 5, 0.9)
    torch.testing.assert_close(padded_log_probs, tree_output.log_probs, atol=1e-4, rtol=0)


@needs_int16
def test_int16_language_model_runs_in_fp32(tiny_llama):
    int16_model, fp32_model = (LanguageModel(tiny_llama, CPU, precision) for precision in ("int16", "fp32"))
    arguments = [[5, 6]], [[7, 8, 9]], 3
    assert int16_model.use_token_trees
    assert int16_model.compute_log_probs(*arguments).equal(fp32_model.compute_log_probs(*arguments))


def test_generator_caches_every_part_of_split_batch(llama, monkeypatch):
    node_counts = record_uncached_node_counts(monkeypatch)
    prompts = [[9, 9, *range(first_token, first_token + 8)] for first_token in (10, 20, 30, 40, 50)]
    generator = Generator(llama, 2)
    sampling_arguments = draw_uniforms(seeded(0, np.arange(5)), 1), 1.0, np.zeros(5, bool)
    generator(prompts, *sampling_arguments)
    assert node_counts == [2 + 16, 16, 8]
    node_counts.clear()
    extended_prompts = [[*prompt, 3] for prompt in [[9, 9, 4], *prompts[:4]]]
    output = generator(extended_prompts, *sampling_arguments)
    assert node_counts == [2 + 1, 2, 1]
    torch.testing.assert_close(
        output.log_probs, llama.compute_log_probs(extended_prompts, output.tokens, 1), atol=1e-4, rtol=0
    )


def test_model_that_ignores_position_ids_disables_token_trees(tiny_llama, tmp_path):
    transformers.AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(tmp_path)
    config = transformers.BloomConfig(
        vocab_size=257, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    model = LanguageModel(str(tmp_path), CPU, "fp32")
    assert not model.use_token_trees
    torch.testing.assert_close(
        model.compute_log_probs([[3, 4]], [[5, 6]], 2)[0],
        compute_unbatched_log_probs(model.network, [3, 4], [5, 6]),
    )


def test_prompt_is_computed_once_per_group_and_cached_for_next_turn(llama, monkeypatch):
    node_counts = record_uncached_node_counts(monkeypatch)
    generator, prompt = Generator(llama), [*range(1, 21)]
    sampling_arguments = draw_uniforms(seeded(0, np.arange(4)), 1), 1.0, np.zeros(4, bool)
    replies = generator([prompt] * 4, *sampling_arguments).tokens
    cached_output = generator([[*prompt, 30, 31]] * 4, *sampling_arguments)
    llama.compute_log_probs([prompt] * 4, replies, 1)
    assert node_counts == [20, 2, 20]
    uncached_output = Generator(llama)([[*prompt, 30, 31]] * 4, *sampling_arguments)
    torch.testing.assert_close(cached_output.log_probs, uncached_output.log_probs)


@pytest.mark.parametrize("temperature", [0.6, 1.3])
def test_scoring_uses_sampled_tokens_and_sampling_temperature(base_options, temperature):
    trainer = build_trainer(base_options, temperature=temperature, batch=32)
    policy, agent = trainer.policy, trainer.policy.language_agent
    perturb_weights(policy)
    samples = trainer.algorithm.collect(0, seed=0)
    torch.testing.assert_close(policy.log_probs(samples), samples["action_log_prob"], atol=1e-4, rtol=0)
    replies = [reply for _, reply in iterate_prompt_reply_pairs(samples)]
    retokenized_replies = agent.language_model.encode(agent.decode_replies(replies))
    assert any(
        reply[: len(tokens)] != tokens for reply, tokens in zip(replies, retokenized_replies, strict=True)
    ), "at least one of `replies` must change when it is decoded and retokenized"
    base_network = transformers.AutoModelForCausalLM.from_pretrained(agent.language_model.name)
    expected = [
        compute_unbatched_log_probs(base_network, *pair, temperature).sum().item()
        for pair in iterate_prompt_reply_pairs(samples[:4])
    ]
    assert samples["reference_log_prob"][:4].tolist() == pytest.approx(expected, abs=1e-3)
    assert expected != pytest.approx(samples["action_log_prob"][:4].sum(1).tolist(), abs=1e-2)


@pytest.mark.parametrize("max_scoring_nodes", [10**6, 0], ids=["stored", "recomputed"])
def test_gradient_covers_only_agent_tokens_including_end_token(base_options, monkeypatch, max_scoring_nodes):
    monkeypatch.setattr(language_model, "MAX_SCORING_NODES", max_scoring_nodes)
    trainer = build_trainer(
        base_options, batch=32, partner=lambda histories: [f"partner {len(history)}" for history in histories]
    )
    policy, agent = trainer.policy, trainer.policy.language_agent
    perturb_weights(policy)
    samples = trainer.algorithm.collect(0, seed=0)
    assert any(
        "partner 2" in agent.tokenizer.decode(prompt) for prompt, _ in iterate_prompt_reply_pairs(samples)
    )
    samples = samples[-4:]
    samples["action"][0, 2], samples["token_mask"][0] = 0, torch.arange(6) < 3
    parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    assert len(parameters) == len(policy.get_trainable_weights())
    actual = torch.autograd.grad(policy.log_probs(samples).sum(), parameters)
    total_log_prob = sum(
        compute_unbatched_log_probs(agent.network, *pair, policy.temperature).sum()
        for pair in iterate_prompt_reply_pairs(samples)
    )
    expected = torch.autograd.grad(total_log_prob, parameters)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_micro_batch_gradient_equals_full_batch_gradient(base_options):
    gradients = []
    for micro_batch_size in (None, 3):
        trainer = build_trainer(base_options, batch=16, temperature=0.8)
        perturb_weights(trainer.policy)
        trainer.policy.micro_batch_size = micro_batch_size
        trainer.run_optimizer_step(trainer.algorithm, trainer.algorithm.collect(0, seed=0))
        gradients.append([parameter.grad for parameter in trainer.optimizer.param_groups[0]["params"]])
    assert any(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_generator_stops_at_and_includes_end_token(llama):
    sampling_arguments = np.zeros((1, 5), np.float32), 1.0, np.ones(1, bool)
    output = Generator(llama)([[5, 6]], *sampling_arguments, forced_prefixes=[[7, 0, 8]])
    assert output.tokens == [[7, 0]]
    assert (output.log_probs[0] < 0).tolist() == [True, True, False, False, False]


def test_generation_ignores_current_date_and_checkpoint_repetition_penalty(tiny_llama, reference_network):
    chat_model = ChatModel(tiny_llama, max_tokens=24)
    assert chat_model.format_prompt(["Hi"]).startswith("01 Jan 25<s>")
    (prompt,) = chat_model.encode_prompts([["Hi"]])
    (reply,) = chat_model.generator([prompt], np.zeros((1, 24), np.float32), 1, np.ones(1, bool)).tokens
    outputs = (
        reference_network.generate(torch.tensor([prompt]), max_new_tokens=len(reply), **options)
        for options in ({"repetition_penalty": 1.0}, {})
    )
    unpenalized_reply, penalized_reply = (output[0, len(prompt) :].tolist() for output in outputs)
    assert reply == unpenalized_reply != penalized_reply


class LetterTask(ndg_rl.Task):
    max_turns = 2

    def brief(self, scenario, side):
        return ("Say a.", "Say e.")[side]

    def outcome(self, scenario, history, side):
        return history[1 + side].count("ae"[side]) if len(history) > 1 + side else 0


def test_brief_is_system_message_of_its_side_only(base_options):
    trainer = build_trainer(base_options, task=LetterTask, reward=None, max_turns=None)
    samples = trainer.algorithm.collect(0, seed=0)
    for side, (prompt, _) in zip(samples["step"].tolist(), iterate_prompt_reply_pairs(samples), strict=True):
        text = trainer.policy.language_agent.tokenizer.decode(prompt)
        assert ("<s>Say a." in text, "Say e." in text) == (side == 0, side == 1)


@pytest.mark.parametrize("algorithm_name", [*ALGORITHMS, "agents/dpo.py:dpo"])
def test_algorithm_updates_only_adapter_weights(base_options, algorithm_name):
    trainer = build_trainer(base_options, algorithm=algorithm_name, mixer_updates=1)
    network = trainer.policy.network
    initial_weights = {key: weight.clone() for key, weight in network.state_dict().items()}
    assert abs(trainer.run_update(0)["kl"]) < 1e-3 and trainer.run_update(1)["kl"] != 0
    changed_keys = {
        key for key, weight in network.state_dict().items() if not weight.equal(initial_weights[key])
    }
    assert changed_keys and all("lora_" in key for key in changed_keys)


@pytest.fixture(scope="module")
def trained_run(base_options, tmp_path_factory):
    overrides = {"batch": 32, "max_turns": 1, "learning_rate": 0.02, "updates": 24, "validation_dialogues": 8}
    return ndg_rl.train(tmp_path_factory.mktemp("lora"), reward=score_vowels, **base_options | overrides)


def test_training_increases_reward_and_saves_peft_adapter(trained_run, tiny_llama):
    import peft

    assert trained_run.updates[-1]["reward"] > 3 * trained_run.updates[0]["reward"]
    assert trained_run.best["update"]
    agent = ndg_rl.load_agent(trained_run, device="cpu", precision="fp32")
    peft_model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), trained_run.directory
    )
    actual = agent.language_model.compute_log_probs([[5, 6]], [[7, 8]], 2)[0]
    expected = compute_unbatched_log_probs(peft_model, [5, 6], [7, 8])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    config = json.loads((trained_run.directory / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"].endswith("llama0") and "revision" in config
    assert not any(tiny_llama in path.read_text() for path in trained_run.directory.glob("*.json*"))


def test_commands_accept_language_model_run(trained_run, ndg, tmp_path, monkeypatch):
    import io

    (reply,) = ndg_rl.load_agent(trained_run)([["Hi!"]])
    for command in ("chat", "reply"):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi!\n")))
        exit_code, stdout, stderr = ndg(command, "--agent", trained_run.directory)
        assert exit_code == 0 and ndg_rl.terminal.printable(reply) in stdout, stderr
    flags = ("--count", 2, "--turns", 2, "--out", tmp_path / "dialogues")
    assert ndg("simulate", "--partner", trained_run.directory, *flags)[0] == 0
    comparison = ndg_rl.evaluate(
        [trained_run], reward=score_vowels, count=4, max_turns=1, mmi=False, judges=False
    )
    assert comparison.metrics[str(trained_run.directory)]["reward"].value > 0
    ndg_rl.load_agent(trained_run).save(tmp_path / "copy")
    assert ndg_rl.load_agent(tmp_path / "copy")([["Hi!"]]) == [reply]


def test_warm_up_reduces_loss_and_resumes_bit_exactly(base_options, tiny_data, tmp_path):
    arguments = base_options | {
        "reward": score_vowels,
        "data": tiny_data,
        "warm_up": 6,
        "warm_up_batch": 8,
        "warm_up_learning_rate": 0.02,
    }
    uninterrupted_run = ndg_rl.train(tmp_path / "uninterrupted", updates=8, **arguments)
    assert uninterrupted_run.updates[5]["loss"] < 0.8 * uninterrupted_run.updates[0]["loss"]
    assert ["reward" in row for row in uninterrupted_run.updates] == [False] * 6 + [True] * 2
    ndg_rl.train(tmp_path / "resumed", updates=7, **arguments)
    ndg_rl.train(tmp_path / "resumed", resume=True, updates=8, reward=score_vowels)
    expected, actual = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert all(tensor.equal(actual[name]) for name, tensor in expected.items() if name != "record")


def test_warm_up_uses_each_reply_once_per_epoch(base_options, tmp_path, monkeypatch):
    dialogues = ([f"Who has {index}?", f"a {index}", "And?", f"b {index}"] for index in range(30))
    ndg_rl.prepare(dialogues, tmp_path / "data")
    trainer, target_replies = (
        build_trainer(base_options, data=str(tmp_path / "data"), warm_up=1, warm_up_batch=2),
        [],
    )
    monkeypatch.setattr(
        trainer.policy, "encode_examples", lambda _, __, replies: target_replies.extend(replies) or {}
    )
    expected = [turn.text for dialogue in read_split(tmp_path / "data", "train") for turn in dialogue[1::2]]
    for update_index in range(len(expected) // 2 + 1):
        trainer.fine_tuning.collect(update_index, seed=update_index)
    assert sorted(target_replies[:-2]) == sorted(expected) and target_replies[-2:] == target_replies[:2]


def test_warm_up_without_data_imitates_new_dialogues_of_the_demonstrator(base_options):
    options = {"task": "twenty_questions", "reward": None, "max_turns": None, "reply_tokens": 40}
    trainer = build_trainer(base_options, warm_up=2, warm_up_batch=20, **options)
    samples, same_samples, next_samples = (trainer.fine_tuning.collect(0, seed) for seed in (0, 0, 1))
    assert samples["action"].equal(same_samples["action"]) and not samples["action"].equal(
        next_samples["action"]
    )
    agent = trainer.policy.language_agent
    prompts, replies = zip(*iterate_prompt_reply_pairs(samples), strict=True)
    assert len(replies) == 20 and all(map(parse_topic, agent.decode_replies(replies)))
    assert all("Find out what" in agent.tokenizer.decode(prompt) for prompt in prompts)


def test_warm_up_trains_all_layers_and_rl_only_the_top_ones(base_options, tiny_data):
    trainer = build_trainer(base_options, data=str(tiny_data), warm_up=1, trained_layers=1)
    changed_layers = []
    for update_index in range(2):
        old_weights = trainer.policy.copy_weights()
        metrics = trainer.run_update(update_index)
        new_weights = trainer.policy.copy_weights()
        changed_names = [name for name, weight in old_weights.items() if not weight.equal(new_weights[name])]
        changed_layers.append({name.partition("layers.")[2][0] for name in changed_names})
    assert changed_layers == [{"0", "1"}, {"1"}] and abs(metrics["kl"]) < 1e-3


def test_task_run_neither_loads_nor_copies_an_lstm(base_options, tmp_path, monkeypatch):
    options = base_options | {"model": None, "task": "twenty_questions", "batch": 4, "updates": 1}
    with monkeypatch.context() as patch:
        patch.setattr(StoredNetwork, "load", lambda _: pytest.fail("an LSTM was loaded"))
        ndg_rl.train(tmp_path / "run", **options)
        run = ndg_rl.train(tmp_path / "run", resume=True, updates=2)
        ndg_rl.load_agent(run).save(tmp_path / "copy")
        assert ndg_rl.load_agent(model=tmp_path / "copy").model is None
    assert len(run.updates) == 2 and not [*tmp_path.glob("*/model")]
    assert len(ndg_rl.envs.simulate(model=run, count=2, max_turns=1)) == 2


def test_task_run_that_stores_an_lstm_resumes_with_it(base_options, tmp_path):
    options = base_options | {"task": "twenty_questions", "batch": 4, "updates": 1}
    run = ndg_rl.train(tmp_path, **options)
    ndg_rl.train(tmp_path, replace(run.settings, model=None), resume=True, updates=2)
    assert ndg_rl.load_agent(run).model.fingerprint == run.fingerprints["model"] and len(run.updates) == 2


def test_init_loads_trained_adapter(trained_run):
    train_settings, plugins = resolve_settings(
        None, init=trained_run, reward=score_vowels, batch=8, max_turns=1, reply_tokens=6
    )
    trainer = Trainer(replace(train_settings, precision="fp32"), Ranks(), **plugins)
    samples = trainer.algorithm.collect(0, seed=0)
    log_probs = samples["action_log_prob"].sum(-1)
    assert (log_probs - trainer.policy.compute_base_log_probs(samples)).mean() > 1
    torch.testing.assert_close(samples["reference_log_prob"], log_probs, atol=1e-3, rtol=0)


def test_default_reward_does_not_use_lstm(base_options):
    assert resolve_settings(None, **base_options)[0].reward == "default"
    long_reply = "I went to the planetarium with my niece, and she asked about neutron stars."
    assert ndg_rl.score([["Hi"]], [long_reply], "lm_ease_of_answering * information_flow")[0] > 0.7


@pytest.mark.parametrize("failure", ["missing extra", "unknown model", "too large", "out of memory"])
def test_train_reports_model_failure_in_one_line(
    base_options, tiny_llama, ndg, tmp_path, monkeypatch, failure
):
    model_path, expected_message = tiny_llama, "'peft' extra"
    if failure == "missing extra":
        monkeypatch.setitem(sys.modules, "peft", None)
    elif failure == "unknown model":
        model_path, expected_message = tmp_path / "missing", "could not be downloaded or read"
    elif failure == "too large":
        model_path, expected_message = shutil.copytree(tiny_llama, tmp_path / "oversized"), "GiB of memory"
        config = json.loads((model_path / "config.json").read_text()) | {"intermediate_size": 2**34}
        (model_path / "config.json").write_text(json.dumps(config))
    else:
        expected_message = "ran out of memory"
        monkeypatch.setattr(
            Generator, "_create_step_function", lambda *_: torch.empty(2**60, dtype=torch.uint8)
        )
    exit_code, _, stderr = ndg(
        "train", "--policy", f"hf:{model_path}", "--model", base_options["model"], "--out", tmp_path / "run"
    )
    assert exit_code == 1 and expected_message in stderr and stderr.count("\n") == 1
