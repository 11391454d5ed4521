"""Reading the totals of host memory from a `helpers.Result`."""


def host_memory(result):
    (memory,) = [memory for memory in result["memory"] if memory["space"] == "Host"]
    return memory


def totals(result):
    """Return the peak, live and allocated bytes, and the number of allocations."""
    keys = ("peak_bytes", "live_bytes", "allocated_bytes", "allocations")
    return tuple(host_memory(result)[key] for key in keys)


def bytes_by_row(result):
    """Return the bytes that were allocated in each row, by its name."""
    return {row["name"]: row["allocated_bytes"] for row in result["rows"]}


def at_peak(result):
    """Return the bytes that were live at the peak, by the allocation's name."""
    return {block["name"]: block["bytes"] for block in host_memory(result)["at_peak"]}
