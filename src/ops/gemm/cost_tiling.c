/* What the costs of a problem's configs share, and those of one tile and multicast: above all, their traffic. */
#include "ops/gemm/cost.h"

#include "base/arith.h"
#include "ops/gemm/cost_terms.h"
#include "ops/tensor.h"

static const double GROUP_SPREAD = 0.3; /* A group has up to this share more or fewer rows than expected. */

int gemm_usable_sms(const device_info *device, int cluster_size) {
    const int group = device->coscheduled_sms; /* Of a green context's SMs, which is known to share a GPC. */
    if (group > 0)
        return (device->sm_budget / group * (group / cluster_size) + device->sm_budget % group / cluster_size) *
               cluster_size;
    /* A cluster lies within one GPC. Those have 16 or 18 SMs, but on an H100 one has only half as many. */
    if (cluster_size <= 2)
        return device->sm_count / cluster_size * cluster_size;
    return (int)max64(device->sm_count / 8 - 1, 1) * (16 / cluster_size) / 2 * cluster_size;
}

/* Of A or D, in a typical call. */
static double bytes_of_rows(const gemm_problem *gemm, int64_t matrices, int64_t row_bytes) {
    return (double)matrices * (double)(gemm_groups_rows(gemm) ? gemm->group_rows : gemm->m) * (double)row_bytes;
}

static bool stays_in_l2(double bytes, const device_info *device) {
    return bytes <= device->l2_bytes / 2.0;
}

static double output_bytes(const gemm_problem *gemm) {
    return bytes_of_rows(gemm, gemm->kind == GEMM_BATCH_REDUCE ? 1 : gemm->batches, gemm->n * dtype_bytes(gemm->out));
}

__attribute__((flatten)) gemm_model gemm_model_for(const gemm_problem *gemm, const device_info *device) {
    gemm_model model; /* Set member by member, as zeroing the correction would take as long as all the rest. */
    model.gemm = gemm, model.device = device, model.format = gemm_format_of(gemm), model.is_corrected = false;
    model.a_row = gemm_row_bytes(gemm, GEMM_A), model.b_row = gemm_row_bytes(gemm, GEMM_B);
    model.k_blocks = gemm_k_blocks(gemm);
    model.usable_sms[0] = 0;
#pragma GCC unroll 8 /* Then no division is left. */
    for (int size = 1; size <= GEMM_MAX_CLUSTER; size++)
        model.usable_sms[size] = gemm_usable_sms(device, size);
    const int64_t matrices = gemm->kind == GEMM_ALONG_K ? 1 : gemm->batches;
    const bool in_panels = model.format->in_panels;
    /* A panel's K block is small, and any number of them takes one instruction. */
    model.deepest_prefetch = in_panels ? 8 : 4;
    model.pairs_odd_tiles = true;
    model.fetches_widely = !in_panels && (gemm_groups_rows(gemm) || !gemm_has_short_rows(gemm));
    model.a = bytes_of_rows(gemm, matrices, model.k_blocks * model.a_row);
    model.b = (double)matrices * (double)gemm->n * (double)model.k_blocks * model.b_row;
    model.d = output_bytes(gemm);
    model.d_streams = !stays_in_l2(model.d, device);
    model.share_of_an_sm = 1.0 / device->sm_count;
    model.time_per_byte = 1 / (1e3 * device->memory_gb_per_s);
    model.most_ring_loss = model.time_per_byte * (IDLE_SM_LOSS_WITHOUT_ROOM + STRAY_LOSS +
                                                  LOSS_PER_STAGE * GEMM_MAX_STAGES + SHORT_RING_LOSS / fourth_power(2));
    model.slowest_byte =
        model.most_ring_loss + model.time_per_byte * (1 + IDLE_SM_LOSS + greater(UNEVEN_LOSS, FILLED_UNEVEN_LOSS));
    /* Scales for each row of B are many and have plain loads, so a model's layers keep L2 full of them. One call that
     * is timed again and again finds its own scales there, which is no gain to count on. */
    const bool always_full = gemm_b_has_row_blocks(gemm) && !in_panels;
    const double fill = (model.a + model.d) / device->l2_bytes;
    model.kept = always_full ? 0 : 1 - miss_share(fill / KEPT_SHARE_OF_L2);
    model.crowded = always_full ? 1 : miss_share(fill / CROWDING_SHARE_OF_L2);
    return model;
}

