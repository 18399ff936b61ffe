import json

import pytest

from ndg_rl.corpus import SPLITS, Episode, PrepareSettings, Turn, prepare, read_episodes, read_split
from ndg_rl.envs.transcripts import Transcript
from ndg_rl.errors import InputError

TURNS = (Turn("a", "mine"), Turn("b", "fine"))


def read_all_episodes(directory):
    return [episode for split in SPLITS for episode in read_episodes(directory, split)]


def test_prepare_stores_scenarios_and_includes_them_in_deduplication(write_file, tmp_path):
    records = [
        {"turns": TURNS, "scenario": {"pie": index}, "last_moves": ["1", ""], "x": 1} for index in range(60)
    ]
    path = write_file("played.jsonl", "".join(json.dumps(record) + "\n" for record in [*records, records[0]]))
    summary = prepare(path, tmp_path / "data", PrepareSettings(valid=0.2, test=0.2))
    assert summary.dropped_dialogues == {"duplicate": 1} and not summary.notes
    stored_episodes = sorted(
        read_all_episodes(tmp_path / "data"), key=lambda episode: episode.scenario["pie"]
    )
    assert stored_episodes == [Episode(TURNS, {"pie": index}, 1, ("1", "")) for index in range(60)]
    assert list(read_episodes(path, "test"))[:60] == stored_episodes
    assert next(read_split(tmp_path / "data", "test")) == TURNS


def test_prepare_drops_episodes_that_lose_a_turn_and_never_chunks_episodes(tmp_path):
    valid_episode = Episode(TURNS * 6, 0, 0)
    invalid_turns = [("a", " "), ("b", "again"), {"role": "system", "content": "Go."}]
    invalid_episodes = [
        {"turns": [*TURNS, invalid_turn, *TURNS], "scenario": 1} for invalid_turn in invalid_turns
    ]
    summary = prepare([valid_episode, *invalid_episodes], tmp_path, PrepareSettings(join_turns=True))
    assert read_all_episodes(tmp_path) == [valid_episode] and summary.dropped_dialogues.total() == 3


def test_scrub_applies_to_scenario_keys_and_values(tmp_path):
    scenario = {"jo@example.org": ['Say "hi": www.example.org', 5], "al@example.org": None}
    prepare([Episode(TURNS, scenario)], tmp_path, PrepareSettings(scrub=True))
    assert read_all_episodes(tmp_path)[0].scenario == {"contact 1": ['Say "hi":', 5], "contact 2": None}


def test_scrub_replaces_phone_numbers_stored_as_json_numbers(tmp_path):
    amounts = {"price": 1_500_000, "debt": 25_000_000_000, "time": 1_700_000_001_234, "rate": 0.4155550123}
    phone_numbers = {"Tel": 79460321, "list": [442079460321, 4155550123.0], "text": "442079460321"}
    summary = prepare([Episode(TURNS, phone_numbers | amounts)], tmp_path, PrepareSettings(scrub=True))
    expected = {"Tel": "contact 1", "list": ["contact 2", "contact 3"], "text": "contact 2"}
    assert read_all_episodes(tmp_path)[0].scenario == expected | amounts
    assert summary.scrubbed == {"phone number": 4}


@pytest.mark.parametrize("task_fields", [{}, {"scenario": 7, "outcome": [1.0, 0.0]}])
def test_prepare_preserves_simulate_output(tmp_path, task_fields):
    rewards = [{"total": 0.5, "question": 1.0}, None]
    transcript_json = Transcript(
        ("Hi",), ("b", "a"), ["Tea?", "No."], rewards, "limit", 2, **task_fields
    ).to_json()
    prepare([transcript_json], tmp_path / "data")
    if not task_fields:
        del transcript_json["opener_turns"]
    assert json.loads((tmp_path / "data" / "train.jsonl").read_text()) == transcript_json
    if task_fields:
        [episode] = read_all_episodes(tmp_path / "data")
        assert (episode.outcome, episode.rewards) == ([1.0, 0.0], (None, *rewards))
        prepare([episode], tmp_path / "again")
        assert read_all_episodes(tmp_path / "again") == [episode]


