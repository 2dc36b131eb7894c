/* The symmetric buffers of <dgjit/moe.h>, for dgjit._moe and dgjit._moe_memory. */
#include "framework.h"

#include <string.h>

static const char capsule_name[] = "dg_moe_group";

/* A converter for PyArg_ParseTuple. */
static int read_shape(PyObject *tuple, dg_moe_shape *shape) {
    *shape = (dg_moe_shape){0};
    return PyArg_ParseTuple(tuple, "iiiiiii", &shape->ranks, &shape->experts, &shape->max_tokens, &shape->topk,
                            &shape->hidden, &shape->intermediate, &shape->weight_type);
}

static PyObject *describe_view(const dg_moe_view *view) {
    if (view->dtype == DG_NONE)
        return Py_NewRef(Py_None);
    return Py_BuildValue("(Ks(LL)(LL))", (unsigned long long)view->offset, framework_type_name(view->dtype),
                         (long long)view->shape[0], (long long)view->shape[1], (long long)view->stride[0],
                         (long long)view->stride[1]);
}

/* (shape) -> (bytes, {name: (offset, PyTorch's name of the type, shape, strides) or None}) */
static PyObject *moe_layout(PyObject *Py_UNUSED(module), PyObject *values) {
    dg_moe_shape shape;
    dg_moe_layout layout = {.size = sizeof layout};
    if (!PyArg_ParseTuple(values, "O&", read_shape, &shape) || !succeeded(dg_moe_buffer_layout(&shape, &layout)))
        return NULL;
#define VIEW(name) #name, describe_view(&layout.name)
    return Py_BuildValue("(K{sNsNsNsNsNsNsNsNsNsNsN})", (unsigned long long)layout.bytes, VIEW(x), VIEW(x_sf),
                         VIEW(topk_idx), VIEW(topk_weights), VIEW(l1_acts), VIEW(l1_acts_sf), VIEW(l2_acts),
                         VIEW(l2_acts_sf), VIEW(pool_idx), VIEW(pool_weights), VIEW(expert_map));
#undef VIEW
}

/* `callable` takes this rank's bytes and returns every rank's, joined. Its exception stays set. */
static int gather_in_python(void *callable, const void *mine, void *all, uint64_t bytes) {
    PyObject *joined = PyErr_Occurred() ? NULL : PyObject_CallFunction(callable, "y#", mine, (Py_ssize_t)bytes);
    const char *gathered = joined ? PyBytes_AsString(joined) : NULL;
    const bool fits = gathered && (uint64_t)PyBytes_Size(joined) <= bytes * DG_MOE_MAX_RANKS;
    if (fits)
        memcpy(all, gathered, (size_t)PyBytes_Size(joined));
    Py_XDECREF(joined);
    return fits ? 0 : -1;
}

/* (shape, rank, all_gather) -> (owner, the address of dg_mega_moe_args.buffers, that of this rank's buffer) */
static PyObject *moe_group_create(PyObject *Py_UNUSED(module), PyObject *values) {
    dg_moe_shape shape;
    int rank;
    PyObject *all_gather;
    call_site site = {.function = "dg_moe_group_create"};
    if (!PyArg_ParseTuple(values, "O&iO", read_shape, &shape, &rank, &all_gather) || !framework_enter_device(&site) ||
        !process_context())
        return NULL;
    dg_moe_group *group = NULL;
    const dg_status status = dg_moe_group_create(process_context(), &shape, rank, gather_in_python, all_gather, &group);
    if (PyErr_Occurred() || !succeeded(status))
        return NULL;
    void *const *buffers = dg_moe_group_buffers(group);
    return Py_BuildValue("(NNN)", PyCapsule_New(group, capsule_name, NULL), PyLong_FromVoidPtr((void *)buffers),
                         PyLong_FromVoidPtr(buffers[rank]));
}

/* (owner, all_gather or, with one rank, None). Nothing else frees the group. */
static PyObject *moe_group_destroy(PyObject *Py_UNUSED(module), PyObject *values) {
    PyObject *owner, *all_gather;
    dg_moe_group *group =
        PyArg_ParseTuple(values, "OO", &owner, &all_gather) ? PyCapsule_GetPointer(owner, capsule_name) : NULL;
    if (!group || PyCapsule_SetName(owner, NULL) != 0)
        return NULL;
    dg_moe_group_destroy(group, gather_in_python, all_gather);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* (buffer, whether to reset it instead of checking it) */
static PyObject *moe_inspect(PyObject *Py_UNUSED(module), PyObject *values) {
    PyObject *tensor;
    int resets;
    void *buffer;
    if (!PyArg_ParseTuple(values, "Op", &tensor, &resets))
        return NULL;
    call_site site = {.function = resets ? "dg_moe_reset" : "dg_moe_check"};
    dg_queue queue = {.size = sizeof queue};
    dg_context *context =
        framework_read_address(&site, "buffer", tensor, &buffer) && framework_current_stream(&site, &queue.stream)
            ? process_context()
            : NULL;
    if (!context)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const dg_status status =
        resets ? dg_moe_reset(context, buffer, &queue) : dg_moe_check(context, buffer, &queue, NULL);
    PyEval_RestoreThread(thread);
    return succeeded(status) ? Py_NewRef(Py_None) : NULL;
}

bool moe_export(PyObject *module) {
    static PyMethodDef methods[] = {{"moe_layout", moe_layout, METH_VARARGS},
                                    {"moe_group_create", moe_group_create, METH_VARARGS},
                                    {"moe_group_destroy", moe_group_destroy, METH_VARARGS},
                                    {"moe_inspect", moe_inspect, METH_VARARGS},
                                    {0}};
    return PyModule_AddFunctions(module, methods) == 0;
}
