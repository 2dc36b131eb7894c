/* A config's time is its start, its main loop and its results. The main loop takes as long as the slowest of the units
 * that it needs: tensor cores, the ring, L2, power and memory. */
#include "ops/gemm/cost.h"

#include "base/arith.h"
#include "ops/gemm/fp8_groups.h"
#include "ops/tensor.h"

#include <math.h>

#ifdef COST_CONSTANTS_VARY /* In tools/cost_model/fit.c. */
#define CONSTANT(name, prior, fitted) double name = fitted;
#else
#define CONSTANT(name, prior, fitted) static const double name = fitted;
#endif
#include "ops/gemm/cost_constants.h"

static const double AREA = 64 * 128;
static const double ROUNDING = 1e-9; /* Far more than the share by which the order of operations changes a cost. */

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

bool gemm_output_streams(const gemm_problem *gemm, const device_info *device) {
    return !stays_in_l2(output_bytes(gemm), device);
}

static double memory_rate(const device_info *device) {
    return 1e3 * device->memory_gb_per_s;
}

/* Unlike fmin and fmax, these are no calls. */
static double lesser(double a, double b) {
    return a < b ? a : b;
}

static double greater(double a, double b) {
    return a > b ? a : b;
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
    model.fetches_widely = !gemm_format_of(gemm)->in_panels && (gemm_groups_rows(gemm) || !gemm_has_short_rows(gemm));
    model.a = bytes_of_rows(gemm, matrices, model.k_blocks * model.a_row);
    model.b = (double)matrices * (double)gemm->n * (double)model.k_blocks * model.b_row;
    model.d = output_bytes(gemm);
    /* Scales for each row of B are many and have plain loads, so a model's layers keep L2 full of them. One call that
     * is timed again and again finds its own scales there, which is no gain to count on. */
    const bool always_full = gemm_b_has_row_blocks(gemm) && !gemm_format_of(gemm)->in_panels;
    const double fill = (model.a + model.d) / device->l2_bytes;
    model.kept = always_full ? 0 : 1 - miss_share(fill / KEPT_SHARE_OF_L2);
    model.crowded = always_full ? 1 : miss_share(fill / CROWDING_SHARE_OF_L2);
    return model;
}

/* One K block of a tile: its time on the tensor cores and in conversion, and the least that it takes alone. */
typedef struct {
    double busy, least;
    double decoding; /* Adds to `least` for each block on the SM: warps that decode wait for the same units. */
} math_step;

/* The tensor cores and the FP32 units work side by side, and part of the quicker one's time shows. A tile whose
 * warpgroups have one product at a time also waits for each. */
static math_step fp8_groups_step(const gemm_problem *gemm, const gemm_tile *tile, double area) {
    const int groups = gemm_fp8_group_count(gemm);
    const bool scales_each_sum = gemm_b_has_row_blocks(gemm) && scaled_in_loop(&gemm->a_format);
    const double multiplying = FP8_PER_AREA * area;
    const double adding =
        groups * ((scales_each_sum ? GROUP_ROW_SCALES_PER_AREA : GROUP_PER_AREA) * area + GROUP * tile->m / 64);
    const double exposed = tile->loop == LOOP_PLAIN ? GROUP_EXPOSED_ALONE : GROUP_EXPOSED;
    const double waits = tile->loop == LOOP_PLAIN ? groups : 1;
    return (math_step){greater(multiplying, adding) + exposed * lesser(multiplying, adding),
                       waits * GROUP_WAIT + adding / tile->warpgroups};
}

/* For weights that are decoded in registers. A second pass shares some of the first's work. Warpgroups that take turns
 * share the latency. */
