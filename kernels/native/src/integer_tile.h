// The product of some rows with one quantised strip, in integers within each group of inputs.
//
// A group's weights are unpacked into registers once and then meet every row, so the same loop serves
// one row and hundreds.
#pragma once

// One row's group of inputs. Weights are stored above a zero point; `correction` takes it out again.
template <class Level>
struct IntegerCell {
    Level levels[PIECE];
    float scale;
    int32_t correction;
};

INLINE Bits load_quad(const uint8_t* from, int quad) { return load<Bits>(from + quad * PIECE * 4); }

#if defined(MIDSPAN_BYTE_DOT)

// Four products of bytes a lane, summed into 32 bits by one instruction.
struct Quads {
    using Level = int8_t;
    Bits quads[8];

    INLINE Ints dot(const IntegerCell<Level>& cell) const {
        Ints sum = cell.correction + Ints{};
        UNROLL for (int at = 0; at < 8; ++at) sum = dot_bytes(sum, quads[at], splat_bits(cell.levels + 4 * at));
        return sum;
    }
};

struct Int8Group : Quads {
    static constexpr Format FORMAT = INT8;
    static constexpr int ZERO = BYTE_DOT_IS_SIGNED ? 0 : 128;

    INLINE explicit Int8Group(const uint8_t* from) {
        UNROLL for (int at = 0; at < 8; ++at) quads[at] = load_quad(from, at) ^ (BYTE_DOT_IS_SIGNED ? 0x80808080 : 0);
    }
};

#else

// For nibbles only: sixteen of their products with bytes still fit in 16 bits.
struct Quads {
    using Level = int8_t;
    Bits quads[8];

    INLINE Ints dot(const IntegerCell<Level>& cell) const {
        Words sum{};
        UNROLL for (int at = 0; at < 8; ++at) sum += dot_byte_pairs(quads[at], splat_bits(cell.levels + 4 * at));
        return dot_word_pairs(sum, 1 + Words{}) + cell.correction;
    }
};

// Products of two full bytes would saturate. Avoiding that costs as much as widening to 16 bits, which
// also keeps the inputs all but exact.
struct Int8Group {
    using Level = int16_t;
    static constexpr Format FORMAT = INT8;
    static constexpr int ZERO = 128;
    Words pairs[16];  // inputs 0 and 2 of each quad, then 1 and 3

    INLINE explicit Int8Group(const uint8_t* from) {
        UNROLL for (int at = 0; at < 8; ++at) {
            pairs[2 * at] = Words(load_quad(from, at)) & 255;
            pairs[2 * at + 1] = Words(load_quad(from, at)) >> 8;
        }
    }

    INLINE Ints dot(const IntegerCell<Level>& cell) const {
        Ints sum = cell.correction + Ints{};
        UNROLL for (int at = 0; at < 16; ++at) sum += dot_word_pairs(pairs[at], Words(splat_bits(cell.levels + 2 * at)));
        return sum;
    }
};

#endif

struct Int4Group : Quads {
    static constexpr Format FORMAT = INT4;
    static constexpr int ZERO = 8;

    INLINE explicit Int4Group(const uint8_t* from) {
        UNROLL for (int at = 0; at < 4; ++at) {
            quads[at] = load_quad(from, at) & 0x0f0f0f0f;
            quads[at + 4] = load_quad(from, at) >> 4 & 0x0f0f0f0f;
        }
    }
};

template <class Group>
void quantize_cell(const float* values, uint8_t* to) {
    using Level = typename Group::Level;
    constexpr float TOP = sizeof(Level) == 1 ? 127 : 32767;
    auto& cell = *reinterpret_cast<IntegerCell<Level>*>(to);
    Ints peaks{}, total{};
    // Compared as integers, NaN is the largest: it reaches the scale instead of vanishing.
    UNROLL for (int at = 0; at < PIECE; at += LANES) peaks = greater(peaks, Ints(magnitude(load<Floats>(values + at))));
    const int32_t bits = fold<LANES, int32_t>(&peaks, [](auto a, auto b) { return a > b ? a : b; });
    const float peak = load<float>(&bits), inverse = peak > 1e-30f ? TOP / peak : 0;
    UNROLL for (int at = 0; at < PIECE; at += LANES) {
        const Ints levels = to_ints(nearest(load<Floats>(values + at) * inverse));
        store_narrowed<Level>(cell.levels + at, levels);
        total += levels;
    }
    if constexpr (sizeof(Level) == 2) {
        // Swap the middle two of every four, to match Int8Group.
        typedef uint64_t Fours __attribute__((vector_size(LANES * 4)));
        UNROLL for (int at = 0; at < PIECE; at += 2 * LANES) {
            const Fours fours = load<Fours>(cell.levels + at), change = (fours ^ fours >> 16) & 0xffff0000;
            store(cell.levels + at, fours ^ change ^ change << 16);
        }
    }
    cell.scale = peak * (1 / TOP);
    cell.correction = int32_t(uint32_t(sum_of(total)) * uint32_t(-Group::ZERO));
}

template <class Group>
void multiply_integers(const Tile& tile) {
    using Cell = IntegerCell<typename Group::Level>;
    constexpr int RECORD = record_bytes(Group::FORMAT), SHARE = divide_up(RECORD / 64, PIECE / LANES);
    const int rows = tile.rows;
    float* const sums = tile.sums;
    if (!tile.resume)
        for (int at = 0; at < rows * PIECE; at += LANES) store(sums + at, Floats{});
    const uint8_t *record = tile.weights, *inputs = tile.inputs;
    for (int left = tile.depth; left > 0; left -= PIECE, record += RECORD, inputs += tile.group_stride) {
        const Cell* cells = reinterpret_cast<const Cell*>(inputs);
        UNROLL for (int output = 0; output < PIECE; output += LANES) {
            UNROLL for (int line = output / LANES * SHARE; line < (output / LANES + 1) * SHARE; ++line)
                if (line < RECORD / 64) prefetch(record + tile.ahead + line * 64);
            const Group group(record + PIECE * 2 + output * 4);
            const Floats scales = load_float16(record + output * 2);
            for (int row = 0; row < rows; ++row) {
                float* sum = sums + row * PIECE + output;
                store(sum, fused(to_floats(group.dot(cells[row])), scales * cells[row].scale, load<Floats>(sum)));
            }
        }
    }
}