/* The integral of ceil from 0 to `end`. */
static double area_under_stairs(double end) {
    const double whole = (double)(int64_t)end;
    return (whole + 1) * (end - whole / 2);
}

/* The mean of the tiles of so many rows that a group takes, with sizes spread evenly around the expected one. */
static double group_tiles(const gemm_problem *gemm, int rows) {
    const double middle = ((double)gemm->group_rows - 0.5) / rows;
    const double reach = GROUP_SPREAD * middle;
    if (middle + reach <= 1 || (int64_t)(middle - reach) == (int64_t)(middle + reach))
        return (double)(int64_t)middle + 1;
    return (area_under_stairs(middle + reach) - area_under_stairs(middle - reach)) / (2 * reach);
}

/* A tile of a group multiplies only the rows that it has, in steps. Unless it is swapped, the first block of a cluster
 * gets all the rows that it can take, and the other waits for it. */
static double multiplied_group_rows(const gemm_kernel *kernel, const gemm_config *config, double loaded_rows) {
    const gemm_tile *tile = &config->tile;
    if (!tile->swapped)
        return lesser(tile->m, loaded_rows * config->cluster_m + 64 / 2.0);
    const int grain = kernel->width_step * (kernel->y_rows / kernel->mma_width);
    return lesser(tile->m, loaded_rows + grain / 2.0);
}

/* How much a K block of a tile's A and of its B load L2 without multicast, if B is read so many times. Bytes that L2
 * has yet to fetch, or to copy from its other half, hold it up for longer. */
static double a_load_on_l2(const gemm_model *model, double loaded_rows, double b_reads) {
    const double weight = stays_in_l2(model->a, model->device) ? A_WEIGHT_IN_L2 : COLD_A_WEIGHT_IN_L2;
    return weight * (b_reads - 1 < 0.5 ? ONE_A_WEIGHT : 1) * loaded_rows * model->a_row;
}

static double b_load_on_l2(const gemm_model *model, const gemm_tile *tile, double b_reads, double m_tiles) {
    return (b_reads + FIRST_READ_WEIGHT) * tile->n * model->b_row / m_tiles;
}

/* Either multicast or neighbours spare it a share of one operand. */
double gemm_least_step_from_l2(const gemm_model *model, const gemm_tile *tile, double m_tiles) {
    const double rows = lesser(tile->m, (double)model->gemm->m);
    const double a = lesser(a_load_on_l2(model, rows, m_tiles), a_load_on_l2(model, rows, m_tiles / 2));
    const double b = b_load_on_l2(model, tile, m_tiles, m_tiles);
    return greater(a + b - greater(greater(NEIGHBOURS_SHARE_OF_A, 0.5) * a, greater(NEIGHBOURS_SHARE_OF_B, 0.5) * b),
                   0);
}

/* B comes from memory, and so does A if it is too large to have stayed in L2. Evict-first loads of B leave A and D in
 * L2. But once those fill it, B is lost before its next use: by another tile, or of the rest of a wide fetch. */
