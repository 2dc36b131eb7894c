/* <dgjit/jit.h>, for dgjit._jit. */
#include "framework.h"

static const char capsule_name[] = "dg_kernel";

static bool read_constant(PyObject *pair, dg_constant *constant) {
    PyObject *value;
    if (!PyArg_ParseTuple(pair, "sO", &constant->name, &value))
        return false;
    if (PyFloat_Check(value)) {
        constant->kind = DG_CONSTANT_REAL;
        constant->real = PyFloat_AsDouble(value);
        return true;
    }
    constant->kind = PyBool_Check(value) ? DG_CONSTANT_BOOLEAN : DG_CONSTANT_INTEGER;
    constant->integer = PyLong_AsLongLong(value);
    if (constant->integer == -1 && PyErr_Occurred())
        return REFUSE("dg_kernel_get: constant %s = %R: must be a bool, a float or a 64-bit integer", constant->name,
                      value);
    return true;
}

static bool get_kernel(dg_context *context, const dg_kernel_args *args, dg_kernel **kernel) {
    PyThreadState *thread = PyEval_SaveThread();
    const dg_status status = dg_kernel_get(context, args, kernel);
    PyEval_RestoreThread(thread);
    return succeeded(status);
}

static PyObject *load_kernel(const dg_kernel_args *args) {
    call_site site = {.function = "dg_kernel_get"};
    dg_context *context = framework_enter_device(&site) ? process_context() : NULL;
    dg_kernel *kernel;
    return context && get_kernel(context, args, &kernel) ? PyCapsule_New(kernel, capsule_name, NULL) : NULL;
}

static PyObject *cache_kernel(const dg_kernel_args *args, const char *device) {
    const dg_context_options options = {.size = sizeof options, .device = device};
    dg_context *context = NULL;
    dg_kernel *kernel;
    const bool cached = succeeded(dg_context_create(&options, &context)) && get_kernel(context, args, &kernel);
    dg_context_destroy(context);
    return cached ? Py_NewRef(Py_None) : NULL;
}

/* (source, entry, ((name, value), ...), device profile or None) */
static PyObject *kernel_get(PyObject *Py_UNUSED(module), PyObject *values) {
    dg_kernel_args args = {.size = sizeof args};
    PyObject *pairs, *result = NULL;
    const char *device;
    if (!PyArg_ParseTuple(values, "ssO!z", &args.source, &args.entry, &PyTuple_Type, &pairs, &device))
        return NULL;
    args.constant_count = (int32_t)PyTuple_Size(pairs);
    dg_constant *constants = PyMem_Calloc((size_t)args.constant_count, sizeof *constants);
    if (!constants)
        return PyErr_NoMemory();
    args.constants = constants;
    int count = 0;
    while (count < args.constant_count && read_constant(PyTuple_GetItem(pairs, count), &constants[count]))
        count++;
    if (count == args.constant_count)
        result = device ? cache_kernel(&args, device) : load_kernel(&args);
    PyMem_Free(constants);
    return result;
}

/* (tensor, box of four, swizzle bytes, L2 promotion bytes) */
static PyObject *tensor_map_encode(PyObject *Py_UNUSED(module), PyObject *values) {
    dg_tensor_map_args args = {.size = sizeof args};
    call_site site = {.function = "dg_tensor_map_encode"};
    PyObject *tensor;
    dg_tensor_map map;
    if (!PyArg_ParseTuple(values, "O(iiii)ii", &tensor, &args.box[0], &args.box[1], &args.box[2], &args.box[3],
                          &args.swizzle_bytes, &args.l2_promotion_bytes) ||
        !framework_read_tensor(&site, "tensor", tensor, HOLDS_PLAIN, &args.tensor) || !process_context() ||
        !succeeded(dg_tensor_map_encode(process_context(), &args, &map)))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&map, sizeof map);
}

/* Bytes are passed as they are, and a tensor as its address, which is kept at `address`. */
static bool read_param(call_site *site, int index, PyObject *object, dg_param *param, void **address) {
    if (PyBytes_Check(object)) {
        *param = (dg_param){PyBytes_AsString(object), (uint64_t)PyBytes_Size(object)};
        return true;
    }
    char name[24];
    snprintf(name, sizeof name, "params[%d]", index);
    *param = (dg_param){address, sizeof *address};
    return framework_read_address(site, name, object, address);
}

/* (options, kernel, grid, block, cluster, shared bytes, params) */
static PyObject *kernel_launch(PyObject *Py_UNUSED(module), PyObject *values) {
    enum { MAX_PARAMS = 64 };
    dg_param params[MAX_PARAMS];
    void *addresses[MAX_PARAMS];
    dg_launch_args args = {.size = sizeof args, .params = params};
    call_site site = {.function = "dg_launch"};
    call_options options;
    PyObject *code, *kernel, *objects;
    /* As signed numbers, whose range Python checks. The library refuses what a negative one becomes. */
    if (!PyArg_ParseTuple(values, "OO(iii)(iii)(iii)iO!", &code, &kernel, &args.grid[0], &args.grid[1], &args.grid[2],
                          &args.block[0], &args.block[1], &args.block[2], &args.cluster[0], &args.cluster[1],
                          &args.cluster[2], &args.shared_bytes, &PyTuple_Type, &objects) ||
        !options_read(code, &options))
        return NULL;
    args.kernel = PyCapsule_GetPointer(kernel, capsule_name);
    if (!args.kernel)
        return NULL;
    if (PyTuple_Size(objects) > MAX_PARAMS) {
        raise_status(DG_INVALID, "dg_launch: %zd params: must be at most %d", PyTuple_Size(objects), MAX_PARAMS);
        return NULL;
    }
    args.param_count = (int32_t)PyTuple_Size(objects);
    for (int i = 0; i < args.param_count; i++)
        if (!read_param(&site, i, PyTuple_GetItem(objects, i), &params[i], &addresses[i]))
            return NULL;
    dg_context *context = framework_current_stream(&site, &options.queue.stream) ? process_context() : NULL;
    if (!context)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const dg_status status = options.launch ? dg_launch(context, &args, &options.queue) : DG_OK;
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

bool user_kernels_export(PyObject *module) {
    static PyMethodDef methods[] = {{"kernel_get", kernel_get, METH_VARARGS},
                                    {"tensor_map_encode", tensor_map_encode, METH_VARARGS},
                                    {"kernel_launch", kernel_launch, METH_VARARGS},
                                    {0}};
    return PyModule_AddFunctions(module, methods) == 0;
}
