#include "base/error.h"
#include "cli/command.h"
#include "jit/source.h"
#include "manifest/call.h"

#include <inttypes.h>
#include <stdio.h>

enum { OPTION_SOURCE, OPTION_DEVICE, OPTION_SM_BUDGET, OPTION_BATCH_INVARIANT };

static void format_heading(const call_range *range, const device_info *device, text *out) {
    text_printf(out, "call:       ");
    call_format(range, out);
    text_printf(out, "\ndevice:     %s, ", device->name);
    if (device->sm_budget < device->sm_count)
        text_printf(out, "%d of ", device->sm_budget);
    text_printf(out, "%d SMs%s\n", device->sm_count, device->batch_invariant ? ", batch-invariant" : "");
}

static void format_step(const plan_step *step, text *out) {
    text_printf(out, "kernel:     %s\n", step->kernel.name);
    text_printf(out, "  grid:           %u x %u x %u\n", step->grid[0], step->grid[1], step->grid[2]);
    text_printf(out, "  threads:        %u\n", step->threads);
    text_printf(out, "  cluster:        %u\n", step->cluster ? step->cluster : 1);
    text_printf(out, "  shared memory:  %u bytes\n", step->shared_bytes);
}

static dg_status format_source(const kernel_spec *kernel, text *out) {
    if (out->length > 0)
        text_printf(out, "\n// ======== Next kernel, compiled on its own: %s ========\n\n", kernel->name);
    return source_from_spec(kernel, out);
}

static dg_status format_one_call(const call_range *range, const device_info *device, const tuned_table *table,
                                 bool source, text *out) {
    op_config tuned, config;
    op_plan plan;
    const bool is_tuned = tuned_table_find(table, &range->call, device, &tuned);
    TRY(op_make_plan(&range->call, device, is_tuned ? &tuned : NULL, &config, &plan));
    if (source) {
        for (int i = 0; i < plan.step_count; i++)
            TRY(format_source(&plan.steps[i].kernel, out));
        return DG_OK;
    }
    format_heading(range, device, out);
    if (is_tuned)
        text_printf(out, "tuned by:   %s\n", text_string(&table->path));
    text_printf(out, "config:     ");
    op_format_config(range->call.op, &config, out);
    text_printf(out, "\nworkspace:  %" PRIu64 " bytes\n", plan.workspace_bytes);
    if (plan.passes > 1)
        text_printf(out, "passes:     %d, each with all the kernels\n", plan.passes);
    for (int i = 0; i < plan.step_count; i++)
        format_step(&plan.steps[i], out);
    if (plan.step_count == 0)
        text_printf(out, "kernel:     none, as there is nothing to compute\n");
    return DG_OK;
}

static dg_status format_range(const call_range *range, const device_info *device, bool source, text *out) {
    kernel_set set = {0};
    dg_status status = kernel_set_add_call(&set, &range->call, range->min_rows, range->max_rows, device);
    if (!source) {
        format_heading(range, device, out);
        text_printf(out, "kernels:    %d\n", set.count);
    }
    for (int i = 0; i < set.count && status == DG_OK; i++) {
        if (source)
            status = format_source(&set.kernels[i], out);
        else
            text_printf(out, "  %s\n", set.kernels[i].name);
    }
    kernel_set_free(&set);
    return status;
}

static dg_status format_plan(const cli_args *args, text *out) {
    call_range range;
    device_info device;
    TRY(call_parse_words(args->word_count, args->words, &range));
    TRY(cli_find_device(args->values[OPTION_DEVICE], &device));
    TRY(cli_apply_queue_options(args, OPTION_SM_BUDGET, OPTION_BATCH_INVARIANT, &device));
    TRY(call_check(&range, &device));
    const bool source = args->values[OPTION_SOURCE] != NULL;
    if (range.min_rows != range.max_rows)
        return format_range(&range, &device, source, out);
    tuned_table table;
    TRY(cli_open_tuned_table(&device, &table));
    const dg_status status = format_one_call(&range, &device, &table, source, out);
    tuned_table_free(&table);
    return status;
}

static int run(const cli_args *args) {
    if (args->word_count == 0)
        return cli_usage_error(args, "needs a call, such as: fp8_dense m=16 n=4096 k=7168");
    text out = {0};
    dg_status status = format_plan(args, &out);
    if (status == DG_OK)
        status = cli_print(&out);
    text_free(&out);
    return cli_exit_status(status);
}

const cli_command plan_command = {
    .name = "plan",
    .usage = "CALL [options]",
    .summary = "Show how a call would run, without compiling it.",
    .details = "Prints the chosen config, the workspace, and each kernel's grid, cluster and shared memory.\n"
               "For a range of rows, such as m=1..8192, it lists the kernels that warmup would compile.",
    .options = (const cli_option[]){{"source", 0, NULL, "Print the CUDA source of the kernels instead"},
                                    {"device", 0, "NAME", DEVICE_OPTION_HELP},
                                    {"sm-budget", 0, "N", "Plan for at most N SMs (default: all)"},
                                    BATCH_INVARIANT_OPTION,
                                    {0}},
    .takes_calls = true,
    .run = run,
};