static math_step decoding_step(const gemm_problem *gemm, const gemm_tile *tile, double area) {
    const double panels = tile->n / 64.0 * (tile->n > 64 * tile->warpgroups ? SECOND_PASS : 1);
    const int turns = gemm_k_warpgroups(tile);
    /* On the tensor cores, a wide tile of one panel runs differently. */
    area *= tile->n > 64 || tile->m <= 64 ? 1 : turns > 1 ? WIDE_IN_TURNS : WIDE_ALONE;
    if (gemm->a_format.type == DG_E4M3)
        return (math_step){INT4_FP8_PER_AREA * area + INT4_FP8_PER_PANEL * panels,
                           (INT4_FP8_LATENCY + INT4_FP8_LATENCY_PER_AREA * area * 64 / tile->n) / turns,
                           INT4_FP8_DECODING * panels};
    const double decoding = panels * (gemm->b_format.type == DG_E4M3     ? E4M3_DECODING
                                      : gemm->b_format.type == DG_E2M1X2 ? E2M1_DECODING
                                                                         : INT4_DECODING);
    return (math_step){DEQUANTIZE_PER_AREA * area + EXPOSED_DECODING * decoding,
                       (DEQUANTIZE_LATENCY + DEQUANTIZE_LATENCY_PER_AREA * area * 64 / tile->n) / turns, decoding};
}

/* Everything that differs between the main loops. */
static math_step step_of(const gemm_model *model, const gemm_tile *tile, double area) {
    const gemm_problem *gemm = model->gemm;
    switch (model->format->math) {
    case MATH_16_BIT:
        return (math_step){BF16_PER_AREA * area, LEAST_STEP};
    case MATH_FP8:
        if (gemm_b_has_row_blocks(gemm))
            return (math_step){
                (FP8_PER_AREA + (tile->m > 128 ? SHARED_ROW_SCALES_PER_AREA : ROW_SCALES_PER_AREA)) * area, LEAST_STEP};
        return (math_step){FP8_PER_AREA * area + (tile->n % 32 ? FINE_B_GRAIN : 0), LEAST_STEP};
    case MATH_FP8_GROUPS:
        return fp8_groups_step(gemm, tile, area);
    case MATH_DEQUANTIZE:
    case MATH_INT4_FP8:
        return decoding_step(gemm, tile, area);
    case MATH_MXFP4: {
        const bool unpacked = gemm->b_format.type == DG_E2M1X2 || gemm->b_scale.row > 1;
        const double passes = tile->n <= 128 ? 1 : unpacked ? TWO_UNPACKED_PASSES : TWO_PASSES;
        const double share = scaled_in_loop(&gemm->a_format) || area <= 1 ? 1 : FP4_RUN_SHARE;
        return (math_step){share * (FP4_PER_AREA * area + CONVERSION_PER_WARPGROUP * tile->warpgroups * passes),
                           LEAST_FP4_STEP};
    }
    }
    return (math_step){0};
}

/* A config on a device, with what several parts of its time need. */
typedef struct {
    const gemm_model *model;
    const gemm_problem *gemm;
    const device_info *device;
    const gemm_kernel *kernel;
    const gemm_config *config;
    const gemm_load *load;
    int usable_sms;
    double per_sm;       /* Blocks on the busiest SM. */
    bool leaves_room;    /* The next kernel's blocks can start beside this one's. */
    double m_tiles;      /* Of whole clusters, in one batch or a typical group. */
    double loaded_rows;  /* Of A, in a typical tile. */
    double tiles, steps; /* Of all blocks together. */
} launch;

/* Bytes that the whole call moves. */
typedef struct {
    double from_l2, from_memory[2]; /* By `b_streams`. */
    double a, b;                    /* Each operand once. 0 where neither the raster nor a prefetch is chosen. */
} traffic;

/* B comes from memory, and so does A if it is too large to have stayed in L2. Evict-first loads of B leave A and D in
 * L2. But once those fill it, B is lost before its next use: by another tile, or of the rest of a wide fetch. */
