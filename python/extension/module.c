#include "extension.h"

#include <dlfcn.h>
#include <stdarg.h>

/* The bit of dgjit.Options' code that is the extension's own. Those below it are dg_queue.flags. */
enum { NO_LAUNCH = 0x8000 };

static dg_context *context;

void raise_status(dg_status status, const char *format, ...) {
    PyErr_Clear();
    va_list values;
    va_start(values, format);
    PyObject *message = PyUnicode_FromFormatV(format, values);
    va_end(values);
    PyObject *errors = message ? PyImport_ImportModule("dgjit._errors") : NULL;
    PyObject *error = errors ? PyObject_CallMethod(errors, "error_for", "iO", status, message) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(message);
}

bool succeeded(dg_status status) {
    if (status != DG_OK)
        raise_status(status, "%s", dg_last_error());
    return status == DG_OK;
}

/* It is never destroyed: CUDA graphs may hold its kernels for as long as the process lives. */
dg_context *process_context(void) {
    return context || succeeded(dg_context_create(NULL, &context)) ? context : NULL;
}

void *driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

bool options_read(PyObject *code, call_options *options) {
    const long long bits = PyLong_AsLongLong(code);
    *options = (call_options){.queue = {.size = sizeof(dg_queue),
                                        .flags = bits & (NO_LAUNCH - 1),
                                        .sm_budget = (int32_t)(bits >> 16 & 0xFFFF)},
                              .launch = (bits & NO_LAUNCH) == 0,
                              .prepare_rows = bits >> 32};
    return bits != -1 || !PyErr_Occurred();
}

static PyObject *kv_page_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int format, page_size;
    if (!PyArg_ParseTuple(args, "ii", &format, &page_size))
        return NULL;
    return PyLong_FromLongLong(dg_kv_page_bytes(format, page_size));
}

bool put_item(PyObject *dict, const char *key, PyObject *value) {
    const bool put = value && PyDict_SetItemString(dict, key, value) == 0;
    Py_XDECREF(value);
    return put;
}

static bool constants_export(PyObject *module) {
    static const struct {
        const char *name;
        long value;
    } constants[] = {
#define CONSTANT(name) {#name, name},
#include "constants.inc"
#undef CONSTANT
    };
    PyObject *dict = PyDict_New();
    bool added = dict && PyModule_AddObjectRef(module, "CONSTANTS", dict) == 0;
    for (int i = 0; added && i < COUNT_OF(constants); i++)
        added = put_item(dict, constants[i].name, PyLong_FromLong(constants[i].value));
    Py_XDECREF(dict);
    return added && PyModule_AddIntMacro(module, NO_LAUNCH) == 0;
}

PyMODINIT_FUNC PyInit__native(void) {
    static PyMethodDef methods[] = {{"kv_page_bytes", kv_page_bytes, METH_VARARGS}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "dgjit._native", .m_size = -1,
                                     .m_methods = methods};
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddStringConstant(module, "VERSION", dg_version()) != 0 || !constants_export(module) ||
         !framework_export(module) || !graph_holds_export(module) || !moe_export(module) || !operators_export(module) ||
         !outputs_export(module) || !user_kernels_export(module) || !weights_export(module)))
        Py_CLEAR(module);
    return module;
}
