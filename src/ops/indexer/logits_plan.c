#include "ops/indexer/logits.h"

#include "base/arith.h"

#include <string.h>

typedef struct {
    int32_t stage_tiles, mma_width;
    int32_t blocks_per_sm; /* That fit. A long call has them all. Others have one, and the next sets up beside it. */
    int32_t stages;
} logits_config;

const char *const logits_config_names[] = {"stage_tiles", "mma_width", "blocks_per_sm", "stages", NULL};

enum { MAX_QUERIES = 4, HEAD_MULTIPLE = 16, WIDEST_MMA = 256, USEFUL_STAGES = 5, STREAMING_STAGES = 3 };

static bool is_paged(const logits_problem *logits) {
    return logits->page_size != 0;
}

/* The queries of one warpgroup: 1, 2 or 4. */
static int queries_of(const logits_problem *logits) {
    return is_paged(logits) && logits->tokens <= 2 ? (int)logits->tokens : MAX_QUERIES;
}

static int query_sets(const logits_problem *logits) {
    return is_paged(logits) && logits->tokens <= MAX_QUERIES ? 1 : LOGITS_WARPGROUPS;
}

static int64_t item_rows(const logits_problem *logits) {
    return is_paged(logits) ? logits->tokens : (int64_t)MAX_QUERIES * LOGITS_WARPGROUPS;
}

static int64_t padded_heads(const logits_problem *logits) {
    return round_up(logits->heads, HEAD_MULTIPLE);
}

static int64_t ring_offset(const logits_problem *logits) {
    return LOGITS_CONTROL_BYTES + padded_heads(logits) * logits->dim * queries_of(logits) * LOGITS_WARPGROUPS;
}

static int64_t stage_keys(const logits_config *config) {
    return (int64_t)config->stage_tiles * LOGITS_TILE_KEYS;
}

/* The keys of one TMA load, which lie in one page and in one stage. */
static int64_t box_keys(const logits_problem *logits, const logits_config *config) {
    return is_paged(logits) ? common_power_of_two(logits->page_size, stage_keys(config)) : stage_keys(config);
}

static int64_t stage_bytes(const logits_problem *logits, const logits_config *config) {
    return stage_keys(config) * logits->dim + LOGITS_SCALE_BYTES;
}

/* The widest wgmma, up to `most`, that cuts so many columns into equal products. */
static int32_t widest_mma(int32_t columns, int32_t most) {
    int32_t width = most;
    while (columns % width != 0)
        width -= 8;
    return width;
}

static int32_t columns_of(const logits_problem *logits) {
    return queries_of(logits) * (int32_t)padded_heads(logits);
}

static bool is_wide_pair(const logits_problem *logits) {
    return queries_of(logits) == 2 && columns_of(logits) > 64 && columns_of(logits) <= 128;
}

/* Whether memory sets the pace. */
static bool streams(const logits_problem *logits, const logits_config *config) {
    return is_wide_pair(logits) ? config->stage_tiles == 4
                                : queries_of(logits) < MAX_QUERIES && columns_of(logits) <= 64;
}

/* Offers one config: small stages and two blocks to an SM for one or two queries, where memory sets the pace, and
 * otherwise the widest wgmma, since the tensor cores do. A lane holds a weight for every four columns, so many heads
 * leave room for only one block, a narrower wgmma and one tile for each warpgroup. Where memory sets the pace, deeper
 * rings were measured to be slower. Two queries of over 32 heads are quickest with one product for each tile. */
void logits_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const logits_problem *logits = (const logits_problem *)any;
    const int32_t columns = columns_of(logits);
    logits_config config = {.stage_tiles = LOGITS_WARPGROUPS / query_sets(logits),
                            .mma_width = widest_mma(columns, 128),
                            .blocks_per_sm = 1};
    if (queries_of(logits) < MAX_QUERIES && columns <= 128)
        config = (logits_config){.stage_tiles = 2, .mma_width = widest_mma(columns, 64), .blocks_per_sm = 2};
    if (is_wide_pair(logits) || (queries_of(logits) == MAX_QUERIES && columns <= WIDEST_MMA))
        config = (logits_config){.stage_tiles = 4, .mma_width = columns, .blocks_per_sm = 1};
    /* The scales of such boxes take twice the room: see scale_index in logits_keys.cuh. */
    if (box_keys(logits, &config) == 16)
        config.stage_tiles = (int32_t)min64(config.stage_tiles, 2);
    const int64_t room = device_shared_room(device, config.blocks_per_sm);
    const int64_t wanted = streams(logits, &config) ? STREAMING_STAGES : USEFUL_STAGES;
    config.stages = (int32_t)max64(min64(wanted, (room - ring_offset(logits)) / stage_bytes(logits, &config)), 1);
    op_config untyped = {0};
    memcpy(&untyped, &config, sizeof config);
    sink->add(sink, &untyped, 0);
}

