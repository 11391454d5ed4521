"""The base class of execution spaces."""

from abc import ABC, abstractmethod
from typing import ClassVar

from kprof.core.annotations import caller_location
from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.tracefile import layout as fmt


class Space(ABC):
    """Where kernels run. Two spaces are equal if they use the same device and the same queue."""

    #: The `dev_id` of this space's events.
    dev_id: int
    #: The memory space of its views: "Host" or "Cuda".
    memory: ClassVar[str] = "Host"
    _device: int | None = None  # the number of the CUDA device, or None for the host

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """Return the number of devices of this kind. The host counts as one device."""

    def fence(self, name: str | None = None) -> None:
        """Wait for the work that is queued on this space, and record the wait as a fence."""
        name = f"{type(self).__name__}.fence" if name is None else checked_name("fence", name)
        with engine.Span(fmt.FENCE, name, self.dev_id, *caller_location()):
            self._wait()

    def _wait(self) -> None:
        return None  # a launch on the host has finished by the time it returns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.dev_id == other.dev_id

    def __hash__(self) -> int:
        return self.dev_id


def checked_space(space: object) -> Space:
    """Return `space`, or raise TypeError if it is not a Space."""
    if Space in type(space).__mro__:  # faster than isinstance, which runs Python code for an ABC
        return space  # type: ignore[return-value]
    if isinstance(space, type) and issubclass(space, Space):
        raise TypeError(f"space must be an instance: write kprof.{space.__name__}()")
    raise TypeError(f"space must be kprof.Serial(), kprof.Threads() or kprof.Cuda(), not {space!r}")


def memory_of(device: int | None) -> str:
    """Describe the memory of a device, or of the host for None, in an error message."""
    return "host memory" if device is None else f"the memory of Cuda device {device}"
