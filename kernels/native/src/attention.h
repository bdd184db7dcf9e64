// Causal attention over paged KV, by online softmax.
//
// The context is cut into chunks at fixed positions. Each gives a partial result of its own, and these
// are merged in order. So the result is the same to the last bit whether one thread walks the chunks
// or several share them, and whether a token came alone or with others.
#pragma once

constexpr int CHUNK_BLOCKS = 8, CHUNK = CHUNK_BLOCKS * PIECE, MAX_QUERIES = 48;

// Queries that read the same KV head, so that each block is loaded once for all of them. They are
// numbered through a span token by token, and within a token by query head.
struct Bundle {
    const Span* span;
    int first, count;
};

// For each query: the unnormalised output, as [strip][query][32]; the largest score; the sum of weights.
struct Partial {
    float *outputs, *peaks, *totals;

    Partial(float* memory, int queries, int head_dim)
        : outputs(memory), peaks(memory + queries * padded(head_dim)), totals(peaks + queries) {}

    static size_t floats(int queries, int head_dim) { return padded(queries * (padded(head_dim) + 2)); }
};

// The blocks of one chunk that are here and that some query sees, and the position at which each starts.
struct Stretch {
    int count = 0, blocks[CHUNK_BLOCKS], starts[CHUNK_BLOCKS];
};

// One bundle on one KV head.
struct Attender {
    const Pass& pass;
    const Op& op;
    const Bundle& bundle;
    const int head, sharing = op.heads / op.kv_heads, count = bundle.count, strips = pieces(op.value_dim);
    const CachedHead cache{pass.program, op, head};

    size_t row(int query) const { return bundle.span->row + (bundle.first + query) / sharing; }
    int query_head(int query) const { return head * sharing + (bundle.first + query) % sharing; }
    int length(int query) const { return bundle.span->start + (bundle.first + query) / sharing + 1; }
    int oldest(int query) const { return op.window ? length(query) - op.window : 0; }
    int chunks() const { return divide_up(length(count - 1), CHUNK); }

    float* place(float* rows, int query) const {
        return rows + row(query) * padded(op.heads * op.head_dim) + query_head(query) * op.head_dim;
    }

    void gather(float* rows, float* cells) const {
        alignas(64) float rotated[MAX_HEAD_DIM] = {};
        for (int query = 0; query < count; ++query) {
            rotate(pass, op, row(query), place(rows, query), op.scale, rotated);
            for (int strip = 0; strip < pieces(op.head_dim); ++strip)
                memcpy(cells + (strip * count + query) * PIECE, rotated + strip * PIECE, PIECE * sizeof(float));
        }
    }

    // Turns one query's scores into weights, with zeros for the tokens that it may not see.
    void weigh(float* scores, const Stretch& stretch, int first, int end, float& peak, float& total) const {
        const bool scaled = pass.program.cache_format == INT8;
        Floats peaks = splat(-INFINITY), totals{};
        for (int block = 0; block < stretch.count; ++block) {
            const int start = stretch.starts[block];
            const bool masked = start < first || start + PIECE > end;
            UNROLL for (int at = 0; at < PIECE; at += LANES) {
                float* cell = scores + block * count * PIECE + at;
                Floats score = load<Floats>(cell);
                if (scaled) score *= load<Floats>(cache.key_scales(stretch.blocks[block]) + at);
                if (masked) {
                    score = lane_numbers() < end - start - at ? score : splat(-INFINITY);
                    score = lane_numbers() >= first - start - at ? score : splat(-INFINITY);
                }
                store(cell, score);
                peaks = greater(peaks, score);
            }
        }
        peak = max_of(peaks);
        if (peak == -INFINITY) peak = 0;
        for (int block = 0; block < stretch.count; ++block) {
            UNROLL for (int at = 0; at < PIECE; at += LANES) {
                float* cell = scores + block * count * PIECE + at;
                const Floats weight = exponential(load<Floats>(cell) - peak);
                totals += weight;
                store(cell, scaled ? weight * load<Floats>(cache.value_scales(stretch.blocks[block]) + at) : weight);
            }
        }
        total = sum_of(totals);
    }

