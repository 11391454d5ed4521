/* The twin of `batch._merge_columns`: a heap of the parts, from which whole runs are taken. */
#include "scan.h"

typedef struct {
    int64_t next_ns;
    const Py_buffer *columns; /* times first; an earlier part's lie at a lower address */
    size_t at;
} cursor;

static inline bool is_before(int64_t ns, const cursor *one, const cursor *other) {
    return ns < other->next_ns || (ns == other->next_ns && one->columns < other->columns);
}

/* Returns the place of the earlier child, which may lie past the heap's end. */
static inline size_t child_of(const cursor *heap, size_t size, size_t place) {
    size_t left = 2 * place + 1;
    return left + (left + 1 < size && is_before(heap[left + 1].next_ns, &heap[left + 1], &heap[left]));
}

static inline void sink(cursor *heap, size_t size, size_t place, cursor one) {
    for (size_t child; (child = child_of(heap, size, place)) < size; place = child) {
        if (is_before(one.next_ns, &one, &heap[child])) break;
        heap[place] = heap[child];
    }
    heap[place] = one;
}

static void drain(cursor *heap, size_t size, size_t width, int64_t *out, size_t total) {
    for (size_t place = size / 2; place--;) sink(heap, size, place, heap[place]);
    while (size) {
        cursor first = heap[0];
        const int64_t *times = first.columns->buf;
        size_t length = kp_words(first.columns), end = size > 1 ? first.at + 1 : length;
        const cursor *second = &heap[child_of(heap, size, 0)];
        while (end < length && is_before(times[end], &first, second)) end++;
        size_t run = end - first.at;
        for (size_t column = 0; column < width; column++) {
            const int64_t *from = (const int64_t *)first.columns[column].buf + first.at;
            if (run == 1) out[column * total] = *from; /* usual for threads that run at once */
            else memcpy(out + column * total, from, run * sizeof *from);
        }
        out += run;
        if (end < length) first.at = end, first.next_ns = times[end];
        else first = heap[--size];
        sink(heap, size, 0, first);
    }
}

static bool merge(const Py_buffer *in, size_t count, size_t width, const Py_buffer *out) {
    cursor *heap = PyMem_Calloc(count / width + 1, sizeof *heap);
    if (!heap) return PyErr_NoMemory();
    size_t size = 0, total = 0;
    bool fits = count % width == 0;
    for (size_t i = 0; i < count; i++) {
        fits &= in[i].len == in[i - i % width].len;
        if (i % width || !kp_words(&in[i])) continue;
        total += kp_words(&in[i]);
        if (fits) heap[size++] = (cursor){*(const int64_t *)in[i].buf, &in[i], 0};
    }
    if (fits && kp_words(out) == total * width) drain(heap, size, width, out->buf, total);
    else PyErr_SetString(PyExc_ValueError, "the columns differ in length");
    PyMem_Free(heap);
    return !PyErr_Occurred();
}

PyObject *kp_merge(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *columns;
    Py_ssize_t width;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "O!nw*", &PyTuple_Type, &columns, &width, &out)) return NULL;
    size_t count = (size_t)PyTuple_GET_SIZE(columns), held = 0;
    Py_buffer *in = PyMem_Calloc(count + 1, sizeof *in);
    if (!in) PyErr_NoMemory();
    else if (width < 1) PyErr_SetString(PyExc_ValueError, "a part needs its times");
    else
        while (held < count && PyObject_GetBuffer(PyTuple_GET_ITEM(columns, held), &in[held], PyBUF_SIMPLE) == 0) held++;
    bool done = !PyErr_Occurred() && merge(in, count, (size_t)width, &out);
    while (held) PyBuffer_Release(&in[--held]);
    PyMem_Free(in);
    PyBuffer_Release(&out);
    return done ? Py_NewRef(Py_None) : NULL;
}
