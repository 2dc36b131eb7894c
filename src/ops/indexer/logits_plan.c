#include "ops/indexer/logits.h"

#include "base/arith.h"

#include <string.h>

typedef struct {
    int32_t warpgroups, stage_tiles, mma_width, buffers;
    int32_t blocks_per_sm; /* With room for two, the next kernel sets up while this one runs. */
    int32_t stages, blocks;
} logits_config;

const char *const logits_config_names[] = {"warpgroups",    "stage_tiles", "mma_width", "buffers",
                                           "blocks_per_sm", "stages",      "blocks",    NULL};

enum { MAX_QUERIES = 4, RESERVED_SHARED_BYTES = 1024 };

static bool is_paged(const logits_problem *logits) {
    return logits->page_size != 0;
}

/* Of one warpgroup: 1, 2 or 4. */
static int queries_of(const logits_problem *logits) {
    return is_paged(logits) && logits->tokens <= 2 ? (int)logits->tokens : MAX_QUERIES;
}

static int query_sets(const logits_problem *logits, const logits_config *config) {
    return is_paged(logits) && logits->tokens <= MAX_QUERIES ? 1 : config->warpgroups;
}

static int64_t item_rows(const logits_problem *logits, const logits_config *config) {
    return is_paged(logits) ? logits->tokens : (int64_t)MAX_QUERIES * config->warpgroups;
}

static int64_t ring_offset(const logits_problem *logits, const logits_config *config) {
    return LOGITS_CONTROL_BYTES + logits->heads * logits->dim * queries_of(logits) * config->warpgroups;
}

static int64_t stage_keys(const logits_config *config) {
    return (int64_t)config->stage_tiles * LOGITS_TILE_KEYS;
}

static int64_t stage_bytes(const logits_problem *logits, const logits_config *config) {
    return stage_keys(config) * logits->dim + LOGITS_SCALE_BYTES;
}

/* `config` comes with the most stages worth having, and gets those that fit. */
static void offer(const logits_problem *logits, const device_info *device, logits_config config, double cost,
                  config_sink *sink) {
    const int64_t room = min64(device->shared_bytes_per_block,
                               device->shared_bytes_per_sm / config.blocks_per_sm - RESERVED_SHARED_BYTES);
    config.stages = (int32_t)min64(config.stages, (room - ring_offset(logits, &config)) / stage_bytes(logits, &config));
    config.blocks = device->sm_budget * (config.blocks ? config.blocks : 1);
    op_config untyped = {0};
    memcpy(&untyped, &config, sizeof config);
    if (config.stages >= 2)
        sink->add(sink, &untyped, cost);
}

void logits_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const logits_problem *logits = (const logits_problem *)any;
    const int columns = queries_of(logits) * (int)logits->heads;
    if (!is_paged(logits)) {
        offer(logits, device, (logits_config){2, 2, 128, 2, 1, 6, 0}, 0, sink);
    } else if (logits->tokens > MAX_QUERIES) {
        offer(logits, device, (logits_config){2, 2, 128, 2, 1, 8, 0}, 0, sink);
    } else if (logits->tokens > 2) {
        offer(logits, device, (logits_config){2, 4, 128, 2, 1, 4, 0}, 0, sink);
    } else {
        const int width = (int)min64(columns, 64);
        offer(logits, device, (logits_config){2, 2, width, 1, 2, 8, 0}, 0, sink);
        offer(logits, device, (logits_config){2, 2, width, 1, 2, 4, 0}, 1, sink);
        offer(logits, device, (logits_config){2, 2, width, 1, 2, 3, 2}, 1, sink);
        offer(logits, device, (logits_config){2, 2, width, 1, 2, 8, 2}, 1, sink);
        offer(logits, device, (logits_config){2, 2, columns, 1, 1, 12, 0}, 1, sink);
        offer(logits, device, (logits_config){2, 2, columns, 1, 1, 7, 0}, 1, sink);
    }
}

/* Puts neighbouring heads of each query in turn into every eight rows; see logits_math.cuh. */
static tensor_map_layout query_layout(const logits_problem *logits) {
    const uint32_t queries = (uint32_t)queries_of(logits), run = 8 / queries, runs = (uint32_t)logits->heads / run;
    const uint64_t head_stride = (uint64_t)logits->q_head_stride;
    return (tensor_map_layout){
        .dtype = DG_E4M3,
        .rank = 5,
        .swizzle_bytes = (int32_t)logits->dim,
        .l2_promotion_bytes = 256,
        .extent = {(uint64_t)logits->dim, run, (uint64_t)logits->tokens, runs, (uint64_t)logits->batch},
        .stride_bytes = {0, head_stride, (uint64_t)logits->q_token_stride, run * head_stride,
                         (uint64_t)logits->q_batch_stride},
        .box = {(uint32_t)logits->dim, run, queries, runs, 1}};
}