    const uint8_t* values(int block, int strip, uint8_t* room) const {
        if (!cache.latent) return cache.values(block, strip);
        const size_t size = cache.element_bytes;
        const auto transpose = size == 4 ? transpose_strip<uint32_t> : size == 2 ? transpose_strip<uint16_t> : transpose_strip<uint8_t>;
        transpose(cache.keys(block) + strip * PIECE * PIECE * size, lesser(PIECE, op.value_dim - strip * PIECE), room);
        return room;
    }

    void attend(const float* queries, int chunk, float* scores, const Partial& partial) const {
        const Format format = pass.program.cache_format;
        const auto multiply = format == F32   ? multiply_floats<Float32Reader>
                              : format == F16 ? multiply_floats<Float16Reader>
                                              : multiply_floats<Int8Reader>;
        const int32_t* table = bundle.span->blocks;
        const int end = length(count - 1), next_chunk = (chunk + 1) * CHUNK;
        Stretch stretch;
        for (int start = chunk * CHUNK; start < lesser(end, next_chunk); start += PIECE) {
            if (table[start / PIECE] < 0 || start + PIECE <= oldest(0)) continue;
            stretch.blocks[stretch.count] = table[start / PIECE];
            stretch.starts[stretch.count++] = start;
        }
        const int* blocks = stretch.blocks;
        const size_t stride = count * PIECE * sizeof(float);
        for (int block = 0; block < stretch.count; ++block) {
            const uint8_t* keys = cache.keys(blocks[block]);
            const uint8_t* next = block + 1 < stretch.count ? cache.keys(blocks[block + 1]) : cache.values(blocks[0], 0);
            multiply({keys, reinterpret_cast<const uint8_t*>(queries), stride, op.head_dim, count,
                      scores + block * count * PIECE, false, next - keys});
        }
        for (int query = 0; query < count; ++query)
            weigh(scores + query * PIECE, stretch, oldest(query), length(query), partial.peaks[query], partial.totals[query]);
        alignas(64) uint8_t room[PIECE * PIECE * sizeof(float)];
        for (int block = 0; block < stretch.count; ++block) {
            const uint8_t* next = block + 1 < stretch.count ? cache.values(blocks[block + 1], 0)
                                  : end > next_chunk        ? cache.keys(greater(table[next_chunk / PIECE], 0))
                                                            : CachedHead(pass.program, op, head + 1).keys(greater(table[0], 0));
            // Slots past the last token may hold anything, NaN included, so they are not even multiplied.
            for (int strip = 0; strip < strips; ++strip)
                multiply({values(blocks[block], strip, room), reinterpret_cast<const uint8_t*>(scores + block * count * PIECE), stride,
                          lesser(PIECE, end - stretch.starts[block]), count, partial.outputs + strip * count * PIECE, block > 0,
                          cache.latent ? 0 : next - cache.values(blocks[block], 0)});
        }
    }

    // The outputs of a query that saw no token may hold anything.
    void merge(const Partial& whole, const Partial& part) const {
        for (int query = 0; query < count; ++query) {
            if (part.totals[query] == 0) continue;
            const bool first = whole.totals[query] == 0;
            const float peak = first ? part.peaks[query] : greater(whole.peaks[query], part.peaks[query]);
            const float old_share = first ? 0 : expf(whole.peaks[query] - peak), new_share = expf(part.peaks[query] - peak);
            whole.peaks[query] = peak;
            whole.totals[query] = whole.totals[query] * old_share + part.totals[query] * new_share;
            for (int at = 0; at < strips * PIECE; at += LANES) {
                const int index = (at / PIECE * count + query) * PIECE + at % PIECE;
                const Floats added = load<Floats>(part.outputs + index) * new_share;
                store(whole.outputs + index, first ? added : load<Floats>(whole.outputs + index) * old_share + added);
            }
        }
    }

