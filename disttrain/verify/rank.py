"""What the launcher starts on each rank: `python -m disttrain.verify.rank FOLDER SCRIPT [ARGUMENTS]`."""

import os
import pickle
import runpy
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from disttrain.runtime import comm
from disttrain.verify.record import RunRecord
from disttrain.verify.recorder import recording

_GRACE_SECONDS = 60


def main() -> None:
    folder, script = Path(sys.argv[1]), sys.argv[2]

    deadline: threading.Timer | None = None

    def write(record: RunRecord, name: str) -> None:
        """Write atomically, since the launcher may end this rank at any moment."""
        draft = folder / f"draft-{comm.world.rank}"
        draft.write_bytes(pickle.dumps(record))
        draft.replace(folder / name)

    def keep(record: RunRecord) -> None:
        nonlocal deadline
        if comm.world.rank == 0:
            write(record, "record-so-far")
        comm.meet("add an update")
        if deadline is None:
            # The script's own collectives may hang on a window that it has never met.
            deadline = threading.Timer(_GRACE_SECONDS + 10 * record.seconds, os._exit, [1])
            deadline.daemon = True
            deadline.start()

    def finish(record: RunRecord) -> NoReturn:
        if record.failure is None:
            if comm.world.rank == 0:
                write(record, "record")
            comm.meet("end the recorded run")
        elif not (folder / "record").exists():
            # The first rank to fail has the cause; the others fail because it has gone.
            write(record, "record")
        sys.stdout.flush()
        sys.stderr.flush()
        # An exception would run the script's `finally` blocks, which may save over a real model.
        os._exit(0 if record.failure is None else 1)

    # These are what `python SCRIPT` would set.
    sys.argv, sys.path[0] = sys.argv[2:], str(Path(script).resolve().parent)
    with recording(pickle.loads((folder / "request").read_bytes()), int(os.environ.get("RANK", 0)), finish, keep):
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception:
            with suppress(FileExistsError), (folder / "error").open("x", errors="replace") as file:
                file.write(traceback.format_exc())
            raise


if __name__ == "__main__":
    main()
