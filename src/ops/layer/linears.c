/* Each linear is described, costed and planned as the GEMM call that a user could make. */
#include "ops/layer/linears.h"

#include "base/arith.h"
#include "base/error.h"
#include "dgjit/gemm.h"
#include "ops/gemm/correction.h"
#include "ops/weights/layout.h"

#include <math.h>
#include <string.h>

extern const op_function gemm_function, grouped_gemm_function;

static dg_tensor matrix(int64_t dtype, int64_t rows, int64_t columns, int64_t row_stride, int64_t column_stride) {
    return (dg_tensor){NULL, (int32_t)dtype, 2, {rows, columns}, {row_stride, column_stride}};
}

/* For the routed experts a row for each, and otherwise one vector. */
static dg_tensor for_each_expert(const layer_problem *layer, int linear, int64_t dtype, int64_t length, int64_t gap) {
    return layer_is_routed(layer, linear) ? matrix(dtype, layer->experts, length, length + gap, 1)
                                          : (dg_tensor){NULL, (int32_t)dtype, 1, {length}, {1}};
}

/* Zeros fill the rows of both operands to 16 bytes. A K that includes them spares the GEMM an aligned copy of A. */
static dg_weights_format with_aligned_k(dg_weights_format format, bool is_e4m3) {
    if (format.flags & DG_WEIGHTS_REORDERED)
        return format;
    format.k = (int32_t)round_up(format.k, is_e4m3 ? INPUT_K_MULTIPLE : INPUT_K_MULTIPLE / 2);
    format.packed_k = format.k_lead + format.k;
    return format;
}

/* The slots that uniform routing gives each expert. */
static double slots_for_each(const layer_problem *layer, int64_t tokens) {
    return (double)(tokens * layer->topk) / (double)max64(layer->experts, layer->mapped_experts);
}

static int32_t expected_rows(const layer_problem *layer, int64_t tokens) {
    return (int32_t)ceil(slots_for_each(layer, tokens));
}

static dg_status describe_gemm(const layer_problem *layer, int linear, int64_t tokens, op_call *call) {
    const layer_linear own = layer_linear_of(layer, linear);
    const int scale_k = layer_scale_k(layer, linear);
    const bool is_e4m3 = scale_k != NO_SCALES;
    const dg_weights_format given = layer_format_of(layer, linear),
                            format = layer_reads_x(layer, linear) ? given : with_aligned_k(given, is_e4m3);
    const int64_t rows = layer_rows(layer, linear, tokens);
    dg_gemm_args dense = {
        .size = sizeof dense,
        .a = matrix(is_e4m3 ? DG_E4M3 : layer->type, rows, format.k,
                    layer_input_stride(layer, linear) / (is_e4m3 ? 1 : 2), 1),
        .d = matrix(layer->type, rows, format.n, layer_output_stride(layer, linear) / 2, 1),
        .weights = {for_each_expert(layer, linear, DG_UINT8, weights_layout_of(&format).bytes, own.expert_gap),
                    format}};
    if (is_e4m3) {
        dense.a_scale = matrix(DG_FP32, rows, layer_scale_columns(layer, linear), 1,
                               layer_scale_stride(rows) / (int64_t)sizeof(float));
        dense.a_block = (dg_scale_block){1, scale_k == ROW_SCALE ? DG_WHOLE : scale_k};
    }
    if (own.bias_type != DG_NONE)
        dense.epilogue.bias = for_each_expert(layer, linear, own.bias_type, format.n, 0);
    if (!layer_is_routed(layer, linear))
        return op_describe(&gemm_function, &dense, false, call);
    const dg_grouped_gemm_args grouped = {.size = sizeof grouped,
                                          .a = dense.a,
                                          .a_scale = dense.a_scale,
                                          .d = dense.d,
                                          .layout = {NULL, DG_INT32, 1, {layer->experts + 1}, {1}},
                                          .grouping = DG_GROUP_BY_OFFSETS,
                                          .expected_m = expected_rows(layer, tokens),
                                          .a_block = dense.a_block,
                                          .epilogue = dense.epilogue,
                                          .weights = dense.weights};
    TRY(op_describe(&grouped_gemm_function, &grouped, false, call));
    gemm_problem *gemm = (gemm_problem *)&call->problem;
    gemm->claims_tiles = true;
    gemm->trusts_rows = true; /* The rows add up to the slots, so what skew adds to some groups it takes from others. */
    return DG_OK;
}

static bool has_name(const gemm_tile *tile, layer_tile name) {
    return tile->m == name.m && tile->n == name.n && tile->warpgroups == name.warpgroups;
}

/* ---- Notes ---- */

/* A layer's check, its search and its plan each need its GEMMs, and the plan needs their configs again, for which an
 * op_config has no room. So a thread keeps what it worked out for its last layer. No result depends on that. */
