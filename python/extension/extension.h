/* What the parts of dgjit._native share. A function that returns bool has set a Python exception if that is false.
 * All state is guarded by the GIL. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/arith.h"
#include "dgjit/dgjit.h"

#include <stdbool.h>

/* Raises the class that dgjit._errors has for `status`. The format is PyUnicode_FromFormat's. */
void raise_status(dg_status status, const char *format, ...);
#define REFUSE(...) (raise_status(DG_INVALID, __VA_ARGS__), false)
/* Raises dg_last_error unless the status is DG_OK. */
bool succeeded(dg_status status);

/* Takes over `value`, which is null if making it raised. */
bool put_item(PyObject *dict, const char *key, PyObject *value);

/* Made on first use, since engines set the DG_* variables after importing. Null after an error. */
dg_context *process_context(void);

/* Null unless the process has loaded the driver, and that has the function. It raises nothing. */
void *driver_function(const char *name);

/* What dgjit.Options packs into one integer. */
typedef struct {
    dg_queue queue;
    bool launch;
    int64_t prepare_rows;
} call_options;

bool options_read(PyObject *code, call_options *options);

/* Each adds its part's functions to the module. */
bool framework_export(PyObject *module);
bool graph_holds_export(PyObject *module);
bool moe_export(PyObject *module);
bool operators_export(PyObject *module);
bool outputs_export(PyObject *module);
bool user_kernels_export(PyObject *module);
bool weights_export(PyObject *module);
