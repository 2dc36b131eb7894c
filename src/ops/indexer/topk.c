/* topk_logits: a team of blocks for each row, in clusters of one team or several. */
#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "dgjit/indexer.h"
#include "ops/indexer/common.h"

#include <inttypes.h>
#include <math.h>

typedef topk_problem problem;

enum { MAX_PAGE_SIZE = 1 << 20, PORTABLE_CLUSTER = 8, SHORT_ROW = 4096 };
enum { MAX_KEPT_LOGITS = 80 << 10 /* Two blocks with this many digits fit in an SM. */ };
enum { SLOT_LOGITS, SLOT_STARTS, SLOT_ENDS, SLOT_POSITIONS, SLOT_TABLE, SLOT_SEQUENCES, SLOT_SLOTS };
static const char *const address_names[] = {"logits",      "starts",    "ends",  "positions",
                                            "block_table", "sequences", "slots", NULL};
enum { CONFIG_CLUSTER, CONFIG_TEAM, CONFIG_THREADS };
static const char *const config_names[] = {"cluster", "team", "threads", NULL};

static const op_field fields[] = {
    {FIELD_AT("rows", rows, "rows of logits"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("columns", columns, "logits in a row"), .required = true, .varies = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("k", k, "positions to select"), .required = true, .min = 1, .max = TOPK_MAX_K},
    {FIELD_AT("type", input_type, "type of the logits"), CHOICE_OF(float_type_choices, DG_FP32)},
    {FIELD_AT("relative", relative, "count positions from the start of the range"), .kind = FIELD_FLAG},
    {FIELD_AT("ranges", ranges, "rows have starts or ends"), .kind = FIELD_FLAG},
    {FIELD_AT("page", page_size, "slots in a page, or 0 to look up none"), .max = MAX_PAGE_SIZE},
    {0}};

static void derive(op_problem *any) {
    problem *topk = (problem *)any;
    topk->has_starts = topk->has_ends = topk->starts_stride = topk->ends_stride = topk->ranges;
    topk->logits_stride = topk->columns;
    topk->has_positions = 1;
    topk->positions_stride = topk->slots_stride = topk->k;
    topk->table_rows = topk->rows;
    topk->table_columns = topk->table_stride = topk->page_size ? ceil_div(topk->columns, topk->page_size) : 0;
}

static dg_status check(const op_problem *any, const device_info *device) {
    (void)any;
    return expect_hopper(device);
}

/* The groups of logits whose digits a warp keeps. A range may start three logits after an aligned address, and a short
 * one goes to fewer blocks than its team has. */
static int64_t kept_groups(const problem *topk, int team, int threads) {
    const int64_t groups = ceil_div(topk->columns + 3, TOPK_GROUP), warps = threads / 32;
    const int64_t block_groups = max64(ceil_div(groups, team), min64(groups, TOPK_BLOCK_LOGITS / TOPK_GROUP + 1));
    return min64(ceil_div(block_groups, warps), MAX_KEPT_LOGITS / TOPK_GROUP / warps);
}

static int digits_offset(int cluster) {
    return TOPK_SCRATCH_BYTES + (cluster > 1 ? cluster * TOPK_INBOX_BYTES : 0);
}

typedef struct {
    int cluster, team, threads;
    int kept_logits; /* By a block. */
} launch;

/* In microseconds on an H100: so many rows of this length, each with `team` blocks, of which `working` share it. */
static double rows_time(const device_info *device, launch shape, double rows, double length, int team, int working) {
    const double kilologits = length / working / 1024 * (length / working > shape.kept_logits ? 6 : 1);
    const double exchanges = working > 1 ? 0.35 + 0.03 * working : 0;
    const double latency = 3.3 + exchanges + kilologits * (0.07 + 26.0 / shape.threads);
    const int fitting = device->shared_bytes_per_sm / (digits_offset(shape.cluster) + shape.kept_logits + 1024);
    const double resident = fmin(fitting, 2.0 * TOPK_MAX_THREADS / shape.threads);
    const double work = fmax(0.21 * kilologits, 0.4 + 0.0035 * shape.threads + 0.15 * kilologits) *
                        (resident * shape.threads > TOPK_MAX_THREADS ? 1 : 1.2);
    /* Large clusters leave some SMs of each GPC unused. */
    const double sms = device->sm_budget * (shape.cluster > 2 ? 0.9 : 1);
    return fmax(latency * ceil(rows * team / sms / resident), latency + (ceil(rows * working / sms) - 1) * work);
}

/* Only the kernel sees the rows' ranges. So with ranges, three batches count alike: whole rows, short rows, and short
 * rows with a whole one among them. */
static double expected_time(const problem *topk, const device_info *device, launch shape) {
    const double rows = (double)topk->rows, columns = (double)topk->columns;
    const int useful = (int)power_of_two_from(ceil_div(topk->columns, TOPK_BLOCK_LOGITS));
    const int team = topk->columns > (int64_t)shape.team * shape.kept_logits ? shape.cluster : shape.team;
    const double whole = rows_time(device, shape, rows, columns, team, (int)min64(team, useful));
    const double idling = 1 + 0.02 * log2(shape.cluster);
    if (!topk->ranges)
        return whole * idling;
    const double brief = rows_time(device, shape, rows, fmin(columns, SHORT_ROW), shape.team, 1);
    const double alone = rows_time(device, shape, 1, columns, shape.cluster, (int)min64(shape.cluster, useful));
    const bool waits = shape.cluster > shape.team && useful > 4;
    const double mixed =
        waits ? brief + alone : fmax(brief, rows_time(device, shape, 1, columns, team, (int)min64(team, useful)));
    return cbrt(whole * brief * mixed) * idling;
}

static launch launch_of(const problem *topk, const op_config *config) {
    const int team = config->values[CONFIG_TEAM], threads = config->values[CONFIG_THREADS];
    return (launch){config->values[CONFIG_CLUSTER], team, threads,
                    threads / 32 * (int)kept_groups(topk, team, threads) * TOPK_GROUP};
}

/* A cluster of 16 needs a GPC with as many SMs. There are at most eight GPCs. */
static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const problem *topk = (const problem *)any;
    const int most = device->sm_count >= 8 * TOPK_MAX_CLUSTER ? TOPK_MAX_CLUSTER : PORTABLE_CLUSTER;
    for (int cluster = 1; cluster <= device_max_cluster(device, most); cluster *= 2) {
        for (int team = topk->ranges ? 1 : cluster; team <= cluster && topk->rows * team + cluster <= INT32_MAX;
             team *= 2) {
            for (int threads = TOPK_MAX_THREADS / 2; threads <= TOPK_MAX_THREADS; threads *= 2) {
                const op_config config = {{cluster, team, threads}};
                sink->add(sink, &config, expected_time(topk, device, launch_of(topk, &config)));
            }
        }
    }
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *topk = (const problem *)any;
    (void)device;
    if (topk->rows == 0)
        return;
    const launch shape = launch_of(topk, config);
    const int cluster = shape.cluster, team = shape.team, threads = shape.threads;
    plan_step *step = plan_add_step(plan, "dg_topk_logits");
    step->threads = (uint32_t)threads;
    step->shared_bytes = (uint32_t)(digits_offset(cluster) + shape.kept_logits);
    step->cluster = (uint32_t)cluster;
    step->grid[0] = (uint32_t)round_up(topk->rows * team, cluster);
    step_add_template(step, "indexer/topk.cuh");
    step_add_constant(step, "INPUT_TYPE", topk->input_type);
    const TopkParams params = {.logits_stride = topk->logits_stride,
                               .starts_stride = topk->starts_stride,
                               .ends_stride = topk->ends_stride,
                               .table_stride = topk->table_stride,
                               .sequences_stride = topk->sequences_stride,
                               .positions_stride = topk->positions_stride,
                               .slots_stride = topk->slots_stride,
                               .rows = (int)topk->rows,
                               .columns = (int)topk->columns,
                               .k = (int)topk->k,
                               .relative = (int)topk->relative,
                               .ranges = (int)topk->ranges,
                               .cluster_shift = __builtin_ctz((unsigned)cluster),
                               .team_shift = __builtin_ctz((unsigned)team),
                               .warp_shift = __builtin_ctz((unsigned)threads / 32),
                               .digits_offset = digits_offset(cluster),
                               .kept_groups = (int)kept_groups(topk, team, threads),
                               .team_logits = team * shape.kept_logits - 3,
                               .page_size = (unsigned)topk->page_size,
                               .table_rows = (unsigned)topk->table_rows,
                               .table_columns = (unsigned)topk->table_columns,
                               .sequence_rows = (unsigned)max64(topk->rows / max64(topk->table_rows, 1), 1)};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(TopkParams, logits), SLOT_LOGITS, 0);
    if (topk->has_starts)
        step_bind_address(step, offsetof(TopkParams, starts), SLOT_STARTS, 0);
    if (topk->has_ends)
        step_bind_address(step, offsetof(TopkParams, ends), SLOT_ENDS, 0);
    if (topk->has_positions)
        step_bind_address(step, offsetof(TopkParams, positions), SLOT_POSITIONS, 0);
    if (topk->has_sequences)
        step_bind_address(step, offsetof(TopkParams, sequences), SLOT_SEQUENCES, 0);
    if (topk->page_size) {
        step_bind_address(step, offsetof(TopkParams, table), SLOT_TABLE, 0);
        step_bind_address(step, offsetof(TopkParams, slots), SLOT_SLOTS, 0);
    }
}

