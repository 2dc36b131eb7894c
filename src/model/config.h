/* What a config says of a model's layers, whatever its family calls the fields. */
#pragma once

#include "model/fields.h"

/* A config that does not count its layers is read as if it had ASSUMED_LAYERS. */
enum { MAX_LAYERS = 512, ASSUMED_LAYERS = 64 };

typedef enum {
    ATTENTION_NONE,
    ATTENTION_GROUPED,  /* Multi-head or grouped-query. */
    ATTENTION_LATENT,   /* Keys and values come from one latent vector for each token. */
    ATTENTION_SHARED_KV /* One head is both key and value, and the output passes through low-rank groups. */
} attention_kind;

/* What multiplies an attention's output, before its last projection. */
typedef enum { GATE_NONE, GATE_FUSED /* Into the first projection. */, GATE_BY_HEAD, GATE_BY_VALUE } output_gate;

typedef enum { KEYS_PROJECTED, KEYS_COMPRESSED, KEYS_FROM_LATENT, KEYS_OF_EARLIER_LAYER } index_keys;

typedef struct {
    attention_kind kind;
    model_size heads, kv_heads, output_groups;
    int64_t head_dim; /* Of queries and keys. In latent attention, without the rotary part. */
    int64_t value_dim, rope_dim;
    int64_t q_rank, kv_rank, output_rank; /* `q_rank` is 0 where queries have one projection. */
    output_gate gate;
    bool borrows_kv; /* From an earlier layer. */
    bool biased_input, biased_output;
    uint32_t compressors;                       /* Bit i: there is one whose projection has i times `head_dim` rows. */
    int64_t index_heads, index_dim, index_topk; /* 0 without an indexer that picks tokens. */
    index_keys index_keys;
} attention_config;

typedef enum {
    RECURRENT_NONE,
    RECURRENT_UNKNOWN,   /* No known field gives its sizes. */
    RECURRENT_DELTA_NET, /* Gated DeltaNet. */
    RECURRENT_KDA,       /* Kimi Delta Attention. */
    RECURRENT_MAMBA,
    RECURRENT_MAMBA_2,
    RECURRENT_CONVOLUTION
} recurrent_kind;

/* A mixer of tokens that keeps a state in place of a cache. Only its projections are GEMMs. */
typedef struct {
    recurrent_kind kind;
    model_size heads, key_heads; /* Mamba-2's groups are its key heads. Mamba has a head for each channel. */
    int64_t value_dim, key_dim;  /* A state-space layer's `key_dim` is the size of its state. */
    int64_t step_rank;           /* Mamba's. */
    bool full_rank_gate;         /* KDA's. */
} recurrent_config;

typedef struct {
    model_size count; /* 0 in a dense layer. */
    model_size width, shared_width;
    int64_t hidden;     /* What the routed experts take and give: the model's hidden size, or a narrower latent one. */
    int64_t idle_count; /* Further choices of the router, which compute nothing. */
    int64_t topk, shared_count;
    int64_t groups, topk_groups;
    const char *score;
    bool surely_biased, renormalize;
    double factor;
    bool weighs_input;   /* The router's weight multiplies an expert's input. */
    bool biased;         /* The router's and the experts' linear layers. */
    bool ranks_logits;   /* The router picks by logit, and scores only what it picked. */
    bool scales_experts; /* It multiplies each weight by its expert's own scale. */
    bool by_table;       /* A table gives each token's experts. */
    double softcap;      /* On its logits. 0: none. */
    bool shared_gate;    /* One value for each token multiplies the shared experts' output. */
    bool outside_of_mlp; /* The checkpoint keeps them beside the dense MLP, not under its name. */
} experts_config;

typedef struct {
    model_size dense_width; /* 0 without a dense MLP. */
    const char *activation;
    bool gated;            /* The first linear layer gives gate and up. */
    bool separate_gate_up; /* It is two. */
    bool biased;
    bool swiglu;         /* Exactly silu(gate) x up. */
    double swiglu_limit; /* 0: none. */
    experts_config experts;
} mlp_config;

typedef struct {
    attention_config attention;
    recurrent_config recurrent;
    mlp_config mlp;
    bool attention_is_linear, mlp_is_linear; /* One square matrix stands in for it. */
    int64_t engram_width;                    /* Of the n-gram embeddings that the layer looks up. 0 without them. */
    int64_t own_embedding;                   /* The width of a token's embedding for this layer alone, or 0. */
} layer_config;

/* Its strings and sources belong to the file. */
typedef struct {
    const char *type;
    int64_t hidden, vocabulary;
    int layers, prediction_layers; /* Those for multi-token prediction follow the others. */
    int64_t residual_streams;      /* Of hyper-connections. 0 without them. */
    bool is_draft;                 /* For EAGLE: a matrix joins the embedding and another model's hidden state. */
    bool head_mixes_streams;
    bool has_rms_norms;
    bool has_v41_caches; /* Its caches may also have the formats of DeepSeek-V4.1. */
} model_config;

/* These add a line to `skipped` for each part of the model that their description leaves out. */
void model_config_read(field_reader *reader, model_config *model, text *skipped);
void layer_config_read(field_reader *model_reader, const model_config *model, int index, layer_config *layer,
                       text *skipped);

/* Each is defined in the file of its name, and reads the reader's layer. */
void attention_config_read(field_reader *reader, const model_config *model, attention_config *attention);
void recurrent_config_read(field_reader *reader, int64_t hidden, recurrent_config *recurrent);
typedef enum { MLP_BY_FIELDS, MLP_DENSE, MLP_EXPERTS } mlp_choice;
void mlp_config_read(field_reader *reader, int64_t hidden, mlp_choice choice, mlp_config *mlp, text *skipped);