static traffic usual_traffic(const launch *run) {
    const gemm_model *model = run->model;
    const gemm_config *config = run->config;
    const bool groups = gemm_groups_rows(run->gemm);
    const double a = model->a, b = model->b, a_and_d = a + model->d;
    const double either_way = b + (stays_in_l2(a, run->device) ? 0 : a) +
                              (groups ? GROUP_REREAD_MISSES * b * lesser(run->m_tiles - 1, 1) : 0);
    const double lost = (model->fetches_widely ? STREAMED_FETCH_MISSES * config->tile.n / 128 : 0) +
                        (groups ? STREAMED_GROUP_MISSES : STREAMED_TILE_MISSES) * (run->m_tiles - 1);
    return (traffic){.from_l2 =
                         run->steps * (A_WEIGHT_IN_L2 * run->loaded_rows * run->model->a_row / config->cluster_n +
                                       (double)config->tile.n * run->model->b_row / config->cluster_m),
                     .from_memory = {either_way + model->kept * (DISPLACED_SHARE * a_and_d + UNSTREAMED_LOSS * b),
                                     either_way + model->crowded * lost * b},
                     .a = groups ? 0 : a,
                     .b = groups ? 0 : b};
}

/* Both operands come from memory, and every tile along the other side reads them again. */
static traffic reduced_traffic(const launch *run) {
    const gemm_problem *gemm = run->gemm;
    const double row_bytes = (double)(gemm->batches * run->model->k_blocks) * run->model->a_row;
    const double a = (double)gemm->m * row_bytes, b = (double)gemm->n * row_bytes, once = a + b;
    const double again = a * (double)(gemm_n_tiles(gemm, run->config) - 1) + b * (run->m_tiles - 1);
    const double row_loss =
        run->model->k_blocks > 1 ? STREAMED_ROW_LOSS * lesser(once / STREAMED_ROW_LOSS_BYTES, 1) : 0;
    return (traffic){once + again * (gemm_cluster_size(run->config) == 1 ? UNCLUSTERED_REREAD_WEIGHT : 1),
                     {once, once + STREAMED_REREAD_MISSES * again + row_loss * once}};
}

/* A tile of a group multiplies only the rows that it has, in steps. Unless it is swapped, the first block of a cluster
 * gets all the rows that it can take, and the other waits for it. */
static double multiplied_rows(const launch *run) {
    const gemm_tile *tile = &run->config->tile;
    if (!gemm_groups_rows(run->gemm))
        return tile->m;
    if (!tile->swapped)
        return lesser(tile->m, run->loaded_rows * run->config->cluster_m + 64 / 2.0);
    const int grain = run->kernel->width_step * (run->kernel->y_rows / run->kernel->mma_width);
    return lesser(tile->m, run->loaded_rows + grain / 2.0);
}

/* The sum of the fourth powers of the times that the main loop would take under each limit but memory's. */
static double other_limits(const launch *run, double bytes_from_l2, int stages) {
    const gemm_config *config = run->config;
    const gemm_load *load = run->load;
    /* The count of tiles in groups is a guess, and blocks that share an SM speed up once one is done. So there waves
     * are only half rounded up. */
    const double waves = gemm_groups_rows(run->gemm) || load->fills_sms
                             ? ((double)load->waves + greater(run->tiles / config->blocks, 1)) / 2
                             : (double)load->waves;
    const double steps = waves * (double)load->tile_blocks, rounds = ceil(run->per_sm / load->resident);
    const double area = multiplied_rows(run) * config->tile.n;
    const double stage_bytes = run->loaded_rows * run->model->a_row + config->tile.n * run->model->b_row;
    const math_step step = step_of(run->model, &config->tile, area / AREA);
    const double gathered =
        run->gemm->a_loading == A_GATHERED ? run->loaded_rows * run->model->a_row / GEMM_STRIP_BYTES : 0;
    return fourth_power(steps * rounds * gathered * GATHERED_STRIP) +
           fourth_power(steps *
                        greater(run->per_sm * (STEP + step.busy), rounds * step.least + run->per_sm * step.decoding)) +
           fourth_power(steps * run->per_sm * stage_bytes / SM_INTAKE) +
           fourth_power(steps * rounds * LOAD_LATENCY / stages) + fourth_power(bytes_from_l2 / L2_RATE) +
           fourth_power(run->steps * area * 2 * run->model->a_row / POWER_LIMITED_RATE);
}