/* Ragged keys are one long page. */
static void bind_keys(plan_step *step, const logits_problem *logits, const logits_config *config) {
    const bool paged = is_paged(logits);
    const uint64_t page_keys = (uint64_t)max64(paged ? logits->page_size : logits->keys, 1);
    const uint64_t pages = (uint64_t)max64(logits->pages, 1), page_stride = paged ? (uint64_t)logits->key_stride : 16;
    const uint32_t box_keys = (uint32_t)(paged ? logits->page_size : stage_keys(config));
    const tensor_map_layout keys = {.dtype = DG_E4M3,
                                    .rank = 3,
                                    .swizzle_bytes = (int32_t)logits->dim,
                                    .l2_promotion_bytes = 256,
                                    .extent = {(uint64_t)logits->dim, page_keys, pages},
                                    .stride_bytes = {0, paged ? PAGED_DIM : (uint64_t)logits->key_stride, page_stride},
                                    .box = {(uint32_t)logits->dim, box_keys, 1}};
    const tensor_map_layout scales = {.dtype = DG_FP32,
                                      .rank = 3,
                                      .extent = {page_keys, 1, pages},
                                      .stride_bytes = {0, 16, page_stride},
                                      .box = {box_keys, 1, 1}};
    /* A map needs an address even if there are no keys, and so is never read. */
    const bool none = (paged ? logits->pages : logits->keys) == 0;
    const int key_slot = none ? LOGITS_Q : LOGITS_KEYS;
    step_bind_map(step, offsetof(LogitsParams, key_map), key_slot, 0, &keys);
    step_bind_map(step, offsetof(LogitsParams, scale_map), paged || none ? key_slot : LOGITS_SCALES,
                  none ? 0 : (uint64_t)logits->page_size * PAGED_DIM, &scales);
}

static plan_step *add_kernel(op_plan *plan, const logits_problem *logits, const logits_config *config) {
    plan_step *step = plan_add_step(plan, "dg_%smqa_logits_%dx%d", is_paged(logits) ? "paged_" : "",
                                    queries_of(logits) * query_sets(logits, config), (int)logits->heads);
    step->threads = 128 * (uint32_t)(config->warpgroups + 1);
    /* setmaxnreg shares out what the block got at launch. */
    const int at_launch = 65536 / config->blocks_per_sm / (int)step->threads / 8 * 8;
    const int service_registers = at_launch > 128 ? 40 : 32;
    step_add_template(step, "indexer/logits.cuh");
    step_add_mma(step, (kernel_mma){.width = (int16_t)config->mma_width, .dtype = DG_E4M3});
    step_add_constant(step, "HEADS", logits->heads);
    step_add_constant(step, "DIM", logits->dim);
    step_add_constant(step, "OUTPUT_BYTES", dtype_bytes(logits->output_type));
    step_add_constant(step, "PAGE_KEYS", logits->page_size);
    step_add_constant(step, "QUERIES", queries_of(logits));
    step_add_constant(step, "QUERY_SETS", query_sets(logits, config));
    step_add_constant(step, "WARPGROUPS", config->warpgroups);
    step_add_constant(step, "STAGE_TILES", config->stage_tiles);
    step_add_constant(step, "MMA_WIDTH", config->mma_width);
    step_add_constant(step, "BUFFERS", config->buffers);
    step_add_constant(step, "RING_OFFSET", ring_offset(logits, config));
    step_add_constant(step, "BLOCKS_PER_SM", config->blocks_per_sm);
    step_add_constant(step, "MATH_REGISTERS", (at_launch + (at_launch - service_registers) / config->warpgroups) & -8);
    step_add_constant(step, "SERVICE_REGISTERS", service_registers);
    return step;
}

void logits_plan(const op_problem *any, const device_info *device, const op_config *untyped, op_plan *plan) {
    (void)device;
    const logits_problem *logits = (const logits_problem *)any;
    const logits_config *config = (const logits_config *)untyped;
    const int64_t rows = logits->batch * logits->tokens;
    if (rows == 0 || logits->columns == 0)
        return;
    plan_step *step = add_kernel(plan, logits, config);
    step->grid[0] = (uint32_t)config->blocks;
    step->shared_bytes = (uint32_t)(ring_offset(logits, config) + config->stages * stage_bytes(logits, config));
    const LogitsParams params = {.weights_stride = logits->weights_stride,
                                 .starts_stride = logits->starts_stride,
                                 .ends_stride = logits->ends_stride,
                                 .ends_token_stride = logits->ends_token_stride,
                                 .table_stride = logits->table_stride,
                                 .logits_stride = logits->logits_stride,
                                 .rows = (int)rows,
                                 .item_rows = (int)item_rows(logits, config),
                                 .items = (int)ceil_div(rows, item_rows(logits, config)),
                                 .keys = (int)logits->keys,
                                 .columns = (int)logits->columns,
                                 .pages = (int)logits->pages,
                                 .length_step = (int)logits->length_step,
                                 .from_start = logits->max_seqlen != 0,
                                 .clean = (int)logits->clean,
                                 .stages = config->stages};
    step_set_params(step, &params, sizeof params);
    const tensor_map_layout queries = query_layout(logits);
    step_bind_map(step, offsetof(LogitsParams, q_map), LOGITS_Q, 0, &queries);
    bind_keys(step, logits, config);
    step_bind_address(step, offsetof(LogitsParams, weights), LOGITS_WEIGHTS, 0);
    step_bind_address(step, offsetof(LogitsParams, logits), LOGITS_OUTPUT, 0);
    step_bind_address(step, offsetof(LogitsParams, ends), LOGITS_ENDS, 0);
    if (is_paged(logits))
        step_bind_address(step, offsetof(LogitsParams, table), LOGITS_TABLE, 0);
    else
        step_bind_address(step, offsetof(LogitsParams, starts), LOGITS_STARTS, 0);
}
