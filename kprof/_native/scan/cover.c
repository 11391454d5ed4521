/* The twin of `Coverage._add_columns`. */
#include "scan.h"

PyObject *kp_cover(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer kind_buffer, time_buffer;
    long long open, last_ns;
    int paused;
    if (!PyArg_ParseTuple(args, "y*y*LLp", &kind_buffer, &time_buffer, &open, &last_ns, &paused))
        return NULL;
    static const int8_t steps[256] = {
        [KP_BEGIN] = 1, [KP_SECTION_START] = 1, [KP_END] = -1, [KP_SECTION_STOP] = -1};
    const uint8_t *kinds = kind_buffer.buf;
    const int64_t *times = time_buffer.buf;
    size_t count = Py_MIN((size_t)kind_buffer.len, kp_words(&time_buffer));
    int64_t depth = open, before = last_ns;
    uint64_t covered_ns = 0, paused_ns = 0;
    for (size_t i = 0; i < count;) {
        uint64_t from = (uint64_t)before, inside = 0;
        uint8_t kind;
        do { /* up to the next pause or resume */
            int64_t now = Py_MAX(times[i], before);
            inside += depth > 0 ? (uint64_t)now - (uint64_t)before : 0;
            depth += steps[kind = kinds[i]];
            before = now;
        } while (++i < count && kind != KP_PAUSE && kind != KP_RESUME);
        covered_ns += inside;
        if (paused) paused_ns += (uint64_t)before - from - inside;
        if (kind == KP_PAUSE || kind == KP_RESUME) paused = kind == KP_PAUSE;
    }
    PyBuffer_Release(&kind_buffer);
    PyBuffer_Release(&time_buffer);
    return Py_BuildValue("LLLLN", (long long)covered_ns, (long long)paused_ns, (long long)depth,
                         (long long)before, PyBool_FromLong(paused));
}
