/* The gate in float64, and which results may stand for it. */
#include "harness/token/reference.h"

#include "dgjit/gate.h"

#include <float.h>
#include <math.h>

/* How far an FP32 rank may be from the true one, relative to the size of its terms. */
static const double RANK_TOLERANCE = 6 * FLT_EPSILON;
/* The same for a score that is subnormal, absolutely. */
static const double SCORE_FLOOR = 4 * (double)FLT_TRUE_MIN;

/* An expert or a group. */
typedef struct {
    double rank, slack;
    float inputs[4]; /* Entrants with equal inputs tie exactly. */
} entrant;

static void softmax(const float *logits, int experts, double *scores) {
    double top = -INFINITY, sum = 0;
    for (int e = 0; e < experts; e++)
        top = fmax(top, logits[e]);
    for (int e = 0; e < experts; e++) {
        scores[e] = logits[e] == top ? 1 : exp(logits[e] - top);
        sum += isnan(scores[e]) ? 0 : scores[e];
    }
    for (int e = 0; e < experts; e++)
        scores[e] /= sum;
}

void reference_gate_scores(int64_t score, const float *logits, int experts, double *scores) {
    if (score == DG_SCORE_SOFTMAX) {
        softmax(logits, experts, scores);
        return;
    }
    for (int e = 0; e < experts; e++) {
        const double x = logits[e] > 0x1p127F ? 0x1p127 : logits[e];
        scores[e] = score == DG_SCORE_SIGMOID ? 1 / (1 + exp(-x)) : sqrt(x > 50 ? x : log1p(exp(x)));
    }
}

static bool outranks(const entrant *a, const entrant *b) {
    return a->rank > b->rank || (!isnan(a->rank) && isnan(b->rank));
}

static bool clearly_outranks(const entrant *a, const entrant *b) {
    return outranks(a, b) && !(isfinite(a->rank - b->rank) && a->rank - b->rank <= a->slack + b->slack);
}

static bool tie_exactly(const entrant *a, const entrant *b) {
    bool same = true;
    for (int i = 0; i < 4; i++)
        same &= a->inputs[i] == b->inputs[i];
    return same || (isnan(a->rank) && isnan(b->rank));
}

/* Whether every right result prefers entrant a to entrant b. */
static bool precedes(const entrant *entrants, int64_t a, int64_t b) {
    return clearly_outranks(&entrants[a], &entrants[b]) || (a < b && tie_exactly(&entrants[a], &entrants[b]));
}

static entrant group_of(const entrant *members, int64_t size, bool sums_two) {
    const entrant *best = members, *second = NULL;
    for (const entrant *member = members + 1; member < members + size; member++) {
        if (outranks(member, best)) {
            second = best;
            best = member;
        } else if (!second || outranks(member, second)) {
            second = member;
        }
    }
    if (!sums_two || !second)
        return *best;
    return (entrant){best->rank + second->rank,
                     best->slack + second->slack,
                     {best->inputs[0], best->inputs[1], second->inputs[0], second->inputs[1]}};
}

/* Marks the groups that must have competed: those with a pick, those that precede one of these, and those that too
 * few others could displace. Returns whether they fit the limit. */
static bool find_competing_groups(const gate_problem *gate, const entrant *experts, const int64_t *ids,
                                  bool *competes) {
    const int64_t size = gate->experts / gate->groups, limit = gate->topk_groups ? gate->topk_groups : gate->groups;
    entrant groups[GATE_MAX_EXPERTS];
    for (int64_t g = 0; g < gate->groups; g++)
        groups[g] = group_of(experts + g * size, size, gate->bias_type != DG_NONE);
    int64_t count = 0;
    for (int64_t g = 0; g < gate->groups; g++) {
        int64_t rivals = 0;
        for (int64_t other = 0; other < gate->groups; other++)
            rivals += other != g && !precedes(groups, g, other);
        competes[g] = rivals < limit;
        for (int64_t slot = 0; slot < gate->topk - gate->shared; slot++)
            competes[g] |= ids[slot] / size == g || precedes(groups, g, ids[slot] / size);
        count += competes[g];
    }
    return count <= limit;
}

static const char *judge_ids(const gate_problem *gate, const entrant *experts, const int64_t *ids) {
    const int64_t routed = gate->topk - gate->shared, group_size = gate->experts / gate->groups;
    for (int64_t slot = 0; slot < gate->topk; slot++)
        if (slot < routed ? ids[slot] < 0 || ids[slot] >= gate->experts : ids[slot] != gate->experts + slot - routed)
            return "an id is out of range";
    bool competes[GATE_MAX_EXPERTS] = {0}, taken[GATE_MAX_EXPERTS] = {0};
    if (!find_competing_groups(gate, experts, ids, competes))
        return "an id is outside the best groups";
    for (int64_t slot = 0; slot < routed; slot++) {
        if (taken[ids[slot]])
            return "an id repeats";
        taken[ids[slot]] = true;
        for (int64_t e = 0; e < gate->experts; e++)
            if (!taken[e] && competes[e / group_size] && precedes(experts, e, ids[slot]))
                return "a better expert was passed over";
    }
    return NULL;
}

static const char *judge_weights(const gate_problem *gate, const double *scores, const int64_t *ids,
                                 const float *weights) {
    const int64_t routed = gate->topk - gate->shared;
    /* FP32 rounds a logit's distance from the row's largest, which can be 100 before the score vanishes. */
    const double tolerance = gate->score == DG_SCORE_SOFTMAX ? 1e-5 : 1.5e-6;
    const double factor = (float)gate->factor;
    double sum = 0;
    for (int64_t slot = 0; slot < routed; slot++)
        sum += ids[slot] < 0 ? 0 : scores[ids[slot]];
    const double gain = (gate->renormalize && sum > 0 ? 1 / sum : 1) * (gate->scale_output ? factor : 1);
    for (int64_t slot = 0; slot < gate->topk; slot++) {
        const double expected = (slot >= routed ? sum / factor : ids[slot] < 0 ? 0 : scores[ids[slot]]) * gain;
        const double underflow =
            (double)routed * SCORE_FLOOR * (1 + fabs(gain) * (slot < routed ? 1 : 1 + 1 / fabs(factor)));
        if (!isfinite(weights[slot]) || fabs(weights[slot] - expected) > tolerance * fabs(expected) + underflow)
            return "a weight is off";
    }
    return NULL;
}

const char *reference_judge_gate(const gate_problem *gate, const float *logits, const float *bias, const int64_t *ids,
                                 const float *weights) {
    double scores[GATE_MAX_EXPERTS] = {0};
    entrant experts[GATE_MAX_EXPERTS] = {0};
    reference_gate_scores(gate->score, logits, (int)gate->experts, scores);
    for (int64_t e = 0; e < gate->experts; e++) {
        const double ranked = gate->ranks_logits ? logits[e] : scores[e];
        const double slack = RANK_TOLERANCE * (fabs(ranked) + fabsf(bias[e])) + SCORE_FLOOR;
        experts[e] = (entrant){ranked + bias[e], slack, {logits[e], bias[e]}};
        if (isnan(experts[e].rank))
            scores[e] = 0;
    }
    const char *fault = gate->table_type == DG_NONE ? judge_ids(gate, experts, ids) : NULL;
    return fault ? fault : judge_weights(gate, scores, ids, weights);
}
