/* The C version of `Coverage._add_with_numpy` in analysis/intervals.py. */
#include "scan.h"

PyObject *kp_cover(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer kind_buffer, time_buffer;
    long long open_count, last_ns;
    int paused;
    if (!PyArg_ParseTuple(args, "y*y*LLp", &kind_buffer, &time_buffer, &open_count, &last_ns, &paused))
        return NULL;
    /* By kind of record: the change in the number of open spans. */
    static const int8_t steps[KP_KIND_COUNT] = {
        [KP_BEGIN] = 1, [KP_SECTION_START] = 1, [KP_END] = -1, [KP_SECTION_STOP] = -1};
    const uint8_t *kinds = kind_buffer.buf;
    const int64_t *times = time_buffer.buf;
    size_t count = Py_MIN((size_t)kind_buffer.len, kp_words(&time_buffer));
    int64_t depth = open_count, previous_ns = last_ns;
    uint64_t covered_ns = 0, paused_ns = 0;
    for (size_t i = 0; i < count;) {
        uint64_t start_ns = (uint64_t)previous_ns, in_spans_ns = 0;
        uint8_t kind;
        do { /* up to the next pause or resume, which keeps `paused` out of the inner loop */
            int64_t now_ns = Py_MAX(times[i], previous_ns);
            in_spans_ns += depth > 0 ? (uint64_t)now_ns - (uint64_t)previous_ns : 0;
            kind = kinds[i];
            depth += steps[kind];
            previous_ns = now_ns;
        } while (++i < count && kind != KP_PAUSE && kind != KP_RESUME);
        covered_ns += in_spans_ns;
        if (paused) paused_ns += (uint64_t)previous_ns - start_ns - in_spans_ns;
        if (kind == KP_PAUSE || kind == KP_RESUME) paused = kind == KP_PAUSE;
    }
    PyBuffer_Release(&kind_buffer);
    PyBuffer_Release(&time_buffer);
    return Py_BuildValue("LLLLN", (long long)covered_ns, (long long)paused_ns, (long long)depth,
                         (long long)previous_ns, PyBool_FromLong(paused));
}
