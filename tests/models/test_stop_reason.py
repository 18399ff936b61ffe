"""Pretraining reports which limit stopped it."""

import pytest

import ndg_rl
from tests.conftest import TINY_CONFIG, generate_dialogues


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stop_reason") / "data"
    ndg_rl.prepare(generate_dialogues(40), directory)
    return directory


@pytest.mark.parametrize(
    ("stop_settings", "step", "flag"),
    [
        # The first validation sets the best perplexity, and the next two fail to improve it.
        ({"steps": 50, "patience": 2, "validate_every": 1, "learning_rate": 1e-9}, 3, "--patience 2"),
        ({"steps": 50, "decay_steps": 2}, 2, "--decay-steps 2"),
        ({"steps": 2}, 2, "--steps 2"),
        ({"minutes": 1e-9}, 1, "--minutes 1e-09"),
    ],
)
def test_last_log_message_reports_stop_reason(data_directory, tmp_path, capsys, stop_settings, step, flag):
    ndg_rl.pretrain(data_directory, tmp_path, TINY_CONFIG, speaker_turns=1, precision="fp32", **stop_settings)
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith(f"Stopped at step {step}: ") and message.endswith(f"({flag}).")
