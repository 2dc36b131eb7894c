/* From group sizes to layouts, and from layouts to the parts of a product, by the rules of docs/gemm.md. */
#include "base/arith.h"
#include "harness/gemm/state.h"

#include <math.h>

static int64_t alignment_of(const gemm_problem *problem) {
    return problem->layout == DG_GROUP_BY_OFFSETS ? 1 : problem->alignment;
}

/* Rises from 0.7 to 1.3 over the groups. */
static double share_of(int64_t group, int64_t groups) {
    return groups > 1 ? 0.7 + 0.6 * (double)group / (double)(groups - 1) : 1;
}

static int64_t default_rows(const gemm_problem *problem, int64_t group) {
    return llrint((double)gemm_given_rows(problem) * share_of(group, problem->batches));
}

void gemm_fit_default_rows(gemm_problem *problem) {
    if (problem->kind != GEMM_CONTIGUOUS ||
        problem->m != problem->batches * round_up(gemm_given_rows(problem), problem->alignment))
        return;
    problem->m = 0;
    for (int64_t group = 0; group < problem->batches; ++group)
        problem->m += round_up(default_rows(problem, group), alignment_of(problem));
}

void gemm_default_sizes(const gemm_problem *problem, int32_t *sizes) {
    const int64_t groups = problem->batches, unit = problem->k % GEMM_SCALE_BLOCK == 0 ? GEMM_SCALE_BLOCK
                                                    : problem->k % 16 == 0             ? 16
                                                                                       : 1;
    const int64_t units = problem->k / unit;
    double shares = 0;
    int64_t units_given = 0;
    for (int64_t group = 0; group < groups; ++group) {
        if (problem->kind != GEMM_ALONG_K) {
            sizes[group] = (int32_t)min64(default_rows(problem, group), problem->m);
            continue;
        }
        shares += share_of(group, groups);
        const int64_t end = llrint((double)units * shares / (double)groups);
        sizes[group] = (int32_t)((end - units_given) * unit);
        units_given = end;
    }
}

int64_t gemm_layout_length(const gemm_problem *problem) {
    if (problem->kind != GEMM_CONTIGUOUS || problem->layout == DG_GROUP_BY_PREFIX_SUMS)
        return problem->batches;
    return problem->layout == DG_GROUP_BY_IDS ? problem->m : problem->batches + 1;
}

void gemm_write_layout(const gemm_problem *problem, const int32_t *sizes, int32_t *layout) {
    const bool contiguous = problem->kind == GEMM_CONTIGUOUS;
    const bool packed = contiguous && problem->layout == DG_GROUP_BY_IDS && problem->m % problem->alignment != 0;
    for (int64_t i = 0; i < gemm_layout_length(problem); ++i)
        layout[i] = !contiguous ? sizes[i] : problem->layout == DG_GROUP_BY_IDS ? -1 : 0;
    for (int64_t group = 0, end = 0; contiguous && group < problem->batches; ++group) {
        const int64_t start = min64(round_up(end, packed ? 1 : alignment_of(problem)), problem->m);
        /* An empty group repeats the last end, so that it adds no padding past the tensor's rows. */
        if (sizes[group] > 0 && start < problem->m)
            end = min64(start + sizes[group], problem->m);
        if (problem->layout != DG_GROUP_BY_IDS)
            layout[group + (problem->layout == DG_GROUP_BY_OFFSETS)] = (int32_t)end;
        for (int64_t row = start; problem->layout == DG_GROUP_BY_IDS && row < end; ++row)
            layout[row] = (int32_t)group;
    }
}

int64_t gemm_max_parts(const gemm_problem *problem) {
    const bool by_ids = problem->kind == GEMM_CONTIGUOUS && problem->layout == DG_GROUP_BY_IDS;
    return by_ids ? problem->m : max64(problem->batches, 1);
}

static gemm_part contiguous_part(const gemm_problem *problem, int64_t group, int64_t start, int64_t end) {
    const int64_t padded_end = min64(round_up(end, alignment_of(problem)), problem->m);
    return (gemm_part){.b_matrix = group,
                       .first_row = start,
                       .rows = end - start,
                       .zeroed_rows = problem->keep_padding ? 0 : padded_end - end,
                       .k = problem->k};
}

static bool is_group(const gemm_problem *problem, int32_t id) {
    return id >= 0 && id < problem->batches;
}

/* Padding at the top follows a part with no rows. */
static int64_t parts_by_ids(const gemm_problem *problem, const int32_t *ids, gemm_part *parts) {
    int64_t count = 0;
    for (int64_t start = 0, next = 0; start < problem->m; start = next) {
        const int32_t group = is_group(problem, ids[start]) ? ids[start] : 0;
        int64_t end = start;
        while (end < problem->m && ids[end] == group)
            ++end;
        for (next = end; next < problem->m && !is_group(problem, ids[next]);)
            ++next;
        gemm_part part = contiguous_part(problem, group, start, end);
        part.zeroed_rows = problem->zero_all_padding ? next - end : min64(part.zeroed_rows, next - end);
        parts[count++] = part;
    }
    return count;
}

static int64_t parts_by_ends(const gemm_problem *problem, const int32_t *layout, gemm_part *parts) {
    const bool by_offsets = problem->layout == DG_GROUP_BY_OFFSETS;
    int64_t count = 0, previous_end = by_offsets ? layout[0] : 0;
    for (int64_t group = 0; group < problem->batches; ++group) {
        const int64_t start = round_up(previous_end, alignment_of(problem)), end = layout[group + by_offsets];
        if (previous_end < 0 || end < previous_end || end > problem->m)
            return -1;
        if (end > start)
            parts[count++] = contiguous_part(problem, group, start, end);
        previous_end = end;
    }
    return count;
}

int64_t gemm_find_parts(const gemm_problem *problem, const int32_t *layout, gemm_part *parts) {
    if (problem->kind == GEMM_CONTIGUOUS)
        return (problem->layout == DG_GROUP_BY_IDS ? parts_by_ids : parts_by_ends)(problem, layout, parts);
    const int64_t count = problem->kind == GEMM_DENSE ? 1 : problem->batches;
    for (int64_t i = 0, first_k = 0, first_scale = 0; i < count; ++i) {
        parts[i] = (gemm_part){.a_matrix = i, .b_matrix = i, .d_matrix = i, .rows = problem->m, .k = problem->k};
        if (problem->kind == GEMM_BATCH_REDUCE)
            parts[i].d_matrix = 0;
        if (problem->kind == GEMM_MASKED)
            parts[i].rows = max64(0, min64(layout[i], problem->m));
        if (problem->kind == GEMM_ALONG_K) {
            const int64_t k = max64(0, min64(layout[i], problem->k - first_k));
            parts[i] =
                (gemm_part){.d_matrix = i, .rows = problem->m, .first_k = first_k, .k = k, .first_scale = first_scale};
            first_k += k;
            first_scale += ceil_div(k, GEMM_SCALE_BLOCK);
        }
    }
    return count;
}
