"""Progress and warnings. They go to standard error, through the logger named `mmrl`."""

import logging
import sys

from mmrl.redaction import redact


class _StandardError(logging.Handler):
    """Looks the stream up at each message, since notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # a closed pipe or a full disk must not cost the run its last checkpoint
            self.handleError(record)


def printable(text: str) -> str:
    """Spell out control characters, so that text from a row or a model cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter that masks secrets, for users' own handlers too."""
    record.msg, record.args = redact(record.getMessage()), None
    return True


log = logging.getLogger("mmrl")
log.addFilter(redact_record)
log.addHandler(_StandardError())
log.setLevel(logging.INFO)
log.propagate = False