/* Puts neighbouring heads of each query in turn into every eight rows; see logits_math.cuh. Heads that need
 * padding are not cut into runs, since the last run would reach into other memory. */
static tensor_map_layout query_layout(const logits_problem *logits) {
    const uint32_t queries = (uint32_t)queries_of(logits), run = 8 / queries;
    const uint32_t runs = logits->heads == padded_heads(logits) ? (uint32_t)logits->heads / run : 1;
    const uint64_t head_stride = (uint64_t)logits->q_head_stride;
    return (tensor_map_layout){.dtype = DG_E4M3,
                               .rank = 5,
                               .swizzle_bytes = (int32_t)logits->dim,
                               .l2_promotion_bytes = 256,
                               .extent = {(uint64_t)logits->dim, (uint64_t)logits->heads / runs,
                                          (uint64_t)logits->tokens, runs, (uint64_t)logits->batch},
                               .stride_bytes = {0, head_stride, (uint64_t)logits->q_token_stride, run * head_stride,
                                                (uint64_t)logits->q_batch_stride},
                               .box = {(uint32_t)logits->dim, run, queries, runs, 1}};
}

/* Ragged keys are one long page. */
static void bind_keys(plan_step *step, const logits_problem *logits, const logits_config *config) {
    const bool paged = is_paged(logits);
    const uint64_t page_keys = (uint64_t)max64(paged ? logits->page_size : logits->keys, 1);
    const uint64_t pages = (uint64_t)max64(logits->pages, 1), page_stride = paged ? (uint64_t)logits->key_stride : 16;
    const uint32_t box = (uint32_t)box_keys(logits, config);
    const tensor_map_layout keys = {.dtype = DG_E4M3,
                                    .rank = 3,
                                    .swizzle_bytes = (int32_t)logits->dim,
                                    .l2_promotion_bytes = 256,
                                    .extent = {(uint64_t)logits->dim, page_keys, pages},
                                    .stride_bytes = {0, paged ? PAGED_DIM : (uint64_t)logits->key_stride, page_stride},
                                    .box = {(uint32_t)logits->dim, box, 1}};
    const tensor_map_layout scales = {.dtype = DG_FP32,
                                      .rank = 3,
                                      .extent = {page_keys, 1, pages},
                                      .stride_bytes = {0, 16, page_stride},
                                      .box = {box, 1, 1}};
    /* With no keys, both maps point at q: a map needs an address, though these are never read. */
    const bool none = (paged ? logits->pages : logits->keys) == 0;
    const int key_slot = none ? LOGITS_Q : LOGITS_KEYS;
    step_bind_map(step, offsetof(LogitsParams, key_map), key_slot, 0, &keys);
    step_bind_map(step, offsetof(LogitsParams, scale_map), paged || none ? key_slot : LOGITS_SCALES,
                  none ? 0 : (uint64_t)logits->page_size * PAGED_DIM, &scales);
}

static plan_step *add_kernel(op_plan *plan, const logits_problem *logits, const logits_config *config) {
    plan_step *step = plan_add_step(plan, "dg_%smqa_logits_%dx%d", is_paged(logits) ? "paged_" : "",
                                    queries_of(logits) * query_sets(logits), (int)padded_heads(logits));
    step->threads = LOGITS_THREADS;
    step_add_template(step, "indexer/logits.cuh");
    step_add_mma(step, (kernel_mma){.width = (int16_t)config->mma_width, .dtype = DG_E4M3});
    step_add_constant(step, "HEADS", padded_heads(logits));
    step_add_constant(step, "PADS_HEADS", logits->heads != padded_heads(logits));
    step_add_constant(step, "DIM", logits->dim);
    step_add_constant(step, "OUTPUT_TYPE", logits->output_type);
    step_add_constant(step, "PAGE_KEYS", logits->page_size);
    step_add_constant(step, "BOX_KEYS", box_keys(logits, config));
    step_add_constant(step, "QUERIES", queries_of(logits));
    step_add_constant(step, "QUERY_SETS", query_sets(logits));
    step_add_constant(step, "STAGE_TILES", config->stage_tiles);
    step_add_constant(step, "MMA_WIDTH", config->mma_width);
    step_add_constant(step, "RING_OFFSET", ring_offset(logits));
    step_add_constant(step, "BLOCKS_PER_SM", config->blocks_per_sm);
    return step;
}