def test_rewards_stay_aligned_when_turns_are_dropped_or_joined(tmp_path):
    rows = [("a", "Hi", None), ("b", "One", 1), ("a", " ", 2), ("b", "Two", 4), ("a", "Bye", 8)]
    turns = [
        {"speaker": speaker, "text": text, "rewards": total_reward and {"total": total_reward}}
        for speaker, text, total_reward in rows
    ]
    prepare([{"turns": turns}], tmp_path, PrepareSettings(join_turns=True))
    stored_turns = json.loads((tmp_path / "train.jsonl").read_text())["turns"]
    assert [(turn["text"], turn.get("rewards")) for turn in stored_turns] == [
        ("Hi", None),
        ("One Two", {"total": 1 + 4}),
        ("Bye", {"total": 8}),
    ]


def test_read_episodes_rejects_dialogue_without_scenario(tmp_path):
    prepare([{"turns": TURNS, "opener_turns": 1}], tmp_path)
    assert "opener_turns" not in (tmp_path / "train.jsonl").read_text()
    with pytest.raises(InputError, match='line 1: this dialogue has no "scenario"'):
        read_all_episodes(tmp_path)


@pytest.mark.parametrize("invalid_fields", [{"opener_turns": "1"}, {"last_moves": "ab"}, {"scenario": {1}}])
def test_invalid_task_field_error_names_the_key(tmp_path, invalid_fields):
    with pytest.raises(InputError, match=next(iter(invalid_fields))):
        prepare([{"turns": TURNS, "scenario": 1, **invalid_fields}], tmp_path)


FIRST_INPUT, SECOND_INPUT = "2 1 1 2 3 2", "2 3 1 1 3 1"


def format_deal_dialogue(item_name, first_speaker, second_speaker):
    return f"{first_speaker}: {item_name} for me ? <eos> {second_speaker}: <selection>"


def format_split_line(item_name, output_text):
    return (
        f"<input> {SECOND_INPUT} </input> <dialogue> {format_deal_dialogue(item_name, 'THEM', 'YOU')} </dialogue> "
        f"<output> {output_text} </output> <partner_input> {FIRST_INPUT} </partner_input>\n"
    )


@pytest.mark.parametrize("has_train", [False, True])
def test_deal_reader_merges_views_and_assigns_splits(write_file, tmp_path, has_train):
    view_lines = [
        f"{SECOND_INPUT} {format_deal_dialogue('balls', 'THEM', 'YOU')} "
        f"item0=2 item1=1 item2=0 <eos> reward=7 agree {FIRST_INPUT}",
        f"{FIRST_INPUT} {format_deal_dialogue('hats', 'YOU', 'THEM')} "
        f"item0=0 item1=1 item2=0 <eos> reward=2 disagree {SECOND_INPUT}",
        f"{SECOND_INPUT} {format_deal_dialogue('hats', 'THEM', 'YOU')} "
        f"item0=2 item1=1 item2=3 <eos> reward=10 disagree {FIRST_INPUT}",
        f"{FIRST_INPUT} {format_deal_dialogue('all', 'YOU', 'THEM')} "
        f"no agreement <eos> reward=no agreement agree {SECOND_INPUT}",
    ]
    directory = write_file("deal/data.txt", "\n".join(view_lines)).parent
    write_file("deal/selfplay.txt", f"{FIRST_INPUT}\n{SECOND_INPUT}\n")
    write_file("deal/val.txt", format_split_line("hats", " ".join(["<disagree>"] * 6)))
    write_file("deal/test.txt", format_split_line("all", " ".join(["<no_agreement>"] * 6)))
    if has_train:
        write_file(
            "deal/train.txt", format_split_line("balls", "item0=2 item1=1 item2=0 item0=0 item1=0 item2=3")
        )
    summary = prepare(directory, tmp_path / "data")
    scenario = {"counts": [2, 1, 3], "values": [[1, 2, 2], [3, 1, 1]], "first": 0}
    assert read_all_episodes(tmp_path / "data") == [
        Episode((Turn("a", f"{item_name} for me ?"), Turn("b", "<selection>")), scenario, 0, moves)
        for item_name, moves in {
            "balls": ("0 0 3", "2 1 0"),
            "hats": ("0 1 0", "2 1 3"),
            "all": ("", ""),
        }.items()
    ]
    assert not summary.dropped_dialogues and summary.files["Skipped"] == ["deal/selfplay.txt"]
    with pytest.raises(InputError, match="line 2: expected a line of Deal"):
        prepare(write_file("cut.txt", f"{view_lines[0]}\n{view_lines[1][:40]}"), tmp_path / "cut")
