// Activations in the form that a matrix's tile kernel reads, with the RMS norm applied on the way.
#pragma once

// How one format of weights is multiplied on this instruction set.
struct Method {
    size_t cell_bytes;
    void (*write_cell)(const float* values, uint8_t* cell);
    void (*multiply)(const Tile& tile);
};

template <class Reader>
constexpr Method float_method() {
    constexpr Format CELLS = Reader::INPUT_BYTES == 4 ? F32 : BF16;
    return {PIECE * Reader::INPUT_BYTES, [](const float* values, uint8_t* cell) { narrow(values, PIECE, CELLS, cell); },
            multiply_floats<Reader>};
}

template <class Group>
constexpr Method integer_method() {
    return {sizeof(IntegerCell<typename Group::Level>), quantize_cell<Group>, multiply_integers<Group>};
}

inline Method method_for(Format format, [[maybe_unused]] bool exact) {
    switch (format) {
        case INT8:
            return integer_method<Int8Group>();
        case INT4:
            return integer_method<Int4Group>();
        case F16:
            return float_method<Float16Reader>();
        case F32:
            return float_method<Float32Reader>();
        case BF16:
            break;
    }
#if defined(MIDSPAN_BFLOAT16_DOT)
    if (!exact) return float_method<Bfloat16DotReader>();
#endif
    return float_method<Bfloat16Reader>();
}

struct Operand {
    Method method;
    size_t group_stride;
    uint8_t* cells;

    // The stride is odd in cells, so that successive groups fall in different cache sets.
    Operand(const Pass& pass, const Matrix& reader, Buffer& buffer)
        : method(method_for(reader.format, pass.program.exact)),
          group_stride((pass.rows | 1) * method.cell_bytes),
          cells(buffer.reserve<uint8_t>(pieces(reader.inputs) * group_stride)) {}

    uint8_t* cell(int group, int row) const { return cells + group * group_stride + row * method.cell_bytes; }
};

// Calls work(row) for every row, a few to a task.
template <class Work>
void for_rows(Pass& pass, const Work& work) {
    constexpr int ROWS = 4;
    pass.engine.pool.run(divide_up(pass.rows, ROWS), [&](int task, int) {
        for (int row = task * ROWS; row < lesser(pass.rows, (task + 1) * ROWS); ++row) work(row);
    });
}

// `values` is [rows][padded inputs].
inline Operand plain_operand(Pass& pass, const float* values, const Matrix& reader) {
    const Operand operand(pass, reader, pass.engine.operand);
    const int groups = pieces(reader.inputs);
    for_rows(pass, [&](int row) {
        for (int group = 0; group < groups; ++group)
            operand.method.write_cell(values + (size_t(row) * groups + group) * PIECE, operand.cell(group, row));
    });
    return operand;
}

// `copy`, if given, gets the normed rows as [rows][width].
inline Operand normed_operand(Pass& pass, const Op& op, float* copy = nullptr) {
    const Operand operand(pass, op.matrices[0], pass.engine.operand);
    const int width = pass.program.width;
    for_rows(pass, [&](int row) {
        const float* hidden = pass.hidden + size_t(row) * padded(width);
        Floats squares{};
        for (int at = 0; at < padded(width); at += LANES)
            squares = fused(load<Floats>(hidden + at), load<Floats>(hidden + at), squares);
        const float scale = 1 / sqrtf(sum_of(squares) / width + op.epsilon);
        for (int group = 0; group < pieces(width); ++group) {
            alignas(64) float values[PIECE];
            UNROLL for (int at = 0; at < PIECE; at += LANES)
                store(values + at, load<Floats>(hidden + group * PIECE + at) * scale * load<Floats>(op.norm + group * PIECE + at));
            operand.method.write_cell(values, operand.cell(group, row));
            const int first = group * PIECE;
            if (copy) narrow(values, lesser(PIECE, width - first), F32, copy + size_t(row) * width + first);
        }
    });
    return operand;
}
