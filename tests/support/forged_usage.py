"""Forged parallel loops and resource usage, for the files of `forged.File`."""

from kprof.tracefile import layout as fmt
from kprof.tracefile.usage import Usage
from support.forged import MS, label

LOOP = label("step: loop at line 7", fmt.LOOP, file="/src/app.py", line=7)


def launch(file, elapsed_ns, busy_ns, preempted_ns=(), team=None, loop=LOOP):
    """Write one launch of a loop. Of its `team` of workers, those in `busy_ns` ran."""
    start_ns = file.ns
    file.ns += elapsed_ns
    idle_ns = max(busy_ns) * (team or len(busy_ns)) - sum(busy_ns)
    file.put(fmt.LOOP_END, loop, 0, {fmt.FIELD_STARTED: start_ns, fmt.FIELD_IDLE: idle_ns})
    for index, ns in enumerate(busy_ns):
        fields = {fmt.FIELD_THREAD: 10 + index, fmt.FIELD_BUSY: ns}
        if preempted_ns:
            fields[fmt.FIELD_PREEMPTED] = preempted_ns[index]
        file.put(fmt.LOOP_WORKER, loop, 0, fields)


def end_with_usage(file, cpu_ms, wait_ms, threads=1, cores=range(8), ending=fmt.EXITED, **others):
    """End a file on a machine with 8 cores. Its `threads` have shared the wait equally."""
    usage = Usage(
        time_ns=file.ns,
        cpu_ns=cpu_ms * MS,
        wait_ns=wait_ms * MS,
        delay_ns=wait_ms * MS // threads,
        busy_threads=threads,
        max_rss_bytes=50 * 10**6,
        max_rss_bound_bytes=50 * 10**6,
        machine_cores=8,
        quota_millicores=0,
        throttled_ns=0,
        affinity=sum(1 << core for core in cores),
    )
    file.writer.write_usage(usage._replace(**others))
    return file.end(ending)
