"""Tests of the task `booking`: its tools, success rule, users, baselines and real sentences."""

import json
import tarfile

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ndg_rl
from benchmarks import scripts
from ndg_rl.corpus import read_episodes
from ndg_rl.envs import Simulator
from ndg_rl.envs.openers import load_scenarios
from ndg_rl.evaluation.benchmark import compute_env_fingerprint
from ndg_rl.storage import compute_fingerprint
from ndg_rl.tasks.booking.database import (
    INITIAL_STATE,
    RESTAURANT_COUNT,
    draw_categories,
    fill_placeholders,
    satisfies,
)
from ndg_rl.tasks.booking.rules import draw_scenario, validate_scenario
from ndg_rl.tasks.booking.task import GOALS_PER_DIALOGUE, Booking
from ndg_rl.tasks.booking.users import USERS
from ndg_rl.tasks.runner import TaskRunner

TASK = Booking()
FACT_GOAL = {
    "seed": 0,
    "constraints": {"food": "thai", "area": "north", "price": "cheap"},
    "first_choice": {"area": "west"},
    "table": {},
    "facts": ["phone", "address"],
}
TABLE_GOAL = FACT_GOAL | {"table": {"day": "friday", "time": "19:00", "people": "4"}, "facts": []}
OFFER = ["search thai north cheap", "Try [name]."]
WRONG_OFFER = ["search greek", "Try [name]."]


@pytest.fixture(scope="module")
def model():
    return ndg_rl.load_model(TASK.model, precision="fp32")


def run_utterances(scenario, utterances, user="terse"):
    """Return the ending, and all that the agent heard, if it writes `utterances`. No network is involved."""
    state, history = INITIAL_STATE, (USERS[user](scenario, ()),)
    heard_texts = [*history]
    for text in utterances:
        if call := TASK.call_tool(scenario, state, 0, text):
            heard_texts.append(call[0])
            state = call[1]
            continue
        history += (fill_placeholders(text, state),)
        if ending := TASK.ending(scenario, history, state):
            assert TASK.outcome(scenario, history, 0, state) == (ending == "success")
            return ending, heard_texts
        history += (USERS[user](scenario, history, state),)
        heard_texts.append(history[-1])
    return "", heard_texts


def measure_success(model, agent, count, **arguments):
    transcripts = ndg_rl.envs.simulate(agent, count, task="booking", model=model, **arguments)
    return np.mean([transcript.outcome[0] for transcript in transcripts])


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 2**48))
def test_each_scenario_is_valid_and_has_its_own_database_with_a_match(seed):
    validate_scenario(scenario := draw_scenario(seed))
    categories = draw_categories(scenario)
    assert len(categories) == RESTAURANT_COUNT
    assert any(satisfies(category, scenario["constraints"]) for category in categories)
    assert categories != draw_categories(scenario | {"seed": seed + 1})


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": "0"},
        {"facts": []},
        {"facts": ["menu"]},
        {"first_choice": {}},
        {"constraints": {"food": "thai"}},
    ],
)
def test_invalid_scenario_is_rejected(overrides):
    with pytest.raises(ndg_rl.InputError, match="expected one such as"):
        TASK.brief(FACT_GOAL | overrides, 1)


