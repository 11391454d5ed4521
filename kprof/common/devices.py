"""Device ids, in Kokkos's layout: 8 bits of space, 7 of device and 17 of instance."""

_SPACES = ("Serial", "OpenMP", "Cuda", "HIP", "OpenMPTarget", "HPX", "Threads", "SYCL", "OpenACC")


def device_id(space: str, device: int = 0, instance: int = 1) -> int:
    """Return the `dev_id` of an execution space. Instances count from 1; 0 means all of them."""
    if space not in _SPACES:
        raise ValueError(f"unknown space {space!r}; use one of {', '.join(_SPACES)}")
    if not (0 <= device < 1 << 7 and 0 <= instance < 1 << 17):
        raise ValueError(
            f"device must be 0 to 127 and instance 0 to 131071, not {device} and {instance}"
        )
    return _SPACES.index(space) << 24 | device << 17 | instance


def space_name(dev_id: int) -> str:
    """Return the name of the execution space in a `dev_id`, such as "Serial" or "Cuda"."""
    index = dev_id >> 24
    return _SPACES[index] if 0 <= index < len(_SPACES) else "Unknown"


SERIAL = device_id("Serial")
THREADS = device_id("Threads")
