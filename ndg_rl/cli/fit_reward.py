"""`ndg fit-reward`."""

from dataclasses import asdict
from pathlib import Path

import tyro

from ndg_rl.terminal import print_json, printable


def run_command(
    pairs: tyro.conf.Positional[Path],
    *,
    out: Path,
    encoder: str | None = None,
    model: str | None = None,
    overwrite: bool = False,
    device: str = "auto",
    json: bool = False,
) -> None:
    """Fit a reward to judged pairs, and write a directory that --reward accepts.

    Args:
        pairs: A JSON Lines file with the keys prompt, chosen and rejected, as written by ndg tally --export.
        out: The directory to write.
        encoder: A pretrained encoder whose features to use, such as sentence-transformers/all-MiniLM-L6-v2.
        model: The LSTM whose features to use, instead of --encoder. The default is the bundled model.
        overwrite: Replace an existing reward in --out.
        device: auto, cpu or cuda.
        json: Print the result as JSON.
    """
    from ndg_rl.evaluation.human.reward_fitting import fit_reward

    manifest = fit_reward(pairs, out, encoder=encoder, model=model, overwrite=overwrite, device=device)
    if json:
        print_json(asdict(manifest))
        return
    print(
        f"Held-out accuracy: {manifest.accuracy:.0%} [{manifest.low:.0%}, {manifest.high:.0%}], "
        f"on {manifest.held_out:,} of {manifest.pairs:,} pairs."
    )
    print(printable(f"Next: ndg audit --reward {out}"))
