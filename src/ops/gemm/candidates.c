#include "base/arith.h"
#include "ops/gemm/menu.h"
#include "ops/gemm/planner.h"

void gemm_candidates(const op_problem *problem, const device_info *device, config_sink *sink) {
    const gemm_problem *gemm = as_gemm(problem);
    gemm_tile tiles[GEMM_MAX_TILES];
    const int count = gemm_tiles_for(gemm, tiles);
    static const int shapes[][3] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {2, 2, 1}, {1, 1, 3}, {1, 1, 8}, {2, 1, 2}};
    for (int i = 0; i < count; i++)
        for (int s = 0; s < COUNT_OF(shapes); s++)
            for (int scratch = 0; scratch < 3; scratch++) {
                op_config untyped = {0};
                gemm_config *c = (gemm_config *)&untyped;
                *c = (gemm_config){.tile = tiles[i],
                                   .cluster_m = shapes[s][0],
                                   .cluster_n = shapes[s][1],
                                   .split = shapes[s][2],
                                   .partials = 1,
                                   .scratch = scratch,
                                   .band = 8,
                                   .store_by_tma = 1,
                                   .prefetch_blocks = 2 * scratch,
                                   .b_streams = s == 0};
                const int size = gemm_cluster_size(c);
                int64_t work = gemm_m_tiles(gemm, c) * gemm_n_tiles(gemm, c);
                if (gemm->kind == GEMM_BATCH_REDUCE)
                    c->partials =
                        (int)max64(1, min64(gemm_reduced_blocks(gemm), device->sm_budget / max64(1, work * size)));
                work *= gemm->kind == GEMM_BATCH_REDUCE ? c->partials : gemm->batches;
                const gemm_problem main = gemm_main_problem(gemm, c->partials);
                const gemm_kernel kernel = gemm_kernel_for(&main, &c->tile);
                if (size > device->sm_budget || tiles[i].m / c->cluster_n % 8 || (c->split > 1 && !kernel.can_split))
                    continue;
                if ((scratch == SCRATCH_IN_RING || c->split > 1) && work * size > device->sm_budget)
                    continue;
                if (scratch == SCRATCH_IN_RING && gemm_groups_rows(gemm))
                    continue;
                if (scratch == SCRATCH_ONE_PIECE && kernel.pieces < 2)
                    continue;
                c->blocks =
                    (int)(gemm_groups_rows(gemm) ? device->sm_budget / size : min64(work, device->sm_budget / size)) *
                    size;
                c->stages = gemm_fit_stages(&kernel, c, device, 1, 12);
                if (c->stages)
                    sink->add(sink, &untyped, (double)(s - scratch - i));
            }
}
