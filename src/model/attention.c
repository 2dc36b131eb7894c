/* The calls of an attention layer. Engines fuse the projections that share an input. */
#include "base/arith.h"
#include "model/calls.h"

/* The rows that the cache formats hold, and the usual page. Other powers of two from 4 share its kernels. */
enum { FLASHMLA_ROW = 512, ROPE_VALUES = 64, INDEXER_ROW = 128, PAGE_SLOTS = 64 };

/* The spellings of the projections that several kinds of attention have. */
#define Q_DOWN "q_a_proj|wq_a"
#define Q_UP "q_b_proj|wq_b"
#define KV_DOWN "kv_a_proj_with_mqa|wkv_a_with_mqa|wkv_a"
#define FUSED_QKV "|qkv_proj|query_key_value|wqkv|c_attn"
#define OUTPUT "o_proj|wo|dense"

static void add_stores(model_calls *calls, const char *op) {
    const attention_config *attention = &calls->layer.attention;
    const bool compressor_gives_fp32 = attention->compressors != 0;
    for (const char *const *indices = KEYS("int32", "int64"); *indices; indices++) {
        calls_add(calls, "%s page=%d indices=%s type=%s", op, PAGE_SLOTS, *indices, calls_plain_type(calls));
        if (compressor_gives_fp32)
            calls_add(calls, "%s page=%d indices=%s type=fp32", op, PAGE_SLOTS, *indices);
    }
}

/* The newer formats, whose stores also apply RoPE in some engines. */
static void add_stores_of(model_calls *calls, const char *const *formats) {
    for (; *formats; formats++)
        for (const char *const *indices = KEYS("int32", "int64"); *indices; indices++)
            for (int rope = 0; rope <= 1; rope++)
                calls_add(calls, "kv_store_mla page=%d indices=%s type=%s format=%s rope=%d", PAGE_SLOTS, *indices,
                          calls_plain_type(calls), *formats, rope);
}

/* No field says whether queries and keys are normalized: each head, or all together. Few kernels serve every width. */
static void add_head_norms(model_calls *calls, int64_t heads, int64_t kv_heads) {
    const int64_t dim = calls->layer.attention.head_dim, tokens = calls->options.max_tokens;
    calls_add_norm(calls, tokens * heads, dim);
    calls_add_norm(calls, tokens, heads * dim);
    calls_add_norm(calls, tokens, kv_heads * dim);
}

static void add_grouped_attention(model_calls *calls, int64_t heads) {
    const attention_config *attention = &calls->layer.attention;
    const int64_t hidden = calls->model->hidden, kv_heads = calls_split_or_replicate(calls, attention->kv_heads);
    const int64_t queries = heads * attention->head_dim * (attention->gate == GATE_FUSED ? 2 : 1);
    calls->biased = attention->biased_input;
    if (attention->borrows_kv) {
        calls_add_module(calls, "q_proj", queries, hidden);
    } else {
        const int64_t keys = kv_heads * attention->head_dim, values = kv_heads * attention->value_dim;
        calls_use(calls, MODULE_LINEAR, "q_proj|wq" FUSED_QKV " k_proj|wk" FUSED_QKV " v_proj|wv" FUSED_QKV);
        calls_cut(calls, CUT_ALONG_N, common_power_of_two(queries, common_power_of_two(keys, values)),
                  calls->options.tp);
        calls_add_linear(calls, queries + keys + values, hidden);
    }
    add_head_norms(calls, heads, kv_heads);
    calls->biased = attention->biased_output;
    calls_add_row_parallel(calls, OUTPUT, hidden, heads * attention->value_dim);
}

static void add_for_each_head(model_calls *calls, const product *of, const op_definition *op, int64_t heads, int64_t r,
                              int64_t d) {
    calls_add_product(calls, of, op, DG_NONE, calls->options.max_tokens, "h=%" PRId64 " r=%" PRId64 " d=%" PRId64,
                      heads, r, d);
}

static bool is_fp8(const product *of) {
    return of->a.type == DG_E4M3 && of->b.type == DG_E4M3;
}

