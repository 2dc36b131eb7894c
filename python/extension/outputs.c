/* Makes the outputs that a caller leaves out, for dgjit._outputs.
 *
 * Their shapes follow from rules in Python, where torch.compile can trace them. Running a rule takes as long as the
 * allocation, so its answer is remembered. */
#include "framework.h"

#include <cuda.h>
#include <cudaTypedefs.h>

enum { MAX_ARGUMENTS = 8, MAX_REMEMBERED = 4096 };

/* What a rule may depend on. No argument's words are the start of another's. */
typedef struct {
    int64_t words[(MAX_ARGUMENTS + 1) * TENSOR_FORM_WORDS];
    int count;
} rule_key;

/* From a key's bytes to (for each output the allocator's arguments, the objects whose addresses are in the key). */
static PyObject *remembered;

static bool is_known_by_address(PyObject *object) {
    return object == Py_None || PyBool_Check(object) || PyUnicode_CheckExact(object) || framework_is_dtype(object);
}

/* Raises nothing. False for an argument that may change, or that is no usual one. */
static bool add_argument(rule_key *key, PyObject *object) {
    enum { INTEGER_MARK = -1 };
    int overflows = 0;
    if (is_known_by_address(object)) {
        key->words[key->count++] = (intptr_t)object;
    } else if (PyLong_CheckExact(object)) {
        key->words[key->count++] = INTEGER_MARK;
        key->words[key->count++] = PyLong_AsLongLongAndOverflow(object, &overflows);
    } else {
        const int words = framework_tensor_form(object, &key->words[key->count]);
        key->count += words;
        return words > 0;
    }
    return !overflows;
}

/* (layouts, rule, the arguments that are no tensors), or null after an error. */
static PyObject *ask(PyObject *lay_out, PyObject *rule, PyObject *arguments) {
    PyObject *layouts = PyObject_CallFunctionObjArgs(lay_out, rule, arguments, NULL);
    PyObject *entry = layouts ? Py_BuildValue("[NO]", layouts, rule) : NULL;
    for (Py_ssize_t i = 0; entry && i < PyTuple_Size(arguments); i++) {
        PyObject *argument = PyTuple_GetItem(arguments, i);
        if (is_known_by_address(argument) && PyList_Append(entry, argument) != 0)
            Py_CLEAR(entry);
    }
    return entry;
}

static PyObject *recall(const rule_key *key, PyObject *lay_out, PyObject *rule, PyObject *arguments) {
    PyObject *bytes = PyBytes_FromStringAndSize((const char *)key->words, key->count * (Py_ssize_t)sizeof(int64_t));
    PyObject *entry = bytes ? Py_XNewRef(PyDict_GetItemWithError(remembered, bytes)) : NULL;
    if (!entry && !PyErr_Occurred() && (entry = ask(lay_out, rule, arguments))) {
        if (PyDict_Size(remembered) >= MAX_REMEMBERED)
            PyDict_Clear(remembered);
        if (PyDict_SetItem(remembered, bytes, entry) != 0)
            Py_CLEAR(entry);
    }
    PyObject *layouts = entry ? Py_NewRef(PyList_GetItem(entry, 0)) : NULL;
    Py_XDECREF(entry);
    Py_XDECREF(bytes);
    return layouts;
}

static PyObject *allocate_all(PyObject *layouts) {
    const Py_ssize_t count = PyTuple_Size(layouts);
    PyObject *tensors = count < 0 ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *layout = PyTuple_GetItem(layouts, i);
        PyObject *tensor = layout == Py_None ? Py_NewRef(layout) : framework_new_tensor(layout);
        if (tensor)
            PyTuple_SetItem(tensors, i, tensor);
        else
            Py_CLEAR(tensors);
    }
    return tensors;
}

/* (lay_out, rule, arguments) -> tensors on the current device, or None where the caller has to make them.
 * lay_out(rule, arguments) gives a tuple of (shape, strides, dtype), or None. */
static PyObject *new_outputs(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count) {
    if (count != 3)
        return PyErr_Format(PyExc_TypeError, "new_outputs takes 3 arguments, not %zd", count);
    PyObject *lay_out = values[0], *rule = values[1], *arguments = values[2];
    const Py_ssize_t argument_count = PyTuple_Size(arguments);
    if (argument_count < 0)
        return NULL;
    if (argument_count == 0 || argument_count > MAX_ARGUMENTS || !framework_makes_like(PyTuple_GetItem(arguments, 0)))
        Py_RETURN_NONE;
    rule_key key;
    key.words[0] = (intptr_t)rule;
    key.count = 1;
    for (Py_ssize_t i = 0; i < argument_count; i++)
        if (!add_argument(&key, PyTuple_GetItem(arguments, i)))
            Py_RETURN_NONE;
    PyObject *layouts = recall(&key, lay_out, rule, arguments);
    if (!layouts || layouts == Py_None)
        return layouts;
    PyObject *tensors = allocate_all(layouts);
    Py_DECREF(layouts);
    return tensors;
}

/* In a graph a memset takes longer than PyTorch's kernel, and the host's time does not count. */
static bool set_zeros_unless_capturing(void *address, size_t bytes, CUstream stream) {
    static PFN_cuStreamIsCapturing_v10000 is_capturing;
    static PFN_cuMemsetD8Async_v3020 set_bytes;
    if (!set_bytes && !((*(void **)&is_capturing = driver_function("cuStreamIsCapturing")) &&
                        (*(void **)&set_bytes = driver_function("cuMemsetD8Async"))))
        return false;
    CUstreamCaptureStatus capture;
    PyThreadState *thread = PyEval_SaveThread();
    const bool is_set = is_capturing(stream, &capture) == CUDA_SUCCESS && capture == CU_STREAM_CAPTURE_STATUS_NONE &&
                        set_bytes((CUdeviceptr)address, 0, bytes, stream) == CUDA_SUCCESS;
    PyEval_RestoreThread(thread);
    return is_set;
}

/* (new tensor) -> whether zeros were queued for it and its gaps. Otherwise Tensor.zero_ has to, or says why not. */
static PyObject *zero_output(PyObject *Py_UNUSED(module), PyObject *tensor) {
    call_site site = {.function = "zero_output"};
    void *address, *stream;
    size_t bytes;
    const bool is_set =
        framework_makes_like(tensor) && framework_read_span(&site, "tensor", tensor, &address, &bytes) &&
        framework_current_stream(&site, &stream) && bytes > 0 && set_zeros_unless_capturing(address, bytes, stream);
    PyErr_Clear();
    return PyBool_FromLong(is_set);
}

bool outputs_export(PyObject *module) {
    static PyMethodDef methods[] = {{"new_outputs", (PyCFunction)(void (*)(void))new_outputs, METH_FASTCALL},
                                    {"zero_output", zero_output, METH_O},
                                    {0}};
    remembered = PyDict_New();
    return remembered && PyModule_AddFunctions(module, methods) == 0;
}
