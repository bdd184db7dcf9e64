// Puts a checkpoint's rows into the layouts of api.h, quantising on the way, and reads rows back.
#pragma once

constexpr int zero_point(Format format) { return format == INT8 ? 128 : 8; }

INLINE uint8_t* record_at(const Matrix& matrix, int strip, int group) {
    return matrix.data + (size_t(strip) * pieces(matrix.inputs) + group) * record_bytes(matrix.format);
}

// The scale for each lane's group. The largest weight goes to the negative end, which has one more
// level; of several scales near that one, refitted by least squares, the one with least error wins.
// An error in a large weight counts for more: clipping those costs the model most.
inline Floats best_scale(const Floats (&weights)[PIECE], float zero) {
    Floats extreme{};
    for (Floats weight : weights) extreme = magnitude(weight) > magnitude(extreme) ? weight : extreme;
    const Floats unit = magnitude(extreme) > 1e-30f ? 1 / extreme : Floats{};
    Floats stakes[PIECE], mean{};
    for (int at = 0; at < PIECE; ++at) mean += stakes[at] = (weights[at] * unit) * (weights[at] * unit);
    for (Floats& stake : stakes) stake += mean * (1.0f / PIECE);
    Floats best{}, least = splat(INFINITY);
    for (int trial = -4; trial <= 4; ++trial) {
        const float end = zero + (zero > 8 ? trial - 4 : trial * 0.25f);
        const Floats inverse = magnitude(extreme) > 1e-30f ? -end / extreme : Floats{};
        Floats levels[PIECE], cross{}, square{}, error{};
        for (int at = 0; at < PIECE; ++at) {
            levels[at] = clamp(nearest(weights[at] * inverse), -zero, zero - 1);
            cross += stakes[at] * weights[at] * levels[at];
            square += stakes[at] * levels[at] * levels[at];
        }
        uint16_t halves[LANES];
        store_finite_float16(halves, cross / greater(square, splat(1)));
        const Floats scale = load_float16(halves);
        for (int at = 0; at < PIECE; ++at) {
            const Floats miss = weights[at] - levels[at] * scale;
            error += stakes[at] * miss * miss;
        }
        best = error < least ? scale : best;
        least = lesser(error, least);
    }
    return best;
}

inline void quantize_record(const float (&values)[PIECE][PIECE], Format format, uint8_t* record) {
    const float zero = zero_point(format);
    for (int output = 0; output < PIECE; output += LANES) {
        Floats weights[PIECE];
        for (int input = 0; input < PIECE; ++input) weights[input] = load<Floats>(&values[input][output]);
        const Floats scale = best_scale(weights, zero), inverse = scale != 0 ? 1 / scale : Floats{};
        store_float16(record + output * 2, scale);
        const int quads = format == INT8 ? 8 : 4;
        Bits packed[8] = {};
        for (int input = 0; input < PIECE; ++input) {
            const Bits level = Bits(to_ints(nearest(clamp(weights[input] * inverse, -zero, zero - 1)) + zero));
            packed[input / 4 % quads] |= level << (input % 4 * 8 + input / 4 / quads * 4);
        }
        for (int quad = 0; quad < quads; ++quad) store(record + PIECE * 2 + (quad * PIECE + output) * 4, packed[quad]);
    }
}

// Moves elements of type T from [output][input] to [input][output], with zeros past the edges.
template <class T>
void transpose_record(const uint8_t* source, size_t stride, int outputs, size_t bytes, uint8_t* record,
                      size_t record_size) {
    if (outputs < PIECE || bytes * PIECE < record_size) memset(record, 0, record_size);
    for (int output = 0; output < outputs; ++output, source += stride) {
        size_t at = 0;
        for (; at + sizeof(T) <= bytes; at += sizeof(T))
            store(record + at * PIECE + output * sizeof(T), load<T>(source + at));
        if (at < bytes) memcpy(record + at * PIECE + output * sizeof(T), source + at, bytes - at);
    }
}

void pack(Engine& engine, const Matrix& matrix, const void* source, Format format, int first, int rows) {
    const size_t size = format == F32 ? 4 : 2, stride = matrix.inputs * size;
    engine.pool.run(pieces(rows), [&](int strip, int) {
        const int outputs = lesser(PIECE, rows - strip * PIECE);
        for (int group = 0; group < pieces(matrix.inputs); ++group) {
            const int inputs = lesser(PIECE, matrix.inputs - group * PIECE);
            const uint8_t* corner = static_cast<const uint8_t*>(source) + (strip * stride + group * size) * PIECE;
            uint8_t* record = record_at(matrix, first / PIECE + strip, group);
            if (matrix.format == format) {
                const auto transpose = format == F16 ? transpose_record<uint16_t> : transpose_record<uint32_t>;
                transpose(corner, stride, outputs, inputs * size, record, record_bytes(format));
                continue;
            }
            float values[PIECE][PIECE] = {}, row[PIECE];
            for (int output = 0; output < outputs; ++output) {
                widen(corner + output * stride, format, inputs, row);
                for (int input = 0; input < PIECE; ++input) values[input][output] = row[input];
            }
            quantize_record(values, matrix.format, record);
        }
    });
}

// Writes one output's weights, padded.
inline void unpack_row(const Matrix& matrix, int row, float* to) {
    const Format format = matrix.format;
    const int output = row % PIECE;
    for (int group = 0; group < pieces(matrix.inputs); ++group, to += PIECE) {
        const uint8_t* record = record_at(matrix, row / PIECE, group);
        if (format == INT8 || format == INT4) {
            float scales[PIECE];
            widen(record, F16, PIECE, scales);
            const int quads = format == INT8 ? 8 : 4, mask = 2 * zero_point(format) - 1;
            for (int input = 0; input < PIECE; ++input) {
                const uint8_t byte = record[PIECE * 2 + (input / 4 % quads * PIECE + output) * 4 + input % 4];
                to[input] = scales[output] * float((byte >> (input / 4 / quads * 4) & mask) - zero_point(format));
            }
        } else {
            const size_t unit = format == F16 ? 2 : 4;
            uint8_t gathered[PIECE * 4];
            for (size_t at = 0; at < record_bytes(format) / PIECE; at += unit)
                memcpy(gathered + at, record + at * PIECE + output * unit, unit);
            widen(gathered, format, PIECE, to);
        }
    }
}
