"""Export of a run's log as TensorBoard events."""

import time
from typing import Any

from ndg_rl.agents.events import TrainingEvent
from ndg_rl.agents.run import Run
from ndg_rl.jobs.destination import EVENTS_FILE, find_event_files


class TensorBoardWriter:
    """A callback that writes metrics and validation dialogues. Constructing it raises `ImportError` without the extra.

    The JSON Lines log is authoritative. Resuming regenerates the events from it, so none is duplicated. TensorBoard's
    event file writer is not used, because it includes the host name in the file name.
    """

    def __init__(self, run: Run) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_class, self._writer_class = Event, RecordWriter
        self._events_path = run.directory / EVENTS_FILE
        self._events_path.parent.mkdir(exist_ok=True)
        for file_name in find_event_files(run.directory):
            (run.directory / file_name).unlink()
        self._append_event(file_version="brain.Event:2")
        for row in run.read_log():
            self(TrainingEvent.from_row(run, row))

    def __call__(self, event: TrainingEvent) -> None:
        values: list[dict[str, Any]] = [
            {"tag": name, "simple_value": value} for name, value in event.metrics.items()
        ]
        if event.kind == "validation" and event.dialogues:
            values.append(_build_text_summary("validation/dialogues", event.dialogues))
        self._append_event(step=event.update, summary={"value": values})

    def _append_event(self, **fields: Any) -> None:
        with self._events_path.open("ab") as file:
            event = self._event_class(wall_time=time.time(), **fields)
            self._writer_class(file).write(event.SerializeToString())


def _build_text_summary(tag: str, texts: list[str]) -> dict[str, Any]:
    # TensorBoard renders Markdown. An indented block is shown literally, whatever it contains.
    blocks = ["".join(f"    {line}\n" for line in text.splitlines()) for text in texts]
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": len(blocks)}]},
        "string_val": [block.encode(errors="replace") for block in blocks],
    }
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}