/* How many stages' logits each block pins in L2: a sixth of it in all, as much as an H100 was seen to keep. Every layer
 * rewrites them and top-k reads them at once, and among the reads of keys a written byte costs as much as two or three.
 */
static int resident_stages(const logits_problem *logits, const device_info *device, const logits_config *config,
                           int64_t blocks) {
    const int64_t stage_output = stage_keys(config) * item_rows(logits) * dtype_bytes(logits->output_type);
    return is_paged(logits) ? (int)(device->l2_bytes / 6 / (blocks * stage_output)) : 0;
}

/* The sequences' length from which a call streams twice the size of L2 through the whole GPU. 0 if it never does. Such
 * a call gains more from a second block on each SM, and from guessing its first pages, than its start loses. */
static int long_length(const logits_problem *logits, const device_info *device, const logits_config *config) {
    const int64_t length = ceil_div(2 * (int64_t)device->l2_bytes, logits->batch * PAGED_SLOT_BYTES);
    return streams(logits, config) && device->sm_budget == device->sm_count && length <= logits->keys ? (int)length : 0;
}

void logits_plan(const op_problem *any, const device_info *device, const op_config *untyped, op_plan *plan) {
    const logits_problem *logits = (const logits_problem *)any;
    const logits_config *config = (const logits_config *)untyped;
    const int64_t rows = logits->batch * logits->tokens;
    if (rows == 0 || logits->columns == 0)
        return;
    plan_step *step = add_kernel(plan, logits, config);
    const int long_from = long_length(logits, device, config);
    step->grid[0] = (uint32_t)(device->sm_budget * (long_from > 0 ? config->blocks_per_sm : 1));
    step->shared_bytes = (uint32_t)(ring_offset(logits) + config->stages * stage_bytes(logits, config));
    const LogitsParams params = {.weights_stride = logits->weights_stride,
                                 .starts_stride = logits->starts_stride,
                                 .ends_stride = logits->ends_stride,
                                 .ends_token_stride = logits->ends_token_stride,
                                 .table_stride = logits->table_stride,
                                 .page_stride = logits->key_stride,
                                 .logits_stride = logits->logits_stride,
                                 .rows = (int)rows,
                                 .item_rows = (int)item_rows(logits),
                                 .items = (int)ceil_div(rows, item_rows(logits)),
                                 .keys = (int)logits->keys,
                                 .columns = (int)logits->columns,
                                 .pages = (int)logits->pages,
                                 .length_step = (int)logits->length_step,
                                 .from_start = logits->max_seqlen != 0,
                                 .clean = (int)logits->clean,
                                 .stages = config->stages,
                                 .resident_stages = resident_stages(logits, device, config, step->grid[0]),
                                 .long_length = long_from,
                                 .heads = (int)logits->heads};
    step_set_params(step, &params, sizeof params);
    const tensor_map_layout queries = query_layout(logits);
    step_bind_map(step, offsetof(LogitsParams, q_map), LOGITS_Q, 0, &queries);
    bind_keys(step, logits, config);
    step_bind_address(step, offsetof(LogitsParams, weights), LOGITS_WEIGHTS, 0);
    step_bind_address(step, offsetof(LogitsParams, logits), LOGITS_OUTPUT, 0);
    step_bind_address(step, offsetof(LogitsParams, ends), LOGITS_ENDS, 0);
    if (is_paged(logits)) {
        step_bind_address(step, offsetof(LogitsParams, table), LOGITS_TABLE, 0);
        step_bind_address(step, offsetof(LogitsParams, cache), LOGITS_KEYS, 0);
        step_bind_address(step, offsetof(LogitsParams, faults), SLOT_FAULT_BOARD, 0);
    } else {
        step_bind_address(step, offsetof(LogitsParams, starts), LOGITS_STARTS, 0);
    }
}
