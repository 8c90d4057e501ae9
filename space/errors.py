"""The errors that users see."""

import difflib
from collections.abc import Iterable


class TiletuneError(Exception):
    """A failure that its message explains in full. Commands print it without a traceback."""


class InputError(TiletuneError, ValueError):
    """Bad input. The message names the cause and the fix, and commands exit with 2."""


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not one of `known`."""
    names = [str(each) for each in known]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def summary(error: BaseException) -> str:
    """One line on the innermost cause. Triton wraps it in listings of the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if "Compil" in type(error).__name__ else lines[0]).strip()[:300]
