"""What the doctor's own launcher starts on each rank: `python -m disttrain.doctor.rank FOLDER`."""

import os
import pickle
import sys
import time
from pathlib import Path

from disttrain.doctor.launch import TrialProgress
from disttrain.doctor.trial import Trial


def main() -> None:
    mailbox, rank = Path(sys.argv[1]), os.environ.get("RANK", "0")

    def write(trial: Trial) -> None:
        """Whole or not at all, since the launcher may end this rank at any moment."""
        draft = mailbox / f"draft-{rank}"
        draft.write_bytes(pickle.dumps(TrialProgress(trial.step, trial.findings, trial.raised, time.time())))
        draft.replace(mailbox / f"progress-{rank}")

    folder, asked = pickle.loads((mailbox / "request").read_bytes())
    trial = Trial(folder, asked, write)
    trial.run()
    if trial.raised:
        os._exit(1)  # This makes the launcher end the others, which may be waiting for this rank.


if __name__ == "__main__":
    main()
