/* Checking a chunk's slots, and turning them into columns. */
#include "scan.h"

#define MAX_TIME_NS (INT64_C(1) << 62)

/* The twin of `chunks._hash`. Four words at a step, so that the products do not wait in line. */
PyObject *kp_hash(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer buffer;
    unsigned long long hash;
    if (!PyArg_ParseTuple(args, "y*K", &buffer, &hash)) return NULL;
    const uint64_t k = KP_HASH_FACTOR, k2 = k * k, k3 = k2 * k, k4 = k2 * k2, *word = buffer.buf;
    size_t left = kp_words(&buffer);
    for (; left >= 4; left -= 4, word += 4)
        hash = (hash + word[0]) * k4 + (word[1] * k3 + word[2] * k2 + word[3] * k);
    for (; left; left--) hash = (hash + *word++) * k;
    PyBuffer_Release(&buffer);
    return PyLong_FromUnsignedLongLong(hash);
}

enum { PARENT = 0, TAGS = 64 }; /* no field has the tag 0 */

typedef struct {
    PyObject *by_tag; /* a dict of bytearrays */
    uint64_t *columns[TAGS];
    size_t length;
} field_columns;

typedef struct {
    kp_list texts; /* the slots at which they start */
    bool unknown;  /* a label was not defined before these slots */
} for_python;

/* Most chunks have few fields or none, so a column is made at its first value. */
static inline bool set_field(field_columns *fields, size_t tag, size_t at, uint64_t value) {
    if (KP_RARE(!fields->columns[tag])) {
        PyObject *column = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)fields->length * 8);
        PyObject *key = column ? PyLong_FromSize_t(tag) : NULL;
        if (key && PyDict_SetItem(fields->by_tag, key, column) == 0)
            fields->columns[tag] =
                memset(PyByteArray_AS_STRING(column), tag == PARENT ? 0 : -1, fields->length * 8);
        Py_XDECREF(key);
        Py_XDECREF(column);
        if (!fields->columns[tag]) return false;
    }
    fields->columns[tag][at] = value;
    return true;
}

enum { SLOTS, DEFINED, IS_TIMED, OUT, BUFFERS };

/* Notes where a text starts, if it is as long as it claims. */
static bool note_text(const kp_slot *slots, size_t start, size_t length, size_t count, kp_list *texts) {
    if (!length || length > count - start) return false;
    for (size_t at = start + 1; at < start + length; at++)
        if ((uint8_t)slots[at].head != KP_TEXT) return false;
    uint64_t *noted = kp_append(texts, sizeof *noted);
    if (noted) *noted = start;
    return noted;
}

/* Returns how many records are timed, or -1 at anything unusual. */
static Py_ssize_t read_records(const Py_buffer *in, size_t last_tag, field_columns *fields, for_python *left) {
    const kp_slot *restrict slots = in[SLOTS].buf;
    const uint8_t *restrict defined = in[DEFINED].buf, *restrict is_timed = in[IS_TIMED].buf;
    size_t label_count = (size_t)in[DEFINED].len, count = fields->length, timed = 0;
    uint64_t *restrict heads = in[OUT].buf, *restrict contexts = heads + 2 * count;
    int64_t *restrict times = (int64_t *)heads + count, latest = INT64_MIN;
    uint64_t context = 0, parent = 0;
    for (size_t at = 0; at < count;) {
        uint64_t head = slots[at].head, ref = head >> KP_REF_SHIFT, value = slots[at++].value;
        unsigned kind = (uint8_t)head, length = (uint16_t)(head >> KP_LENGTH_SHIFT);
        if (KP_RARE(!is_timed[kind])) {
            if (kind == KP_LABEL || kind == KP_META) {
                if (!note_text(slots, at - 1, length, count, &left->texts)) return -1;
                at += length - 1;
            } else if (length != 1 || (kind != KP_CONTEXT && kind != KP_NEXT_ID)) return -1;
            else if (kind == KP_CONTEXT) context = value, parent = ref;
            continue;
        }
        if (KP_RARE((int64_t)value >= MAX_TIME_NS)) return -1;
        if (KP_RARE(ref >= label_count || !defined[ref])) left->unknown = true;
        if (KP_RARE(parent) && !set_field(fields, PARENT, timed, parent)) return -1;
        for (; KP_RARE(length != 1); length--, at++) {
            if (!length || at == count || (uint8_t)slots[at].head != KP_FIELD) return -1;
            size_t tag = slots[at].head >> KP_REF_SHIFT;
            if (tag && tag <= last_tag && !set_field(fields, tag, timed, slots[at].value)) return -1;
        }
        heads[timed] = head;
        times[timed] = latest = Py_MAX(latest, (int64_t)value);
        contexts[timed++] = context;
    }
    return (Py_ssize_t)timed;
}

/* What `Decoder.decode` does, for the usual slots. */
PyObject *kp_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer in[BUFFERS];
    Py_ssize_t last_tag, timed = -1;
    if (!PyArg_ParseTuple(args, "y*y*y*nw*", &in[SLOTS], &in[DEFINED], &in[IS_TIMED], &last_tag, &in[OUT]))
        return NULL;
    field_columns fields = {PyDict_New(), .length = kp_words(&in[SLOTS]) / 2};
    for_python left = {0};
    if (in[IS_TIMED].len != 256 || (size_t)last_tag >= TAGS || kp_words(&in[OUT]) != 3 * fields.length)
        PyErr_SetString(PyExc_ValueError, "an argument has the wrong size");
    else if (fields.by_tag)
        timed = read_records(in, (size_t)last_tag, &fields, &left);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&in[i]);
    PyObject *result = NULL;
    if (timed >= 0)
        result = Py_BuildValue("nONO", timed, fields.by_tag, kp_bytes(&left.texts, 8), left.unknown ? Py_True : Py_False);
    else if (!PyErr_Occurred())
        result = Py_NewRef(Py_None);
    Py_XDECREF(fields.by_tag);
    PyMem_Free(left.texts.items);
    return result;
}
