"""The files that a sweep exports, and the fingerprints that protect them on resume."""

from collections.abc import Sequence
from pathlib import Path

from ndg_rl import storage
from ndg_rl.errors import InputError
from ndg_rl.evaluation.comparison.exports import check_exports
from ndg_rl.evaluation.comparison.results import Comparison, export_comparison
from ndg_rl.settings import parse_settings


class SweepExports:
    """A sweep's exported files. Resuming replaces one only if it has the content that the sweep wrote.

    The fingerprints are in a `sweep.json` inside `first_run`, so that the sweep's directory contains only runs.
    """

    def __init__(self, first_run: Path, paths: Sequence[Path], resume: bool, overwrite: bool) -> None:
        self._first_run, self._paths = first_run, paths
        self._resume, self._overwrite = resume, overwrite

    def check_outputs(self, inputs: Sequence[object] = ()) -> None:
        """Raise if writing would replace one of `inputs`, or a file that this sweep may not replace."""
        check_exports(self._paths, self._overwrite or self._resume, inputs)
        storage.check_file_ownership(self._first_run, ["sweep"], ["sweep.json"] if self._paths else [])
        for path in filter(storage.has_results, self._paths) if self._resume else ():
            if storage.compute_fingerprint(path) not in self._read_fingerprints():
                raise InputError(
                    f"{path} was not written by this sweep, or was edited since. Move it, or change --export."
                )

    def write_outputs(self, comparison: Comparison, columns: Sequence[str]) -> None:
        self.check_outputs()
        for path in self._paths:
            export_comparison(
                comparison, path, columns, self._overwrite or self._resume, self._record_fingerprint
            )

    def _read_fingerprints(self) -> set[str]:
        # An earlier command may have had a different first run.
        return {
            fingerprint
            for path in self._first_run.parent.glob("*/sweep.json")
            for fingerprint in parse_settings(
                list[str], storage.read_manifest(path.parent, "sweep").get("exports"), path
            )
        }

    def _record_fingerprint(self, path: Path) -> None:
        fingerprints = self._read_fingerprints() | {storage.compute_fingerprint(path)}
        storage.write_manifest(self._first_run, "sweep", {"exports": sorted(fingerprints)})
