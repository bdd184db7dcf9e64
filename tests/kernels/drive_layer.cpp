// Runs one layer and samples, through the C interface alone, for a CPU that has no Python here.
// Reads sizes, weights and inputs from standard input in the order of test_neon.py; writes logits and tokens.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "api.h"

template <class T>
T* take(size_t count) {
    T* values = static_cast<T*>(calloc(count + PIECE, sizeof(T)));
    if (fread(values, sizeof(T), count, stdin) != count) abort();
    return values;
}

int main() {
    fputs(midspan_instruction_set(0), stderr);
    Engine* engine = midspan_open(0, 2);
    const int32_t* sizes = take<int32_t>(10);
    const int width = sizes[0], inner = sizes[1], heads = sizes[2], kv_heads = sizes[3], head_dim = sizes[4];
    const int vocabulary = sizes[5], steps = sizes[6];
    const Format stored = Format(sizes[7]), packed = Format(sizes[8]), cached = Format(sizes[9]);
    const auto matrix = [&](int outputs, int inputs) {
        const Matrix made{new uint8_t[midspan_matrix_bytes(packed, outputs, inputs)], nullptr, outputs, inputs, packed};
        midspan_pack(engine, &made, take<uint8_t>(outputs * inputs * (stored == F32 ? 4 : 2)), stored, 0, outputs);
        return made;
    };
    constexpr int BLOCKS = 16;
    const int queries = heads * head_dim, keys = kv_heads * head_dim;
    Op ops[] = {
        {ATTENTION,
         {take<float>(width), 1e-5f},
         {matrix(queries, width), matrix(keys, width), matrix(keys, width), matrix(width, queries)},
         heads,
         kv_heads,
         head_dim,
         head_dim,
         head_dim,
         take<float>(head_dim / 2),
         *take<float>(1),
         1 / sqrtf(head_dim)},
        {GATED_MLP, {take<float>(width), 1e-5f}, {matrix(inner, width), matrix(inner, width), matrix(width, inner)}},
        {LOGITS, {take<float>(width), 1e-5f}, {matrix(vocabulary, width)}},
    };
    const int64_t block_bytes = kv_heads * midspan_cache_head_bytes(cached, ops);
    ops[0].cache = new uint8_t[BLOCKS * block_bytes];
    const Program program{ops, 3, width, BLOCKS, 1, block_bytes, cached, F32, F32};
    for (int step = 0, start = 0; step < steps; ++step) {
        const int rows = *take<int32_t>(1);
        std::vector<int32_t> span{start, rows, rows, -1, BLOCKS}, tokens(rows);
        for (int block = BLOCKS; block--;) span.push_back(block);
        std::vector<float> logits(rows * vocabulary);
        std::vector<Draw> draws;
        for (int row = 0; row < rows; ++row) draws.push_back({uint64_t(start++), 0.8f, 0.9f, 20, 0});
        const float* input = take<float>(rows * width);
        if (midspan_run(engine, &program, span.data(), 1, rows, input, logits.data(), nullptr, nullptr) != rows)
            abort();
        midspan_sample(engine, logits.data(), vocabulary, draws.data(), rows, tokens.data());
        for (int row = 0; row < rows; ++row) {
            const float token = float(tokens[row]);
            fwrite(&logits[row * vocabulary], sizeof(float), vocabulary, stdout);
            fwrite(&token, sizeof(float), 1, stdout);
        }
    }
    midspan_close(engine);
}
