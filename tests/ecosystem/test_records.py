import gymnasium as gym
import numpy as np
import pytest

import ndg_rl


def test_minari_dataset_round_trips_and_replays(example_runner, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    example_runner("record_minari", 1)
    name = example_runner("record_minari", 3)["name"]
    dataset = minari.load_dataset(name)
    assert (name, len(dataset)) == ("dialog/supervised-v1", 3)
    env = dataset.recover_environment()
    assert env.spec.id == gym.spec("DialogSim-v0").id
    for episode, metadata in zip(dataset, dataset.storage.get_episode_metadata(range(3)), strict=True):
        initial_observation, info = env.reset(seed=metadata["seed"])
        observations, *step_results, infos = zip(*map(env.step, episode.actions), strict=True)
        infos = [info, *infos]
        np.testing.assert_array_equal(episode.observations, [initial_observation, *observations])
        np.testing.assert_array_equal(
            [episode.rewards, episode.terminations, episode.truncations], step_results
        )
        assert episode.infos.keys() == info.keys()
        for key in ("said", "heard", "ending"):
            assert [text.decode() for text in episode.infos[key]] == [step_info[key] for step_info in infos]
        for key in info["rewards"]:
            assert episode.infos["rewards"][key].tolist() == [
                step_info["rewards"][key] for step_info in infos
            ]


def test_tensorboard_events_match_log_after_resume(tiny_model, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {"model": tiny_model, "batch": 16, "max_turns": 2, "validation_dialogues": 2}
    ndg_rl.train(tmp_path, updates=2, **settings)
    run = ndg_rl.train(tmp_path, updates=3, resume=True, **settings)
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged_scalars = {name: [(row["update"], row[name]) for row in run.updates] for name in run.updates[0]}
    for name, value in run.validations[0].items():
        if isinstance(value, int | float) and name != "update":
            logged_scalars[f"validation/{name}"] = [(row["update"], row[name]) for row in run.validations]
    assert (
        set(events.Tags()["scalars"])
        == logged_scalars.keys() - {"update", "seconds"}
        >= {"kl", "rewards/coherence"}
    )
    for name in events.Tags()["scalars"]:
        event_scalars = [(event.step, event.value) for event in events.Scalars(name)]
        np.testing.assert_allclose(event_scalars, logged_scalars[name], rtol=1e-6, err_msg=name)
