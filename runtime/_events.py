"""The events of a job that arise in its processes. See "Events" in docs/architecture.md."""

from absl import logging

from muster.runtime._ids import process_index
from muster.runtime._link import tell_launcher
from muster.runtime._monitored import progress_page, record_event
from muster.runtime._text import printable

_LONGEST = 600  # Of a message. The pipe to the launcher keeps only short writes whole.


def announce(event: str, message: str, **facts: int | None) -> None:
    """For an event of the whole job. Process 0 must be among those that call it."""
    fields = {"event": event, "message": printable(message)[:_LONGEST]}
    known = {name: value for name, value in facts.items() if value is not None}
    record_event(fields | known)
    if process_index() == 0:
        if not progress_page.is_heard:
            logging.warning("%s", printable(message))
        tell_launcher("event", fields | known)
