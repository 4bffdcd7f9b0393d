"""What happens around an update that is skipped: finding the culprit, recording it, and giving up in time."""

from disttrain.guards.skipping import SkipGuard, guard_of

__all__ = ["SkipGuard", "guard_of"]
