#include "framework.h"

#include "dlpack_abi.h"

typedef struct {
    const char *name;                 /* In the module torch. */
    int code, bits;                   /* DLPack's. */
    int32_t dtypes[HOLDS_SCALES + 1]; /* For each tensor_content. */
} torch_type;

/* The commonest come first, as every tensor of a call is looked up here. */
static const torch_type torch_types[] = {{"float32", DLPACK_FLOAT, 32, {DG_FP32, DG_FP32, DG_FP32}},
                                         {"bfloat16", DLPACK_BFLOAT, 16, {DG_BF16, DG_BF16, DG_BF16}},
                                         {"float8_e4m3fn", DLPACK_E4M3, 8, {DG_E4M3, DG_E4M3, DG_E4M3}},
                                         {"float16", DLPACK_FLOAT, 16, {DG_FP16, DG_FP16, DG_FP16}},
                                         {"int32", DLPACK_INT, 32, {DG_INT32, DG_E2M1X2_PACKED, DG_UE8M0X4}},
                                         {"int64", DLPACK_INT, 64, {DG_INT64, DG_INT64, DG_INT64}},
                                         {"uint8", DLPACK_UINT, 8, {DG_UINT8, DG_E2M1X2, DG_UE8M0}},
                                         {"int8", DLPACK_INT, 8, {DG_UINT8, DG_E2M1X2, DG_NONE}},
                                         {"float8_e8m0fnu", DLPACK_E8M0, 8, {DG_UE8M0, DG_UE8M0, DG_UE8M0}},
                                         {"float4_e2m1fn_x2", DLPACK_E2M1, 8, {DG_E2M1X2, DG_E2M1X2, DG_E2M1X2}},
                                         {0}};

static struct {
    PyObject *owner; /* The tuple, which keeps the rest alive. */
    PyObject *tensor_type;
    int device_type;
    const dlpack_exchange *exchange; /* Null before PyTorch 2.10. */
    PyObject *describe, *current_device, *current_stream, *bind_thread, *allocate, *release, *raise_versions;
    PyObject *dtype_type, *empty_strided;
    int32_t (*allocate_in_c)(uint64_t bytes, void **address); /* Both may be null. They return 0 if they succeed. */
    int32_t (*release_in_c)(void *address);
} framework;

static PyObject *attach(PyObject *Py_UNUSED(module), PyObject *members) {
    static const char capsule_name[] = "dlpack_exchange_api";
    PyObject *capsule, *allocate_in_c, *release_in_c;
    if (!PyArg_ParseTuple(members, "O!iOOOOOOOOO!O(OO)", &PyType_Type, &framework.tensor_type, &framework.device_type,
                          &capsule, &framework.describe, &framework.current_device, &framework.current_stream,
                          &framework.bind_thread, &framework.allocate, &framework.release, &framework.raise_versions,
                          &PyType_Type, &framework.dtype_type, &framework.empty_strided, &allocate_in_c, &release_in_c))
        return NULL;
    *(void **)&framework.allocate_in_c = PyLong_AsVoidPtr(allocate_in_c);
    *(void **)&framework.release_in_c = PyLong_AsVoidPtr(release_in_c);
    if (PyErr_Occurred())
        return NULL;
    const dlpack_exchange *exchange =
        PyCapsule_IsValid(capsule, capsule_name) ? PyCapsule_GetPointer(capsule, capsule_name) : NULL;
    framework.exchange = exchange && exchange->major == DLPACK_MAJOR && exchange->lend_tensor ? exchange : NULL;
    Py_XDECREF(framework.owner);
    framework.owner = Py_NewRef(members);
    Py_RETURN_NONE;
}

bool framework_is_dtype(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == framework.dtype_type;
}

int framework_tensor_form(PyObject *object, int64_t words[TENSOR_FORM_WORDS]) {
    dlpack_tensor view;
    if (!framework.exchange || !PyObject_TypeCheck(object, (PyTypeObject *)framework.tensor_type))
        return 0;
    if (framework.exchange->lend_tensor(object, &view) != 0) {
        PyErr_Clear();
        return 0;
    }
    if (view.device_type != framework.device_type || view.ndim > MAX_DIMS)
        return 0;
    words[0] = INT64_MIN + ((int64_t)view.ndim << 32 | (int64_t)view.lanes << 16 | view.code << 8 | view.bits);
    for (int dim = 0; dim < view.ndim; dim++)
        words[1 + dim] = view.shape[dim];
    return 1 + view.ndim;
}

