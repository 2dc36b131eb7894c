/* The one path from a Python call to an operator function. */
#include "dgjit/calls.h"
#include "prepared.h"

#include <stdalign.h>
#include <stddef.h>
#include <string.h>

enum { MAX_FUNCTIONS = 64 };

static bool read_word(call_site *site, const member *wanted, PyObject *object, void *value) {
    Py_ssize_t length;
    const char *word = PyUnicode_AsUTF8AndSize(object, &length);
    if (!word || strlen(word) != (size_t)length)
        return REFUSE("%s: %s = %R: must be a name, or None", site->function, wanted->name, object);
    return wanted->read_word(site, wanted->name, word, value);
}

/* Makes a cache [pages, page bytes]. Engines keep it as [pages, page size, 1, bytes], though slots are not rows. */
static bool join_pages(const call_site *site, const char *name, dg_tensor *cache) {
    if (cache->ndim <= 2)
        return true;
    int64_t page_bytes = 1;
    for (int dim = cache->ndim - 1; dim > 0; page_bytes *= cache->shape[dim--])
        if (cache->shape[dim] > 1 && cache->stride[dim] != page_bytes) {
            raise_status(DG_UNSUPPORTED, "%s: %s.stride[%d] = %lld: must be %lld, as a page has no gaps",
                         site->function, name, dim, (long long)cache->stride[dim], (long long)page_bytes);
            return false;
        }
    *cache = (dg_tensor){cache->data, cache->dtype, 2, {cache->shape[0], page_bytes}, {cache->stride[0], 1}};
    return true;
}

static bool read_member(call_site *site, const member *wanted, PyObject *object, void *value) {
    if (wanted->kind == MEMBER_TENSOR)
        return object == Py_None || (framework_read_tensor(site, wanted->name, object, wanted->content, value) &&
                                     (!(wanted->traits & PAGED) || join_pages(site, wanted->name, value)));
    if (wanted->kind == MEMBER_WORD)
        return object == Py_None || read_word(site, wanted, object, value);
    if (wanted->kind == MEMBER_GPU_ADDRESS)
        return framework_read_address(site, wanted->name, object, value);
    if (wanted->kind == MEMBER_HOST_ADDRESS) {
        *(void **)value = PyLong_AsVoidPtr(object);
        return !PyErr_Occurred();
    }
    if (wanted->kind == MEMBER_OBJECT)
        return wanted->read_object(site, object, value);
    if (wanted->kind == MEMBER_REAL) {
        const double real = PyFloat_AsDouble(object);
        if (real == -1 && PyErr_Occurred())
            return REFUSE("%s: %s = %R: must be a number", site->function, wanted->name, object);
        *(float *)value = (float)real;
        return true;
    }
    const long long integer = PyLong_AsLongLong(object);
    if ((integer == -1 && PyErr_Occurred()) || integer != (int32_t)integer)
        return REFUSE("%s: %s = %R: must be a 32-bit integer", site->function, wanted->name, object);
    *(int32_t *)value = (int32_t)integer;
    return true;
}

/* The caller knows nothing of dg_workspace_size and dg_prepare, so the text starts at the operator's name. */
static bool succeeded_within(dg_status status) {
    if (status != DG_OK) {
        const char *text = dg_last_error(), *separator = strstr(text, ": ");
        raise_status(status, "%s", separator ? separator + 2 : text);
    }
    return status == DG_OK;
}

static bool prepare(dg_context *context, const function *called, const void *args, const call_options *options) {
    const int64_t own_rows = options->launch ? 0 : prepared_own_rows(called, args);
    const int64_t max_rows = own_rows > options->prepare_rows ? own_rows : options->prepare_rows;
    PyThreadState *thread = PyEval_SaveThread();
    const dg_status status = dg_prepare(context, called->id, args, 1, max_rows);
    PyEval_RestoreThread(thread);
    /* A launch reports what it lacks itself. Under DG_JIT_NO_COMPILE the cache may hold only the rows in use. */
    return options->launch || succeeded_within(status);
}

/* A call in progress, which runs without the GIL. */
typedef struct {
    PyThreadState *thread;
    void *stream, *workspace;
    bool allocator_raised;
} running_call;

static void *get_workspace(void *user, uint64_t bytes) {
    running_call *running = user;
    running->workspace = framework_try_allocate(bytes);
    if (running->workspace)
        return running->workspace;
    PyEval_RestoreThread(running->thread);
    running->allocator_raised = !framework_allocate(bytes, running->stream, &running->workspace);
    running->thread = PyEval_SaveThread();
    return running->workspace;
}

static bool launch(dg_context *context, const function *called, const void *args, dg_queue queue) {
    running_call running = {PyEval_SaveThread(), queue.stream};
    queue.get_workspace = get_workspace;
    queue.user = &running;
    const dg_status status = called->run(context, args, &queue);
    PyEval_RestoreThread(running.thread);
    return !running.allocator_raised && (!running.workspace || framework_release(running.workspace)) &&
           succeeded(status);
}

