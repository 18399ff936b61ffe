import pytest

import ndg_rl
from tests.cli.test_reply import patch_stdin


@pytest.fixture
def chat_runner(ndg, tiny_model, monkeypatch):
    def run_chat(lines, *flags):
        patch_stdin(monkeypatch, "\n".join(lines).encode())
        status, stdout, stderr = ndg("chat", "--model", tiny_model, *flags)
        assert status == 0
        return stdout.splitlines(), stderr

    return run_chat


def test_chat_commands_set_decoder_and_speaker(chat_runner, tiny_model):
    output_lines, _ = chat_runner(
        ["/decode mmi-bidi", "/speaker cy", "", "What about tea?", "/quit", "Unheard."]
    )
    (expected_reply,) = ndg_rl.load_agent(tiny_model, decode="mmi-bidi").reply([["What about tea?"]], "cy")
    assert output_lines == [f"cy> {expected_reply}"]


def test_chat_rewards_command_toggles_reward_output(chat_runner):
    output_lines, _ = chat_runner(["Hi", "/rewards li2016", "Hi", "/rewards", "Hi"])
    assert [line.split()[0] for line in output_lines] == ["agent>", "agent>", "reward", "agent>"]
    assert "ease_of_answering" in output_lines[2]


def test_chat_passes_history_to_plugin_and_recovers_from_errors(chat_runner, tmp_path):
    (tmp_path / "bot.py").write_text(
        "def echo(histories):\n    return ['\\x1b'.join(history) for history in histories if 'no' not in history]\n"
    )
    output_lines, stderr = chat_runner(
        ["a", "no", "b", "/undo", "c", "/reset", "/decode beam", "d"], "--agent", f"{tmp_path}/bot.py:echo"
    )
    assert output_lines == ["agent> a", r"agent> a\x1ba\x1bb", r"agent> a\x1ba\x1bc", "agent> d"]
    assert "one string for each" in stderr
    assert "does not accept decoding options" in stderr


def test_chat_continues_after_invalid_command(chat_runner):
    output_lines, stderr = chat_runner(
        ["/decod", "/decode bean", "/speaker Bobb", "/rewards defalt", "/help", "Hi"]
    )
    assert len(output_lines) == 1
    assert all(
        text in stderr for text in ("mean '/decode'", "mean 'beam'", "mean 'bob'", "mean 'default'", "/undo")
    )
