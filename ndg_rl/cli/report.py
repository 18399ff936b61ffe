"""`ndg report`."""

from dataclasses import asdict
from pathlib import Path

import tyro

from ndg_rl.evaluation.pages.settings import ReportSettings
from ndg_rl.terminal import log_message

REPEATABLE_FLAGS = ("partner",)

_DEFAULT_SETTINGS = ReportSettings()


def run_command(
    runs: tyro.conf.Positional[tuple[str, ...]] = (),
    out: Path = Path("report.html"),
    settings: tyro.conf.OmitArgPrefixes[ReportSettings] = _DEFAULT_SETTINGS,
    export: tuple[Path, ...] = (),
    overwrite: bool = False,
) -> None:
    """Write a self-contained HTML page with a ranking of the runs, learning curves, the audit and sample dialogues.

    Args:
        runs: Run directories, directories of runs, or rl for the bundled agent.
            Runs that differ only by seed are pooled.
        out: The page to write.
        export: Additional files: the tables as .tex or .md, every number as .csv, learning curves as .pdf or .svg.
        overwrite: Replace the output files if they exist.
    """
    from ndg_rl.evaluation.report import report

    page_path = report(runs, out, export=export, overwrite=overwrite, **asdict(settings))
    log_message(f"Wrote {page_path}. Open it in a browser.")
