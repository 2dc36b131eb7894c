/* A tensor map as a kernel's parameter. Both the C planners and the templates include this file. */
#pragma once

typedef struct __attribute__((aligned(64))) {
    char opaque[128];
} TensorMap;
