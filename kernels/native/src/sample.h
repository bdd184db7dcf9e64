// Temperature, top-k, top-p and min-p sampling without sorting. kernels/sampling.py defines the noise.
#pragma once

// The largest cut-off at which the weights that reach it still measure `needed`. Positive floats are
// ordered like their bits, so this finds it a bit at a time.
template <class Measure>
float highest_cutoff(const float* weights, int count, float needed, const Measure& measure) {
    uint32_t bits = 0;
    for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
        const uint32_t trial = bits | bit;
        if (measure(weights, count, load<float>(&trial)) >= needed) bits = trial;
    }
    return load<float>(&bits);
}

template <bool BY_WEIGHT>
float measure_from(const float* weights, int count, float cutoff) {
    Floats sums[PIECE / LANES] = {}, total{};
    for (int piece = 0; piece < count; piece += PIECE) {
        UNROLL for (int at = 0; at < PIECE / LANES; ++at) {
            const Floats weight = load<Floats>(weights + piece + at * LANES);
            sums[at] += weight >= cutoff ? (BY_WEIGHT ? weight : splat(1)) : Floats{};
        }
    }
    for (Floats sum : sums) total += sum;
    return sum_of(total);
}

INLINE Bits scramble(Bits x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

inline int sample_row(const float* logits, int vocabulary, const SamplingParams& draw, float* weights) {
    const int count = padded(vocabulary);
    memcpy(weights, logits, vocabulary * sizeof(float));
    for (int token = vocabulary; token < count; ++token) weights[token] = -INFINITY;
    Floats peaks = splat(-INFINITY);
    Ints leaders{}, broken{};
    for (int at = 0; at < count; at += LANES) {
        const Floats logit = load<Floats>(weights + at);
        leaders = logit > peaks ? lane_numbers() + at : leaders;
        peaks = greater(logit, peaks);
        broken |= logit != logit;
    }
    const float peak = max_of(peaks);
    if (sum_of(broken) || peak - peak != 0) return -1;
    int winner = vocabulary;
    for (int lane = 0; lane < LANES; ++lane)
        if (peaks[lane] == peak) winner = lesser(winner, leaders[lane]);
    if (draw.temperature == 0) return winner;

    for (int at = 0; at < count; at += LANES) store(weights + at, exponential((load<Floats>(weights + at) - peak) / draw.temperature));
    float cutoff = 0;
    if (draw.top_k > 0 && draw.top_k < vocabulary) cutoff = highest_cutoff(weights, count, draw.top_k, measure_from<false>);
    if (draw.top_p < 1) {
        const float needed = greater(draw.top_p * measure_from<true>(weights, count, cutoff), 1.0f);
        cutoff = greater(cutoff, highest_cutoff(weights, count, needed, measure_from<true>));
    }
    cutoff = greater(cutoff, draw.min_p);

    // A race: each token waits an exponential time, shortened by its weight. The wait is never less
    // than its uniform draw, which rules out nearly every token without taking a logarithm.
    double best = 0;
    for (int at = 0; at < count; at += LANES) {
        const Floats weight = load<Floats>(weights + at);
        const Bits noise = scramble(scramble(Bits(lane_numbers() + at) + uint32_t(draw.key)) ^ uint32_t(draw.key >> 32));
        const Ints hopeful = (weight >= cutoff) & (weight > to_floats(Ints(noise >> 1)) * float(best * 0.999 * 0x1p-31));
        if (!sum_of(hopeful)) continue;
        for (int lane = 0; lane < LANES; ++lane) {
            if (!hopeful[lane]) continue;
            const double speed = weight[lane] / -log1p((noise[lane] + 0.5) * -0x1p-32);
            if (speed > best) best = speed, winner = at + lane;
        }
    }
    return winner;
}

void sample(Engine& engine, const float* logits, int vocabulary, const SamplingParams* draws, int rows, int32_t* tokens) {
    float* scratch = engine.per_thread.reserve<float>(size_t(engine.pool.threads) * padded(vocabulary));
    engine.pool.run(rows, [&](int row, int thread) {
        tokens[row] = sample_row(logits + size_t(row) * vocabulary, vocabulary, draws[row], scratch + size_t(thread) * padded(vocabulary));
    });
}