typedef struct {
    int64_t tokens; /* For which the call is described. 0: it is not. */
    op_call call;
    bool has_config;
    device_info device;
    layer_links links;
    gemm_config config; /* The cheapest with its tile, for those three. */
} linear_notes;

static _Thread_local struct {
    layer_problem layer;
    linear_notes linears[LAYER_LINEARS];
} last;

static linear_notes *notes_on(const layer_problem *layer, int linear) {
    /* Its doubles are compared by their bits. */
    if (memcmp((const void *)&last.layer, (const void *)layer, sizeof *layer) != 0) {
        last.layer = *layer;
        for (int i = 0; i < LAYER_LINEARS; i++)
            last.linears[i].tokens = 0;
    }
    return &last.linears[linear];
}

static dg_status note_gemm(const layer_problem *layer, int linear, int64_t tokens, linear_notes *notes) {
    if (notes->tokens == tokens && tokens > 0)
        return DG_OK;
    notes->tokens = 0, notes->has_config = false;
    TRY(describe_gemm(layer, linear, tokens, &notes->call));
    notes->tokens = tokens;
    return DG_OK;
}

/* For a checked layer. */
static const linear_notes *notes_with_gemm(const layer_problem *layer, int linear, int64_t tokens) {
    linear_notes *notes = notes_on(layer, linear);
    (void)note_gemm(layer, linear, tokens, notes);
    return notes;
}

dg_status layer_gemm(const layer_problem *layer, int linear, int64_t tokens, op_call *call) {
    linear_notes *notes = notes_on(layer, linear);
    TRY(note_gemm(layer, linear, tokens, notes));
    *call = notes->call;
    return DG_OK;
}

void layer_note_config(const layer_problem *layer, int linear, const device_info *device, layer_links links,
                       const op_config *config) {
    linear_notes *notes = notes_on(layer, linear);
    notes->has_config = true, notes->links = links, notes->config = *(const gemm_config *)config;
    memcpy(&notes->device, device, sizeof *device);
}

/* Null if the thread's last search found none for this tile. */
static const gemm_config *noted_config(const linear_notes *notes, const device_info *device, layer_tile name,
                                       layer_links links) {
    const bool fits = notes->has_config && has_name(&notes->config.tile, name) &&
                      notes->links.gathers == links.gathers && notes->links.spare_sms == links.spare_sms &&
                      memcmp((const void *)&notes->device, (const void *)device, sizeof *device) == 0;
    return fits ? &notes->config : NULL;
}

/* ---- Configs ---- */

/* `count` if none has the name. */
static int find_tile(const gemm_tile *tiles, int count, layer_tile name) {
    int at = 0;
    while (at < count && !has_name(&tiles[at], name))
        at++;
    return at;
}

static int add_tiles(const gemm_problem *gemm, gemm_tile *tiles, int count) {
    gemm_tile offered[GEMM_MAX_TILES];
    const int offered_count = gemm_tiles_for(gemm, offered);
    for (const gemm_tile *tile = offered; tile < offered + offered_count; tile++)
        if (find_tile(tiles, count, layer_tile_name(tile)) == count)
            tiles[count++] = *tile;
    return count;
}

/* With only the tiles of the GEMM's own rows, and no floors yet. */
static void begin_usual_search(const layer_problem *layer, int linear, int64_t tokens, const device_info *device,
                               layer_gemm_search *search) {
    const op_call *call = &notes_with_gemm(layer, linear, tokens)->call;
    search->call = *call;
    search->usual_count = search->count = gemm_tiles_for(as_gemm(&call->problem), search->tiles);
    /* The cost model counts on every group having rows. */
    search->costed = *as_gemm(&call->problem);
    if (layer_is_routed(layer, linear))
        search->costed.batches = (int64_t)ceil((double)layer->experts * -expm1(-slots_for_each(layer, tokens)));
    search->model = gemm_model_for(&search->costed, device);
    /* A dense layer picks as dg_gemm does. An expert layer's GEMMs are linked in ways for which there are no times. */
    if (layer_is_dense(layer))
        gemm_correct_model(&search->model, false);
}

/* The rows of a size class of tokens span two of a grouped GEMM's classes. A dense GEMM's are those of its tokens,
 * unless those are cut into passes. */
static void add_class_tiles(const layer_problem *layer, int linear, int64_t class_tokens, layer_gemm_search *search) {
    const int64_t bounds[] = {class_tokens / 2 + 1, class_tokens};
    const bool is_routed = layer_is_routed(layer, linear);
    const int64_t own_class = power_of_two_from(is_routed ? search->costed.group_rows : search->costed.m);
    for (int i = 0; i < COUNT_OF(bounds) && !layer_is_dense(layer); i++) {
        const int64_t rows = is_routed ? expected_rows(layer, bounds[i]) : bounds[i];
        if (power_of_two_from(rows) == own_class)
            continue;
        gemm_problem other = search->costed;
        *(is_routed ? &other.group_rows : &other.m) = rows;
        search->count = add_tiles(&other, search->tiles, search->count);
    }
}

