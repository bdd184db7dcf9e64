// Rotary positions, and writing keys and values into their blocks.
#pragma once

constexpr int MAX_HEAD_DIM = 576;

// One KV head of one layer, across all blocks. See cache_head_bytes for the layout.
struct CachedHead {
    uint8_t* base;
    size_t block_bytes, element_bytes, half_bytes;
    bool latent;

    CachedHead(const Program& program, const Op& op, int head)
        : base(op.cache + head * cache_head_bytes(program.cache_format, op)),
          block_bytes(program.block_bytes),
          element_bytes(cache_element_bytes(program.cache_format)),
          half_bytes(padded(op.head_dim) * PIECE * element_bytes),
          latent(op.kind == LATENT_ATTENTION) {}

    uint8_t* keys(int block) const { return base + block * block_bytes; }
    uint8_t* values(int block, int strip) const {
        return keys(block) + half_bytes + strip * PIECE * PIECE * element_bytes;
    }
    float* key_scales(int block) const { return reinterpret_cast<float*>(keys(block) + (latent ? 1 : 2) * half_bytes); }
    float* value_scales(int block) const { return key_scales(block) + (latent ? 0 : PIECE); }
};

// The cosine and sine of each row's angles, kept for all the layers of a pass.
inline void compute_turns(Pass& pass, const Op& op) {
    if (pass.turned_for == op.frequencies) return;
    pass.turned_for = op.frequencies;
    pass.turns = pass.engine.turns.reserve<float>(size_t(pass.rows) * op.turned_dim);
    const int half = op.turned_dim / 2;
    for (const Span* span = pass.spans; span < pass.spans + pass.span_count; ++span) {
        for (int token = 0; token < span->count; ++token) {
            float* turn = pass.turns + size_t(span->row + token) * op.turned_dim;
            for (int at = 0; at < half; ++at) {
                const float angle = float(span->start + token) * op.frequencies[at];
                turn[at] = cosf(angle) * op.rotary_scale;
                turn[half + at] = sinf(angle) * op.rotary_scale;
            }
        }
    }
}

INLINE void rotate(const Pass& pass, const Op& op, size_t row, const float* __restrict head, float scale,
                   float* __restrict to) {
    const float* __restrict turn = pass.turns + row * op.turned_dim;
    const int half = op.turned_dim / 2;
    for (int left = op.head_dim - op.turned_dim; left > 0; --left) *to++ = *head++ * scale;
    for (int at = 0; at < half; ++at) {
        to[at] = (head[at] * turn[at] - head[half + at] * turn[half + at]) * scale;
        to[half + at] = (head[half + at] * turn[at] + head[at] * turn[half + at]) * scale;
    }
}

// Converts a padded head to the cache's format. Only INT8 writes a scale.
inline void encode_head(const float* head, int count, Format format, uint8_t* to, float* scale) {
    if (format != INT8) return narrow(head, count, format, to);
    Floats peaks{};
    for (int at = 0; at < count; at += LANES) peaks = greater(peaks, magnitude(load<Floats>(head + at)));
    const float peak = max_of(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
    for (int at = 0; at < count; at += LANES)
        store_narrowed<int8_t>(to + at, to_ints(nearest(load<Floats>(head + at) * inverse)));
    *scale = peak / 127;
}

template <class Element>
void write_token(const CachedHead& cache, Format format, int head_dim, int block, int slot, const float* key,
                 const float* value) {
    alignas(64) uint8_t encoded[MAX_HEAD_DIM * sizeof(Element)];
    encode_head(key, padded(head_dim), format, encoded, cache.key_scales(block) + slot);
    uint8_t* column = cache.keys(block) + slot * sizeof(Element);
    for (int at = 0; at < head_dim; ++at)
        store(column + at * PIECE * sizeof(Element), load<Element>(encoded + at * sizeof(Element)));
    if (cache.latent) return;
    encode_head(value, padded(head_dim), format, encoded, cache.value_scales(block) + slot);
    constexpr size_t LINE = PIECE * sizeof(Element);
    for (int strip = 0; strip < pieces(head_dim); ++strip)
        memcpy(cache.values(block, strip) + slot * LINE, encoded + strip * LINE, LINE);
}

// One strip of a latent block, turned from the keys' layout into the values'.
template <class Element>
void transpose_strip(const uint8_t* __restrict keys, int dimensions, uint8_t* __restrict values) {
    if (dimensions < PIECE) memset(values, 0, PIECE * PIECE * sizeof(Element));
    for (int at = 0; at < dimensions; ++at)
        UNROLL for (int token = 0; token < PIECE; ++token)
            store(values + (token * PIECE + at) * sizeof(Element), load<Element>(keys + (at * PIECE + token) * sizeof(Element)));
}

// `keys` and `values` are [rows][padded width of all KV heads].
inline void write_cache(Pass& pass, const Op& op, const float* keys, const float* values) {
    const Format format = pass.program.cache_format;
    const auto write = format == F32   ? write_token<uint32_t>
                       : format == F16 ? write_token<uint16_t>
                                       : write_token<uint8_t>;
    compute_turns(pass, op);
    bool branches = false;
    const auto write_span = [&](int task, int) {
        const int head = task / pass.span_count;
        const Span& span = pass.spans[task % pass.span_count];
        if ((span.source >= 0) != branches) return;
        const CachedHead cache(pass.program, op, head);
        if (branches)
            memmove(cache.keys(span.blocks[span.start / PIECE]), cache.keys(span.source),
                    cache_head_bytes(format, op));
        alignas(64) float key[MAX_HEAD_DIM] = {}, value[MAX_HEAD_DIM] = {};
        for (int token = 0; token < span.count; ++token) {
            const size_t row = span.row + token, at = row * padded(op.kv_heads * op.head_dim) + head * op.head_dim;
            const int position = span.start + token;
            if (span.blocks[position / PIECE] < 0) continue;
            rotate(pass, op, row, keys + at, 1, key);
            if (!cache.latent) memcpy(value, values + at, op.head_dim * sizeof(float));
            write(cache, format, op.head_dim, span.blocks[position / PIECE], position % PIECE, key, value);
        }
    };
    pass.engine.pool.run(op.kv_heads * pass.span_count, write_span);
    for (int index = 0; index < pass.span_count; ++index) branches |= pass.spans[index].source >= 0;
    if (branches) pass.engine.pool.run(op.kv_heads * pass.span_count, write_span);
}
