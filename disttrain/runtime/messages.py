"""The logger "disttrain", through which a run tells its user what it does.

It writes to standard output with no set-up. To silence it, raise its level above INFO. To send it to your own
handlers, clear its `handlers` and set its `propagate`.
"""

import logging
import sys


class _ToStandardOutput(logging.Handler):
    """A StreamHandler would keep the stream of the import, which a notebook or `redirect_stdout` replaces later."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stdout is not None:
            sys.stdout.write(f"disttrain: {record.getMessage()}\n")
            sys.stdout.flush()


logger = logging.getLogger("disttrain")
# A script may have configured this logger before it imported the package.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
if not logger.handlers:
    logger.addHandler(_ToStandardOutput())
    logger.propagate = False
