/* Hashing a chunk's slots, and decoding them into columns. */
#include "scan.h"

#define MAX_TIME_NS (INT64_C(1) << 62)

/* The C version of the hash in tracefile/read/chunks.py. It takes four words in each step, so that
 * the multiplications do not have to wait for each other. */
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

enum { PARENT = 0 }; /* no field has the tag 0, so that column holds the contexts' parent paths */

typedef struct {
    PyObject *by_tag; /* a dict of bytearrays, which own the memory of `columns` */
    uint64_t *columns[KP_TAG_COUNT];
    size_t length; /* of each column: the number of slots */
} field_columns;

/* The work that is left for Python to do. */
typedef struct {
    kp_list text_starts;      /* the indexes of the slots at which records that hold texts start */
    bool has_undefined_label; /* a record uses a label that was not defined before these slots */
} remaining_work;

/* Stores a field of the record at `index`. Returns false with an error set.
 * Most chunks have few fields or none, so a column is created when it gets its first value. */
static inline bool set_field(field_columns *fields, size_t tag, size_t index, uint64_t value) {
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
    fields->columns[tag][index] = value;
    return true;
}

/* The arguments of `decode`, in order. */
enum { SLOTS, IS_DEFINED, IS_TIMED, IS_KNOWN_TAG, OUT, BUFFERS };

/* Appends `start` to `starts`, if the record there is followed by as many text slots as its
 * `length` claims. Returns false if it is not, or if memory runs out. */
static bool add_text_start(const kp_slot *slots, size_t start, size_t length, size_t count, kp_list *starts) {
    if (!length || length > count - start) return false;
    for (size_t i = start + 1; i < start + length; i++)
        if ((uint8_t)slots[i].head != KP_TEXT) return false;
    uint64_t *added = kp_append(starts, sizeof *added);
    if (added) *added = start;
    return added;
}

/* Fills the columns, and returns the number of timed records. Returns -1 on an error, and for
 * anything unusual, such as damage or an unknown kind, which is left to NumPy. */
static Py_ssize_t read_records(const Py_buffer *in, field_columns *fields, remaining_work *remaining) {
    const kp_slot *restrict slots = in[SLOTS].buf;
    const uint8_t *restrict is_defined = in[IS_DEFINED].buf, *restrict is_timed = in[IS_TIMED].buf;
    const uint8_t *is_known_tag = in[IS_KNOWN_TAG].buf;
    size_t label_count = (size_t)in[IS_DEFINED].len, count = fields->length, timed = 0;
    uint64_t *restrict heads = in[OUT].buf, *restrict contexts = heads + 2 * count;
    int64_t *restrict times = (int64_t *)heads + count, latest = INT64_MIN;
    uint64_t context = 0, parent = 0;
    for (size_t next = 0; next < count;) {
        uint64_t head = slots[next].head, ref = head >> KP_REF_SHIFT, value = slots[next++].value;
        unsigned kind = (uint8_t)head, length = (uint16_t)(head >> KP_LENGTH_SHIFT);
        if (KP_RARE(!is_timed[kind])) {
            if (kind == KP_LABEL || kind == KP_META || kind == KP_ATTACHMENT || kind == KP_STACKS) {
                if (!add_text_start(slots, next - 1, length, count, &remaining->text_starts)) return -1;
                next += length - 1;
            } else if (length != 1 || (kind != KP_CONTEXT && kind != KP_NEXT_ID)) {
                return -1;
            } else if (kind == KP_CONTEXT) {
                context = value;
                parent = ref;
            }
            continue;
        }
        if (KP_RARE((int64_t)value >= MAX_TIME_NS)) return -1;
        if (KP_RARE(ref >= label_count || !is_defined[ref])) remaining->has_undefined_label = true;
        if (KP_RARE(parent) && !set_field(fields, PARENT, timed, parent)) return -1;
        for (; KP_RARE(length != 1); length--, next++) {
            if (!length || next == count || (uint8_t)slots[next].head != KP_FIELD) return -1;
            size_t tag = slots[next].head >> KP_REF_SHIFT;
            if (KP_RARE(tag >= KP_TAG_COUNT)) continue;
            /* A tag that already has a column is known, unless that is the column of parents. */
            if (tag != PARENT && fields->columns[tag]) fields->columns[tag][timed] = slots[next].value;
            else if (is_known_tag[tag] && !set_field(fields, tag, timed, slots[next].value)) return -1;
        }
        heads[timed] = head;
        times[timed] = latest = Py_MAX(latest, (int64_t)value);
        contexts[timed++] = context;
    }
    return (Py_ssize_t)timed;
}

/* The C version of `Decoder.decode` in tracefile/read/decode.py, for slots with nothing unusual. */
PyObject *kp_decode(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer in[BUFFERS];
    Py_ssize_t timed = -1;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*", &in[SLOTS], &in[IS_DEFINED], &in[IS_TIMED],
                          &in[IS_KNOWN_TAG], &in[OUT]))
        return NULL;
    field_columns fields = {PyDict_New(), .length = kp_words(&in[SLOTS]) / 2};
    remaining_work remaining = {0};
    if (in[IS_TIMED].len != KP_KIND_COUNT || in[IS_KNOWN_TAG].len != KP_TAG_COUNT ||
        kp_words(&in[OUT]) != 3 * fields.length)
        PyErr_SetString(PyExc_ValueError, "an argument has the wrong size");
    else if (fields.by_tag)
        timed = read_records(in, &fields, &remaining);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&in[i]);
    PyObject *result = NULL;
    if (timed >= 0)
        result = Py_BuildValue("nONO", timed, fields.by_tag, kp_bytes(&remaining.text_starts, 8),
                               remaining.has_undefined_label ? Py_True : Py_False);
    else if (!PyErr_Occurred())
        result = Py_NewRef(Py_None);
    Py_XDECREF(fields.by_tag);
    PyMem_Free(remaining.text_starts.items);
    return result;
}
