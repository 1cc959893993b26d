"""The errors that users see."""


class UsageError(ValueError):
    """The call or its input is wrong. The message names the cause and the fix; the command line exits 2."""


class JobError(RuntimeError):
    """A job raised, or its worker crashed or hung. Other jobs go on; the command line exits 1."""
