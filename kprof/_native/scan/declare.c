/* The C version of `_add_up_with_numpy` in analysis/aggregate/declared.py. */
#include "scan.h"

/* The arguments of `declare`, in order. */
enum { HEAD, AMOUNT, ROWS, SUMS, BUFFERS };

/* The number of begins with an amount, and the sums of the amounts' low and high 32 bits. */
typedef struct {
    uint64_t spans, low, high;
} row_sums;

/* Returns false if the columns differ in length, or a label has no row. */
static bool add_up(const Py_buffer *in) {
    const uint64_t *heads = in[HEAD].buf, *row_of_label = in[ROWS].buf;
    const int64_t *amounts = in[AMOUNT].buf;
    size_t count = kp_words(&in[HEAD]), label_count = kp_words(&in[ROWS]);
    size_t row_count = (size_t)in[SUMS].len / sizeof(row_sums);
    if (in[AMOUNT].len != in[HEAD].len) return false;
    for (size_t i = 0; i < count; i++) {
        if (amounts[i] < 0 || (uint8_t)heads[i] != KP_BEGIN) continue;
        uint64_t label = heads[i] >> KP_REF_SHIFT, amount = (uint64_t)amounts[i];
        if (KP_RARE(label >= label_count || row_of_label[label] >= row_count)) return false;
        row_sums *sums = (row_sums *)in[SUMS].buf + row_of_label[label];
        sums->spans++;
        sums->low += (uint32_t)amount;
        sums->high += amount >> 32;
    }
    return true;
}

PyObject *kp_declare(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer in[BUFFERS];
    if (!PyArg_ParseTuple(args, "y*y*y*w*", &in[HEAD], &in[AMOUNT], &in[ROWS], &in[SUMS])) return NULL;
    bool fits = add_up(in);
    for (int i = 0; i < BUFFERS; i++) PyBuffer_Release(&in[i]);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "a span has no row, or no amount");
}
