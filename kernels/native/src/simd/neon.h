// 64-bit ARM with the dot product extension.
constexpr int REGISTERS = 32, TILE_ROWS = 5, TILE_SUMS = 20;

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats load_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_float16(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }
INLINE Bits load_uint16(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }
INLINE Ints load_int8(const void* from) { return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))); }

constexpr bool BYTE_DOT_IS_SIGNED = true;
INLINE Ints dot_bytes(Ints sum, Bits a, Bits b) { return vdotq_s32(sum, int8x16_t(a), int8x16_t(b)); }

// Each byte of `nibbles` picks one of the sixteen in `table`.
INLINE Bits look_up(const int8_t* table, Bits nibbles) { return Bits(vqtbl1q_s8(load<int8x16_t>(table), uint8x16_t(nibbles))); }
