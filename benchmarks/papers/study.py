"""The options that all experiments share, and the cache that makes them resumable."""

import json
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from ndg_rl import InputError, storage
from ndg_rl.evaluation.metrics.intervals import Estimate, average_estimates
from ndg_rl.settings import Settings, bounded_field


@dataclass(frozen=True)
class Study(Settings):
    """The inputs and outputs of the experiments."""

    data: tyro.conf.Positional[Path]
    """A directory with the data directories bundled, dailydialog and friends."""
    out: Path
    """The directory for models, results and sheets. Whatever it already contains is reused."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """The training seeds. Decoding and sheets use the first."""
    split: Literal["valid", "test"] = "test"
    """The split to evaluate on. Tune on valid."""
    message_count: int = bounded_field(1000, low=2)
    """The number of messages or openers for the automatic metrics."""
    sheet_size: int = bounded_field(240, low=12)
    """The number of messages on a sense sheet. The consistency sheet has twice as many items."""
    overrides: tuple[str, ...] = ()
    """Training or decoding settings of the selected rows, as TOML: kl_weight=0.05 'reward="li2016"'."""
    model: str = "bundled"
    """The supervised model to start from."""
    device: str = "auto"
    """auto, cpu or cuda."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.seeds:
            raise InputError("--seeds is empty; expected at least one seed.")

    def apply_overrides(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {**settings, **tomllib.loads("\n".join(self.overrides))}
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"--overrides is not valid TOML: {error}") from error

    def get_path(self, name: str, inputs: object) -> Path:
        """Return a path in `out` that is unique to `name`, `model` and the JSON value `inputs`."""
        fingerprint = storage.compute_fingerprint(json.dumps([self.model, inputs], sort_keys=True))
        return self.out / f"{name}-{fingerprint[:8]}"


def load_or_compute(path: Path, compute_result: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON object at `path`. If there is none, first store `compute_result()` and its "cpu_seconds"."""
    if not path.exists():
        start_time = time.process_time()
        result = compute_result()
        storage.write_json(path, {**result, "cpu_seconds": time.process_time() - start_time})
    return storage.read_json(path)


def format_seed_mean(estimates: Sequence[Estimate], format_spec: str) -> str:
    """Format the mean of one estimate per seed with its interval over the data, followed by each seed's value."""
    seed_values = ", ".join(format(estimate.value, format_spec) for estimate in estimates)
    return format(average_estimates(estimates), format_spec) + f" ({seed_values})" * (len(estimates) > 1)
