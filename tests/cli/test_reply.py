import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.cli import reply as reply_module
from ndg_rl.decoding.settings import METHODS
from ndg_rl.envs.chat_model import ChatModel
from ndg_rl.errors import InputError


def patch_stdin(patch, content):
    patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.fixture
def reply_runner(ndg, tiny_model, monkeypatch):
    def run_reply(content, *flags):
        patch_stdin(monkeypatch, content)
        return ndg("reply", "--agent", tiny_model, "--precision", "fp32", *flags)

    return run_reply


@pytest.mark.parametrize("method", [method for method in METHODS if method != "rollouts"])
def test_reply_prints_one_line_per_input_line(reply_runner, tiny_model, method):
    beam_width = None if method == "greedy" else 4
    agent = ndg_rl.load_agent(tiny_model, precision="fp32", decode=method, beam_width=beam_width)
    first_reply, second_reply = agent.reply([["Do you like tea?"], ["é\x1b"]], "bob")
    flags = ["--decode", method, "--beam-width", beam_width] * (method != "greedy")
    result = reply_runner(b"\xef\xbb\xbfDo you like tea?\r\n \n\xc3\xa9\x1b\n", "--speaker", "bob", *flags)
    assert result == (0, f"{first_reply}\n\n{second_reply}\n", "")


@given(st.lists(st.text("aé猫\u2028", max_size=4).map("x{}x".format)), st.booleans(), st.integers(1, 9))
def test_stdin_lines_are_independent_of_chunk_size(lines, has_final_newline, chunk_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reply_module, "_READ_CHUNK_SIZE", chunk_size)
        patch_stdin(patch, ("\n".join(lines) + "\n" * (has_final_newline and bool(lines))).encode())
        assert [line for batch in reply_module.read_stdin_batches() for line in batch] == lines


@pytest.mark.parametrize("chunk_size", [3, 2**16])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_stdin_encoding_is_detected(monkeypatch, encoding, chunk_size):
    monkeypatch.setattr(reply_module, "_READ_CHUNK_SIZE", chunk_size)
    patch_stdin(monkeypatch, "A café, please.\r\nThanks\r\n".encode(encoding))
    assert [line for batch in reply_module.read_stdin_batches() for line in batch] == [
        "A café, please.",
        "Thanks",
    ]


def test_stdin_rejects_unsupported_encoding(monkeypatch):
    patch_stdin(monkeypatch, "Добрый вечер\n".encode("cp1251"))
    with pytest.raises(InputError, match="Convert it to UTF-8"):
        list(reply_module.read_stdin_batches())


def test_nbest_output_includes_score_terms(reply_runner):
    flags = ("--decode", "mmi-bidi", "--nbest", 3, "--mmi-lambda", 0.25, "--length-bonus", 1)
    result, blank_line_result = map(
        json.loads, reply_runner(b"What about tea?\n\n", *flags, "--json")[1].splitlines()
    )
    assert (len(result["nbest"]), result["reply"], blank_line_result["nbest"]) == (
        3,
        result["nbest"][0]["text"],
        [],
    )
    for candidate in result["nbest"]:
        score_terms = candidate["terms"]
        assert candidate["score"] == pytest.approx(
            0.75 * score_terms["forward"] + 0.25 * score_terms["backward"] + score_terms["length"]
        )
    table_text = reply_runner(b"[b]What about tea?", *flags)[1]
    assert all(text in table_text for text in ("[b]What", "forward", "backward", "length"))


def test_reply_reranks_candidates_by_reward(reply_runner, tmp_path):
    (tmp_path / "lines.txt").write_text("Yeah.\n\nzq [zq]\x1b\n")
    (tmp_path / "rewards.py").write_text(
        "def long(turn):\n    return len(turn.text) * (len(turn.history) - 1)\n"
    )
    flags = ("--candidates", tmp_path / "lines.txt", "--separator", "|")
    assert reply_runner(b"What about tea?", *flags)[1] == "Yeah.\n"
    assert (
        reply_runner(b"a | b | What about tea?\n\n", *flags, "--reward", f"{tmp_path}/rewards.py:long")[1]
        == "zq [zq]\\x1b\n\n"
    )
    assert reply_runner(b"\n", "--decode", "sample", "--reward", "default") == (0, "\n", "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--speaker", "Bobb"], "Did you mean 'bob'"),
        (["--nbest", "0"], "nbest must be"),
        (["--candidates", "nowhere.txt"], "no file"),
        (["--reward", "default"], "replies to choose from"),
        (["--decode", "beam", "--reward", "defalt"], "Did you mean 'default'"),
        (["--beam-width", "0"], "beam_width must be"),
    ],
)
def test_reply_rejects_invalid_flags_before_reading_stdin(reply_runner, flags, message):
    status, stdout, stderr = reply_runner(b"", *flags)
    assert status != 0
    assert message in stdout + stderr


@pytest.mark.parametrize(
    ("flags", "settings"), [((), {}), (("--temperature", 2, "--seed", 3), {"temperature": 2, "seed": 3})]
)
def test_reply_with_hugging_face_model_matches_chat_model(ndg, tiny_llama, monkeypatch, flags, settings):
    patch_stdin(monkeypatch, b"Hi!\n")
    status, stdout, stderr = ndg("reply", "--agent", f"hf:{tiny_llama}", "--json", *flags)
    assert status == 0, stderr
    assert [json.loads(stdout)["reply"]] == ChatModel(tiny_llama, **settings)([["Hi!"]]) != [""]


def test_lstm_commands_reject_language_model(ndg, tiny_llama):
    for arguments in (["speakers"], ["attention", "Hi!"]):
        status, _, stderr = ndg(*arguments, "--agent", f"hf:{tiny_llama}")
        assert status == 1 and "is a language model" in stderr
