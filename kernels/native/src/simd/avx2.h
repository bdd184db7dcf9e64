// AVX2 with FMA and F16C.
constexpr int REGISTERS = 16, TILE_ROWS = 6, TILE_SUMS = 12;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_float16(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Bits load_uint16(const void* from) { return Bits(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
INLINE Ints load_int8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }

INLINE Words dot_byte_pairs(Bits unsigned_bytes, Bits signed_bytes) {
    return Words(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}
INLINE Ints dot_word_pairs(Words a, Words b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

// Each byte of `nibbles` picks one of the sixteen in `table`.
INLINE Bits look_up(const int8_t* table, Bits nibbles) {
    return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(nibbles)));
}