bool framework_makes_like(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == framework.tensor_type && framework.empty_strided != Py_None;
}

PyObject *framework_new_tensor(PyObject *layout) {
    return PyObject_CallObject(framework.empty_strided, layout);
}

bool framework_export(PyObject *module) {
    static PyMethodDef methods[] = {{"attach", attach, METH_O}, {0}};
    PyObject *types = PyDict_New();
    bool added = types && PyModule_AddObjectRef(module, "DLPACK_TYPES", types) == 0;
    for (const torch_type *type = torch_types; added && type->name; type++)
        added = put_item(types, type->name, Py_BuildValue("(ii)", type->code, type->bits));
    Py_XDECREF(types);
    return added && PyModule_AddIntMacro(module, DLPACK_CUDA) == 0 && PyModule_AddFunctions(module, methods) == 0;
}

/* These take over a call's result, which is null if it raised. */
static bool discard(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

static bool take_address(PyObject *result, void **address) {
    *address = result ? PyLong_AsVoidPtr(result) : NULL;
    Py_XDECREF(result);
    return *address || !PyErr_Occurred();
}

bool framework_enter_device(call_site *site) {
    /* PyTorch gives a new thread no CUDA context until it uses the GPU itself. */
    static _Thread_local bool is_bound;
    if (site->has_device)
        return true;
    if (!is_bound && !discard(PyObject_CallNoArgs(framework.bind_thread)))
        return false;
    is_bound = true;
    PyObject *index = PyObject_CallNoArgs(framework.current_device);
    site->device = index ? (int)PyLong_AsLong(index) : -1;
    Py_XDECREF(index);
    site->has_device = site->device != -1 || !PyErr_Occurred();
    return site->has_device;
}

bool framework_current_stream(call_site *site, void **stream) {
    if (!framework_enter_device(site))
        return false;
    if (framework.exchange)
        return framework.exchange->current_stream(framework.device_type, site->device, stream) == 0;
    return take_address(PyObject_CallFunction(framework.current_stream, "i", site->device), stream);
}

void *framework_try_allocate(uint64_t bytes) {
    void *address = NULL;
    return framework.allocate_in_c && framework.allocate_in_c(bytes, &address) == 0 ? address : NULL;
}

bool framework_allocate(uint64_t bytes, void *stream, void **address) {
    return take_address(
        PyObject_CallFunction(framework.allocate, "NN", PyLong_FromUnsignedLongLong(bytes), PyLong_FromVoidPtr(stream)),
        address);
}

bool framework_release(void *address) {
    if (framework.release_in_c && framework.release_in_c(address) == 0)
        return true;
    return discard(PyObject_CallFunction(framework.release, "N", PyLong_FromVoidPtr(address)));
}

bool framework_mark_written(PyObject *const *tensors, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++)
        PyTuple_SetItem(tuple, i, Py_NewRef(tensors[i]));
    const bool marked = tuple && discard(PyObject_CallFunctionObjArgs(framework.raise_versions, tuple, NULL));
    Py_XDECREF(tuple);
    return marked;
}

typedef struct {
    dlpack_tensor view;
    int64_t shape[MAX_DIMS], strides[MAX_DIMS]; /* Only without the exchange table. */
} lent_tensor;

static bool describe_in_python(PyObject *object, lent_tensor *lent) {
    PyObject *facts = PyObject_CallFunctionObjArgs(framework.describe, object, NULL), *address, *shape, *strides;
    dlpack_tensor *view = &lent->view;
    *view = (dlpack_tensor){.lanes = 1, .shape = lent->shape, .strides = lent->strides};
    if (facts && PyArg_ParseTuple(facts, "Oii(bb)O!O!", &address, &view->device_type, &view->device, &view->code,
                                  &view->bits, &PyTuple_Type, &shape, &PyTuple_Type, &strides)) {
        view->data = PyLong_AsVoidPtr(address);
        view->ndim = (int32_t)PyTuple_Size(shape);
        for (int dim = 0; dim < view->ndim && dim < MAX_DIMS; dim++) {
            lent->shape[dim] = PyLong_AsLongLong(PyTuple_GetItem(shape, dim));
            lent->strides[dim] = PyLong_AsLongLong(PyTuple_GetItem(strides, dim));
        }
    }
    Py_XDECREF(facts);
    return !PyErr_Occurred();
}

