"""The event classes.

A trait is a base class that groups event types. Each class has a single base, because Python does
not allow several bases that all have slots.
"""

from attrs import field, fields, frozen

from kprof.common.text import quoted, visible


@frozen
class AllocDescriptor:
    """Describes an allocation, or one side of a copy.

    Attributes:
        space: The name of its memory space, such as "Host" or "Cuda".
        name: Its label.
        ptr: Its address.
        size: Its size in bytes.
    """

    space: str = ""
    name: str = ""
    ptr: int = 0
    size: int = 0


@frozen
class Event:
    """The base class of every event. Subclass it with `@attrs.frozen` for use with `kprof.emit`.

    These keyword-only attributes are ignored by `==`, `hash`, `repr` and `str`:
        time_ns: When the event happened, on the same clock as `time.monotonic_ns()`.
        pid: The id of its process.
        track_id: Its track (thread or task) within that process. Spans nest on a track.
    """

    time_ns: int = field(default=0, kw_only=True, eq=False, repr=False)
    pid: int = field(default=0, kw_only=True, eq=False, repr=False)
    track_id: int = field(default=0, kw_only=True, eq=False, repr=False)

    def __str__(self) -> str:
        return f"{type(self).__name__}: {{{self._describe()}}}"

    def _describe(self) -> str:
        """Return the fields as text, for `__str__`."""
        values = ((f.name, getattr(self, f.name)) for f in fields(type(self)) if f.eq)
        return ", ".join(f"{k} = {quoted(v) if isinstance(v, str) else v}" for k, v in values)


@frozen
class NamedEvent(Event):
    """Trait of the events that have a `name`."""

    name: str = ""


@frozen
class BeginEvent(NamedEvent):
    """Trait of the events that begin a kernel or a fence.

    Attributes:
        name: The kernel's or the fence's name.
        dev_id: Its execution space, device and instance. See `device_id` and `space_name`.
        event_id: A number that is unique within the process, and that the end event repeats.
    """

    dev_id: int = 0
    event_id: int = 0


@frozen
class EndEvent(Event):
    """Trait of the events that end a kernel or a fence. `event_id` is that of the begin."""

    event_id: int = 0


@frozen
class DataEvent(Event):
    """Trait of allocations and deallocations. `alloc` describes the memory."""

    alloc: AllocDescriptor = AllocDescriptor()

    def _describe(self) -> str:
        alloc = self.alloc
        return (
            f"name = {quoted(alloc.name)}, space = {quoted(alloc.space)}, "
            f"ptr = {alloc.ptr:#x}, size = {alloc.size}"
        )


@frozen
class ProfileSectionManipulationEvent(Event):
    """Trait of the events that start, stop or destroy a section.

    `section_id` is that of the `CreateProfileSectionEvent`, which has the section's name.
    """

    section_id: int = 0


@frozen
class BeginParallelForEvent(BeginEvent):
    """A kernel of kind "for" begins. See `BeginEvent` for the fields."""


@frozen
class EndParallelForEvent(EndEvent):
    """The "for" kernel with this `event_id` ends."""


@frozen
class BeginParallelReduceEvent(BeginEvent):
    """A reduction kernel begins. See `BeginEvent` for the fields."""


@frozen
class EndParallelReduceEvent(EndEvent):
    """The reduction kernel with this `event_id` ends."""


@frozen
class BeginParallelScanEvent(BeginEvent):
    """A prefix scan kernel begins. See `BeginEvent` for the fields."""


@frozen
class EndParallelScanEvent(EndEvent):
    """The prefix scan kernel with this `event_id` ends."""


@frozen
class BeginFenceEvent(BeginEvent):
    """A fence, which is a wait for queued work, begins. See `BeginEvent` for the fields."""


@frozen
class EndFenceEvent(EndEvent):
    """The fence with this `event_id` ends."""


@frozen
class AllocateDataEvent(DataEvent):
    """The memory that `alloc` describes is allocated."""


@frozen
class DeallocateDataEvent(DataEvent):
    """The memory that `alloc` describes is freed."""


@frozen
class BeginDeepCopyEvent(Event):
    """A copy of `src.size` bytes from `src` to `dst` begins."""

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
    """A section is created with this `name`. Its later events have only its `section_id`.

    A section is a named interval that can be started and stopped many times, and need not nest.
    """

    section_id: int = 0


@frozen
class StartProfileSectionEvent(ProfileSectionManipulationEvent):
    """The section with this `section_id` starts."""


@frozen
class StopProfileSectionEvent(ProfileSectionManipulationEvent):
    """The section with this `section_id` stops."""


@frozen
class DestroyProfileSectionEvent(ProfileSectionManipulationEvent):
    """The section with this `section_id` will not be used again."""


@frozen
class PushRegionEvent(NamedEvent):
    """A region with this `name` begins on this track."""


@frozen
class PopRegionEvent(Event):
    """The innermost region on this track ends."""


@frozen
class ProfileEvent(NamedEvent):
    """A mark: an instant with a `name`, as from `kprof.mark`."""


@frozen
class BeginCompileEvent(NamedEvent):
    """Compilation of the function `name` begins, or its loading from the compiler's cache."""


@frozen
class EndCompileEvent(Event):
    """The innermost compilation on this track ends."""


@frozen
class DeviceTimeEvent(NamedEvent):
    """Reports how long a device took to run a kernel or a copy.

    It arrives some time after the end event of the launch, once the device has finished.

    Attributes:
        name: The kernel's or the copy's name.
        dev_id: The device, as in `BeginEvent`.
        event_id: That of the kernel's begin event, or 0 for a copy.
        start_ns: When the device started, on the same clock as `time_ns`.
        device_ns: How long the device took, in nanoseconds.
    """

    dev_id: int = 0
    event_id: int = 0
    start_ns: int = 0
    device_ns: int = 0


@frozen
class DualViewEvent(NamedEvent):
    """Trait of the events of a Kokkos DualView, which has a host side and a device side.

    `on_device` says which side the event is about. `name` and `ptr` are that side's label and
    address.
    """

    ptr: int = 0
    on_device: bool = False

    def _describe(self) -> str:
        return f"name = {quoted(self.name)}, ptr = {self.ptr:#x}, on_device = {self.on_device}"


@frozen
class DualViewModifyEvent(DualViewEvent):
    """One side of a DualView is marked as modified."""


@frozen
class DualViewSyncEvent(DualViewEvent):
    """One side of a DualView has been updated from the other, by the preceding copy."""


@frozen
class DeclareMetadataEvent(Event):
    """Kokkos, or a program that uses it, declares a `key` and a `value` that describe the run."""

    key: str = ""
    value: str = ""