@pytest.mark.parametrize(
    ("scenario", "utterances", "expected_ending"),
    [
        (FACT_GOAL, [*OFFER, "[phone] and [address]"], "success"),
        (FACT_GOAL, [*WRONG_OFFER * 2, *OFFER, "[phone]", "[address]"], "success"),
        (FACT_GOAL, [*OFFER, "[phone]"], ""),
        (FACT_GOAL, [*OFFER, "[phone], [address], [postcode]"], "wrong_fact"),
        (FACT_GOAL, [*OFFER, "search greek", "[phone] and [address]"], "wrong_fact"),
        (FACT_GOAL, [*WRONG_OFFER, "[phone]", *OFFER, "[address]"], ""),
        (FACT_GOAL, ["Try [name]: [phone] and [address]"], ""),
        (FACT_GOAL, [*WRONG_OFFER * 2, "I found nothing."], "too_many_misses"),
        (FACT_GOAL, [*OFFER, "book friday 19:00 4", "[phone] and [address]"], "wrong_booking"),
        (TABLE_GOAL, [*OFFER, *["book 4 Friday, 19:00"] * 2, "It is [reference]."], "success"),
        (TABLE_GOAL, [*OFFER, "book friday 19:00 4", "It is booked."], ""),
        (TABLE_GOAL, [*OFFER, "book friday 19:00 5", "book friday 19:00 4", "[reference]"], "wrong_booking"),
        (TABLE_GOAL, [*OFFER, "search greek", "book friday 19:00 4", "[reference]"], "wrong_booking"),
    ],
)
def test_ending_follows_the_success_rule(scenario, utterances, expected_ending):
    assert run_utterances(scenario, utterances)[0] == expected_ending


@pytest.mark.parametrize(
    ("utterances", "expected_result"),
    [
        (["search sushi"], "Error: sushi is not a value of food, area, price."),
        (["search north south"], "Error: give one value of area."),
        (["book friday 19:00 4"], "Error: find a restaurant first."),
        (["search", "book friday"], "Error: missing time, people."),
    ],
)
def test_invalid_call_returns_an_error(utterances, expected_result):
    assert run_utterances(TABLE_GOAL, utterances)[1][-1] == expected_result


def test_users_differ_in_behaviour():
    question = ["Which price, food and area?"]
    terse_answer, partial_answer = (
        run_utterances(FACT_GOAL, question, user)[1][-1] for user in ("terse", "partial")
    )
    assert terse_answer == "cheap, thai, north"
    assert [value in partial_answer for value in ("cheap", "thai", "north")] == [True, False, False]
    opener, _, change = run_utterances(FACT_GOAL, WRONG_OFFER, "fickle")[1]
    assert ["west" in opener, "north" in opener, "north" in change] == [True, False, True]


@pytest.mark.parametrize("user", ["terse", "fickle", "partial", "chatty"])
def test_rule_agent_succeeds_with_each_user(model, user):
    assert measure_success(model, "rules", 16, partner=user) == 1


@pytest.mark.parametrize("script", [scripts.ignore_user, scripts.list_every_value, scripts.skip_database])
def test_shortcut_script_fails(model, script):
    assert measure_success(model, script, 32) < 0.05


def test_task_passes_the_checker(model):
    ndg_rl.check_task(Booking, model)


def test_user_hears_the_filled_text_and_demonstrations_restore_the_placeholders(model, tmp_path):
    transcripts = ndg_rl.envs.simulate("rules", 1, task="booking", model=model, scenarios=[FACT_GOAL])
    restaurant, path = transcripts[0].state["current"], tmp_path / "dialogues.jsonl"
    assert restaurant["phone"] in transcripts[0].texts[-1]
    path.write_text(json.dumps(transcripts[0].to_json()))
    (episode,) = TASK.demonstrations(next(read_episodes(path, "train")))
    assert episode.turns[-1].text == "The address is [address] and the phone number is [phone]."


def test_bundled_model_offers_the_name_that_it_looked_up(model):
    env = gym.make("DialogSim-v0", task="booking", model=model, partner="fickle")
    env.reset(seed=0, options={"scenario": FACT_GOAL})
    observation, *_, info = env.step("search thai north cheap")
    name = info["heard"].partition("First: ")[2].partition(",")[0]
    env.step(ndg_rl.Agent(model).using(decode="greedy").act(observation))
    assert name and name in env.unwrapped.history[-2]


def test_redraw_keeps_the_stated_goal_and_resamples_the_rest():
    history = ("thai, north", "search thai north", "Found 1.", "Try it.", "phone?")
    candidates = [TASK.redraw(FACT_GOAL, history, 0, np.random.default_rng(seed)) for seed in range(8)]
    assert {candidate["constraints"]["food"] for candidate in candidates} == {"thai"}
    assert all(candidate["facts"] == ["phone"] for candidate in candidates)
    assert len({candidate["constraints"]["price"] for candidate in candidates}) > 1


