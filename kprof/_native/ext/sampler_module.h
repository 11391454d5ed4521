/* What the Python module's side of the sampler declares. */
#ifndef KPROF_SAMPLER_MODULE_H
#define KPROF_SAMPLER_MODULE_H

#include "free_threading.h"
#include "sampler.h"

/* python_frames.c knows the frames of these versions. */
#if KP_HAS_SAMPLER && PY_VERSION_HEX < 0x03100000 && \
    (PY_MINOR_VERSION == 14 || !defined(Py_GIL_DISABLED))
#define KP_CAN_SAMPLE_PYTHON 1
#else
#define KP_CAN_SAMPLE_PYTHON 0
#endif

/* python_frames.c */
extern const kp_interpreter python_interpreter;
/* Says whether the files whose paths start with `prefix` are the program's own. Returns false if
 * there is no room for the rule. The caller holds the setup lock. */
bool add_file_rule(const char *prefix, bool is_own);

/* sampler.c. These are added to the module. */
extern PyMethodDef sampler_functions[];

#endif
