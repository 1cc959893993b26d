"""The errors that users see."""

from typing import Any


class UsageError(ValueError):
    """The call or its input is wrong. The message names the cause and the fix; the command line exits 2."""


class JobError(RuntimeError):
    """A job raised, or its worker crashed or hung. Other jobs go on; the command line exits 1."""


def brief(error: BaseException) -> str:
    """A library's error as part of a one-line message."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def as_reply(error: UsageError | JobError) -> dict[str, Any]:
    """For another process, which hands it to `raise_any_error`."""
    return {"error": str(error), "usage": isinstance(error, UsageError)}


def raise_any_error(reply: dict[str, Any]) -> None:
    if "error" in reply:
        raise (UsageError if reply["usage"] else JobError)(reply["error"])
