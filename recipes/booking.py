"""Rebuild the supervised model of `booking` from dialogues of a careless rule-based agent.

python recipes/booking.py pretrain models/booking
python recipes/booking.py install models/booking

RL does not train the encoder, so it must learn here to find values in unfamiliar sentences. The users therefore have
the behaviours of the three training users, with more wordings and with random words inserted. Neither MultiWOZ nor the
held-out user is used.
"""

import json
import random
import re
from dataclasses import replace
from pathlib import Path

import tyro

import ndg_rl
from ndg_rl.corpus.dialogue import build_dialogue
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.pretraining.loop import PretrainingTask, pretrain_model
from ndg_rl.tasks.booking.database import (
    INITIAL_STATE,
    SLOT_BY_VALUE,
    fill_placeholders,
    parse_call,
    run_tool,
)
from ndg_rl.tasks.booking.rule_agent import CARELESS_AGENT, parse_values
from ndg_rl.tasks.booking.rules import MAX_AGENT_TURNS, compute_progress, draw_scenario
from ndg_rl.tasks.booking.users import TRAINING_USERS
from ndg_rl.tasks.booking.wording import Templates

CONFIG = ModelConfig(vocab_size=1024, embedding_size=64, hidden_size=128, max_tokens=64)
SETTINGS = PretrainSettings(
    batch_tokens=1536,
    learning_rate=0.01,
    decay_steps=1500,
    validate_every=500,
    weight_decay=0.01,
    dropout=0.0,
    backward_share=0.0,
    blank_share=0.0,
)
PARAPHRASE_PROBABILITY, NOISE_PROBABILITY, FILLED_PROBABILITY = 0.7, 0.75, 0.1

_NEEDS = (
    "{}.|{}, please.|I want {}.|I need {}.|I'd like {}.|I am looking for {}.|I'm interested in {}.|Is there {}?"
    "|Can you help me find {}?|Do you have {}?|It should be {}.|Please look for {}.|What about {}?|How about {}?"
)
PARAPHRASES = Templates(
    {
        "open": f"{_NEEDS}|Hello, I am trying to find {{}}.|Hi there! Can you recommend {{}}?"
        "|I need a place to eat. It should have {}.|I am looking for a restaurant, ideally {}.",
        "inform": f"{_NEEDS}|Yes, {{}} would be nice.|Let's try {{}}.|{{}} sounds good to me.",
        "details": "{}.|{}, please.|Yes, {}.|We will come {}.|Can you try {}?|How about {}?|I need it {}.",
        "change": f"{_NEEDS}|Then try {{}} instead.|Okay, {{}} then.|Sorry, I meant {{}}.|Could we switch to {{}}?",
        "correct": f"{_NEEDS}|No, it must be {{}}.|That is wrong. I said {{}}.",
        "reject": "No.|That does not suit me.|Is there something else?|No thanks, I don't like that.",
        "book": "Please book a table {}.|Yes, I'd like to make a reservation {}.|That sounds great. Can you book it {}?"
        "|I need a table {}.|Is a table available {}?|Perfect, reserve it {}, please.|Yes please. I want a booking {}.",
        "book_bare": "Please book a table.|Yes, I'd like a reservation.|That sounds great. Can you reserve it?",
        "request": "What is {}?|Can I get {}, please?|That sounds good. Please give me {}.|Yes, I need {}.|{}, please."
        "|Great, could you send me {} of that restaurant?|I would just like to know {}.|Thanks. Do you have {}?",
    },
    {
        "food": "{food}|{food} food|a {food} restaurant|a place that serves {food} food|one serving {food} dishes",
        "area": "{area}|in the {area}|the {area} area|located in the {area} part of town|on the {area} side of town"
        "|a restaurant in the town {area}|near the city {area}",
        "price": "{price}|{priced}|a {priced} restaurant|in the {price} price range|{price} prices|a {priced} one",
        "day": "{day}|on {day}|for {day}|this {day} evening",
        "time": "{time}|at {time}|for {time}|at about {time}",
        "people": "{people}|for {people}|{people} people|for {people} people|for {people} guests",
        "address": "address|the address|their address|its address",
        "phone": "phone|the phone number|their phone number|phone number|its telephone number",
        "postcode": "postcode|the postcode|their postcode|the post code|the postal code",
    },
    "It doesn't matter.|I don't care.|No preference.|Any {} will do.|Anything is fine.|No, I don't really mind."
    "|I do not have a preference on the {}.|Whatever you recommend.|No, the {} doesn't matter to me.",
)
_KEYWORD = re.compile(r"(?i)address|phone|number|post|code|book|reserv|table")
_MESSAGES = (Path(__file__).parent / "everyday_messages.txt").read_text(encoding="utf-8").splitlines()


