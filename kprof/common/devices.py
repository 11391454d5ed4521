"""Device ids, in Kokkos's layout: 8 bits of space, 7 of device and 17 of instance."""

SPACES = ("Serial", "OpenMP", "Cuda", "HIP", "OpenMPTarget", "HPX", "Threads", "SYCL", "OpenACC")
HOST_SPACES = ("Serial", "OpenMP", "Threads", "HPX")
SPACE_SHIFT = 24
#: What `dev_id >> SPACE_SHIFT` is for those, for code that tests every event.
HOST_INDEXES = frozenset(map(SPACES.index, HOST_SPACES))
INSTANCES = 1 << 17


def device_id(space: str, device: int = 0, instance: int = 1) -> int:
    """Return the `dev_id` of an execution space. Instances count from 1; 0 means all of them."""
    if space not in SPACES:
        raise ValueError(f"unknown space {space!r}; use one of {', '.join(SPACES)}")
    if not (0 <= device < 1 << 7 and 0 <= instance < INSTANCES):
        raise ValueError(
            f"device must be 0 to 127 and instance 0 to 131071, not {device} and {instance}"
        )
    return SPACES.index(space) << SPACE_SHIFT | device << 17 | instance


def space_name(dev_id: int) -> str:
    """Return the name of the execution space in a `dev_id`, such as "Serial" or "Cuda"."""
    index = dev_id >> SPACE_SHIFT
    return SPACES[index] if 0 <= index < len(SPACES) else "Unknown"


def device_and_instance(dev_id: int) -> tuple[int, int]:
    return dev_id >> 17 & 0x7F, dev_id % INSTANCES


SERIAL = device_id("Serial")
THREADS = device_id("Threads")
