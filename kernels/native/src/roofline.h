// Loops that do nothing but read memory, or nothing but multiply: the roofs that benchmarks compare with.
#pragma once

// Each thread reads its share as several interleaved streams. Returns a sum, so that the reads happen.
float read_memory(Engine& engine, const uint8_t* memory, size_t bytes, int streams) {
    constexpr size_t RUN = 256;
    const size_t length = bytes / engine.pool.threads / streams / RUN * RUN;
    float* totals = engine.per_thread.reserve<float>(engine.pool.threads);
    engine.pool.run(engine.pool.threads, [&](int task, int) {
        Bits seen{};
        for (size_t offset = 0; offset < length; offset += RUN) {
            for (int stream = 0; stream < streams; ++stream) {
                const uint8_t* run = memory + (size_t(task) * streams + stream) * length + offset;
                UNROLL for (size_t line = 0; line < RUN; line += 64) prefetch(run + line + 4096);
                UNROLL for (size_t at = 0; at < RUN; at += sizeof(Bits)) seen ^= load<Bits>(run + at);
            }
        }
        totals[task] = float(sum_of(Ints(seen & 0xffff)));
    });
    return totals[0];
}

double multiply_add(Engine& engine, int rounds) {
    float* totals = engine.per_thread.reserve<float>(engine.pool.threads);
    engine.pool.run(engine.pool.threads, [&](int task, int) {
        Floats sums[TILE_SUMS], total{};
        UNROLL for (int at = 0; at < TILE_SUMS; ++at) sums[at] = splat(at + task);
        for (int round = 0; round < rounds; ++round)
            UNROLL for (Floats& sum : sums) sum = fused(sum, splat(0.5f), splat(1));
        UNROLL for (Floats sum : sums) total += sum;
        totals[task] = sum_of(total);
    });
    return double(rounds) * TILE_SUMS * LANES * engine.pool.threads;
}
