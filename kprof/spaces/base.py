"""What every execution space has."""

from abc import ABC, abstractmethod
from typing import ClassVar

from kprof.core.annotations import caller_site
from kprof.core.backend import engine
from kprof.core.naming import checked_name
from kprof.tracefile import layout as fmt


class Space(ABC):
    """Where kernels run. Two spaces are equal if they run work in the same place and order."""

    #: The `dev_id` of this space's events.
    dev_id: int
    #: Where its views live: "Host" or "Cuda".
    memory: ClassVar[str] = "Host"
    _device: int | None = None  # None for the host

    @classmethod
    @abstractmethod
    def count(cls) -> int:
        """Return how many devices of this kind there are. The host is one."""

    def fence(self, name: str | None = None) -> None:
        """Wait for the work that is queued on this space, and emit a fence."""
        name = f"{type(self).__name__}.fence" if name is None else checked_name("fence", name)
        with engine.Span(fmt.FENCE, name, self.dev_id, *caller_site()):
            self._wait()

    def _wait(self) -> None:
        return None  # launches on the host block

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self.dev_id == other.dev_id

    def __hash__(self) -> int:
        return self.dev_id


def checked_space(space: object) -> Space:
    if Space in type(space).__mro__:  # an ABC's isinstance runs in Python
        return space  # type: ignore[return-value]
    if isinstance(space, type) and issubclass(space, Space):
        raise TypeError(f"space must be an instance: write kprof.{space.__name__}()")
    raise TypeError(f"space must be kprof.Serial(), kprof.Threads() or kprof.Cuda(), not {space!r}")


def memory_of(device: int | None) -> str:
    """Name the memory of a device, or of the host, for an error."""
    return "host memory" if device is None else f"the memory of Cuda device {device}"
