"""Reader for Deal or No Deal (Lewis et al. 2017). Each line is one side's view; both merge into one dialogue."""

import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.source import Source

# A side's input is a count and a value for books, for hats and for balls.
_INPUT, _DIALOGUE = r"(\d{1,9}(?: \d{1,9}){5})", r"((?:YOU|THEM): .*<selection>)"
_SPLIT_LINE = re.compile(
    rf"<input> {_INPUT} </input> <dialogue> {_DIALOGUE} </dialogue> "
    rf"<output> (.*) </output> <partner_input> {_INPUT} </partner_input>"
)
_DATA_LINE = re.compile(rf"{_INPUT} {_DIALOGUE} (.*agree) {_INPUT}")
# The inputs of side 0 and side 1, and the texts.
_DialogueKey = tuple[str, str, tuple[str, ...]]


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return bool(re.match(rf"(<input> )?{_INPUT} (</input> <dialogue> )?(YOU|THEM): ", head_lines[0]))


def read_records(source: Source) -> Iterator[Record]:
    dialogues, split = _read_dialogues(source), None
    if source.name.name == "data.txt":
        train_source = source.sources_by_name.get(source.name.with_name("train.txt"))
        for split_source in filter(
            None, (train_source, source.find_sibling("val.txt"), source.find_sibling("test.txt"))
        ):
            source.summary.add_note("Dialogues of data.txt that are in no split file were assigned to train.")
            split_dialogues, split = _read_dialogues(split_source), "train"
            dialogues = {
                dialogue_key: entry
                for dialogue_key, entry in dialogues.items()
                if dialogue_key not in split_dialogues
            }
    elif (
        (data_source := source.find_sibling("data.txt"))
        and (head_lines := data_source.read_head())
        and matches_format(data_source, head_lines)
    ):
        # Only data.txt records each side's allocation when the sides disagreed.
        dialogues |= {
            dialogue_key: entry
            for dialogue_key, entry in _read_dialogues(data_source).items()
            if dialogue_key in dialogues
        }
    for (*side_inputs, texts), (line_number, allocations) in dialogues.items():
        input_numbers = [[*map(int, side_input.split())] for side_input in side_inputs]
        scenario = {
            "counts": input_numbers[0][::2],
            "values": [side_numbers[1::2] for side_numbers in input_numbers],
            "first": 0,
        }
        task = {"scenario": scenario, "opener_turns": 0, "last_moves": allocations}
        # The same scenario with its sides swapped belongs in the same split.
        yield Record([("", text) for text in texts], line_number, split, str(sorted(side_inputs)), task)


def _read_dialogues(source: Source) -> dict[_DialogueKey, tuple[int, list[str]]]:
    """Return the first line number and both sides' allocations of each dialogue in `source`.

    An unknown allocation is "". Side 0 speaks first.
    """
    dialogues: dict[_DialogueKey, tuple[int, list[str]]] = {}
    for line_number, line in source.read_lines():
        match = _SPLIT_LINE.fullmatch(line) or _DATA_LINE.fullmatch(line)
        turns = [turn_text.strip().partition(":") for turn_text in match[2].split("<eos>")] if match else []
        speakers = [speaker for speaker, _, _ in turns]
        if not match or sorted(map(list, ({*speakers[::2]}, {*speakers[1::2]}))) != [["THEM"], ["YOU"]]:
            raise source.make_error(
                line_number, "expected a line of Deal or No Deal, where YOU and THEM alternate."
            )
        speaker_input, _, selection_text, partner_input = match.groups()
        selected_counts = [*map(int, re.findall(r"item\d=(\d{1,9})", selection_text))]
        if len(selected_counts) == 3 and selection_text.endswith(" agree"):
            selected_counts += [
                int(item_count) - selected_count
                for item_count, selected_count in zip(
                    speaker_input.split()[::2], selected_counts[:], strict=True
                )
            ]
        side = int(speakers[0] == "THEM")
        first_input, second_input = (partner_input, speaker_input) if side else (speaker_input, partner_input)
        dialogue_key = (first_input, second_input, tuple(text.strip() for _, _, text in turns))
        _, allocations = dialogues.setdefault(dialogue_key, (line_number, ["", ""]))
        allocations[side] = " ".join(map(str, selected_counts[:3])) or allocations[side]
        allocations[1 - side] = allocations[1 - side] or " ".join(map(str, selected_counts[3:]))
    return dialogues
