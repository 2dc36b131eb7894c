/* PyTorch's tensors, current device, current stream and allocator, reached without linking to it: through DLPack's
 * exchange table, and the callables of dgjit._framework.Framework. */
#pragma once

#include "extension.h"

enum { MAX_DIMS = COUNT_OF(((dg_tensor *)0)->shape), TENSOR_FORM_WORDS = 1 + MAX_DIMS };

/* PyTorch has one type for bytes and one for words, so an argument's use decides what they hold. */
typedef enum {
    HOLDS_PLAIN,
    HOLDS_VALUES, /* Bytes are MXFP4 as checkpoints store it, and words as dg_pack_fp4 orders it. */
    HOLDS_SCALES  /* Bytes and words are UE8M0. */
} tensor_content;

/* Follows the tensors of one call. Start from {.function = "dg_gemm"}. */
typedef struct {
    const char *function;
    bool has_device;
    int device;
} call_site;

/* Refuses what is no tensor, or is not on the current device. */
bool framework_read_tensor(call_site *site, const char *name, PyObject *object, tensor_content content,
                           dg_tensor *tensor);
bool framework_read_address(call_site *site, const char *name, PyObject *object, void **address);
/* The memory from a tensor's first element to its last, gaps included. */
bool framework_read_span(call_site *site, const char *name, PyObject *object, void **address, size_t *bytes);
/* The name in the module torch of the type that holds a dtype, or null. */
const char *framework_type_name(int32_t dtype);
/* Sets the site's device if no tensor did, and makes sure that its CUDA context is current. */
bool framework_enter_device(call_site *site);
bool framework_current_stream(call_site *site, void **stream);

bool framework_is_dtype(PyObject *object);
/* Writes a word below -1 for a GPU tensor's type and rank, then its shape, and returns the count of words. For anything
 * else it returns 0, and raises nothing. */
int framework_tensor_form(PyObject *object, int64_t words[TENSOR_FORM_WORDS]);
/* Whether framework_new_tensor gives what this GPU tensor's new_empty would. A subclass may have its own. */
bool framework_makes_like(PyObject *object);
/* Takes (shape, strides, dtype), which it does not check. The tensor is on the current device. */
PyObject *framework_new_tensor(PyObject *layout);

/* From the caching allocator, for use on the current stream, so a graph capture gets it from its own pool. */
bool framework_allocate(uint64_t bytes, void *stream, void **address);
/* The same without the GIL, where PyTorch has C functions for it. It raises nothing, and gives null if it cannot. */
void *framework_try_allocate(uint64_t bytes);
bool framework_release(void *address);

/* Raises the tensors' versions, so that autograd refuses to use one that it saved before. */
bool framework_mark_written(PyObject *const *tensors, int count);
