"""Our own error for a name that we take from another library, and that the installed release of it lacks."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from disttrain.errors import DisttrainError

_LIBRARIES = ("torch", "accelerate", "deepspeed", "transformers", "peft", "torchmetrics", "ignite")


@contextmanager
def explained() -> Iterator[None]:
    """Reword such an error in the block. Many of the names exist only on live objects, so no list could be checked."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if (library := _library_that_lacks(error)) is None or not _was_asked_by_us(error):
            raise
        version = getattr(sys.modules[library], "__version__", "")
        raise DisttrainError(
            f"disttrain relies on a part of {library} that {library} {version} does not have ({error}). Upgrade "
            f"disttrain, or install a release of {library} that its README lists as tested."
        ) from error


def _library_that_lacks(error: AttributeError | ImportError) -> str | None:
    if isinstance(error, ImportError):
        homes = [error.name or ""]
    elif isinstance(error.obj, ModuleType):
        homes = [error.obj.__name__]
    elif (error.name or "").startswith("_"):
        kind = error.obj if isinstance(error.obj, type) else type(error.obj)
        homes = [base.__module__ for base in kind.__mro__]
    else:
        # A public name is missing rather because the user passed another kind of object.
        return None
    packages = (home.partition(".")[0] for home in homes)
    return next((package for package in packages if package in _LIBRARIES and package in sys.modules), None)


def _was_asked_by_us(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name != "__getattr__"]
    return str(frames[-1].f_globals.get("__name__")).partition(".")[0] == "disttrain"
