/* The operator functions as Python sees them: dgjit.Options' code, then a value for each member of the struct. */
#pragma once

#include "framework.h"

typedef enum {
    MEMBER_TENSOR,
    MEMBER_INTEGER,
    MEMBER_REAL,
    MEMBER_WORD, /* A string, or None for zeros. */
    /* PyTorch cannot follow these three, so a function that has one is no PyTorch operator. */
    MEMBER_GPU_ADDRESS,  /* From a tensor. */
    MEMBER_HOST_ADDRESS, /* From an integer. */
    MEMBER_OBJECT        /* From whatever `read_object` takes. */
} member_kind;

/* Bits of member.traits. The SHAPED ones say which calls need the same kernels, and so are prepared together: by
 * default those whose integers, types and last dimensions agree. */
enum {
    WRITTEN = 1,
    MODEL_SHAPED = 2, /* All of its dimensions count. */
    CALL_SHAPED = 4,  /* None does, nor an integer's value. */
    /* The rows that dg_prepare counts are at most this tensor's first dimension, or its last but one. */
    ROWS_FIRST = 8,
    ROWS_OF_MATRIX = 16,
    PAGED = 32 /* A cache, whose dimensions after the first are joined. */
};

typedef struct {
    const char *name;
    size_t offset;
    member_kind kind;
    int traits;
    tensor_content content;
    /* For a word or an object: what sets the member, which is made of int32_t, and its size. */
    bool (*read_word)(const call_site *site, const char *name, const char *word, void *value);
    bool (*read_object)(call_site *site, PyObject *object, void *value);
    size_t bytes;
} member;

enum { FUNCTION_MAX_BYTES = 3072, FUNCTION_MAX_MEMBERS = 32 };

typedef struct {
    const char *name; /* In C. Python's lacks the "dg_". */
    dg_function id;
    dg_status (*run)(dg_context *context, const void *args, const dg_queue *queue);
    uint32_t args_bytes;
    const member *members;
    int member_count;
    /* May be null. Runs once the members are read, for what depends on several of them. */
    bool (*complete)(const call_site *site, void *args);
} function;

/* Ends with null. */
extern const function *const all_functions[];
