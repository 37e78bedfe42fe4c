"""Scalars in TensorBoard's format, written without TensorFlow so that every backend has them."""

from __future__ import annotations

import io
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from exarl_lite.run.output import folder
from exarl_lite.run.output.logs import Log


class EventFile(Log):
    """Each start of a run has its own file. TensorBoard reads them in the order of their names."""

    def __init__(self, run_dir: Path, env_steps: int) -> None:
        super().__init__(run_dir, f"{folder.TENSORBOARD}/events.out.tfevents.{time.time():.6f}")
        self._write(Event(file_version="brain.Event:2"))
        # A TensorBoard that is running drops what it has read from this step on.
        self._write(Event(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        event = Event(step=step)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self.append(record.getvalue())
        self.flush()
