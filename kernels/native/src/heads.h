// A matrix for each head, as MLA needs on either side of attention.
#pragma once

inline void run_project_heads(Pass& pass, const Instruction& op) {
    constexpr int ROWS = 48;
    const Rows &from = input_of(pass, op), &to = output_of(pass, op);
    const int heads = op.matrix_count, inputs = op.matrices->inputs, outputs = op.matrices->outputs;
    const int rest = from.width / heads - inputs, bands = divide_up(pass.rows, ROWS);
    const size_t per_thread = size_t(ROWS + 2) * (PIECE + padded(inputs));
    float* scratch = pass.engine.per_thread.reserve<float>(pass.engine.pool.threads * per_thread);
    pass.engine.pool.run(heads * bands, [&](int task, int thread) {
        const int head = task / bands, first = task % bands * ROWS, rows = lesser(ROWS, pass.rows - first);
        const auto source = [&](int row) { return from.at(first + row) + head * (inputs + rest); };
        const auto target = [&](int row) { return to.at(first + row) + head * (outputs + rest); };
        float* sums = scratch + thread * per_thread;
        const Operand operand(pass, *op.matrices, reinterpret_cast<uint8_t*>(sums + ROWS * PIECE), rows);
        for (int row = 0; row < rows; ++row) {
            for (int group = 0; group < pieces(inputs); ++group) {
                alignas(64) float values[PIECE];
                widen(source(row) + group * PIECE, F32, lesser(PIECE, inputs - group * PIECE), values);
                operand.method.write_cell(values, operand.cell(group, row));
            }
            memcpy(target(row) + outputs, source(row) + inputs, rest * sizeof(float));
            if (head == 0) clear_padding(to, first + row);
        }
        for (int strip = 0; strip < pieces(outputs); ++strip) {
            multiply_patch(op.matrices[head], operand, Blocking(pass, 1, rows), {0, rows, strip, 1}, sums);
            for (int row = 0; row < rows; ++row)
                memcpy(target(row) + strip * PIECE, sums + row * PIECE, lesser(PIECE, outputs - strip * PIECE) * sizeof(float));
        }
    });
}
