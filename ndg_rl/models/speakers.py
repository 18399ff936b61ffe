"""Inference of addressees in a dialogue whose turns name only their speakers."""

from collections.abc import Sequence


def infer_addressees(speakers: Sequence[str]) -> list[str | None]:
    """Return each turn's addressee: the most recent different speaker, else the next one, else None."""
    addressee = next((name for name in speakers if name != speakers[0]), None)
    addressees = []
    for index, name in enumerate(speakers):
        if index and name != speakers[index - 1]:
            addressee = speakers[index - 1]
        addressees.append(addressee)
    return addressees
