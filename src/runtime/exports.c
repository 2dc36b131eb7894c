/* The public operator functions, one for each FUNCTION line of ops/list.h, those that take a dg_function, and the
 * log's. */
#include "base/log.h"
#include "dgjit/dgjit.h"
#include "runtime/context.h"
#include "runtime/runtime.h"

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types
#define ONLY_FUNCTIONS_OF_ONE_CALL /* runtime/pack_weights.c has the other. */
#define OPERATOR(definition)
#define FUNCTION(name, args_type, function)                                                                            \
    extern const op_function function;                                                                                 \
    dg_status name(dg_context *context, const args_type *args, const dg_queue *queue) {                                \
        return runtime_call(context, &function, args, queue, NULL);                                                    \
    }
// NOLINTEND(bugprone-macro-parentheses)
#include "ops/list.h"
#undef FUNCTION
#undef OPERATOR

static dg_status find_function(dg_function id, const op_function **function) {
    *function = op_find_function(id);
    if (*function == NULL)
        return FAIL(id > 0 ? DG_UNSUPPORTED : DG_INVALID, "function = %d: must be a DG_FN_ constant of this version",
                    id);
    return DG_OK;
}

dg_status dg_workspace_size(dg_context *context, dg_function function, const void *args, const dg_queue *queue,
                            uint64_t *bytes) {
    const op_function *found = NULL;
    TRY(report(__func__, find_function(function, &found)));
    return report(__func__, runtime_workspace_size(context, found, args, queue, NULL, bytes));
}

dg_status dg_prepare(dg_context *context, dg_function function, const void *args, int64_t min_rows, int64_t max_rows) {
    const op_function *found = NULL;
    TRY(report(__func__, find_function(function, &found)));
    return report(__func__, runtime_prepare(context, found, args, min_rows, max_rows));
}

dg_status dg_set_log_callback(dg_log_callback callback, void *user) {
    return report(__func__, log_set_callback(callback, user));
}
