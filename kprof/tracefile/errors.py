"""The errors that users see for a trace that cannot be read or created."""


class TraceError(Exception):
    """A trace cannot be opened or created. The message names the cause and the fix."""


class ReadError(TraceError):
    """A path cannot be read as a trace. `problem` is the message without the advice."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(f"{problem}; {advice}")
        self.problem = problem

    def __reduce__(self) -> tuple[type[TraceError], tuple[object, ...]]:
        # By default, unpickling would call `__init__` with the whole message as its only argument.
        return TraceError, self.args


class WrongPathError(ReadError):
    """A path holds no trace at all, so the advice is to pass another one."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, "pass a folder written by `kprof run -o`")


class OvertakenError(TraceError):
    """A running process has folded records, and reused their space, before they could be read."""
