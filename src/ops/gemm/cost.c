/* A config's time is its start, its main loop and its results. The main loop takes as long as the slowest of the units
 * that it needs: tensor cores, the ring, L2, power and memory. */
#include "ops/gemm/cost.h"

#include "base/arith.h"
#include "ops/gemm/cost_terms.h"
#include "ops/tensor.h"

#include <math.h>

static const double GROUP_SPREAD = 0.3; /* A group has up to this share more or fewer rows than expected. */
static const double ROUNDING = 1e-9;    /* Far more than the share by which the order of operations changes a cost. */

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

static double fourth_power(double value) {
    return value * value * (value * value);
}

/* The share of misses among bytes that take `fill` times the room that a cache has for them: a smooth step at 1. */
static double miss_share(double fill) {
    return fourth_power(fill) / (1 + fourth_power(fill));
}

gemm_model gemm_model_for(const gemm_problem *gemm, const device_info *device) {
    gemm_model model = {gemm,
                        device,
                        gemm_format_of(gemm),
                        gemm_row_bytes(gemm, GEMM_A),
                        gemm_row_bytes(gemm, GEMM_B),
                        gemm_k_blocks(gemm)};
    const int64_t matrices = gemm->kind == GEMM_ALONG_K ? 1 : gemm->batches;
    const bool in_panels = gemm_format_of(gemm)->in_panels;
    /* A panel's K block is small, and any number of them takes one instruction. */
    model.deepest_prefetch = in_panels ? 8 : 4;
    model.fetches_widely = !in_panels && (gemm_groups_rows(gemm) || !gemm_has_short_rows(gemm));
    model.a = bytes_of_rows(gemm, matrices, model.k_blocks * model.a_row);
    model.b = (double)matrices * (double)gemm->n * (double)model.k_blocks * model.b_row;
    model.d = output_bytes(gemm);
    model.d_streams = !stays_in_l2(model.d, device);
    model.time_per_byte = 1 / (1e3 * device->memory_gb_per_s);
    model.slowest_byte =
        model.time_per_byte * (1 + IDLE_SM_LOSS + IDLE_SM_LOSS_WITHOUT_ROOM + greater(UNEVEN_LOSS, FILLED_UNEVEN_LOSS) +
                               STRAY_LOSS + LOSS_PER_STAGE * GEMM_MAX_STAGES + SHORT_RING_LOSS / fourth_power(2));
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

/* The mean of the tiles along M that a group takes, with sizes spread evenly around the expected one. */
static double group_tiles(const gemm_problem *gemm, const gemm_config *config) {
    const double middle = ((double)gemm->group_rows - 0.5) / (config->tile.m * config->cluster_m);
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

/* B comes from memory, and so does A if it is too large to have stayed in L2. Evict-first loads of B leave A and D in
 * L2. But once those fill it, B is lost before its next use: by another tile, or of the rest of a wide fetch. */
static void add_usual_traffic(gemm_tiling *tiling, const gemm_config *config) {
    const gemm_model *model = tiling->model;
    const bool groups = gemm_groups_rows(model->gemm), a_stays = stays_in_l2(model->a, model->device);
    const double a = model->a, b = model->b, more_tiles = tiling->m_tiles - 1;
    const double either_way = b + (a_stays ? 0 : a) + (groups ? GROUP_REREAD_MISSES * b * lesser(more_tiles, 1) : 0);
    const double lost = (model->fetches_widely ? STREAMED_FETCH_MISSES * config->tile.n / 128 : 0) +
                        (groups ? STREAMED_GROUP_MISSES : STREAMED_TILE_MISSES) * more_tiles;
    tiling->from_memory[0] += either_way + model->kept * (DISPLACED_SHARE * (a + model->d) + UNSTREAMED_LOSS * b);
    tiling->from_memory[1] += either_way + model->crowded * lost * b;

    /* Bytes that L2 has yet to fetch, or to copy from its other half, hold it up for longer. */
    const double a_weight = (a_stays ? A_WEIGHT_IN_L2 : COLD_A_WEIGHT_IN_L2) * (more_tiles < 0.5 ? ONE_A_WEIGHT : 1);
    const double a_step = a_weight * tiling->loaded_rows * model->a_row / config->cluster_n;
    const double b_step = (1 + FIRST_READ_WEIGHT / tiling->m_tiles) * config->tile.n * model->b_row / config->cluster_m;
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

static double written_bytes(const gemm_model *model) {
    return model->d_streams ? model->d : 0;
}

static double intake_of(const gemm_model *model, const gemm_tile *tile, double loaded_rows) {
    return (loaded_rows * model->a_row + tile->n * model->b_row) * (1 / SM_INTAKE);
}

static double powering_of(const gemm_model *model, double products) {
    return products * 2 * model->a_row * (1 / POWER_LIMITED_RATE);
}

__attribute__((flatten)) gemm_tiling gemm_tiling_for(const gemm_model *model, const gemm_kernel *kernel,
                                                     const gemm_config *config) {
    const gemm_problem *gemm = model->gemm;
    const bool groups = gemm_groups_rows(gemm);
    const double written = written_bytes(model);
    gemm_tiling tiling = {model, groups ? group_tiles(gemm, config) : (double)gemm_m_tiles(gemm, config),
                          (double)gemm_n_tiles(gemm, config), .from_memory = {written, written}};
    tiling.loaded_rows = lesser(config->tile.m, groups ? (double)gemm->group_rows / (tiling.m_tiles * config->cluster_m)
                                                       : (double)gemm->m);
    const double rows = groups ? multiplied_group_rows(kernel, config, tiling.loaded_rows) : config->tile.m;
    tiling.step = gemm_step_for(model, &config->tile, rows * config->tile.n / AREA);
    tiling.intake = intake_of(model, &config->tile, tiling.loaded_rows);
    tiling.powering = powering_of(model, rows * config->tile.n);
    if (gemm->a_loading == A_GATHERED)
        tiling.gathering = tiling.loaded_rows * model->a_row / GEMM_STRIP_BYTES * GATHERED_STRIP;
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        add_reduced_traffic(&tiling);
        tiling.step_from_l2 /= config->cluster_m * config->cluster_n;
    } else {
        add_usual_traffic(&tiling, config);
    }
    tiling.is_staged = kernel->subtiles > 0;
    return tiling;
}

/* A config on a device, with what several parts of its time need. */
typedef struct {
    const gemm_tiling *tiling;
    const gemm_model *model;
    const gemm_problem *gemm;
    const device_info *device;
    const gemm_config *config;
    const gemm_load *load;
    int cluster_size, usable_sms;
    double per_sm;       /* Blocks on the busiest SM. */
    double tiles, steps; /* Of all blocks together. */
    bool leaves_room;    /* All the next kernel's blocks can start beside this one's. */
    /* Blocks that fit on an SM beyond its share. Some are placed there if the kernel before still holds the SMs, and
     * they then stay while another SM is idle. */
    double spare_places;
} launch;

static launch launch_of(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load) {
    const gemm_model *model = tiling->model;
    launch run = {tiling, model, model->gemm, model->device, config, load, gemm_cluster_size(config)};
    run.usable_sms = gemm_usable_sms(run.device, run.cluster_size);
    run.per_sm = config->blocks <= run.usable_sms ? 1 : (double)ceil_div(config->blocks, run.usable_sms);
    run.tiles = load->cluster_tiles * run.cluster_size;
    run.steps = run.tiles * (double)load->tile_blocks;
    run.leaves_room = load->resident * run.usable_sms >= 2 * config->blocks;
    return run;
}

/* The kernel before a batch-reduced product with partial sums is the small one that adds them. */
static double spare_places(const launch *run) {
    const bool meets_itself = run->config->partials == 1 && 2 * run->config->blocks > run->device->sm_count;
    return meets_itself ? greater(run->load->resident - run->per_sm, 0) : 0;
}

/* Blocks outside clusters that are launched one after the other read the same A, or in raster groups the same B, and
 * L2 serves some of those requests together. */
static double bytes_from_l2(const launch *run) {
    const gemm_tiling *tiling = run->tiling;
    const bool along_m = tiling->m_tiles > 1.5 &&
                         (gemm_groups_rows(run->gemm) || run->load->waves > 1 || tiling->n_tiles >= tiling->m_tiles);
    return run->steps * (tiling->step_from_l2 - (run->cluster_size == 1 ? tiling->neighbours_share[along_m] : 0));
}

/* Where some groups may take another tile, or as in a layer none, the count of tiles is a guess. Then the last wave is
 * partly taken to be half a wave long. */
static double expected_waves(const launch *run) {
    const double waves = (double)run->load->waves, m_tiles = run->tiling->m_tiles;
    if (m_tiles == (double)(int64_t)m_tiles && !run->gemm->claims_tiles)
        return waves;
    return (greater(run->tiles / run->config->blocks + 0.5, 1) + PREDICTABLE_WAVES * waves) / (1 + PREDICTABLE_WAVES);
}

/* The blocks that work side by side on the busiest SM. */
static double sharers_of(const launch *run, double waves) {
    const double planned = run->load->fills_sms && run->tiles < run->config->blocks * waves
                               ? lesser(run->per_sm, ceil(run->tiles / run->usable_sms) / waves)
                               : run->per_sm;
    if (run->spare_places == 0)
        return planned;
    return planned + (run->load->waves > 1                            ? STRAYS_AFTER_WAVES
                      : gemm_next_starts_late(run->gemm, run->config) ? STRAYS_IF_LATE
                                                                      : STRAYS_IF_EARLY);
}

static gemm_limits limits_of(const launch *run, int stages) {
    const gemm_tiling *tiling = run->tiling;
    const gemm_step *step = &tiling->step;
    const double waves = expected_waves(run), steps = waves * (double)run->load->tile_blocks;
    const double sharers = sharers_of(run, waves);
    const double rounds = run->per_sm <= run->load->resident ? 1 : ceil(run->per_sm / run->load->resident);
    /* The ring's first filling is part of the launch. After it, a stage that is being multiplied hides no latency. */
    const double refills = greater(steps * rounds - stages, 0) / greater(stages - STAGES_IN_USE, 0.5);
    return (gemm_limits){
        .multiplying = steps * sharers * (STEP + step->busy),
        .waiting = steps * (rounds * step->least + (1 + SHARED_DECODING * (sharers - 1)) * step->decoding),
        .intake = steps * sharers * tiling->intake,
        .gathering = steps * rounds * tiling->gathering,
        .refilling = refills * LOAD_LATENCY,
        .l2 = bytes_from_l2(run) * (1 / L2_RATE),
        .power = run->steps * tiling->powering};
}

static double sum_of_fourth_powers(gemm_limits of) {
    return fourth_power(of.multiplying) + fourth_power(of.waiting) + fourth_power(of.intake) +
           fourth_power(of.gathering) + fourth_power(of.refilling) + fourth_power(of.l2) + fourth_power(of.power);
}

static double loop_slowdown(const launch *run) {
    const gemm_config *config = run->config;
    const double slowdown = run->load->fills_sms ? FILLED_SM_SLOWDOWN : 1, m_tiles = run->tiling->m_tiles;
    if (run->gemm->kind == GEMM_BATCH_REDUCE && config->tile.warpgroups > 1)
        return slowdown * TWO_WARPGROUP_SLOWDOWN;
    if (!gemm_groups_rows(run->gemm) || config->tile.swapped || run->cluster_size == 1)
        return slowdown;
    return slowdown *
           (1 + (config->cluster_n > 1 ? SHORT_TILE_LOSS * lesser(m_tiles - 1, 1) : SHORT_PARTNER_LOSS) / m_tiles);
}

/* Memory nears its peak only while every SM keeps a steady stream of loads in flight. */
static double time_per_memory_byte(const launch *run, double ring_loss) {
    const gemm_config *config = run->config;
    const double idle_sms = greater(1 - (double)config->blocks / run->device->sm_count, 0);
    const double places = run->per_sm * (double)run->load->waves * (double)min64(config->blocks, run->usable_sms);
    const double uneven = run->load->fills_sms ? FILLED_UNEVEN_LOSS : UNEVEN_LOSS;
    const double loss = (IDLE_SM_LOSS + (run->leaves_room ? 0 : IDLE_SM_LOSS_WITHOUT_ROOM)) * idle_sms +
                        uneven * (1 - run->tiles / places) + (run->spare_places > 0 ? STRAY_LOSS : 0) + ring_loss;
    return (1 + loss) * run->model->time_per_byte;
}

static double ring_loss(const launch *run, int stages) {
    const double sm_stages = stages * (run->load->fills_sms ? run->per_sm : 1);
    return LOSS_PER_STAGE * stages +
           (run->gemm->kind == GEMM_BATCH_REDUCE ? 0 : SHORT_RING_LOSS / fourth_power(sm_stages));
}

/* The kernel that adds partial sums. They share L2 with the operands, and those that find no room there go to memory
 * and come back. */
static double sum_of_partials(const launch *run) {
    const gemm_config *config = run->config;
    if (config->partials == 1)
        return 0;
    const double bytes = config->partials * (double)run->gemm->m * (double)run->gemm->n * sizeof(float);
    const double evicted = greater(bytes - PARTIALS_SHARE_OF_L2 * run->device->l2_bytes, 0);
    return SUM_LAUNCH + (config->b_streams ? 0 : SUM_WITHOUT_PREFETCH) + SUM_PER_PARTIAL * config->partials +
           bytes / SUM_RATE + 2 * evicted * run->model->time_per_byte;
}

static double meeting_of_turns(const gemm_tile *tile, double area) {
    return gemm_k_warpgroups(tile) > 1 ? TURNS + TURNS_PER_AREA * area : 0;
}

static double meeting_of_parts(int split, double area) {
    return SPLIT + SPLIT_PER_PART * split + SPLIT_PER_AREA * area;
}

/* Storing tiles. All but a block's last overlap the next tile's loop, less so if each part waits to be staged. */
static double results(const launch *run, bool waits) {
    const gemm_config *config = run->config;
    const double area = config->tile.m * config->tile.n / AREA * (1 + SHARED_STORES * (run->per_sm - 1));
    const double turns = meeting_of_turns(&config->tile, area);
    if (config->split > 1)
        return meeting_of_parts(config->split, area) + turns;
    const double narrow = config->tile.n % 64 ? NARROW_STORE_PER_AREA : 0;
    const double store = run->gemm->out == DG_FP32
                             ? FP32_STORE_PER_AREA + (waits ? WAITING_FP32_STORE_PER_AREA : 0)
                             : BF16_STORE_PER_AREA + (waits ? WAITING_BF16_STORE_PER_AREA : 0) + narrow;
    const double next = NEXT_TILE + (gemm_groups_rows(run->gemm) ? FINDING_A_TILE : 0);
    return turns + (run->tiling->is_staged ? LAST_STORE_PER_AREA : UNSTAGED_STORE_PER_AREA) * area +
           (store * area + next) * (double)(run->load->waves - 1);
}

/* The part of the start that depends on neither the ring nor the room that it leaves. */
static double launching(const launch *run) {
    const gemm_config *config = run->config;
    const double multicasts =
        (config->cluster_m > 1 ? MULTICAST_OF_B : 0) + (config->cluster_n > 1 ? MULTICAST_OF_A : 0);
    return LAUNCH + (run->load->fills_sms ? FILLING_BLOCK : SECOND_BLOCK) * (run->per_sm - 1) +
           (run->cluster_size > 1 ? CLUSTER_LAUNCH : 0) + (run->gemm->kind == GEMM_BATCH_REDUCE ? 0 : multicasts);
}

static double exposed_prologue(const launch *run) {
    if (run->gemm->kind == GEMM_BATCH_REDUCE)
        return REDUCED_PROLOGUE;
    const bool end_together = run->load->waves == 1 || gemm_groups_rows(run->gemm);
    return end_together ? EXPOSED_PROLOGUE : PARTLY_EXPOSED_PROLOGUE;
}

static double start(const launch *run) {
    const gemm_config *config = run->config;
    const double own = launching(run) + LAUNCH_PER_STAGE * config->stages;
    const bool has_large_clusters = run->cluster_size > 2;
    /* The small kernel that adds partial sums always finds room. What is left may get two of these blocks on one SM. */
    if (config->partials > 1) {
        const bool crowded = run->leaves_room && has_large_clusters && 2 * config->blocks > run->device->sm_count;
        return own + (crowded ? CROWDED_CLUSTERS : 0);
    }
    return own + (run->leaves_room ? 0 : exposed_prologue(run)) +
           (run->leaves_room && has_large_clusters ? CROWDED_SPLIT : 0) +
           (run->spare_places > 0 && run->load->resident > 2 ? THREE_ON_AN_SM : 0);
}

/* Only dense and batched products choose a raster and a prefetch. */
static bool has_more_hints(const gemm_problem *gemm) {
    return !gemm_groups_rows(gemm) && gemm->kind != GEMM_BATCH_REDUCE;
}

/* For one K block. Every block asks for its part of B, but tiles along M ask for the same bytes. */
static double time_of_prefetch(const launch *run) {
    const gemm_config *config = run->config;
    return (double)config->blocks * config->tile.n * run->model->b_row / config->cluster_m * run->model->time_per_byte;
}

/* It saves the most where reading B is the limit, and so has a large share in the sum of the limits' fourth powers. */
static double prefetch_saving(double time, double m_tiles, double b_share) {
    return (time / m_tiles + PREFETCH_LATENCY) * (PREFETCH_LEAST_WEIGHT + b_share) * (1 / (PREFETCH_LEAST_WEIGHT + 1));
}

static double prefetch_delay(const gemm_model *model, double time) {
    return (model->format->in_panels ? PANEL_PREFETCH_DELAY : PREFETCH_DELAY) * time;
}

/* A prefetch saves its time in the main loop, as far as it fits into the wait for the kernel before. */
static double within_window(double saving, double window) {
    return saving * window / (saving + window);
}

/* The kernel before is taken to be like this one: the longer that reads B, the less of memory is free for blocks that
 * start beside its own. */
static void estimate_hints(const launch *run, double per_byte, gemm_estimate *estimate) {
    const gemm_model *model = run->model;
    const double b_time = model->b * per_byte;
    estimate->batch_waves = (double)run->load->waves / (double)max64(run->gemm->batches, 1);
    estimate->a_again = RASTER_A_WEIGHT * model->a * per_byte;
    estimate->b_again = RASTER_B_WEIGHT * b_time;
    estimate->a_in_l2 = model->a / ((double)max64(run->gemm->batches, 1) * RASTER_SHARE_OF_L2 * run->device->l2_bytes);
    if (b_time == 0)
        return;
    estimate->prefetch_saving =
        prefetch_saving(time_of_prefetch(run), run->tiling->m_tiles,
                        fourth_power(b_time) / (fourth_power(estimate->memory[1]) + estimate->other_limits));
    estimate->prefetch_delay = prefetch_delay(model, time_of_prefetch(run));
    if (run->leaves_room && gemm_next_starts_late(run->gemm, run->config))
        estimate->prefetch_window = LATE_PREFETCH_WINDOW;
    else if (run->leaves_room)
        estimate->prefetch_window = EARLY_PREFETCH_WINDOW / (1 + b_time / EARLY_PREFETCH_HALVING);
}

/* Flattened, as are the tiling and the lower bounds: a new call's planning spends most of its time in them. */
__attribute__((flatten)) gemm_estimate gemm_estimate_for(const gemm_tiling *tiling, const gemm_config *config,
                                                         const gemm_load *load) {
    launch run = launch_of(tiling, config, load);
    run.spare_places = spare_places(&run);
    const double per_byte = time_per_memory_byte(&run, ring_loss(&run, config->stages));
    const double storing = results(&run, config->scratch == SCRATCH_ONE_SUBTILE);
    const gemm_limits limits = limits_of(&run, config->stages);
    gemm_estimate estimate = {.outside_loop = start(&run) + storing + sum_of_partials(&run),
                              .results = storing,
                              .limits = limits,
                              .other_limits = sum_of_fourth_powers(limits),
                              .per_sm = run.per_sm,
                              .spare_places = run.spare_places,
                              .leaves_room = run.leaves_room,
                              .loop_slowdown = loop_slowdown(&run),
                              .memory = {tiling->from_memory[0] * per_byte, tiling->from_memory[1] * per_byte},
                              .m_tiles = tiling->m_tiles,
                              .waves = load->waves,
                              .tile_blocks = load->tile_blocks,
                              .prefetch_window = PREFETCH_WINDOW};
    if (has_more_hints(run.gemm))
        estimate_hints(&run, per_byte, &estimate);
    return estimate;
}

double gemm_cost_without_prefetch(const gemm_estimate *estimate, int raster_height, bool b_streams) {
    double memory = estimate->memory[b_streams];
    /* Each raster group reads B again, and each wave within one reads its rows of A again. */
    if (estimate->waves > 1) {
        const double groups = estimate->m_tiles / raster_height;
        memory += (groups - 1) * estimate->b_again + greater(estimate->batch_waves / groups - 1, 0) *
                                                         miss_share(estimate->a_in_l2 / groups) * estimate->a_again;
    }
    /* A soft maximum: limits that are close together slow each other down. */
    return estimate->outside_loop + estimate->loop_slowdown * sqrt(sqrt(estimate->other_limits + fourth_power(memory)));
}

double gemm_cost_of_prefetch(const gemm_estimate *estimate, int prefetch_blocks) {
    const double blocks = (double)min64(prefetch_blocks, estimate->tile_blocks);
    return blocks * estimate->prefetch_delay -
           within_window(blocks * estimate->prefetch_saving, estimate->prefetch_window);
}

/* ---- Lower bounds ---- */

static double widest_window(void) {
    return greater(PREFETCH_WINDOW, greater(EARLY_PREFETCH_WINDOW, LATE_PREFETCH_WINDOW));
}

/* The most that a prefetch of so many K blocks saves, of which each takes `time`, where `other_limits` is at least as
 * given. Its delay counts for less inside the window than outside. */
static double most_saving(const gemm_model *model, double blocks, double time, double m_tiles, double other_limits) {
    const double b_limit = fourth_power(model->b * model->slowest_byte);
    const double b_share = b_limit > 0 ? b_limit / (b_limit + other_limits) : 0;
    const double net = prefetch_saving(time, m_tiles, b_share) - prefetch_delay(model, time);
    return within_window(blocks * greater(net, 0), widest_window());
}

/* Each term is the estimate's own, with the ring that suits it best: none for its start, and the longest for latency.
 * Spare places and raster groups only add to the time. */
__attribute__((flatten)) bool gemm_may_cost_less(const gemm_tiling *tiling, const gemm_config *config,
                                                 const gemm_load *load, double bound) {
    const launch run = launch_of(tiling, config, load);
    const bool prefetches = has_more_hints(run.gemm);
    const double prologue = run.leaves_room || config->partials > 1 ? 0 : exposed_prologue(&run);
    const double slowdown = loop_slowdown(&run);
    double room = bound * (1 + ROUNDING) - launching(&run) - prologue - results(&run, false) - sum_of_partials(&run);
    if (room + (prefetches ? widest_window() : 0) < slowdown * gemm_least_steps_time(tiling, load->tile_blocks))
        return false;
    const double others = sum_of_fourth_powers(limits_of(&run, GEMM_MAX_STAGES));
    const double memory = lesser(tiling->from_memory[0], tiling->from_memory[1]) * time_per_memory_byte(&run, 0);
    if (prefetches)
        room += most_saving(run.model, (double)min64(run.model->deepest_prefetch, load->tile_blocks),
                            time_of_prefetch(&run), tiling->m_tiles, others);
    return room > 0 && fourth_power(room) > fourth_power(slowdown) * (others + fourth_power(memory));
}

/* A loop's least time, less the most that a prefetch saves of it. That is the most with all the blocks that fit, which
 * share B in pairs, or with none. */
static double least_loop_time(const gemm_model *model, const gemm_tile *tile, double m_tiles, double tiles,
                              double other_limits) {
    const double memory = (model->b + written_bytes(model)) * model->time_per_byte;
    const double blocks = lesser(GEMM_MAX_CLUSTER * tiles, GEMM_MAX_RESIDENT * model->device->sm_count);
    const double time = blocks / 2 * tile->n * model->b_row * model->time_per_byte;
    return lesser(FILLED_SM_SLOWDOWN, 1) * sqrt(sqrt(other_limits + fourth_power(memory))) -
           greater(most_saving(model, model->deepest_prefetch, time, m_tiles / 2, other_limits),
                   most_saving(model, model->deepest_prefetch, 0, 1, other_limits));
}

/* The SMs share the steps evenly, but for whole tiles. L2 is left out, as multicast may relieve it. */
__attribute__((flatten)) gemm_floors gemm_floors_for(const gemm_model *model, const gemm_tile *tile) {
    const gemm_problem *gemm = model->gemm;
    if (gemm->kind != GEMM_DENSE && gemm->kind != GEMM_BATCHED)
        return (gemm_floors){0};
    const double area = tile->m * tile->n / AREA, k_blocks = (double)model->k_blocks;
    const double m_tiles = (double)ceil_div(gemm->m, tile->m);
    const double tiles = m_tiles * (double)(ceil_div(gemm->n, tile->n) * gemm->batches);
    const double per_sm = tiles / model->device->sm_count;
    const gemm_step step = gemm_step_for(model, tile, area);
    const double throughput = fourth_power(k_blocks * (STEP + step.busy)) +
                              fourth_power(k_blocks * intake_of(model, tile, lesser(tile->m, (double)gemm->m)));
    const double latency = fourth_power(k_blocks * (step.least + step.decoding));
    const double power = fourth_power(tiles * k_blocks * powering_of(model, tile->m * tile->n));
    const double outside = LAUNCH + meeting_of_turns(tile, area) - ROUNDING;

    const double whole = power + fourth_power(ceil(per_sm)) * throughput + latency;
    gemm_floors floors = {outside + lesser(LAST_STORE_PER_AREA, UNSTAGED_STORE_PER_AREA) * area +
                              least_loop_time(model, tile, m_tiles, tiles, whole),
                          INFINITY};
    /* A split has a single wave. */
    if (2 * per_sm <= GEMM_MAX_RESIDENT) {
        const double split = power + fourth_power(greater(per_sm, 1.0 / GEMM_MAX_CLUSTER)) * throughput +
                             fourth_power(greater(per_sm / GEMM_MAX_RESIDENT, 1.0 / GEMM_MAX_CLUSTER)) * latency;
        floors.split =
            outside + CLUSTER_LAUNCH + meeting_of_parts(2, area) + least_loop_time(model, tile, m_tiles, tiles, split);
    }
    return floors;
}
