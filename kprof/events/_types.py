"""The event classes. Traits are their base classes, in one tree, since slotted bases conflict."""

from attrs import field, fields, frozen

from kprof.common.text import quoted, visible


@frozen
class AllocDescriptor:
    """A block of memory: where it lives, its label, its address and its size in bytes."""

    space: str = ""
    name: str = ""
    ptr: int = 0
    size: int = 0


@frozen
class Event:
    """Trait of every event. When and where it happened take no part in `==`, `hash` or `str`."""

    time_ns: int = field(default=0, kw_only=True, eq=False, repr=False)
    pid: int = field(default=0, kw_only=True, eq=False, repr=False)
    track_id: int = field(default=0, kw_only=True, eq=False, repr=False)

    def __str__(self) -> str:
        return f"{type(self).__name__}: {{{self._describe()}}}"

    def _describe(self) -> str:
        values = ((f.name, getattr(self, f.name)) for f in fields(type(self)) if f.eq)
        return ", ".join(f"{k} = {quoted(v) if isinstance(v, str) else v}" for k, v in values)


@frozen
class NamedEvent(Event):
    """Trait of the events that carry a name."""

    name: str = ""


@frozen
class BeginEvent(NamedEvent):
    """Trait of the begin of a kernel or a fence."""

    dev_id: int = 0
    event_id: int = 0


@frozen
class EndEvent(Event):
    """Trait of the end of a kernel or a fence. It repeats the `event_id` of its begin."""

    event_id: int = 0


@frozen
class DataEvent(Event):
    """Trait of an allocation or a deallocation."""

    alloc: AllocDescriptor = AllocDescriptor()

    def _describe(self) -> str:
        block = self.alloc
        return (
            f"name = {quoted(block.name)}, space = {quoted(block.space)}, "
            f"ptr = {block.ptr:#x}, size = {block.size}"
        )


@frozen
class ProfileSectionManipulationEvent(Event):
    """Trait of the events that act on an existing section."""

    section_id: int = 0


@frozen
class BeginParallelForEvent(BeginEvent):
    """A loop begins."""


@frozen
class EndParallelForEvent(EndEvent):
    """A loop ends."""


@frozen
class BeginParallelReduceEvent(BeginEvent):
    """A reduction begins."""


@frozen
class EndParallelReduceEvent(EndEvent):
    """A reduction ends."""


@frozen
class BeginParallelScanEvent(BeginEvent):
    """A prefix scan begins."""


@frozen
class EndParallelScanEvent(EndEvent):
    """A prefix scan ends."""


@frozen
class BeginFenceEvent(BeginEvent):
    """A wait for queued work begins."""


@frozen
class EndFenceEvent(EndEvent):
    """A wait for queued work ends."""


@frozen
class AllocateDataEvent(DataEvent):
    """A block of memory is allocated."""


@frozen
class DeallocateDataEvent(DataEvent):
    """A block of memory is freed."""


@frozen
class BeginDeepCopyEvent(Event):
    """A copy from `src` to `dst` begins."""

    dst: AllocDescriptor = AllocDescriptor()
    src: AllocDescriptor = AllocDescriptor()

    def _describe(self) -> str:
        src, dst = (
            f"{quoted(side.name)} ({visible(side.space)}, {side.ptr:#x})"
            for side in (self.src, self.dst)
        )
        return f"src = {src} -> dst = {dst} of size {self.src.size}"


@frozen
class EndDeepCopyEvent(Event):
    """The innermost copy on this track ends."""


@frozen
class CreateProfileSectionEvent(NamedEvent):
    """A section gets its name and id."""

    section_id: int = 0


@frozen
class StartProfileSectionEvent(ProfileSectionManipulationEvent):
    """A section starts."""


@frozen
class StopProfileSectionEvent(ProfileSectionManipulationEvent):
    """A section stops."""


@frozen
class DestroyProfileSectionEvent(ProfileSectionManipulationEvent):
    """A section will not be used again."""


@frozen
class PushRegionEvent(NamedEvent):
    """A region begins."""


@frozen
class PopRegionEvent(Event):
    """The innermost region on this track ends."""


@frozen
class ProfileEvent(NamedEvent):
    """A named instant."""


@frozen
class BeginCompileEvent(NamedEvent):
    """A function begins to be compiled, or loaded from the compiler's cache."""


@frozen
class EndCompileEvent(Event):
    """The innermost compilation on this track ends."""


@frozen
class DeviceTimeEvent(NamedEvent):
    """The device has finished a kernel, whose `event_id` this repeats, or a copy, which has 0.

    It comes after the launch's end. `start_ns` is on the scale of `time_ns`.
    """

    dev_id: int = 0
    event_id: int = 0
    start_ns: int = 0
    device_ns: int = 0


@frozen
class DualViewEvent(NamedEvent):
    """Trait of what happens to one side of a Kokkos DualView. `name` and `ptr` are that side's."""

    ptr: int = 0
    on_device: bool = False

    def _describe(self) -> str:
        return f"name = {quoted(self.name)}, ptr = {self.ptr:#x}, on_device = {self.on_device}"


@frozen
class DualViewModifyEvent(DualViewEvent):
    """One side is marked as changed."""


@frozen
class DualViewSyncEvent(DualViewEvent):
    """One side has been brought up to date, by the copy that came just before."""


@frozen
class DeclareMetadataEvent(Event):
    """Kokkos, or a program through it, states a fact about the run."""

    key: str = ""
    value: str = ""
