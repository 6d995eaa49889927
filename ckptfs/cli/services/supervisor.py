"""Running under a service manager: the readiness notice, and log lines in its format."""

import logging
import os
import socket
from contextlib import suppress

import click

from ckptfs.cli.output import text

log = logging.getLogger(__name__)

metrics_option = click.option(
    "--metrics-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve Prometheus metrics on 127.0.0.1."
)

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}  # syslog's


def notify(message: str) -> None:
    """Send a message to systemd, as sd_notify does. Outside systemd it does nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            try:
                channel.sendto(message.encode(), "\0" + address[1:] if address.startswith("@") else address)
            except OSError as error:
                log.warning("cannot tell systemd %s: %s", message, error)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return text.printable(super().formatMessage(record))


class _JournalFormatter(logging.Formatter):
    """Formats log lines for the journal: a priority prefix, and no time, which the journal adds."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage(), *(self.formatException(record.exc_info).splitlines() if record.exc_info else ())]
        return "\n".join(f"<{_PRIORITIES.get(record.levelno, 3)}>{text.printable(line)}" for line in lines)


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    with suppress(OSError):
        stream = os.fstat(2)
        if os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}":
            handler.setFormatter(_JournalFormatter())
    logging.getLogger("ckptfs").addHandler(handler)
    logging.getLogger("ckptfs").setLevel(logging.INFO)