/* Decoding folds the latent's up-projection into queries and outputs, as a product for each head. */
static void add_absorbed_projections(model_calls *calls, int64_t heads) {
    const attention_config *attention = &calls->layer.attention;
    const int64_t rank = attention->kv_rank, key = attention->head_dim, value = attention->value_dim;
    const int64_t tokens = calls->options.max_tokens;
    FOR_EACH_PRODUCT(of, calls) {
        /* The keys' part is transposed, after which a scale for each channel would run along K. */
        if (!is_fp8(of) || of->b.scale_block == SCALE_ROW)
            continue;
        calls_add_product(calls, of, of->format->masked, DG_NONE, tokens, "groups=%" PRId64 " n=%" PRId64 " k=%" PRId64,
                          heads, rank, key);
        calls_add_product(calls, of, of->format->masked, DG_NONE, tokens, "groups=%" PRId64 " n=%" PRId64 " k=%" PRId64,
                          heads, value, rank);
    }
    /* Engines also widen these weights once, as they load them. */
    const product plain = calls_plain_product(calls);
    add_for_each_head(calls, &plain, &bhd_hdr_bhr_op, heads, rank, key);
    add_for_each_head(calls, &plain, &bhr_hdr_bhd_op, heads, rank, value);
}

static void add_latent_attention(model_calls *calls, int64_t heads) {
    const attention_config *attention = &calls->layer.attention;
    const int64_t hidden = calls->model->hidden, keys_and_values = heads * (attention->head_dim + attention->value_dim);
    const int64_t latents = attention->q_rank + attention->kv_rank + attention->rope_dim;
    const int64_t queries = heads * (attention->head_dim + attention->rope_dim);
    if (attention->gate == GATE_FUSED)
        calls_add_module(calls, Q_DOWN " " KV_DOWN " g_proj", latents + heads * attention->value_dim, hidden);
    else
        calls_add_module(calls, attention->q_rank ? Q_DOWN " " KV_DOWN : KV_DOWN, latents, hidden);
    if (attention->q_rank)
        calls_add_module(calls, Q_UP, queries, attention->q_rank);
    else
        calls_add_module(calls, "q_proj|wq", queries, hidden);
    calls_add_module(calls, "kv_b_proj|wkv_b", keys_and_values, attention->kv_rank);
    FOR_EACH_PRODUCT(of, calls) {
        if (is_fp8(of)) /* The same, with room in each head for the key's rotary part. */
            calls_add_product(
                calls, of, of->format->dense, DG_NONE, calls->options.max_tokens,
                "n=%" PRId64 " k=%" PRId64 " head_left=%" PRId64 " head_mid=%" PRId64 " head_right=%" PRId64,
                keys_and_values, attention->kv_rank, attention->head_dim, attention->rope_dim, attention->value_dim);
    }
    add_absorbed_projections(calls, heads);
    if (attention->index_heads > 0 && attention->kv_rank == FLASHMLA_ROW && attention->rope_dim == ROPE_VALUES)
        add_stores_of(calls, KEYS("v32"));
    calls_add_row_parallel(calls, OUTPUT, hidden, heads * attention->value_dim);
}

static void add_compressor(model_calls *calls, int64_t width) {
    calls_begin(calls, "compressor", NULL);
    calls_add_fp32_linear(calls, width, calls->model->hidden);
}

static void add_shared_kv_attention(model_calls *calls, int64_t heads) {
    const attention_config *attention = &calls->layer.attention;
    const int64_t hidden = calls->model->hidden, dim = attention->head_dim;
    const int64_t groups = calls_split_by_tp(calls, attention->output_groups);
    const int64_t group_width = attention->heads.value / attention->output_groups.value * dim;
    calls_add_module(calls, Q_DOWN " kv_proj|wkv", attention->q_rank + dim, hidden);
    calls_add_linear(calls, attention->q_rank, hidden);
    calls_add_linear(calls, dim, hidden);
    calls_add_norm(calls, calls->options.max_tokens * heads, dim);
    calls_add_module(calls, Q_UP, heads * dim, attention->q_rank);
    calls_use(calls, MODULE_LINEAR, "o_a_proj|wo_a");
    calls_add_quantizer(calls, calls->options.max_tokens, "quantize k=%" PRId64 " groups=%" PRId64, group_width,
                        groups);
    FOR_EACH_PRODUCT(of, calls) {
        if (of->kinds >> GEMM_BATCHED & 1)
            add_for_each_head(calls, of, &bhr_hdr_bhd_op, groups, group_width, attention->output_rank);
    }
    const product plain = calls_plain_product(calls);
    add_for_each_head(calls, &plain, &bhr_hdr_bhd_op, groups, group_width, attention->output_rank);
    calls_add_row_parallel(calls, "o_b_proj|wo_b", hidden, groups * attention->output_rank);
    if (dim == FLASHMLA_ROW)
        add_stores(calls, "kv_store_mla");
    if (dim == FLASHMLA_ROW && calls->model->has_v41_caches)
        add_stores_of(calls, KEYS("v41", "v41_fp4", "v41_interleaved", "v41_fp4_interleaved"));
    for (int multiple = 1; attention->compressors >> multiple; multiple++)
        if (attention->compressors >> multiple & 1)
            add_compressor(calls, multiple * dim);
}

