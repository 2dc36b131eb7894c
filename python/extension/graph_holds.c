/* Counts the CUDA graphs that use a piece of memory, for dgjit._moe_memory.
 *
 * PyTorch does not say when a graph ends. The driver does, by calling the destructor of each user object that the graph
 * retained, once the graph, its executables and their launches are all gone. */
#include "framework.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdatomic.h>
#include <stdlib.h>

static const char capsule_name[] = "graph_holds";

static struct {
    PFN_cuStreamGetCaptureInfo_v11030 get_capture_info;
    PFN_cuUserObjectCreate_v11030 create_object;
    PFN_cuUserObjectRelease_v11030 release_object;
    PFN_cuGraphRetainUserObject_v11030 retain_object;
} cuda;

/* The library has opened the driver by now. */
static bool find_driver(void) {
    if ((*(void **)&cuda.get_capture_info = driver_function("cuStreamGetCaptureInfo_v2")) &&
        (*(void **)&cuda.create_object = driver_function("cuUserObjectCreate")) &&
        (*(void **)&cuda.release_object = driver_function("cuUserObjectRelease")) &&
        (*(void **)&cuda.retain_object = driver_function("cuGraphRetainUserObject")))
        return true;
    raise_status(DG_UNAVAILABLE, "the driver lacks the user objects of CUDA graphs");
    return false;
}

static bool driver_did(const char *what, CUresult result) {
    if (result != CUDA_SUCCESS)
        raise_status(DG_CUDA_FAILED, "cannot tie the buffer to a graph: %s failed with error %d", what, (int)result);
    return result == CUDA_SUCCESS;
}

/* The capsule counts as one holder, and the last one frees the count. This may run on a thread of the driver's. */
static void let_go(void *count) {
    if (atomic_fetch_sub((atomic_long *)count, 1) == 1)
        free(count);
}

static void let_capsule_go(PyObject *capsule) {
    let_go(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *graph_holds_create(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    atomic_long *count = malloc(sizeof *count);
    if (!count)
        return PyErr_NoMemory();
    atomic_init(count, 1);
    PyObject *capsule = PyCapsule_New(count, capsule_name, let_capsule_go);
    if (!capsule)
        free(count);
    return capsule;
}

static bool hold(CUgraph graph, atomic_long *count) {
    CUuserObject object = NULL;
    if (!driver_did("cuUserObjectCreate",
                    cuda.create_object(&object, count, let_go, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)))
        return false;
    atomic_fetch_add(count, 1);
    const CUresult result = cuda.retain_object(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
    if (result != CUDA_SUCCESS)
        cuda.release_object(object, 1);
    return driver_did("cuGraphRetainUserObject", result);
}

/* Adds a hold by the graph that the current stream is being captured into, if there is one. */
static PyObject *graph_holds_add(PyObject *Py_UNUSED(module), PyObject *capsule) {
    atomic_long *count = PyCapsule_GetPointer(capsule, capsule_name);
    call_site site = {0};
    void *stream;
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = NULL;
    if (!count || !framework_current_stream(&site, &stream) || !(cuda.retain_object || find_driver()) ||
        !driver_did("cuStreamGetCaptureInfo", cuda.get_capture_info(stream, &status, NULL, &graph, NULL, NULL)))
        return NULL;
    return status != CU_STREAM_CAPTURE_STATUS_ACTIVE || hold(graph, count) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *graph_holds_count(PyObject *Py_UNUSED(module), PyObject *capsule) {
    atomic_long *count = PyCapsule_GetPointer(capsule, capsule_name);
    return count ? PyLong_FromLong(atomic_load(count) - 1) : NULL;
}

bool graph_holds_export(PyObject *module) {
    static PyMethodDef methods[] = {{"graph_holds_create", graph_holds_create, METH_NOARGS},
                                    {"graph_holds_add", graph_holds_add, METH_O},
                                    {"graph_holds_count", graph_holds_count, METH_O},
                                    {0}};
    return PyModule_AddFunctions(module, methods) == 0;
}
