/* A config's time is its start, its main loop and its results. The main loop takes as long as the slowest of the units
 * that it needs: tensor cores, the ring, L2, power and memory. */
#include "ops/gemm/cost.h"

#include "base/arith.h"
#include "ops/gemm/cost_terms.h"

#include <math.h>

static const double ROUNDING = 1e-9; /* Far more than the share by which the order of operations changes a cost. */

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
    bool next_starts_late;
} launch;

static launch launch_of(const gemm_tiling *tiling, const gemm_config *config, const gemm_load *load) {
    const gemm_model *model = tiling->model;
    launch run = {tiling, model, model->gemm, model->device, config, load, gemm_cluster_size(config)};
    run.usable_sms = model->usable_sms[run.cluster_size];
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
    const double waves = (double)run->load->waves, m_tiles = run->tiling->m_tiles * run->config->cluster_m;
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
    return planned + (run->load->waves > 1    ? STRAYS_AFTER_WAVES
                      : run->next_starts_late ? STRAYS_IF_LATE
                                              : STRAYS_IF_EARLY);
}

static gemm_limits limits_of(const launch *run, int stages) {
    const gemm_tiling *tiling = run->tiling;
    const gemm_step *step = &tiling->step;
    const double waves = expected_waves(run), steps = waves * (double)run->load->tile_blocks;
    const double sharers = sharers_of(run, waves);
    const double rounds = run->per_sm <= run->load->resident ? 1 : ceil(run->per_sm / run->load->resident);
    /* The ring's first filling is part of the launch. After it, a stage that is being multiplied hides no latency. */
    const double refills = greater(steps * rounds - stages, 0) * (1 / greater(stages - STAGES_IN_USE, 0.5));
    return (gemm_limits){.multiplying = steps * sharers * (STEP + step->busy),
                         .waiting =
                             steps * (rounds * step->least + (1 + SHARED_DECODING * (sharers - 1)) * step->decoding),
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
    const double idle_sms = greater(1 - config->blocks * run->model->share_of_an_sm, 0);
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
static double sum_of_partials(const launch *run, bool b_streams) {
    const gemm_config *config = run->config;
    if (config->partials == 1)
        return 0;
    const double bytes = config->partials * (double)run->gemm->m * (double)run->gemm->n * sizeof(float);
    const double evicted = greater(bytes - PARTIALS_SHARE_OF_L2 * run->device->l2_bytes, 0);
    return SUM_LAUNCH + (b_streams ? 0 : SUM_WITHOUT_PREFETCH) + SUM_PER_PARTIAL * config->partials +
           bytes * (1 / SUM_RATE) + 2 * evicted * run->model->time_per_byte;
}

static double meeting_of_turns(const gemm_tile *tile, double area) {
    return gemm_k_warpgroups(tile) > 1 ? TURNS + TURNS_PER_AREA * area : 0;
}

static double meeting_of_parts(int split, double area, double share) {
    return SPLIT + SPLIT_PER_PART * split +
           share * (SPLIT_PER_AREA * lesser(area, 1) + SPLIT_PER_FURTHER_AREA * greater(area - 1, 0));
}

/* Storing tiles. All but a block's last overlap the next tile's loop, less so if each part waits to be staged. */
static double results(const launch *run, double waiting) {
    const gemm_config *config = run->config;
    const double area = run->tiling->area * (1 + SHARED_STORES * (run->per_sm - 1));
    const double turns = meeting_of_turns(&config->tile, area);
    if (config->split > 1)
        return meeting_of_parts(config->split, area, run->tiling->kernel->split_run > 1 ? SPLIT_IN_RUNS_SHARE : 1) +
               turns;
    const double narrow = config->tile.n % 64 ? NARROW_STORE_PER_AREA : 0;
    const double store = run->gemm->out == DG_FP32
                             ? FP32_STORE_PER_AREA + waiting * WAITING_FP32_STORE_PER_AREA
                             : BF16_STORE_PER_AREA + waiting * WAITING_BF16_STORE_PER_AREA + narrow;
    const double next = NEXT_TILE + (gemm_groups_rows(run->gemm) ? FINDING_A_TILE : 0);
    return turns + (run->tiling->kernel->subtiles > 0 ? LAST_STORE_PER_AREA : UNSTAGED_STORE_PER_AREA) * area +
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
    return run->config->blocks * run->tiling->prefetch_time;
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
    if (run->leaves_room && run->next_starts_late)
        estimate->prefetch_window = LATE_PREFETCH_WINDOW;
    else if (run->leaves_room)
        estimate->prefetch_window = EARLY_PREFETCH_WINDOW / (1 + b_time / EARLY_PREFETCH_HALVING);
}

/* Flattened, as are the tiling and the lower bounds: a new call's planning spends most of its time in them. */
__attribute__((flatten)) void gemm_estimate_for(const gemm_tiling *tiling, const gemm_config *config,
                                                const gemm_load *load, gemm_estimate *restrict estimate) {
    launch run = launch_of(tiling, config, load);
    estimate->spare_places = run.spare_places = spare_places(&run);
    estimate->next_starts_late = run.next_starts_late = gemm_starts_next_late(run.gemm, run.model->k_blocks, config);
    estimate->per_sm = run.per_sm, estimate->leaves_room = run.leaves_room;
    estimate->m_tiles = tiling->m_tiles, estimate->waves = load->waves, estimate->tile_blocks = load->tile_blocks;
    const double waiting =
        gemm_lends_stage(tiling->kernel, config) ? LENT_STAGE_SHARE : config->scratch == SCRATCH_ONE_SUBTILE;
    estimate->results = results(&run, waiting);
    estimate->outside_loop = start(&run) + estimate->results + sum_of_partials(&run, config->b_streams);
    estimate->limits = limits_of(&run, config->stages);
    estimate->other_limits = sum_of_fourth_powers(estimate->limits);
    estimate->loop_slowdown = loop_slowdown(&run);
    const double per_byte = time_per_memory_byte(&run, ring_loss(&run, config->stages));
    for (int streams = 0; streams < 2; streams++)
        estimate->memory[streams] = tiling->from_memory[streams] * per_byte;
    estimate->a_again = estimate->b_again = estimate->a_in_l2 = estimate->batch_waves = 0;
    estimate->prefetch_saving = estimate->prefetch_delay = 0, estimate->prefetch_window = PREFETCH_WINDOW;
    if (has_more_hints(run.gemm))
        estimate_hints(&run, per_byte, estimate);
}

/* A soft maximum: limits that are close together slow each other down. */
static double time_with(const gemm_estimate *estimate, double memory) {
    return estimate->outside_loop + estimate->loop_slowdown * sqrt(sqrt(estimate->other_limits + fourth_power(memory)));
}

double gemm_cost_in_one_band(const gemm_estimate *estimate, bool b_streams) {
    return time_with(estimate, estimate->memory[b_streams]);
}

double gemm_cost_without_prefetch(const gemm_estimate *estimate, int raster_height, bool b_streams) {
    double memory = estimate->memory[b_streams];
    /* Each raster group reads B again, and each wave within one reads its rows of A again. */
    if (estimate->waves > 1 && estimate->b_again + estimate->a_again > 0) {
        const double groups = estimate->m_tiles / raster_height;
        memory += (groups - 1) * estimate->b_again + greater(estimate->batch_waves / groups - 1, 0) *
                                                         miss_share(estimate->a_in_l2 / groups) * estimate->a_again;
    }
    return time_with(estimate, memory);
}

double gemm_cost_of_prefetch(const gemm_estimate *estimate, int prefetch_blocks) {
    if (prefetch_blocks == 0 || estimate->prefetch_saving == 0)
        return 0;
    const double blocks = (double)min64(prefetch_blocks, estimate->tile_blocks);
    return blocks * estimate->prefetch_delay -
           within_window(blocks * estimate->prefetch_saving, estimate->prefetch_window);
}

/* ---- Lower bounds ---- */

static double widest_window(void) {
    return greater(PREFETCH_WINDOW, greater(EARLY_PREFETCH_WINDOW, LATE_PREFETCH_WINDOW));
}

/* The most that a prefetch gains within a window, if it saves `given` for nothing, and up to `more` by `saving` for
 * each `delay`. Savings count ever less, so beyond some point they are not worth that. */
static double most_gain(double window, double given, double more, double saving, double delay) {
    const double worthwhile = greater(window * sqrt(saving * (1 / delay)) - window - given, 0);
    const double bought = lesser(worthwhile, more);
    return within_window(given + bought, window) - delay / saving * bought;
}

/* B's largest share in the limits, where memory's is at least B's own and the others are at least as given. */
static double most_b_share(double b_time, double other_limits) {
    return b_time > 0 ? fourth_power(b_time) / (fourth_power(b_time) + other_limits) : 0;
}

/* Looser than the next, but quick. */
static double most_saving(const launch *run) {
    const double time = time_of_prefetch(run), net = greater(time - prefetch_delay(run->model, time), 0);
    return lesser(run->model->deepest_prefetch * (net + PREFETCH_LATENCY), widest_window());
}

/* The most that a prefetch gains, less the prologue. Blocks that could leave room may yet take a ring that does not. */
static double most_early_gain(const launch *run, double per_byte, double other_limits) {
    const gemm_model *model = run->model;
    const double prologue = run->config->partials > 1 ? 0 : exposed_prologue(run);
    if (!has_more_hints(run->gemm) || model->b == 0)
        return run->leaves_room ? 0 : -prologue;
    const double time = time_of_prefetch(run), b_time = model->b * model->time_per_byte;
    const double saving = prefetch_saving(time, run->tiling->m_tiles,
                                          most_b_share(model->b * (per_byte + model->most_ring_loss), other_limits));
    const double delay = prefetch_delay(model, time);
    const double most = saving * (double)min64(model->deepest_prefetch, run->load->tile_blocks);
    const double without_room = most_gain(PREFETCH_WINDOW, 0, most, saving, delay) - prologue;
    if (!run->leaves_room)
        return without_room;
    const double window = greater(LATE_PREFETCH_WINDOW, EARLY_PREFETCH_WINDOW / (1 + b_time / EARLY_PREFETCH_HALVING));
    return greater(most_gain(window, 0, most, saving, delay), without_room);
}

/* Each term is the estimate's own, with the ring that suits it best: none for its start, and the longest for latency.
 * Spare places and raster groups only add to the time. */
__attribute__((flatten)) gemm_least_costs gemm_least_costs_for(const gemm_tiling *tiling, const gemm_config *config,
                                                               const gemm_load *load, double bound) {
    const launch run = launch_of(tiling, config, load);
    const double outside = launching(&run) + results(&run, 0) + sum_of_partials(&run, true) - ROUNDING;
    const double slowdown = loop_slowdown(&run) * (1 - ROUNDING);
    const double others = sum_of_fourth_powers(limits_of(&run, GEMM_MAX_STAGES));
    const double per_byte = time_per_memory_byte(&run, 0);
    const double limits = others + fourth_power(lesser(tiling->from_memory[0], tiling->from_memory[1]) * per_byte);
    /* Most are ruled out before the roots and divisions, which take as long as all the rest. */
    const double room = bound - outside + (has_more_hints(run.gemm) ? most_saving(&run) : 0);
    if (room < 0 || fourth_power(room) < fourth_power(slowdown) * limits)
        return (gemm_least_costs){INFINITY, INFINITY};
    const double least = outside + slowdown * sqrt(sqrt(limits)) - most_early_gain(&run, per_byte, others);
    if (run.gemm->kind != GEMM_BATCH_REDUCE)
        return (gemm_least_costs){least, least};
    const double streaming = others + fourth_power(tiling->from_memory[1] * per_byte);
    return (gemm_least_costs){least + (sum_of_partials(&run, false) - sum_of_partials(&run, true)),
                              least + slowdown * (sqrt(sqrt(streaming)) - sqrt(sqrt(limits)))};
}

static double least_loop_time(const gemm_model *model, double other_limits) {
    const double memory = (model->b + written_bytes(model)) * model->time_per_byte;
    return lesser(FILLED_SM_SLOWDOWN, 1) * sqrt(sqrt(other_limits + fourth_power(memory)));
}

/* The most that a prefetch gains on any grid. Clusters may halve the tiles along M. */
static double most_gain_of_tile(const gemm_model *model, double m_tiles, double other_limits) {
    const double weight =
        prefetch_saving(0, 1, most_b_share(model->b * model->slowest_byte, other_limits)) * (1 / PREFETCH_LATENCY);
    const double blocks = (double)min64(model->deepest_prefetch, model->k_blocks);
    return most_gain(widest_window(), blocks * weight * PREFETCH_LATENCY, INFINITY, weight,
                     prefetch_delay(model, greater(m_tiles / 2, 1)));
}

/* Of a batch-reduced product whose SMs share `steps` K blocks evenly, which read `from_l2` in all. */
static double least_reduced_time(const gemm_model *model, const gemm_tile *tile, double steps, const gemm_step *step,
                                 double intake, double from_l2) {
    const double area = tile->m * tile->n / AREA, per_sm = steps / model->device->sm_count;
    const double limits = fourth_power(per_sm * (STEP + step->busy)) + fourth_power(per_sm * intake) +
                          fourth_power(from_l2 * (1 / L2_RATE)) +
                          fourth_power(steps * powering_of(model, tile->m * tile->n)) +
                          fourth_power((model->a + model->b) * model->time_per_byte);
    const double storing = lesser(lesser(LAST_STORE_PER_AREA, UNSTAGED_STORE_PER_AREA) * area,
                                  meeting_of_parts(2, area, lesser(SPLIT_IN_RUNS_SHARE, 1)));
    return LAUNCH - ROUNDING + storing + lesser(TWO_WARPGROUP_SLOWDOWN, 1) * sqrt(sqrt(limits)) * (1 - ROUNDING);
}

double gemm_reduced_floor(const gemm_tiling *tiling, const gemm_config *config) {
    const gemm_model *model = tiling->model;
    const int multicast = config->cluster_m * config->cluster_n;
    const double steps =
        tiling->m_tiles * tiling->n_tiles * multicast * (double)(model->gemm->batches * model->k_blocks);
    const double from_l2 = greater(tiling->step_from_l2 - (multicast == 1 ? tiling->neighbours_share[0] : 0), 0);
    return least_reduced_time(model, &config->tile, steps, &tiling->step, tiling->intake, steps * from_l2);
}

/* What a tile's floors share. The last three are sums of fourth powers of limits. */
typedef struct {
    double area, m_tiles, per_sm, outside;
    double throughput, latency; /* Of one whole tile. */
    double overall;             /* Of all tiles together. */
} tile_work;

/* The busiest SM takes its tiles in turn, or if they are few all at once. */
static double whole_floor(const gemm_model *model, const gemm_tile *tile, const tile_work *work) {
    const int most = gemm_most_resident(tile);
    const double tiles = ceil(work->per_sm), waves = gemm_may_fill_sms(tile) ? ceil(tiles / most) : tiles;
    const double last = lesser(LAST_STORE_PER_AREA, UNSTAGED_STORE_PER_AREA) * work->area;
    const double store = model->gemm->out == DG_FP32 ? FP32_STORE_PER_AREA : BF16_STORE_PER_AREA;
    const double in_turn = (waves - 1) * (store * work->area + NEXT_TILE);
    const double at_once = tiles <= most ? (tiles - 1) * (SHARED_STORES * last + SECOND_BLOCK) : INFINITY;
    const double limits = work->overall + fourth_power(tiles) * work->throughput + work->latency;
    return work->outside + last + lesser(in_turn, at_once) + least_loop_time(model, limits) -
           most_gain_of_tile(model, work->m_tiles, limits);
}

/* A split has a single wave. With each count of blocks on the busiest SM, the most parts that fit serve best. */
static void set_split_floors(const gemm_model *model, const gemm_tile *tile, const tile_work *work,
                             gemm_floors *floors) {
    const int most = gemm_most_resident(tile);
    if (2 * work->per_sm > most || !gemm_can_split(model->gemm, model->format, tile))
        return;
    const int fewest = (int)ceil(2 * work->per_sm);
    const double parts_for_each = (1 + ROUNDING) / work->per_sm;
    double part = 1, tiles = INFINITY;
    for (int sharers = fewest; sharers <= most; sharers++) {
        part = 1.0 / (int)lesser(sharers * parts_for_each, GEMM_MAX_CLUSTER);
        tiles = lesser(tiles, sharers * part);
    }
    const double area = work->area * (1 + SHARED_STORES * (fewest - 1));
    const double limits = work->overall + fourth_power(tiles) * work->throughput + fourth_power(part) * work->latency;
    floors->outside_part = work->outside + CLUSTER_LAUNCH + meeting_of_parts(2, area, lesser(SPLIT_IN_RUNS_SHARE, 1)) -
                           most_gain_of_tile(model, work->m_tiles, limits);
    floors->alone = sqrt(sqrt(work->throughput + work->latency));
    floors->split = floors->outside_part + least_loop_time(model, limits);
}

/* The SMs share the steps evenly, but for whole tiles. Groups of rows count only the reading of B. */
__attribute__((flatten)) gemm_floors gemm_floors_for(const gemm_model *model, const gemm_tile *tile) {
    const gemm_problem *gemm = model->gemm;
    if (gemm->kind == GEMM_ALONG_K)
        return (gemm_floors){0};
    if (gemm_groups_rows(gemm))
        return (gemm_floors){LAUNCH + lesser(FILLED_SM_SLOWDOWN, 1) * model->b * model->time_per_byte, INFINITY};
    const double area = tile->m * tile->n / AREA, k_blocks = (double)model->k_blocks;
    const double m_tiles = (double)ceil_div(gemm->m, tile->m);
    const double tiles = m_tiles * (double)(ceil_div(gemm->n, tile->n) * gemm->batches), steps = tiles * k_blocks;
    const gemm_step step = gemm_step_for(model, tile, area);
    const double intake = intake_of(model, tile, lesser(tile->m, (double)gemm->m));
    if (gemm->kind == GEMM_BATCH_REDUCE) {
        const double least = least_reduced_time(model, tile, steps, &step, intake, 0);
        return (gemm_floors){least, least};
    }
    const tile_work work = {.area = area,
                            .m_tiles = m_tiles,
                            .per_sm = tiles / model->device->sm_count,
                            .outside = LAUNCH + meeting_of_turns(tile, area) - ROUNDING,
                            .throughput = fourth_power(k_blocks * (STEP + step.busy)) + fourth_power(k_blocks * intake),
                            .latency = fourth_power(k_blocks * (step.least + step.decoding)),
                            .overall =
                                fourth_power(steps * powering_of(model, tile->m * tile->n)) +
                                fourth_power(steps * gemm_least_step_from_l2(model, tile, m_tiles) * (1 / L2_RATE))};
    gemm_floors floors = {whole_floor(model, tile, &work), INFINITY};
    set_split_floors(model, tile, &work, &floors);
    return floors;
}