static double loop_slowdown(const launch *run) {
    const gemm_config *config = run->config;
    const double slowdown = run->load->fills_sms ? FILLED_SM_SLOWDOWN : run->per_sm > 1 ? SHARED_SM_SLOWDOWN : 1;
    if (run->gemm->kind == GEMM_BATCH_REDUCE && config->tile.warpgroups > 1)
        return slowdown * TWO_WARPGROUP_SLOWDOWN;
    if (gemm_groups_rows(run->gemm) && config->cluster_n > 1 && !config->tile.swapped)
        return slowdown * (1 + SHORT_TILE_LOSS * lesser(run->m_tiles - 1, 1) / run->m_tiles);
    return slowdown;
}

/* Memory nears its peak only while every SM keeps a steady stream of loads in flight. */
static double time_per_memory_byte(const launch *run, double short_ring, int stages, bool leaves_room) {
    const gemm_config *config = run->config;
    const double idle_sms = greater(1 - (double)config->blocks / run->device->sm_count, 0);
    const double places = run->per_sm * (double)run->load->waves * (double)min64(config->blocks, run->usable_sms);
    const double uneven = run->load->fills_sms ? FILLED_UNEVEN_LOSS : UNEVEN_LOSS;
    const double loss = (IDLE_SM_LOSS + (leaves_room ? 0 : IDLE_SM_LOSS_WITHOUT_ROOM)) * idle_sms +
                        uneven * (1 - run->tiles / places) + short_ring + LOSS_PER_STAGE * stages;
    return (1 + loss) / memory_rate(run->device);
}

static double short_ring_loss(const launch *run, int stages) {
    const int sm_stages = stages * (run->load->fills_sms ? run->load->resident : 1);
    return run->gemm->kind == GEMM_BATCH_REDUCE ? 0 : SHORT_RING_LOSS / fourth_power(sm_stages);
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
           bytes / SUM_RATE + 2 * evicted / memory_rate(run->device);
}

/* Storing tiles. All but a block's last overlap the next tile's loop, less so if each part waits to be staged. */
static double results(const launch *run, bool waits) {
    const gemm_config *config = run->config;
    const double area = config->tile.m * config->tile.n / AREA * run->per_sm;
    const double turns = gemm_k_warpgroups(&config->tile) > 1 ? TURNS + TURNS_PER_AREA * area : 0;
    if (config->split > 1)
        return SPLIT + SPLIT_PER_AREA * area + turns;
    const double narrow = config->tile.n % 64 ? NARROW_STORE_PER_AREA : 0;
    const double store = run->gemm->out == DG_FP32
                             ? FP32_STORE_PER_AREA + (waits ? WAITING_FP32_STORE_PER_AREA : 0)
                             : BF16_STORE_PER_AREA + (waits ? WAITING_BF16_STORE_PER_AREA : 0) + narrow;
    return turns + LAST_STORE_PER_AREA * area + (store * area + NEXT_TILE) * (double)(run->load->waves - 1);
}

static double start(const launch *run, int stages, bool leaves_room) {
    const gemm_config *config = run->config;
    const int cluster_size = gemm_cluster_size(config);
    const double launching = LAUNCH + LAUNCH_PER_STAGE * stages + (cluster_size > 1 ? CLUSTER_LAUNCH : 0);
    /* The small kernel that adds partial sums always finds room. What is left may get two of these blocks on one SM. */
    if (run->gemm->kind == GEMM_BATCH_REDUCE) {
        const bool crowded = leaves_room && cluster_size > 2 && 2 * config->blocks > run->device->sm_count;
        return launching + (crowded ? CROWDED_CLUSTERS : 0);
    }
    const bool end_together = run->load->waves == 1 || gemm_groups_rows(run->gemm);
    const double prologue = end_together ? EXPOSED_PROLOGUE : PARTLY_EXPOSED_PROLOGUE;
    return launching + (leaves_room ? 0 : prologue) + (leaves_room && cluster_size > 2 ? CROWDED_SPLIT : 0) +
           (config->cluster_m > 1 ? MULTICAST_OF_B : 0) + (config->cluster_n > 1 ? MULTICAST_OF_A : 0);
}

