"""Device ids (`dev_id`), in Kokkos's layout.

From the top bit down: 8 bits for the execution space, 7 for the device and 17 for the instance.
"""

SPACES = ("Serial", "OpenMP", "Cuda", "HIP", "OpenMPTarget", "HPX", "Threads", "SYCL", "OpenACC")
HOST_SPACES = ("Serial", "OpenMP", "Threads", "HPX")
SPACE_SHIFT = 24
#: The values of `dev_id >> SPACE_SHIFT` for the host spaces: a quick test to run on every event.
HOST_INDEXES = frozenset(map(SPACES.index, HOST_SPACES))
_DEVICE_SHIFT = 17
_DEVICES = 1 << (SPACE_SHIFT - _DEVICE_SHIFT)
#: The number of instance ids that one device has.
INSTANCES_PER_DEVICE = 1 << _DEVICE_SHIFT


def device_id(space: str, device: int = 0, instance: int = 1) -> int:
    """Return the `dev_id` of an execution space. Instances count from 1; 0 means all of them."""
    if space not in SPACES:
        raise ValueError(f"unknown space {space!r}; use one of {', '.join(SPACES)}")
    if not (0 <= device < _DEVICES and 0 <= instance < INSTANCES_PER_DEVICE):
        raise ValueError(
            f"device must be 0 to 127 and instance 0 to 131071, not {device} and {instance}"
        )
    return SPACES.index(space) << SPACE_SHIFT | device << _DEVICE_SHIFT | instance


def space_name(dev_id: int) -> str:
    """Return the name of the execution space in a `dev_id`, such as "Serial" or "Cuda"."""
    index = dev_id >> SPACE_SHIFT
    return SPACES[index] if 0 <= index < len(SPACES) else "Unknown"


def device_and_instance(dev_id: int) -> tuple[int, int]:
    """Return the device number and the instance number in a `dev_id`."""
    return (dev_id >> _DEVICE_SHIFT) % _DEVICES, dev_id % INSTANCES_PER_DEVICE


SERIAL = device_id("Serial")
THREADS = device_id("Threads")
