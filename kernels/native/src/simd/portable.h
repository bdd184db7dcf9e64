// Any other CPU: whatever the compiler makes of four-lane vectors.
constexpr int REGISTERS = 16, TILE_ROWS = 4, TILE_SUMS = 8;

INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Bits load_uint16(const void* from) {
    typedef uint16_t Narrow __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Narrow>(from), Bits);
}

INLINE Floats load_float16(const void* from) {
    const Bits half = load_uint16(from), rest = (half & 0x7fff) << 13;
    // Multiplying corrects the exponent's bias, for subnormal numbers too.
    const Bits finite = Bits(Floats(rest) * 0x1p112f);
    return Floats((rest >= 0x0f800000 ? rest | 0x7f800000 : finite) | (half & 0x8000) << 16);
}

// For NaN and values within float16's range.
INLINE void store_float16(void* to, Floats x) {
    typedef uint16_t Narrow __attribute__((vector_size(8)));
    const Bits rest = Bits(x) & 0x7fffffff;
    const Bits normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    // The last bit of one half is worth float16's smallest step, so the sum does the rounding.
    const Bits subnormal = Bits(Floats(rest) + 0.5f) & 0x7ff;
    const Bits half = x != x ? 0x7e00 + Bits{} : rest < (113u << 23) ? subnormal : normal;
    store(to, __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000), Narrow));
}

INLINE Ints load_int8(const void* from) {
    typedef int8_t Narrow __attribute__((vector_size(4)));
    return __builtin_convertvector(load<Narrow>(from), Ints);
}

INLINE Words dot_byte_pairs(Bits unsigned_bytes, Bits signed_bytes) {
    typedef int16_t Signed __attribute__((vector_size(16)));
    const Words a = Words(unsigned_bytes), b = Words(signed_bytes);
    return (a & 255) * Words(Signed(b << 8) >> 8) + (a >> 8) * Words(Signed(b) >> 8);
}

INLINE Ints dot_word_pairs(Words a, Words b) {
    return (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

// Each byte of `nibbles` picks one of the sixteen in `table`.
INLINE Bits look_up(const int8_t* table, Bits nibbles) {
    uint8_t bytes[sizeof(Bits)];
    store(bytes, nibbles);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Bits>(bytes);
}
