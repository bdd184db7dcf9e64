// Causal attention over paged KV, by online softmax.
//
// The context is cut into partitions at fixed positions. Each gives a partial result of its own, and these
// are merged in order. So the result is the same to the last bit whether one thread walks the partitions
// or several share them, whether a token came alone or with others, and whether or not it is a branch.
#pragma once

constexpr int PARTITION_BLOCKS = 8, PARTITION = PARTITION_BLOCKS * PIECE, MAX_QUERIES = 48;

// Queries that read the same KV head, so that each block is loaded once for all of them. They are
// numbered through a chunk token by token, and within a token by query head.
struct Bundle {
    const Chunk* chunk;
    int first, count;
};

// For each query: the unnormalised output, as [strip][query][32]; the largest score; the sum of weights.
struct Partial {
    float *outputs, *peaks, *totals;

    Partial(float* memory, int queries, int head_dim)
        : outputs(memory), peaks(memory + queries * padded(head_dim)), totals(peaks + queries) {}

    static size_t floats(int queries, int head_dim) { return padded(queries * (padded(head_dim) + 2)); }
};

// The blocks of one partition that are here and that some query sees, and the position at which each starts.
struct Stretch {
    int count = 0, blocks[PARTITION_BLOCKS], starts[PARTITION_BLOCKS];
};

// One bundle on one KV head.
struct Attender {
    const Pass& pass;
    const Instruction& op;
    const Bundle& bundle;
    const int head;
    const CacheSpec& spec = op.cache;
    const Chunk& chunk = *bundle.chunk;
    const int sharing = op.heads / spec.kv_heads, count = bundle.count, strips = pieces(spec.value_dim);
    const int fork = chunk.fork(), end = length(count - 1);
    const CachedHead cache{pass.cache, spec, head};

    size_t row(int query) const { return chunk.row + (bundle.first + query) / sharing; }
    int query_head(int query) const { return head * sharing + (bundle.first + query) % sharing; }
    int length(int query) const { return chunk.start + (bundle.first + query) / sharing + 1; }
    int oldest(int query) const {
        const int in_window = spec.window ? length(query) - spec.window : 0;
        return op.chunk_size ? greater(in_window, (length(query) - 1) / op.chunk_size * op.chunk_size) : in_window;
    }
    int first_partition() const { return greater(oldest(0), 0) / PARTITION; }
    int partitions() const { return divide_up(end, PARTITION); }

    float scale_of(int query) const {
        const QueryScale& own = op.query_scale;
        if (own.growth == 0) return op.scale;
        return op.scale * (1 + own.growth * logf(1 + (length(query) - 1 + own.offset) / own.period));
    }

    void gather(float* cells) const {
        alignas(64) float rotated[MAX_HEAD_DIM] = {};
        for (int query = 0; query < count; ++query) {
            const float* own = input_of(pass, op).at(row(query)) + query_head(query) * spec.head_dim;
            apply_rope(pass, op, row(query), own, scale_of(query), rotated);
            for (int strip = 0; strip < pieces(spec.head_dim); ++strip)
                memcpy(cells + (strip * count + query) * PIECE, rotated + strip * PIECE, PIECE * sizeof(float));
        }
#if defined(MIDSPAN_AMX)
        if (pass.cache.format != BF16) return;
        for (float* cell = cells; cell < cells + count * padded(spec.head_dim); cell += PIECE)
            round_piece(cell, reinterpret_cast<uint8_t*>(cell));
#endif
    }

    // Calls visit(its place in the block, its slot) for each token of a branch's path among the 32 from `start`.
    template <class Visit>
    INLINE void for_path(int start, const Visit& visit) const {
        for (int position = greater(start, fork); position < lesser(start + PIECE, end); ++position)
            visit(position - start, chunk.path[position - fork]);
    }

    // For an INT8 cache, the scale of each token's key or value. `room` is used where a path has some of them.
    const float* scales(const Stretch& stretch, int block, bool of_values, float* room) const {
        const auto of = [&](int number) { return of_values ? cache.value_scales(number) : cache.key_scales(number); };
        if (!chunk.path_length) return of(stretch.blocks[block]);
        memcpy(room, of(stretch.blocks[block]), PIECE * sizeof(float));
        for_path(stretch.starts[block], [&](int place, int slot) { room[place] = of(slot / PIECE)[slot % PIECE]; });
        return room;
    }

