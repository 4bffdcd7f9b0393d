"""What the launcher starts on each rank: `python -m disttrain.verify.rank FOLDER SCRIPT [ARGUMENTS]`."""

import os
import pickle
import runpy
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from disttrain import comm
from disttrain.verify.record import Record
from disttrain.verify.recorder import recording


def main() -> None:
    folder, script = Path(sys.argv[1]), sys.argv[2]

    def finish(record: Record) -> NoReturn:
        if comm.world.rank == 0:
            (folder / "record").write_bytes(pickle.dumps(record))
        comm.meet("end the rehearsal")
        sys.stdout.flush()
        sys.stderr.flush()
        # An exception would run the script's `finally` blocks, which may save over a real model.
        os._exit(0)

    # As `python SCRIPT` would set them.
    sys.argv, sys.path[0] = sys.argv[2:], str(Path(script).resolve().parent)
    with recording(pickle.loads((folder / "request").read_bytes()), int(os.environ.get("RANK", 0)), finish):
        try:
            runpy.run_path(script, run_name="__main__")
        except Exception:
            with suppress(FileExistsError), (folder / "error").open("x", errors="replace") as file:
                file.write(traceback.format_exc())
            raise


if __name__ == "__main__":
    main()
