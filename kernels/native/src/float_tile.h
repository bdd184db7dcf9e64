// The floating-point product of some rows with one strip: sums[row][32] += inputs[row][k] * weights[k][32].
//
// Each lane is an output, and each sum runs over its inputs in order. So a row's result is the same to
// the last bit whatever the other rows, the tile's shape and the number of threads.
#pragma once

// What a tile kernel works on.
struct Tile {
    const uint8_t* weights;
    const uint8_t* inputs;  // [group][row] of cells; a cell is 32 inputs
    size_t group_stride;    // bytes
    int depth, rows;        // depth counts inputs
    float* sums;
    bool resume;      // add to the sums, rather than start them
    ptrdiff_t ahead;  // how far from the weights in use lie those to prefetch
};

// A reader says how weights are stored. It takes STEP inputs at a time, in PARTS multiplications.
template <int SIZE, Floats (*LOAD)(const void*)>
struct PlainReader {
    static constexpr int STEP = 1, PARTS = 1, WEIGHT_BYTES = SIZE, INPUT_BYTES = 4;
    static INLINE Floats weights(const uint8_t* from, int) { return LOAD(from); }
    static INLINE Floats input(const uint8_t* from, int) { return splat(load<float>(from)); }
    static INLINE Floats add(Floats sum, Floats a, Floats b) { return fused(a, b, sum); }
};

INLINE Floats load_float32(const void* from) { return load<Floats>(from); }
INLINE Floats load_int8_as_floats(const void* from) { return to_floats(load_int8(from)); }
using Float32Reader = PlainReader<4, load_float32>;
using Float16Reader = PlainReader<2, load_float16>;
using Int8Reader = PlainReader<1, load_int8_as_floats>;

struct Bfloat16Reader : Float32Reader {
    static constexpr int STEP = 2, PARTS = 2, WEIGHT_BYTES = 2;
    static INLINE Floats weights(const uint8_t* from, int part) {
        return Floats(part ? load<Bits>(from) & 0xffff0000 : load<Bits>(from) << 16);
    }
    static INLINE Floats input(const uint8_t* from, int part) { return splat(load<float>(from + 4 * part)); }
};

#if defined(MIDSPAN_BFLOAT16_DOT)
struct Bfloat16DotReader : Float32Reader {
    static constexpr int STEP = 2, WEIGHT_BYTES = 2, INPUT_BYTES = 2;
    static INLINE Floats add(Floats sum, Floats a, Floats b) { return dot_bfloat16_pairs(sum, Bits(a), Bits(b)); }
};
#endif

// How many vectors of outputs fit in the registers beside this many rows.
constexpr int tile_vectors(int rows) {
    int vectors = PIECE / LANES;
    while (vectors * rows > TILE_SUMS) vectors /= 2;
    return vectors;
}

template <class Reader, int ROWS>
void multiply_in_registers(const Tile& tile, int first_row) {
    constexpr int VECTORS = tile_vectors(ROWS), CELL = PIECE * Reader::INPUT_BYTES;
    constexpr int LANE_BYTES = Reader::STEP * Reader::WEIGHT_BYTES, STEP_BYTES = PIECE * LANE_BYTES;
    const ptrdiff_t ahead = tile.ahead;
    for (int output = 0; output < PIECE; output += VECTORS * LANES) {
        float* target = tile.sums + first_row * PIECE + output;
        if (ROWS == TILE_ROWS) UNROLL for (int row = 0; row < ROWS; ++row) prefetch(target + (ROWS + row) * PIECE);
        Floats sums[ROWS][VECTORS];
        UNROLL for (int row = 0; row < ROWS; ++row)
            UNROLL for (int at = 0; at < VECTORS; ++at)
                sums[row][at] = tile.resume ? load<Floats>(target + row * PIECE + at * LANES) : Floats{};
        const uint8_t* weights = tile.weights + output * LANE_BYTES;
        const uint8_t* cells = tile.inputs + first_row * CELL;
        for (int left = tile.depth; left > 0; left -= PIECE, cells += tile.group_stride) {
            const uint8_t *inputs = cells, *end = cells + lesser(left, PIECE) * Reader::INPUT_BYTES;
            // The next rows' inputs. Those of a wide matrix have left the caches since the last strips used them.
            if (ROWS == TILE_ROWS && !output)
                UNROLL for (int line = 0; line < ROWS * CELL; line += 64) prefetch(cells + ROWS * CELL + line);
            do {
                UNROLL for (int line = 0; line < VECTORS * LANES * LANE_BYTES; line += 64) prefetch(weights + ahead + line);
                UNROLL for (int part = 0; part < Reader::PARTS; ++part) {
                    Floats loaded[VECTORS];
                    UNROLL for (int at = 0; at < VECTORS; ++at) loaded[at] = Reader::weights(weights + at * LANES * LANE_BYTES, part);
                    UNROLL for (int row = 0; row < ROWS; ++row) {
                        const Floats input = Reader::input(inputs + row * CELL, part);
                        UNROLL for (int at = 0; at < VECTORS; ++at) sums[row][at] = Reader::add(sums[row][at], loaded[at], input);
                    }
                }
                weights += STEP_BYTES;
                inputs += Reader::STEP * Reader::INPUT_BYTES;
            } while (inputs < end);
        }
        UNROLL for (int row = 0; row < ROWS; ++row)
            UNROLL for (int at = 0; at < VECTORS; ++at) store(target + row * PIECE + at * LANES, sums[row][at]);
    }
}

template <class Reader, int ROWS = TILE_ROWS>
INLINE void multiply_rows(const Tile& tile, int first_row, int rows) {
    if (rows == ROWS) return multiply_in_registers<Reader, ROWS>(tile, first_row);
    if constexpr (ROWS > 1) multiply_rows<Reader, ROWS - 1>(tile, first_row, rows);
}

template <class Reader>
void multiply_floats(const Tile& tile) {
    // Even shares: 16 rows go as 8 and 8, since a remainder of 4 would leave the multipliers waiting.
    for (int row = 0, left = divide_up(tile.rows, TILE_ROWS); left > 0; --left) {
        const int rows = left == 1 ? tile.rows - row : divide_up(tile.rows - row, left);
        multiply_rows<Reader>(tile, row, rows);
        row += rows;
    }
}