def has_keyword(text: str) -> bool:
    return bool(parse_values(text) or _KEYWORD.search(text))


FILLER_SENTENCES = [text for text in _MESSAGES if len(text) < 40 and not has_keyword(text)]
FILLER_WORDS = [
    word
    for text in (*_MESSAGES, *[*PARAPHRASES.sentences.values(), *PARAPHRASES.phrases.values(), "any"] * 40)
    for word in re.split(r"[ |]", text)
    if "{" not in word and not has_keyword(word)
]


def add_noise(text: str, rng: random.Random) -> str:
    """Return `text` with random words and changes of case. Its values and requests stay the same."""
    noise_rate, words = rng.uniform(0, 0.3), []
    for word in text.split():
        if rng.random() < noise_rate:
            words.append(rng.choice(FILLER_WORDS))
        if word.strip(".,?").lower() in SLOT_BY_VALUE and rng.random() < 0.3:
            word = word.title() if word.islower() else word.lower()
        words.append(word if rng.random() > noise_rate or has_keyword(word) else rng.choice(FILLER_WORDS))
    if rng.random() < 0.3:
        words.insert(rng.choice((0, len(words))), rng.choice(FILLER_SENTENCES))
    text = " ".join(words)
    return text.lower() if rng.random() < 0.1 else text[0].upper() + text[1:]


def simulate_dialogue(rng: random.Random) -> list[tuple[str, bool]]:
    """Return the agent's view of one dialogue, as pairs of a text and whether the model learns to predict it."""
    scenario, user = draw_scenario(rng.getrandbits(48)), rng.choice([*TRAINING_USERS.values()])
    if rng.random() < PARAPHRASE_PROBABILITY:
        user = replace(user, wording=PARAPHRASES)
    state, public_history, agent_history, turns = INITIAL_STATE, (), (), []
    for _ in range(MAX_AGENT_TURNS):
        user_text = user(scenario, public_history, state)
        agent_history += (user_text,)
        turns.append((add_noise(user_text, rng) if rng.random() < NOISE_PROBABILITY else user_text, False))
        while call := parse_call(text := CARELESS_AGENT.write_turn(agent_history, rng)):
            result, state = run_tool(scenario, state, *call)
            agent_history += (text, result)
            turns += [(text, True), (result, False)]
        filled_text = fill_placeholders(text, state)
        agent_history, public_history = (*agent_history, text), (*public_history, user_text, filled_text)
        # A history that is encoded from a transcript holds the filled text.
        is_filled = filled_text != text and rng.random() < FILLED_PROBABILITY
        turns.append((filled_text, False) if is_filled else (text, True))
        if compute_progress(scenario, public_history, state).ending:
            break
    return turns


def pretrain_booking_model(model_directory: Path, /, dialogue_count: int = 25_000) -> None:
    """Train on the agent's calls and turns, and on no user's. The dialogues are saved in `model_directory`-data."""
    rng, data_directory = random.Random(0), model_directory.with_name(f"{model_directory.name}-data")
    splits = {
        split: [simulate_dialogue(rng) for _ in range(count)]
        for split, count in (("train", dialogue_count), ("valid", 500))
    }
    data_directory.mkdir(parents=True, exist_ok=True)
    for split, dialogues in splits.items():
        lines = (json.dumps({"turns": [text for text, _ in turns]}) + "\n" for turns in dialogues)
        (data_directory / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
    task = PretrainingTask(
        "booking",
        lambda split: (build_dialogue(("", text) for text, _ in turns) for turns in splits[split]),
        read_briefs=None,
        fit_weights=lambda model: None,
        read_target_masks=lambda split: ([is_target for _, is_target in turns] for turns in splits[split]),
    )
    pretrain_model(
        data_directory,
        model_directory,
        CONFIG,
        SETTINGS,
        parent_model=None,
        init=None,
        task=task,
        resume=True,
        overwrite=False,
        device="cpu",
        precision="auto",
    )


def install_model(model_directory: Path, /) -> None:
    """Copy the model in `model_directory` into the package, in fp16."""
    ndg_rl.load_model(model_directory).save(Path(ndg_rl.load_task("booking").model), use_fp16=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"pretrain": pretrain_booking_model, "install": install_model})
