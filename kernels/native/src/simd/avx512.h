// AVX-512, with VNNI and BF16 where the flags of this compilation allow them.
constexpr int REGISTERS = 32, TILE_ROWS = 12, TILE_SUMS = 24;

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_float16(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Bits load_uint16(const void* from) { return Bits(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Ints load_int8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }

#if defined(MIDSPAN_BYTE_DOT) && !defined(MIDSPAN_EMULATE_DOTS)
constexpr bool BYTE_DOT_IS_SIGNED = false;
INLINE Ints dot_bytes(Ints sum, Bits unsigned_bytes, Bits signed_bytes) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}
#else
INLINE Words dot_byte_pairs(Bits unsigned_bytes, Bits signed_bytes) {
    return Words(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}
INLINE Ints dot_word_pairs(Words a, Words b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
#endif

#if defined(MIDSPAN_BFLOAT16_DOT) && !defined(MIDSPAN_EMULATE_DOTS)
INLINE Floats dot_bfloat16_pairs(Floats sum, Bits a, Bits b) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#endif

// Each byte of `nibbles` picks one of the sixteen in `table`.
INLINE Bits look_up(const int8_t* table, Bits nibbles) {
    return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(nibbles)));
}