    // Turns one query's scores into weights, with zeros for the tokens that it may not see.
    void weigh(float* scores, const Stretch& stretch, int first, int stop, float& peak, float& total) const {
        const bool scaled = pass.cache.format == INT8;
        float room[PIECE];
        Floats peaks = splat(-INFINITY), totals{};
        for (int block = 0; block < stretch.count; ++block) {
            const int start = stretch.starts[block];
            const bool masked = start < first || start + PIECE > stop;
            const float* key_scales = scaled ? scales(stretch, block, false, room) : nullptr;
            UNROLL for (int at = 0; at < PIECE; at += LANES) {
                float* cell = scores + block * count * PIECE + at;
                Floats score = load<Floats>(cell);
                if (scaled) score *= load<Floats>(key_scales + at);
                if (masked) {
                    score = lane_numbers() < stop - start - at ? score : splat(-INFINITY);
                    score = lane_numbers() >= first - start - at ? score : splat(-INFINITY);
                }
                store(cell, score);
                peaks = greater(peaks, score);
            }
        }
        peak = max_of(peaks);
        if (peak == -INFINITY) peak = 0;
        for (int block = 0; block < stretch.count; ++block) {
            const float* value_scales = scaled ? scales(stretch, block, true, room) : nullptr;
            UNROLL for (int at = 0; at < PIECE; at += LANES) {
                float* cell = scores + block * count * PIECE + at;
                const Floats weight = exponential(load<Floats>(cell) - peak);
                totals += weight;
                store(cell, scaled ? weight * load<Floats>(value_scales + at) : weight);
            }
        }
        total = sum_of(totals);
    }

    const uint8_t* values(int block, int strip, uint8_t* room) const {
        if (!cache.latent) return cache.values(block, strip);
        const size_t size = cache.element_bytes;
        const auto transpose = size == 4 ? transpose_strip<uint32_t> : size == 2 ? transpose_strip<uint16_t> : transpose_strip<uint8_t>;
        transpose(cache.keys(block) + strip * PIECE * PIECE * size, lesser(PIECE, spec.value_dim - strip * PIECE), room);
        return room;
    }

    Stretch stretch_of(int partition) const {
        Stretch stretch;
        for (int start = partition * PARTITION; start < lesser(end, (partition + 1) * PARTITION); start += PIECE) {
            const int block = block_at(pass, spec, chunk, start);
            if (block < 0 || start + PIECE <= oldest(0)) continue;
            stretch.blocks[stretch.count] = block;
            stretch.starts[stretch.count++] = start;
        }
        return stretch;
    }

    // What to prefetch while a partition's last values are read.
    const uint8_t* keys_after(int partition) const {
        const bool goes_on = partition + 1 < partitions();
        const int block = block_at(pass, spec, chunk, goes_on ? (partition + 1) * PARTITION : greater(oldest(0), 0));
        return CachedHead(pass.cache, spec, goes_on ? head : head + 1).keys(greater(block, 0));
    }

#if defined(MIDSPAN_AMX)
    void attend_in_tiles(const float* queries, int partition, float* scores, const Partial& partial) const;
#endif