static bool refuse_attribute(const call_site *site, dg_status status, const char *name, PyObject *object,
                             const char *attribute, const char *rule) {
    PyObject *value = PyObject_GetAttrString(object, attribute);
    if (value)
        raise_status(status, "%s: %s.%s = %S: %s", site->function, name, attribute, value, rule);
    Py_XDECREF(value);
    return false;
}

static bool refuse_unreadable(const call_site *site, const char *name) {
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    raise_status(DG_INVALID, "%s: %s must be a dense tensor in GPU memory: %S", site->function, name,
                 reason ? reason : Py_None);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

static bool lend(call_site *site, const char *name, PyObject *object, lent_tensor *lent) {
    if (!PyObject_TypeCheck(object, (PyTypeObject *)framework.tensor_type))
        return REFUSE("%s: %s is of %R: must be a tensor", site->function, name, Py_TYPE(object));
    if (framework.exchange ? framework.exchange->lend_tensor(object, &lent->view) != 0
                           : !describe_in_python(object, lent))
        return refuse_unreadable(site, name);
    if (lent->view.device_type != framework.device_type)
        return refuse_attribute(site, DG_INVALID, name, object, "device", "must be a CUDA device");
    if (!framework_enter_device(site))
        return false;
    if (lent->view.device != site->device) {
        char rule[64];
        snprintf(rule, sizeof rule, "must be the current device, cuda:%d", site->device);
        return refuse_attribute(site, DG_INVALID, name, object, "device", rule);
    }
    if (lent->view.byte_offset != 0)
        lent->view.data = (char *)lent->view.data + lent->view.byte_offset;
    return true;
}

bool framework_read_address(call_site *site, const char *name, PyObject *object, void **address) {
    lent_tensor lent;
    if (!lend(site, name, object, &lent))
        return false;
    *address = lent.view.data;
    return true;
}

bool framework_read_span(call_site *site, const char *name, PyObject *object, void **address, size_t *bytes) {
    lent_tensor lent;
    if (!lend(site, name, object, &lent))
        return false;
    const dlpack_tensor *view = &lent.view;
    if (view->ndim > MAX_DIMS)
        return refuse_attribute(site, DG_INVALID, name, object, "ndim", "must be at most 4");
    int64_t elements = 1;
    for (int dim = 0; dim < view->ndim && elements > 0; dim++)
        elements = view->shape[dim] == 0 ? 0 : elements + (view->shape[dim] - 1) * view->strides[dim];
    *address = view->data;
    *bytes = (size_t)elements * view->bits * view->lanes / CHAR_BIT;
    return true;
}

static int32_t dtype_of(const dlpack_tensor *view, tensor_content content) {
    for (const torch_type *type = torch_types; type->name; type++)
        if (type->code == view->code && type->bits == view->bits * view->lanes)
            return type->dtypes[content];
    return DG_NONE;
}

const char *framework_type_name(int32_t dtype) {
    for (const torch_type *type = torch_types; type->name; type++)
        for (int content = 0; content < COUNT_OF(type->dtypes); content++)
            if (type->dtypes[content] == dtype)
                return type->name;
    return NULL;
}

bool framework_read_tensor(call_site *site, const char *name, PyObject *object, tensor_content content,
                           dg_tensor *tensor) {
    lent_tensor lent;
    if (!lend(site, name, object, &lent))
        return false;
    const dlpack_tensor *view = &lent.view;
    *tensor = (dg_tensor){.data = view->data, .dtype = dtype_of(view, content), .ndim = view->ndim};
    if (tensor->dtype == DG_NONE)
        return refuse_attribute(site, DG_UNSUPPORTED, name, object, "dtype", "is no type that this argument takes");
    if (view->ndim > MAX_DIMS)
        return refuse_attribute(site, DG_INVALID, name, object, "ndim", "must be at most 4");
    for (int dim = 0; dim < view->ndim; dim++) {
        tensor->shape[dim] = view->shape[dim];
        tensor->stride[dim] = view->strides[dim];
        /* The library counts those words' bytes. */
        if (tensor->dtype == DG_E2M1X2_PACKED)
            *(dim == view->ndim - 1 ? &tensor->shape[dim] : &tensor->stride[dim]) *= (int64_t)sizeof(int32_t);
    }
    return true;
}