static void add_usual_traffic(gemm_tiling *tiling, const gemm_config *config, double b_reads) {
    const gemm_model *model = tiling->model;
    const bool groups = gemm_groups_rows(model->gemm), a_stays = stays_in_l2(model->a, model->device);
    const double a = model->a, b = model->b, more_tiles = b_reads - 1;
    const double either_way = b + (a_stays ? 0 : a) + (groups ? GROUP_REREAD_MISSES * b * lesser(more_tiles, 1) : 0);
    const double lost = (model->fetches_widely ? STREAMED_FETCH_MISSES * config->tile.n / 128 : 0) +
                        (groups ? STREAMED_GROUP_MISSES : STREAMED_TILE_MISSES) * more_tiles;
    tiling->from_memory[0] += either_way + model->kept * (DISPLACED_SHARE * (a + model->d) + UNSTREAMED_LOSS * b);
    tiling->from_memory[1] += either_way + model->crowded * lost * b;

    const double a_step = a_load_on_l2(model, tiling->loaded_rows, b_reads) / config->cluster_n;
    const double b_step = b_load_on_l2(model, &config->tile, b_reads, tiling->m_tiles * config->cluster_m);
    tiling->step_from_l2 = a_step + b_step;
    tiling->neighbours_share[0] = NEIGHBOURS_SHARE_OF_A * a_step;
    tiling->neighbours_share[1] = NEIGHBOURS_SHARE_OF_B * b_step;
}

/* Both operands come from memory, and every tile along the other side reads them again. */
static void add_reduced_traffic(gemm_tiling *tiling) {
    const gemm_model *model = tiling->model;
    const double once = model->a + model->b;
    const double again = model->a * (tiling->n_tiles - 1) + model->b * (tiling->m_tiles - 1);
    const double row_loss = model->k_blocks > 1 ? STREAMED_ROW_LOSS * lesser(once / STREAMED_ROW_LOSS_BYTES, 1) : 0;
    const double steps = tiling->m_tiles * tiling->n_tiles * (double)(model->gemm->batches * model->k_blocks);
    tiling->from_memory[0] += once;
    tiling->from_memory[1] += once + STREAMED_REREAD_MISSES * again + row_loss * once;
    tiling->step_from_l2 = (once + again) / greater(steps, 1);
    tiling->neighbours_share[0] = tiling->neighbours_share[1] = NEIGHBOURS_SHARE_OF_REREADS * again / greater(steps, 1);
}

__attribute__((flatten)) void gemm_fill_tiling(const gemm_model *model, const gemm_kernel *kernel,
                                               const gemm_config *config, gemm_tiling *restrict tiling) {
    const gemm_problem *gemm = model->gemm;
    const bool groups = gemm_groups_rows(gemm);
    const double b_reads =
        groups ? group_tiles(gemm, config->tile.m * config->cluster_m) : (double)gemm_m_tiles(gemm, config);
    const bool pairs = groups && config->cluster_m > 1 && model->pairs_odd_tiles;
    tiling->model = model, tiling->kernel = kernel;
    tiling->m_tiles = pairs ? group_tiles(gemm, config->tile.m) / config->cluster_m : b_reads;
    tiling->n_tiles = (double)gemm_n_tiles(gemm, config);
    tiling->loaded_rows = lesser(
        config->tile.m, groups ? (double)gemm->group_rows / (tiling->m_tiles * config->cluster_m) : (double)gemm->m);
    const double rows = groups ? multiplied_group_rows(kernel, config, tiling->loaded_rows) : config->tile.m;
    tiling->step = gemm_step_for(model, &config->tile, rows * config->tile.n / AREA);
    tiling->intake = intake_of(model, &config->tile, tiling->loaded_rows);
    tiling->powering = powering_of(model, rows * config->tile.n);
    tiling->gathering =
        gemm->a_loading == A_GATHERED ? tiling->loaded_rows * model->a_row / GEMM_STRIP_BYTES * GATHERED_STRIP : 0;
    tiling->from_memory[0] = tiling->from_memory[1] = written_bytes(model);
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        add_reduced_traffic(tiling);
        tiling->step_from_l2 /= config->cluster_m * config->cluster_n;
    } else {
        add_usual_traffic(tiling, config, b_reads);
    }
    tiling->area = config->tile.m * config->tile.n / AREA;
    tiling->prefetch_time = config->tile.n * model->b_row * model->time_per_byte / config->cluster_m;
}
