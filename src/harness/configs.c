#include "harness/configs.h"

#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CONFIG_VALUE = 1 << 20 };

typedef struct {
    op_config config;
    bool given[CONFIG_MAX_VALUES];
} config_values;

typedef struct {
    config_sink sink;
    config_list list;
    int capacity;
    bool out_of_memory;
} candidate_collector;

static dg_status refuse_name(const op_definition *op, const char *word, int length) {
    text names = {0};
    for (const char *const *name = op->config_names; *name; ++name)
        text_printf(&names, "%s%s", name == op->config_names ? "" : ", ", *name);
    error_set("config \"%.*s\": expected name=value, and the names of %s are %s", length, word, op->name,
              text_string(&names));
    text_free(&names);
    return DG_INVALID;
}

static dg_status parse_values(const op_definition *op, const char *words, config_values *values) {
    for (const char *word = words + strspn(words, " "); *word; word += strspn(word, " ")) {
        const size_t length = strcspn(word, " "), name_length = strcspn(word, "= ");
        int index = 0;
        while (op->config_names[index] && (strlen(op->config_names[index]) != name_length ||
                                           strncmp(op->config_names[index], word, name_length) != 0))
            ++index;
        if (!op->config_names[index] || name_length == length)
            return refuse_name(op, word, (int)length);
        const char *digits = word + name_length + 1;
        char *end = NULL;
        const long long value = strtoll(digits, &end, 10);
        if (end == digits || end != word + length || value < 0 || value > MAX_CONFIG_VALUE)
            return FAIL(DG_INVALID, "config \"%.*s\": the value must be a whole number from 0 to %d", (int)length, word,
                        MAX_CONFIG_VALUE);
        values->config.values[index] = (int32_t)value;
        values->given[index] = true;
        word += length;
    }
    return DG_OK;
}

static void collect(config_sink *sink, const op_config *config, double cost) {
    candidate_collector *collector = (candidate_collector *)sink;
    config_list *list = &collector->list;
    if (list->count == collector->capacity) {
        const int capacity = 2 * collector->capacity + 64;
        config_choice *grown = realloc(list->choices, (size_t)capacity * sizeof *grown);
        if (!grown) {
            collector->out_of_memory = true;
            return;
        }
        list->choices = grown;
        collector->capacity = capacity;
    }
    list->choices[list->count++] = (config_choice){.config = *config, .cost = cost};
}

static bool has_values(const op_config *config, const config_values *values) {
    for (int i = 0; i < CONFIG_MAX_VALUES; ++i)
        if (values->given[i] && config->values[i] != values->config.values[i])
            return false;
    return true;
}

static int keep_matching(config_list *list, const config_values *values) {
    int kept = 0;
    for (int i = 0; i < list->count; ++i)
        if (has_values(&list->choices[i].config, values))
            list->choices[kept++] = list->choices[i];
    return list->count = kept;
}

/* Planners divide by their values, so 0 is taken only where a candidate has it. */
static dg_status refuse_new_zeros(const op_definition *op, const config_list *list, const config_values *values) {
    for (int i = 0; op->config_names[i]; ++i) {
        bool allowed = !values->given[i] || values->config.values[i] != 0;
        for (int each = 0; each < list->count; ++each)
            allowed |= list->choices[each].config.values[i] == 0;
        if (!allowed)
            return FAIL(DG_INVALID, "config \"%s=0\": must be positive for this call", op->config_names[i]);
    }
    return DG_OK;
}

static dg_status narrow(const op_call *call, const op_config *pick, config_request request, config_list *list) {
    config_values values = {.config = *pick};
    TRY(parse_values(call->op, request.values ? request.values : "", &values));
    for (int i = 0; i < list->count; ++i)
        list->choices[i].picked = memcmp(&list->choices[i].config, pick, sizeof *pick) == 0;
    if (request.sweep) {
        keep_matching(list, &values);
        return DG_OK;
    }
    TRY(refuse_new_zeros(call->op, list, &values));
    for (int i = 0; i < CONFIG_MAX_VALUES; ++i)
        values.given[i] = true;
    if (keep_matching(list, &values) == 0)
        list->choices[0] = (config_choice){.config = values.config, .cost = NAN};
    list->count = 1;
    return DG_OK;
}

dg_status configs_select(const op_call *call, const device_info *device, config_request request, config_list *list) {
    op_config pick;
    op_plan plan;
    *list = (config_list){0};
    TRY(op_make_plan(call, device, NULL, &pick, &plan));
    candidate_collector collector = {.sink = {collect}};
    call->op->candidates(&call->problem, device, &collector.sink);
    *list = collector.list;
    const dg_status status = collector.out_of_memory || !list->choices ? FAIL(DG_OUT_OF_MEMORY, "out of host memory")
                                                                       : narrow(call, &pick, request, list);
    if (status != DG_OK)
        configs_free(list);
    return status;
}

void configs_free(config_list *list) {
    free(list->choices);
    *list = (config_list){0};
}

static dg_status add_kernels_of(const op_plan *plan, kernel_set *set) {
    for (const plan_step *step = plan->steps; step < plan->steps + plan->step_count; ++step) {
        bool known = false;
        for (int i = set->count - 1; i >= 0 && !known; --i)
            known = kernel_spec_equal(&set->kernels[i], &step->kernel);
        if (known)
            continue;
        kernel_spec *grown = realloc(set->kernels, (size_t)(set->count + 1) * sizeof *grown);
        if (!grown)
            return FAIL(DG_OUT_OF_MEMORY, "out of host memory");
        grown[set->count] = step->kernel;
        *set = (kernel_set){grown, set->count + 1, set->count + 1};
    }
    return DG_OK;
}

dg_status configs_add_kernels(const op_call *call, const device_info *device, config_request request, kernel_set *set) {
    config_list list;
    dg_status status = configs_select(call, device, request, &list);
    for (int i = 0; i < list.count && status == DG_OK; ++i) {
        op_plan plan;
        status = op_make_plan(call, device, &list.choices[i].config, NULL, &plan);
        if (status == DG_OK)
            status = add_kernels_of(&plan, set);
    }
    configs_free(&list);
    return status;
}