/* For one K block. Every block asks for its part of B, but tiles along M ask for the same bytes. */
static double time_of_prefetch(const launch *run) {
    const gemm_config *config = run->config;
    return (double)config->blocks * config->tile.n * run->model->b_row / config->cluster_m / memory_rate(run->device);
}

/* It saves the most where reading B is the limit, and so has a large share in the sum of the limits' fourth powers. */
static double prefetch_saving(const launch *run, double b_share) {
    return (time_of_prefetch(run) / run->m_tiles + PREFETCH_LATENCY) * (PREFETCH_LEAST_WEIGHT + b_share) /
           (PREFETCH_LEAST_WEIGHT + 1);
}

static double prefetch_delay(const launch *run) {
    return (run->model->format->in_panels ? PANEL_PREFETCH_DELAY : PREFETCH_DELAY) * time_of_prefetch(run);
}

/* A prefetch saves its time in the main loop, as far as it fits into the wait for the kernel before. */
static double within_window(double saving, double window) {
    return saving * window / (saving + window);
}

/* The kernel before is taken to be like this one: the longer that reads B, which takes `b_time`, the less of memory is
 * free for blocks that start beside its own. */
static void estimate_prefetch(const launch *run, double b_time, gemm_estimate *estimate) {
    const gemm_config *config = run->config;
    estimate->prefetch_saving =
        prefetch_saving(run, fourth_power(b_time) / (fourth_power(estimate->memory[1]) + estimate->other_limits));
    estimate->prefetch_delay = prefetch_delay(run);
    if (run->leaves_room && gemm_next_starts_late(run->gemm, config))
        estimate->prefetch_window = LATE_PREFETCH_WINDOW;
    else if (run->leaves_room)
        estimate->prefetch_window = EARLY_PREFETCH_WINDOW / (1 + b_time / EARLY_PREFETCH_HALVING);
}

static double written_bytes(const gemm_model *model) {
    return stays_in_l2(model->d, model->device) ? 0 : model->d;
}

static launch launch_of(const gemm_model *model, const gemm_kernel *kernel, const gemm_config *config,
                        const gemm_load *load) {
    const gemm_problem *gemm = model->gemm;
    launch run = {
        model, gemm, model->device, kernel, config, load, gemm_usable_sms(model->device, gemm_cluster_size(config))};
    run.per_sm = (double)ceil_div(config->blocks, run.usable_sms);
    run.leaves_room = load->resident > run.per_sm;
    run.tiles = load->cluster_tiles * gemm_cluster_size(config);
    run.steps = run.tiles * (double)load->tile_blocks;
    if (gemm_groups_rows(gemm)) {
        run.m_tiles = load->cluster_tiles / (double)(gemm_n_tiles(gemm, config) * gemm->batches);
        run.loaded_rows = lesser(config->tile.m, (double)gemm->group_rows / (run.m_tiles * config->cluster_m));
    } else {
        run.m_tiles = (double)gemm_m_tiles(gemm, config);
        run.loaded_rows = (double)min64(config->tile.m, gemm->m);
    }
    return run;
}

static traffic traffic_of(const launch *run) {
    return run->gemm->kind == GEMM_BATCH_REDUCE ? reduced_traffic(run) : usual_traffic(run);
}