    void attend(const float* queries, int partition, float* scores, const Partial& partial) const {
        const Format format = pass.cache.format;
#if defined(MIDSPAN_AMX)
        if (format == BF16) return attend_in_tiles(queries, partition, scores, partial);
#endif
        const auto multiply = format == F32   ? multiply_floats<Float32Reader>
                              : format == F16 ? multiply_floats<Float16Reader>
                                              : multiply_floats<Int8Reader>;
        const auto bytes = [](const float* floats) { return reinterpret_cast<const uint8_t*>(floats); };
        const Stretch stretch = stretch_of(partition);
        const int* blocks = stretch.blocks;
        const size_t stride = count * PIECE * sizeof(float);
        for (int block = 0; block < stretch.count; ++block) {
            const uint8_t* keys = cache.keys(blocks[block]);
            const uint8_t* next = block + 1 < stretch.count ? cache.keys(blocks[block + 1]) : cache.values(blocks[0], 0);
            float* own = scores + block * count * PIECE;
            multiply({keys, bytes(queries), stride, spec.head_dim, count, own, false, next - keys});
            for_path(stretch.starts[block], [&](int place, int slot) {
                alignas(64) float theirs[MAX_QUERIES * PIECE];
                multiply({cache.keys(slot / PIECE), bytes(queries), stride, spec.head_dim, count, theirs, false, 0});
                for (int query = 0; query < count; ++query) own[query * PIECE + place] = theirs[query * PIECE + slot % PIECE];
            });
        }
        for (int query = 0; query < count; ++query)
            weigh(scores + query * PIECE, stretch, oldest(query), length(query), partial.peaks[query], partial.totals[query]);
        alignas(64) uint8_t room[PIECE * PIECE * sizeof(float)];
        for (int block = 0; block < stretch.count; ++block) {
            const uint8_t* next = block + 1 < stretch.count ? cache.values(blocks[block + 1], 0) : keys_after(partition);
            const ptrdiff_t ahead = cache.latent ? 0 : next - cache.values(blocks[block], 0);
            const float* weights = scores + block * count * PIECE;
            // Slots past the last token may hold anything, NaN included, so they are not even multiplied.
            const int tokens = lesser(PIECE, lesser(end, fork) - stretch.starts[block]);
            for (int strip = 0; strip < strips; ++strip) {
                float* sums = partial.outputs + strip * count * PIECE;
                if (tokens > 0) multiply({values(blocks[block], strip, room), bytes(weights), stride, tokens, count, sums, block > 0, ahead});
                for_path(stretch.starts[block], [&](int place, int slot) {
                    const uint8_t* line = values(slot / PIECE, strip, room) + slot % PIECE * PIECE * cache.element_bytes;
                    multiply({line, bytes(weights + place), stride, 1, count, sums, block > 0 || place > 0, 0});
                });
            }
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

    void scatter(const Partial& whole) const {
        alignas(64) float output[MAX_HEAD_DIM];
        for (int query = 0; query < count; ++query) {
            const bool saw_none = whole.totals[query] == 0;
            float peak = whole.peaks[query], total = whole.totals[query], share = 1;
            if (op.sinks) {
                const float sink = op.sinks[query_head(query)], higher = saw_none ? sink : greater(peak, sink);
                share = saw_none ? 0 : expf(peak - higher);
                total = total * share + expf(sink - higher);
                peak = higher;
            }
            const float scale = share / total;
            for (int at = 0; at < strips * PIECE; at += LANES)
                store(output + at, load<Floats>(whole.outputs + (at / PIECE * count + query) * PIECE + at % PIECE) * scale);
            float* to = output_of(pass, op).at(row(query)) + query_head(query) * (spec.value_dim + op.partial);
            memcpy(to, output, spec.value_dim * sizeof(float));
            if (op.partial && saw_none) memset(to, 0, spec.value_dim * sizeof(float));
            if (op.partial) to[spec.value_dim] = peak + logf(total);
            if (query_head(query) == 0) clear_padding(output_of(pass, op), row(query));
        }
    }
};

inline void run_attend(Pass& pass, const Instruction& op) {
    compute_angles(pass, op.rope);
    Pool& pool = pass.engine.pool;
    const int sharing = op.heads / op.cache.kv_heads, head_dim = op.cache.head_dim;
    Bundle* bundles = pass.engine.tiles.reserve<Bundle>(size_t(pass.rows) * sharing);
    int bundle_count = 0, max_queries = 0, max_partitions = 0;
    for (const Chunk* chunk = pass.chunks; chunk < pass.chunks + pass.chunk_count; ++chunk) {
        for (int first = 0; first < chunk->count * sharing; first += MAX_QUERIES) {
            bundles[bundle_count] = {chunk, first, lesser(MAX_QUERIES, chunk->count * sharing - first)};
            const Attender one{pass, op, bundles[bundle_count++], 0};
            max_queries = greater(max_queries, one.count);
            max_partitions = greater(max_partitions, one.partitions() - one.first_partition());
        }
    }
    const int tasks = bundle_count * op.cache.kv_heads;
    const auto attender = [&](int task) { return Attender{pass, op, bundles[task % bundle_count], task / bundle_count}; };
    const size_t size = Partial::floats(max_queries, head_dim), per_thread = 3 * size + max_queries * PARTITION;
    float* scratch = pass.engine.per_thread.reserve<float>(pool.threads * per_thread);

    // Too few heads to keep the threads evenly busy: share out the partitions too.
    float* shared = nullptr;
    if (pool.threads > 1 && tasks < 4 * pool.threads && max_partitions > 1) {
        shared = pass.engine.partials.reserve<float>(size_t(tasks) * max_partitions * size);
        pool.run(tasks * max_partitions, [&](int task, int thread) {
            const Attender one = attender(task / max_partitions);
            const int partition = one.first_partition() + task % max_partitions;
            if (partition >= one.partitions()) return;
            float* queries = scratch + thread * per_thread;
            one.gather(queries);
            one.attend(queries, partition, queries + 3 * size, Partial(shared + task * size, one.count, head_dim));
        });
    }
    pool.run(tasks, [&](int task, int thread) {
        const Attender one = attender(task);
        const int first = one.first_partition();
        float* queries = scratch + thread * per_thread;
        if (!shared) one.gather(queries);
        const auto partial_of = [&](int nth) {
            float* memory = shared ? shared + (size_t(task) * max_partitions + nth) * size : queries + (nth ? 2 : 1) * size;
            const Partial partial(memory, one.count, head_dim);
            if (!shared) one.attend(queries, first + nth, queries + 3 * size, partial);
            return partial;
        };
        const Partial whole = partial_of(0);
        for (int nth = 1; first + nth < one.partitions(); ++nth) one.merge(whole, partial_of(nth));
        one.scatter(whole);
    });
}