    void scatter(const Partial& whole, float* rows, float* partly) const {
        alignas(64) float output[MAX_HEAD_DIM];
        for (int query = 0; query < count; ++query) {
            const float total = whole.totals[query], scale = 1 / total;
            for (int at = 0; at < strips * PIECE; at += LANES)
                store(output + at, load<Floats>(whole.outputs + (at / PIECE * count + query) * PIECE + at % PIECE) * scale);
            float* to = partly ? partly + (row(query) * op.heads + query_head(query)) * (op.value_dim + 1) : place(rows, query);
            memcpy(to, output, op.value_dim * sizeof(float));
            if (partly && total == 0) memset(to, 0, op.value_dim * sizeof(float));
            if (partly) to[op.value_dim] = whole.peaks[query] + logf(total);
        }
    }
};

// Replaces each query in `rows`, which is [rows][padded width of all heads], with its attention.
// Or, if `partly` is given, writes there what the part ATTEND gives.
inline void attend(Pass& pass, const Op& op, float* rows, float* partly = nullptr) {
    compute_turns(pass, op);
    Pool& pool = pass.engine.pool;
    const int sharing = op.heads / op.kv_heads;
    Bundle* bundles = pass.engine.tiles.reserve<Bundle>(size_t(pass.rows) * sharing);
    int bundle_count = 0, most_queries = 0, most_chunks = 0;
    for (const Span* span = pass.spans; span < pass.spans + pass.span_count; ++span) {
        for (int first = 0; first < span->count * sharing; first += MAX_QUERIES)
            bundles[bundle_count++] = {span, first, lesser(MAX_QUERIES, span->count * sharing - first)};
        most_queries = greater(most_queries, lesser(MAX_QUERIES, span->count * sharing));
        most_chunks = greater(most_chunks, divide_up(span->start + span->count, CHUNK));
    }
    const int tasks = bundle_count * op.kv_heads;
    const auto attender = [&](int task) { return Attender{pass, op, bundles[task % bundle_count], task / bundle_count}; };
    const size_t size = Partial::floats(most_queries, op.head_dim), per_thread = 3 * size + most_queries * CHUNK;
    float* scratch = pass.engine.per_thread.reserve<float>(pool.threads * per_thread);

    // Too few heads to keep the threads evenly busy: share out the chunks too.
    float* shared = nullptr;
    if (pool.threads > 1 && tasks < 4 * pool.threads && most_chunks > 1) {
        shared = pass.engine.partials.reserve<float>(size_t(tasks) * most_chunks * size);
        pool.run(tasks * most_chunks, [&](int task, int thread) {
            const Attender one = attender(task / most_chunks);
            if (task % most_chunks >= one.chunks()) return;
            float* queries = scratch + thread * per_thread;
            one.gather(rows, queries);
            one.attend(queries, task % most_chunks, queries + 3 * size, Partial(shared + task * size, one.count, op.head_dim));
        });
    }
    pool.run(tasks, [&](int task, int thread) {
        const Attender one = attender(task);
        float* queries = scratch + thread * per_thread;
        if (!shared) one.gather(rows, queries);
        const auto partial_of = [&](int chunk) {
            float* memory = shared ? shared + (size_t(task) * most_chunks + chunk) * size : queries + (chunk ? 2 : 1) * size;
            const Partial partial(memory, one.count, op.head_dim);
            if (!shared) one.attend(queries, chunk, queries + 3 * size, partial);
            return partial;
        };
        const Partial whole = partial_of(0);
        for (int chunk = 1; chunk < one.chunks(); ++chunk) one.merge(whole, partial_of(chunk));
        one.scatter(whole, rows, partly);
    });
}