/* Flattened, as is the next: a new call's planning spends most of its time in these two. */
__attribute__((flatten)) void gemm_estimate_with(const gemm_model *model, const gemm_kernel *kernel,
                                                 const gemm_config *config, const gemm_load *load,
                                                 gemm_estimate *estimate) {
    const launch run = launch_of(model, kernel, config, load);
    const traffic bytes = traffic_of(&run);
    const double written = written_bytes(model);
    const double per_byte =
        time_per_memory_byte(&run, short_ring_loss(&run, config->stages), config->stages, run.leaves_room);
    *estimate = (gemm_estimate){
        .outside_loop = start(&run, config->stages, run.leaves_room) +
                        results(&run, config->scratch == SCRATCH_ONE_SUBTILE) + sum_of_partials(&run),
        .other_limits = other_limits(&run, bytes.from_l2, config->stages),
        .loop_slowdown = loop_slowdown(&run),
        .memory = {(bytes.from_memory[0] + written) * per_byte, (bytes.from_memory[1] + written) * per_byte},
        .a_again = RASTER_A_WEIGHT * bytes.a * per_byte,
        .b_again = RASTER_B_WEIGHT * bytes.b * per_byte,
        .a_in_l2 = bytes.a / (double)max64(run.gemm->batches, 1) / (RASTER_SHARE_OF_L2 * run.device->l2_bytes),
        .m_tiles = run.m_tiles,
        .waves = load->waves,
        .tile_blocks = load->tile_blocks,
        .prefetch_window = PREFETCH_WINDOW};
    if (bytes.b > 0)
        estimate_prefetch(&run, bytes.b * per_byte, estimate);
}

gemm_estimate gemm_estimate_for(const gemm_problem *gemm, const device_info *device, const gemm_config *config,
                                const gemm_load *load) {
    const gemm_model model = gemm_model_for(gemm, device);
    const gemm_kernel kernel = gemm_kernel_for(gemm, &config->tile);
    gemm_estimate estimate;
    gemm_estimate_with(&model, &kernel, config, load, &estimate);
    return estimate;
}

/* Each term is the estimate's own, with the ring that suits it best: none for its start, and the longest for latency.
 * Raster groups only add to the time. */
__attribute__((flatten)) bool gemm_may_cost_less(const gemm_model *model, const gemm_kernel *kernel,
                                                 const gemm_config *config, const gemm_load *load, int prefetch_blocks,
                                                 double bound) {
    const launch run = launch_of(model, kernel, config, load);
    const traffic bytes = traffic_of(&run);
    const double memory = (lesser(bytes.from_memory[0], bytes.from_memory[1]) + written_bytes(model)) *
                          time_per_memory_byte(&run, 0, 0, run.leaves_room);
    const double limits = other_limits(&run, bytes.from_l2, GEMM_MAX_STAGES) + fourth_power(memory);
    double room = bound * (1 + ROUNDING) - lesser(start(&run, 0, run.leaves_room), start(&run, 0, false)) -
                  results(&run, false) - sum_of_partials(&run);
    /* A prefetch saves the most if memory is slowest. Its delay counts for less inside the window than outside. */
    if (bytes.b > 0) {
        const double longest_b_time =
            bytes.b * time_per_memory_byte(&run, short_ring_loss(&run, 2), GEMM_MAX_STAGES, false);
        const double net =
            prefetch_saving(&run, lesser(fourth_power(longest_b_time) / limits, 1)) - prefetch_delay(&run);
        room += within_window(prefetch_blocks * greater(net, 0),
                              greater(PREFETCH_WINDOW, greater(EARLY_PREFETCH_WINDOW, LATE_PREFETCH_WINDOW)));
    }
    return room > 0 && fourth_power(room) > fourth_power(loop_slowdown(&run)) * limits;
}

double gemm_cost_without_prefetch(const gemm_estimate *estimate, int raster_height, bool b_streams) {
    double memory = estimate->memory[b_streams];
    /* Each raster group reads B again, and each wave within one reads its rows of A again. */
    if (estimate->waves > 1) {
        const double groups = estimate->m_tiles / raster_height;
        memory += (groups - 1) * estimate->b_again + greater((double)estimate->waves / groups - 1, 0) *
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