void layer_begin_search(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                        layer_gemm_search *search) {
    begin_usual_search(layer, linear, chunks.tokens, device, search);
    gemm_rank_tiles(&search->model, search->count, search->tiles, search->floors);
    add_class_tiles(layer, linear, chunks.class_tokens, search);
    for (int i = search->usual_count; i < search->count; i++)
        search->floors[i] = gemm_floors_for(&search->model, &search->tiles[i]);
}

static config_candidate cheapest_at(const layer_gemm_search *search, int at, gemm_floors floors, layer_links links,
                                    double bound) {
    static const config_filter any = {0};
    config_candidate cheapest = {.cost = INFINITY};
    cheapest_sink found = config_cheapest_sink(&any, &cheapest);
    found.sink.bound = bound;
    if (!links.gathers && links.spare_sms == 0) {
        gemm_tile_candidates(&search->model, &search->tiles[at], floors, &found.sink);
        return cheapest;
    }
    gemm_problem costed = search->costed;
    costed.a_loading = links.gathers ? A_GATHERED : A_BY_TMA;
    device_info share = *search->model.device;
    share.sm_budget -= links.spare_sms;
    const gemm_model model = gemm_model_for(&costed, &share);
    gemm_tile_candidates(&model, &search->tiles[at], floors, &found.sink);
    return cheapest;
}

config_candidate layer_cheapest_with(const layer_gemm_search *search, int tile, layer_links links, double bound) {
    /* The cost model was fitted only to the rows that a tile usually serves. */
    const double factor = tile < search->usual_count ? 1 : 2;
    config_candidate cheapest = cheapest_at(search, tile, search->floors[tile], links, bound / factor);
    cheapest.cost *= factor;
    return cheapest;
}

static gemm_config search_again(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                                layer_tile name, layer_links links) {
    layer_gemm_search search;
    begin_usual_search(layer, linear, chunks.tokens, device, &search);
    if (find_tile(search.tiles, search.count, name) == search.count)
        add_class_tiles(layer, linear, chunks.class_tokens, &search);
    const int at = find_tile(search.tiles, search.count, name);
    const config_candidate chosen = cheapest_at(&search, at, (gemm_floors){0}, links, INFINITY);
    return *(const gemm_config *)&chosen.config;
}

linked_gemm layer_gemm_with(const layer_problem *layer, int linear, layer_chunks chunks, const device_info *device,
                            layer_tile name, layer_links links) {
    const linear_notes *notes = notes_with_gemm(layer, linear, chunks.tokens);
    const gemm_config *noted = noted_config(notes, device, name, links);
    const gemm_config config = noted ? *noted : search_again(layer, linear, chunks, device, name, links);
    linked_gemm gemm = {*as_gemm(&notes->call.problem), config};
    gemm.problem.a_loading = links.gathers ? A_GATHERED : A_BY_TMA;
    return gemm;
}

/* ---- Steps ---- */

static void move_address(plan_address *address, const tensor_place *places) {
    if (address->slot >= GEMM_ARGUMENTS)
        return;
    address->byte_offset += places[address->slot].offset;
    address->slot = (uint32_t)places[address->slot].slot;
}

void layer_add_gemm_steps(op_plan *plan, const layer_problem *layer, int linear, const device_info *device,
                          const linked_gemm *gemm, const linear_places *at) {
    const tensor_place output =
        layer_writes_y(layer, linear) ? (tensor_place){LAYER_Y} : (tensor_place){SLOT_WORKSPACE, at->output};
    const dg_weights_format format = layer_format_of(layer, linear);
    const weights_layout parts = weights_layout_of(&format);
    const int weights = LAYER_WEIGHTS + linear;
    const tensor_place places[GEMM_ARGUMENTS] = {[GEMM_A] = gemm->a,
                                                 [GEMM_A_SCALE] = {SLOT_WORKSPACE, at->scales},
                                                 [GEMM_B] = {weights, 0},
                                                 [GEMM_B_SCALE] = {weights, (uint64_t)parts.scales},
                                                 [GEMM_C] = output,
                                                 [GEMM_D] = output,
                                                 [GEMM_LAYOUT] = {SLOT_WORKSPACE, at->offsets},
                                                 [GEMM_BIAS] = {LAYER_BIAS + linear, 0},
                                                 [GEMM_B_CHANNEL_SCALE] = {weights, (uint64_t)parts.channel_scales},
                                                 [GEMM_K_ORDER] = {weights, (uint64_t)parts.order}};
    const int first = plan->step_count;
    gemm_plan_linked(&gemm->problem, device, &gemm->config, &gemm->links, plan);
    for (plan_step *step = plan->steps + first; step < plan->steps + plan->step_count; step++) {
        for (int i = 0; i < step->address_count; i++)
            move_address(&step->addresses[i], places);
        for (int i = 0; i < step->map_count; i++)
            move_address(&step->maps[i].base, places);
    }
}