/* The length of a context chooses no kernel. */
static void add_indexer_logits(model_calls *calls) {
    /* Speculative decoding asks about several tokens of a sequence. Other counts share the kernels of these. */
    static const int token_counts[] = {1, 2, 4, 8};
    const attention_config *attention = &calls->layer.attention;
    const int64_t heads = attention->index_heads, dim = attention->index_dim, context = calls->options.max_tokens;
    calls_begin(calls, "indexer's logits", NULL);
    for (const char *const *type = KEYS("fp32", "bf16"); *type; type++) {
        calls_add(calls, "mqa_logits kv=%" PRId64 " heads=%" PRId64 " dim=%" PRId64 " out=%s", context, heads, dim,
                  *type);
        for (int i = 0; i < COUNT_OF(token_counts); i++)
            calls_add(calls,
                      "paged_mqa_logits next_n=%d context=%" PRId64 " heads=%" PRId64 " dim=%" PRId64 " page=%d out=%s",
                      token_counts[i], context, heads, dim, PAGE_SLOTS, *type);
        calls_add(calls, "topk_logits columns=%" PRId64 " k=%" PRId64 " type=%s", context, attention->index_topk,
                  *type);
    }
}

/* Every rank holds the whole indexer. */
static void add_indexer(model_calls *calls) {
    const attention_config *attention = &calls->layer.attention;
    const int64_t hidden = calls->model->hidden, heads = attention->index_heads, dim = attention->index_dim;
    calls_begin(calls, "indexer", ATTENTION_NAMES ".indexer");
    if (dim == 0 || attention->index_topk == 0) {
        calls_skip(calls, "only one with index_head_dim and index_topk is served");
        return;
    }
    calls_add_module(calls, Q_UP, heads * dim, attention->q_rank ? attention->q_rank : hidden);
    if (attention->index_keys == KEYS_PROJECTED)
        calls_add_module(calls, "wk", dim, hidden);
    if (dim == INDEXER_ROW && attention->index_keys != KEYS_OF_EARLIER_LAYER)
        add_stores(calls, "kv_store_indexer");

    calls_begin(calls, "indexer's head weights", NULL);
    calls_add_linear(calls, heads, hidden);
    calls_add_fp32_linear(calls, heads, hidden);
    if (attention->index_keys == KEYS_PROJECTED) /* An engine may widen the keys' weights, and fuse the two. */
        calls_add_linear(calls, dim + heads, hidden);
    if (attention->index_keys == KEYS_FROM_LATENT)
        calls_add_linear(calls, dim, attention->head_dim);
    if (attention->index_keys == KEYS_COMPRESSED) /* Values and scores, for windows that overlap. */
        add_compressor(calls, 4 * dim);
    add_indexer_logits(calls);
}

void add_attention(model_calls *calls) {
    const attention_config *attention = &calls->layer.attention;
    calls_begin(calls, "attention", ATTENTION_NAMES);
    const int64_t heads = calls_split_by_tp(calls, attention->heads);
    switch (attention->kind) {
    case ATTENTION_NONE:
        return;
    case ATTENTION_GROUPED:
        add_grouped_attention(calls, heads);
        break;
    case ATTENTION_LATENT:
        add_latent_attention(calls, heads);
        break;
    case ATTENTION_SHARED_KV:
        add_shared_kv_attention(calls, heads);
        break;
    }
    if (attention->gate == GATE_BY_HEAD || attention->gate == GATE_BY_VALUE) {
        calls_begin(calls, "attention's output gate", ATTENTION_NAMES);
        calls_add_module(calls, "g_proj|gate_proj",
                         heads * (attention->gate == GATE_BY_HEAD ? 1 : attention->value_dim), calls->model->hidden);
    }
    if (attention->index_heads > 0)
        add_indexer(calls);
}
