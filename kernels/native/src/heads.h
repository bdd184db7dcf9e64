// The projections on either side of attention, for plain heads and for latent ones.
#pragma once

// Each is [rows][the padded width of all its heads].
struct Heads {
    size_t query_width, kv_width;
    float *queries, *keys, *values;

    Heads(const Pass& pass, const Op& op)
        : query_width(padded(op.heads * op.head_dim)),
          kv_width(padded(op.kv_heads * op.head_dim)),
          queries(pass.engine.wide.reserve<float>(pass.rows * (query_width + 2 * kv_width))),
          keys(queries + pass.rows * query_width),
          values(keys + pass.rows * kv_width) {}
};

enum Wanted { QUERIES = 1, KEYS = 2, BOTH = 3 };

// Rows of heads, which start every `step` floats.
struct HeadRows {
    float* first;
    size_t stride, step;

    float* at(int row, int head) const { return first + row * stride + head * step; }
};

// Multiplies the front of each head by that head's own matrix.
inline void project_heads(Pass& pass, const Op& op, const Matrix* matrices, const HeadRows& from, const HeadRows& to) {
    constexpr int ROWS = 48;
    const int inputs = matrices->inputs, outputs = matrices->outputs, bands = divide_up(pass.rows, ROWS);
    const size_t per_thread = size_t(ROWS + 2) * (PIECE + padded(inputs));
    float* scratch = pass.engine.per_thread.reserve<float>(pass.engine.pool.threads * per_thread);
    pass.engine.pool.run(op.heads * bands, [&](int task, int thread) {
        const int head = task / bands, first = task % bands * ROWS, rows = lesser(ROWS, pass.rows - first);
        float* sums = scratch + thread * per_thread;
        const Operand operand(pass, *matrices, reinterpret_cast<uint8_t*>(sums + ROWS * PIECE), rows);
        for (int row = 0; row < rows; ++row) {
            for (int group = 0; group < pieces(inputs); ++group) {
                alignas(64) float values[PIECE];
                widen(from.at(first + row, head) + group * PIECE, F32, lesser(PIECE, inputs - group * PIECE), values);
                operand.method.write_cell(values, operand.cell(group, row));
            }
        }
        for (int strip = 0; strip < pieces(outputs); ++strip) {
            multiply_patch(matrices[head], operand, Blocking(pass, 1, rows), {0, rows, strip, 1}, sums);
            for (int row = 0; row < rows; ++row)
                memcpy(to.at(first + row, head) + strip * PIECE, sums + row * PIECE, lesser(PIECE, outputs - strip * PIECE) * sizeof(float));
        }
    });
}

inline void normalise_heads(Pass& pass, const HeadRows& rows, int heads, int width, const Norm& norm) {
    if (!norm.weights) return;
    for_rows(pass, [&](int row) {
        for (int head = 0; head < heads; ++head) normalise(rows.at(row, head), width, norm, rows.at(row, head));
    });
}

inline void open_latent(Pass& pass, const Op& op, const Heads& heads, Wanted wanted) {
    const Matrix &query = op.matrices[0], &down = op.matrices[2];
    Operand operand = normed_operand(pass, op, op.matrices[1]);
    if (wanted & KEYS) {
        project_into(pass, operand, op.matrices[1], heads.keys);
        normalise_heads(pass, {heads.keys, heads.kv_width, 0}, 1, op.value_dim, op.key_norm);
    }
    if (!(wanted & QUERIES)) return;
    float* inner = pass.engine.inner.reserve<float>(size_t(pass.rows) * padded(greater(query.outputs, down.outputs)));
    if (down.data) {
        project_into(pass, operand, down, inner);
        operand = operand_of(pass, inner, op.query_norm, query);
    }
    project_into(pass, operand, query, inner);
    const HeadRows plain{inner, size_t(padded(query.outputs)), size_t(query.outputs / op.heads)};
    const HeadRows latent{heads.queries, heads.query_width, size_t(op.head_dim)};
    project_heads(pass, op, op.stack, plain, latent);
    for_rows(pass, [&](int row) {
        for (int head = 0; head < op.heads; ++head)
            memcpy(latent.at(row, head) + op.value_dim, plain.at(row, head) + op.stack->inputs, op.turned_dim * sizeof(float));
    });
}

inline void open_heads(Pass& pass, const Op& op, const Heads& heads, Wanted wanted) {
    if (op.kind == LATENT_ATTENTION) return open_latent(pass, op, heads, wanted);
    float* const targets[] = {heads.queries, heads.keys, heads.values};
    const int first = wanted & QUERIES ? 0 : 1, end = wanted & KEYS ? 3 : 1;
    project(pass, normed_operand(pass, op, op.matrices[0]), op.matrices + first, end - first,
            [&](int which, int row, int output, const float* sums) {
                memcpy(targets[first + which] + row * (first + which ? heads.kv_width : heads.query_width) + output, sums,
                       PIECE * sizeof(float));
            });
    const size_t step = op.head_dim;
    if (wanted & QUERIES) normalise_heads(pass, {heads.queries, heads.query_width, step}, op.heads, step, op.query_norm);
    if (wanted & KEYS) normalise_heads(pass, {heads.keys, heads.kv_width, step}, op.kv_heads, step, op.key_norm);
}

// Each head's output lies where its query did.
inline void close_heads(Pass& pass, const Op& op, const Heads& heads) {
    const Matrix& output = op.matrices[3];
    float* rows = heads.queries;
    if (op.kind == LATENT_ATTENTION) {
        const size_t stride = padded(output.inputs);
        rows = pass.engine.inner.reserve<float>(pass.rows * stride);
        for (int row = 0; row < pass.rows; ++row) memset(rows + (row + 1) * stride - PIECE, 0, PIECE * sizeof(float));
        project_heads(pass, op, op.stack + op.heads, {heads.queries, heads.query_width, size_t(op.head_dim)},
                      {rows, stride, size_t(output.inputs / op.heads)});
    }
    project_into_residual(pass, operand_of(pass, rows, {}, output), output);
}