const op_definition topk_logits_op = {.name = "topk_logits",
                                      .summary = "The positions of the k largest logits in each row's range",
                                      .fields = fields,
                                      .config_names = config_names,
                                      .derive = derive,
                                      .check = check,
                                      .candidates = candidates,
                                      .plan = make_plan};

static dg_status expect_result(const char *name, const dg_tensor *result, int64_t rows) {
    TRY(tensor_expect_rows(name, result, DTYPE_BIT(DG_INT32), rows, "T, from logits"));
    return tensor_expect_no_overlap(name, result);
}

static dg_status expect_lookup(const dg_topk_logits_args *args, int64_t rows) {
    const dg_tensor *table = &args->block_table;
    TRY(expect_result("slots", &args->slots, rows));
    TRY(tensor_expect("block_table", table, DTYPE_BIT(DG_INT32), 2));
    TRY(tensor_expect_strides("block_table", table, 1, 1));
    if (args->page_size < 1)
        return FAIL(DG_INVALID, "page_size = %d: must be positive with a block table", args->page_size);
    if (tensor_present(&args->sequences))
        return expect_row_bounds("sequences", &args->sequences, rows, "T, from logits");
    if (rows > 0 && (table->shape[0] == 0 || rows % table->shape[0] != 0))
        return FAIL(DG_INVALID,
                    "block_table.shape[0] = %" PRId64 ": must divide the %" PRId64 " rows, unless sequences is given",
                    table->shape[0], rows);
    return DG_OK;
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_topk_logits_args *args = any_args;
    TRY(expect_known_options(args->flags, DG_TOPK_RELATIVE, args->reserved));
    const int64_t rows = args->logits.shape[0];
    TRY(tensor_expect_rows("logits", &args->logits, FLOAT_TYPES, rows, "T"));
    const bool has_starts = tensor_present(&args->starts), has_ends = tensor_present(&args->ends);
    if (has_starts)
        TRY(expect_row_bounds("starts", &args->starts, rows, "T, from logits"));
    if (has_ends)
        TRY(expect_row_bounds("ends", &args->ends, rows, "T, from logits"));
    const bool has_sequences = tensor_present(&args->sequences);
    const bool looks_up =
        tensor_present(&args->slots) || tensor_present(&args->block_table) || has_sequences || args->page_size != 0;
    const bool has_positions = !looks_up || tensor_present(&args->positions);
    if (has_positions)
        TRY(expect_result("positions", &args->positions, rows));
    const int64_t k = (has_positions ? &args->positions : &args->slots)->shape[1];
    if (looks_up) {
        TRY(expect_lookup(args, rows));
        TRY(tensor_expect_extent("slots", &args->slots, 1, k, "k, from positions"));
    }

    call->op = &topk_logits_op;
    problem *topk = (problem *)&call->problem;
    *topk = (problem){.rows = rows,
                      .columns = args->logits.shape[1],
                      .k = k,
                      .input_type = args->logits.dtype,
                      .relative = (args->flags & DG_TOPK_RELATIVE) != 0,
                      .ranges = has_starts || has_ends,
                      .page_size = args->page_size,
                      .has_starts = has_starts,
                      .has_ends = has_ends,
                      .has_positions = has_positions,
                      .has_sequences = has_sequences,
                      .logits_stride = tensor_stride(&args->logits, 0, 0),
                      .starts_stride = tensor_stride(&args->starts, 0, 0),
                      .ends_stride = tensor_stride(&args->ends, 0, 0),
                      .positions_stride = tensor_stride(&args->positions, 0, 0)};
    if (looks_up) {
        topk->table_rows = args->block_table.shape[0];
        topk->table_columns = args->block_table.shape[1];
        topk->table_stride = tensor_stride(&args->block_table, 0, 0);
        topk->sequences_stride = tensor_stride(&args->sequences, 0, 0);
        topk->slots_stride = tensor_stride(&args->slots, 0, 0);
    }
    const dg_tensor *const tensors[] = {&args->logits,      &args->starts,    &args->ends, &args->positions,
                                        &args->block_table, &args->sequences, &args->slots};
    return take_addresses(address_names, tensors, check_addresses, call);
}

const op_function topk_logits_function = {
    DG_FN_TOPK_LOGITS, "dg_topk_logits", sizeof(dg_topk_logits_args),
    address_names,     describe,         SIZE_THROUGH(dg_topk_logits_args, positions)};
