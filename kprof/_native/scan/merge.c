/* The C version of `_merge_with_numpy` in tracefile/read/batch.py. It keeps the batches in a heap,
 * ordered by the time of their next record, and copies a whole run of records at each step. */
#include "scan.h"

/* How far the merge has got in one batch. */
typedef struct {
    int64_t next_ns;
    const Py_buffer *columns; /* times first; an earlier batch's columns have a lower address */
    size_t position;
} cursor;

/* Returns whether a record of `item`, with the time `ns`, comes before the next one of `other`.
 * Ties go to the earlier batch. */
static inline bool is_before(int64_t ns, const cursor *item, const cursor *other) {
    return ns < other->next_ns || (ns == other->next_ns && item->columns < other->columns);
}

/* Returns the index of the earlier child, which may lie past the heap's end. */
static inline size_t earlier_child(const cursor *heap, size_t size, size_t index) {
    size_t left = 2 * index + 1;
    return left + (left + 1 < size && is_before(heap[left + 1].next_ns, &heap[left + 1], &heap[left]));
}

/* Puts `item` at `index` in the heap, and moves it down until the heap is in order. */
static inline void sift_down(cursor *heap, size_t size, size_t index, cursor item) {
    for (size_t child; (child = earlier_child(heap, size, index)) < size; index = child) {
        if (is_before(item.next_ns, &item, &heap[child])) break;
        heap[index] = heap[child];
    }
    heap[index] = item;
}

/* Writes every record to `out`, which has `width` rows of `total` words. */
static void write_merged(cursor *heap, size_t size, size_t width, int64_t *out, size_t total) {
    for (size_t index = size / 2; index--;) sift_down(heap, size, index, heap[index]);
    while (size) {
        cursor first = heap[0];
        const int64_t *times = first.columns->buf;
        size_t length = kp_words(first.columns), end = size > 1 ? first.position + 1 : length;
        const cursor *second = &heap[earlier_child(heap, size, 0)];
        while (end < length && is_before(times[end], &first, second)) end++;
        size_t run = end - first.position;
        for (size_t column = 0; column < width; column++) {
            const int64_t *from = (const int64_t *)first.columns[column].buf + first.position;
            if (run == 1) out[column * total] = *from; /* usual for threads that run at once */
            else memcpy(out + column * total, from, run * sizeof *from);
        }
        out += run;
        if (end < length) {
            first.position = end;
            first.next_ns = times[end];
        } else {
            first = heap[--size];
        }
        sift_down(heap, size, 0, first);
    }
}

/* Merges the batches in `in`, which has `count` columns in all. Returns false with an error set. */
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
    if (fits && kp_words(out) == total * width) write_merged(heap, size, width, out->buf, total);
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
    else if (width < 1) PyErr_SetString(PyExc_ValueError, "each batch needs a column of times");
    else
        while (held < count && PyObject_GetBuffer(PyTuple_GET_ITEM(columns, held), &in[held], PyBUF_SIMPLE) == 0) held++;
    bool done = !PyErr_Occurred() && merge(in, count, (size_t)width, &out);
    while (held) PyBuffer_Release(&in[--held]);
    PyMem_Free(in);
    PyBuffer_Release(&out);
    return done ? Py_NewRef(Py_None) : NULL;
}
