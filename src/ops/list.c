#include "ops/operator.h"

#include <string.h>

#define OPERATOR(definition) extern const op_definition definition;
#define FUNCTION(name, args, function) extern const op_function function;
#include "ops/list.h"
#undef OPERATOR
#undef FUNCTION

const op_definition *const all_operators[] = {
#define OPERATOR(definition) &(definition),
#define FUNCTION(name, args, function)
#include "ops/list.h"
#undef OPERATOR
#undef FUNCTION
    NULL};

const op_function *const all_functions[] = {
#define OPERATOR(definition)
#define FUNCTION(name, args, function) &(function),
#include "ops/list.h"
#undef OPERATOR
#undef FUNCTION
    NULL};

const op_definition *op_find(const char *name) {
    const op_definition *const *op = all_operators;
    while (*op && strcmp((*op)->name, name) != 0)
        op++;
    return *op;
}

const op_function *op_find_function(dg_function id) {
    const op_function *const *function = all_functions;
    while (*function && (*function)->id != id)
        function++;
    return *function;
}