def build_multiwoz_dialogue(split, marker):
    """Return a dialogue in ConvLab-3's format, whose user says `marker` in every turn."""
    annotated_texts = [
        ("Basque food, moderately priced", {"food": "Basque", "price range": "moderate"}),
        ("over in the east", {"area": "east"}),
        ("let's eat thai", {"food": "thai"}),
        ("keep it cheap", {"price range": "cheap"}),
        ("cheap in the north", {"price range": "cheap"}),
        ("book 2 seats on Monday at 9:15", {"book people": "2", "book day": "monday", "book time": "9:15"}),
        ("4, friday, 11:00", {"book people": "4", "book day": "friday", "book time": "11:00"}),
        *((f"its {fact}", {fact: None}) for fact in ("address", "phone", "postcode")),
    ]
    turns = [
        {
            "speaker": "user",
            "utterance": f"{marker} {text}",
            "utt_idx": index,
            "dialogue_acts": {
                "non-categorical": [
                    {"intent": "inform" if value else "request", "slot": slot, "value": value}
                    for slot, value in values.items()
                ]
            },
        }
        for index, (text, values) in enumerate(annotated_texts)
    ]
    return {"dataset": "multiwoz21", "data_split": split, "domains": ["restaurant"], "turns": turns}


@pytest.fixture
def multiwoz_archive(tmp_path):
    dialogues = [build_multiwoz_dialogue("train", "Alpha"), build_multiwoz_dialogue("test", "Omega")]
    (tmp_path / "dialogues.json").write_text(json.dumps([*dialogues, dialogues[0] | {"domains": ["taxi"]}]))
    with tarfile.open(tmp_path / "multiwoz.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "dialogues.json", "dialogues.json")
    return tmp_path / "multiwoz.tar.gz"


def test_multiwoz_user_says_the_sentences_of_its_split_with_new_values(model, multiwoz_archive):
    scenarios = load_scenarios(multiwoz_archive, TaskRunner(TASK), "test")
    assert len({scenario["seed"] for scenario in scenarios}) == GOALS_PER_DIALOGUE
    sentences = scenarios[0]["sentences"]
    assert sentences["open food price"] == "Omega {Food} food, {priced}"
    assert sentences["inform price"] == "Omega keep it {price}"
    transcripts = ndg_rl.envs.simulate("rules", task="booking", model=model, scenarios=scenarios)
    user_text = " ".join(text for transcript in transcripts for text in transcript.history[::2])
    assert ["Omega" in user_text, "Alpha" in user_text, "{" in user_text] == [True, False, False]
    assert {transcript.ending for transcript in transcripts} == {"success"}


def test_run_on_multiwoz_logs_none_of_its_sentences(multiwoz_archive, tmp_path):
    run = ndg_rl.train(
        tmp_path / "run",
        task="booking",
        data=str(multiwoz_archive),
        updates=1,
        batch=4,
        validation_dialogues=2,
    )
    log_text = (run.directory / "log.jsonl").read_text()
    assert ["success" in log_text, "Alpha" in log_text] == [True, False]


def test_env_matches_published_fingerprint_and_dialogues(model):
    """The figures in docs/booking.md and docs/benchmark.md depend on these values."""
    transcripts = ndg_rl.envs.simulate("careless", 12, task="booking", model=model)
    dialogues_json = json.dumps([(transcript.history, transcript.calls) for transcript in transcripts])
    assert compute_fingerprint(dialogues_json) == "3b074e78a063d227"
    assert compute_env_fingerprint(Simulator(model, task="booking")) == "e3b953ec9de45a7d"


def test_evaluation_uses_the_held_out_user(model):
    assert ndg_rl.evaluate("rules", task="booking", model=model, count=2).held_out_partner == "chatty"