static bool mark_outputs(const function *called, PyObject *const *members) {
    PyObject *written[FUNCTION_MAX_MEMBERS];
    int count = 0;
    for (int i = 0; i < called->member_count; i++)
        if (called->members[i].traits & WRITTEN && members[i] != Py_None)
            written[count++] = members[i];
    return framework_mark_written(written, count);
}

static bool call(long index, PyObject *const *values) {
    const function *called = all_functions[index];
    alignas(max_align_t) char args[FUNCTION_MAX_BYTES];
    memset(args, 0, called->args_bytes);
    memcpy(args, &called->args_bytes, sizeof called->args_bytes);
    call_site site = {.function = called->name};
    call_options options;
    if (!options_read(values[0], &options))
        return false;
    for (int i = 0; i < called->member_count; i++)
        if (!read_member(&site, &called->members[i], values[i + 1], args + called->members[i].offset))
            return false;
    if (called->complete && !called->complete(&site, args))
        return false;
    dg_queue *queue = &options.queue;
    dg_context *context = framework_current_stream(&site, &queue->stream) ? process_context() : NULL;
    if (!context)
        return false;

    const uint64_t key =
        options.prepare_rows || !options.launch ? prepared_key(called, args, site.device, &options) : 0;
    const bool is_prepared = key == 0 || prepared_has(key);
    /* Asking for the size checks the call, as a launch would. */
    uint64_t bytes;
    if (!(options.launch && is_prepared) &&
        !succeeded_within(dg_workspace_size(context, called->id, args, queue, &bytes)))
        return false;
    if (!is_prepared) {
        if (!prepare(context, called, args, &options))
            return false;
        prepared_add(key);
    }
    return !options.launch || (launch(context, called, args, *queue) && mark_outputs(called, values + 1));
}

/* `bound_index` is the function's, in all_functions. */
static PyObject *call_from_python(PyObject *bound_index, PyObject *const *values, Py_ssize_t count) {
    const long index = PyLong_AsLong(bound_index);
    const function *called = all_functions[index];
    if (count != called->member_count + 1)
        return PyErr_Format(PyExc_TypeError, "%s takes %d arguments, not %zd", called->name, called->member_count + 1,
                            count);
    return call(index, values) ? Py_NewRef(Py_None) : NULL;
}

/* (call as text) */
static PyObject *prepare_call(PyObject *Py_UNUSED(module), PyObject *values) {
    const char *line;
    call_site site = {.function = "dg_prepare_call"};
    dg_context *context =
        PyArg_ParseTuple(values, "s", &line) && framework_enter_device(&site) ? process_context() : NULL;
    if (!context)
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const dg_status status = dg_prepare_call(context, line);
    PyEval_RestoreThread(thread);
    return succeeded_within(status) ? Py_NewRef(Py_None) : NULL;
}

/* Adds the function's signature for torch.library, if it can have one. */
static bool add_schema(PyObject *schemas, const char *name, const function *described) {
    static const char *const types[] = {
        [MEMBER_TENSOR] = "Tensor?", [MEMBER_INTEGER] = "SymInt", [MEMBER_REAL] = "float", [MEMBER_WORD] = "str?"};
    for (int i = 0; i < described->member_count; i++)
        if ((int)described->members[i].kind >= COUNT_OF(types))
            return true;
    PyObject *schema = PyUnicode_FromString("(SymInt options");
    for (int i = 0; schema && i < described->member_count; i++) {
        const member *at = &described->members[i];
        const char *end = i + 1 == described->member_count ? ") -> ()" : "";
        PyObject *before = schema;
        schema = at->traits & WRITTEN ? PyUnicode_FromFormat("%U, Tensor(a%d!)? %s%s", before, i, at->name, end)
                                      : PyUnicode_FromFormat("%U, %s %s%s", before, types[at->kind], at->name, end);
        Py_DECREF(before);
    }
    return put_item(schemas, name, schema);
}

static bool export_function(PyObject *module, PyObject *schemas, int index) {
    static PyMethodDef methods[MAX_FUNCTIONS];
    const char *name = all_functions[index]->name + strlen("dg_");
    methods[index] = (PyMethodDef){name, (PyCFunction)(void (*)(void))call_from_python, METH_FASTCALL};
    PyObject *bound_index = PyLong_FromLong(index);
    PyObject *callable = bound_index ? PyCFunction_NewEx(&methods[index], bound_index, NULL) : NULL;
    const bool added = callable && PyModule_AddObjectRef(module, name, callable) == 0 &&
                       add_schema(schemas, name, all_functions[index]);
    Py_XDECREF(callable);
    Py_XDECREF(bound_index);
    return added;
}

bool operators_export(PyObject *module) {
    static PyMethodDef methods[] = {{"prepare_call", prepare_call, METH_VARARGS}, {0}};
    PyObject *schemas = PyDict_New();
    bool added = schemas && PyModule_AddFunctions(module, methods) == 0 &&
                 PyModule_AddObjectRef(module, "SCHEMAS", schemas) == 0;
    for (int i = 0; added && i < MAX_FUNCTIONS && all_functions[i]; i++)
        added = export_function(module, schemas, i);
    Py_XDECREF(schemas);
    return added;
}
