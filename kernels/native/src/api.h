// The C interface of the native back end. library.py mirrors these declarations.
#pragma once

#include <cstddef>
#include <cstdint>

// Matrices, activations and KV blocks are all cut into pieces of this many numbers: a strip of outputs,
// a group of inputs, a block of tokens. One tile kernel then serves projections and attention alike.
constexpr int PIECE = 32;

constexpr int pieces(int count) { return (count + PIECE - 1) / PIECE; }
constexpr int padded(int count) { return pieces(count) * PIECE; }

enum Format : int32_t { F32, BF16, F16, INT8, INT4 };

// The bytes of one group of inputs for one strip of outputs. A matrix is [strip][group] of these:
//   F32, F16  [input][output]
//   BF16      [pair of inputs][output][2]
//   INT8      float16 scale [output], then [4 inputs][output][4], each value plus 128
//   INT4      float16 scale [output], then the same for 16 inputs, with inputs 16 to 31 in the high
//             nibbles, each value plus 8
constexpr size_t record_bytes(Format format) {
    if (format == INT8) return PIECE * 2 + PIECE * PIECE;
    if (format == INT4) return PIECE * 2 + PIECE * PIECE / 2;
    return PIECE * PIECE * (format == F32 ? 4 : 2);
}

struct Matrix {
    uint8_t* data;
    const float* bias;  // padded, or null
    int32_t outputs, inputs;
    Format format;
};

// ops.py says what these are.
enum Kind : int32_t { EMBED, ATTENTION, LATENT_ATTENTION, GATED_MLP, EXPERTS, LOGITS };
enum Part : int32_t { NORM, WHOLE, NORMED, OPEN, ATTEND, CLOSE, ROUTE, ROUTED, SHARED };

constexpr bool attends(Kind kind) { return kind == ATTENTION || kind == LATENT_ATTENTION; }

struct Norm {
    const float* weights;  // padded, or null for no norm
    float epsilon;
};

struct Routing {
    const float* bias;
    int32_t chosen, sigmoid, groups, kept_groups, group_best, normalise;
    float scale;
    int32_t first, held;
};

// A matrix that an op lacks has no data.
//                     matrices                                    stack
//   ATTENTION         query, key, value, output
//   LATENT_ATTENTION  query, key, query_down, output              keys, values
//   GATED_MLP         gate, up, down
//   EXPERTS           the shared MLP's three, router, shared_gate  gates, ups, downs
//   EMBED, LOGITS     table
struct Op {
    Kind kind;
    Norm norm;
    Matrix matrices[5];
    int32_t heads, kv_heads, head_dim, value_dim, turned_dim;
    const float* frequencies;
    float rotary_scale, scale;
    uint8_t* cache;  // this layer's part of block 0
    int32_t narrow, window;
    Norm query_norm, key_norm;
    const Matrix* stack;
    Routing routing;
};

struct Program {
    const Op* ops;
    int32_t op_count, width, blocks;
    int32_t exact;  // never round activations to bfloat16
    int64_t block_bytes;
    Format cache_format, input_format, output_format;
};

struct Draw {
    uint64_t key;
    float temperature, top_p;
    int32_t top_k;
    float min_p;
};

enum Failure : int32_t { BAD_SPAN = -1, BAD_BLOCK = -2, BAD_TOKEN = -3, NO_MEMORY = -4 };

// One KV head's share of a block: keys [dimension][token], values [strip][token][dimension], and for
// INT8 a float scale per token for each. A latent has the keys alone.
constexpr size_t cache_element_bytes(Format format) { return format == F32 ? 4 : format == F16 ? 2 : 1; }
constexpr size_t cache_head_bytes(Format format, const Op& op) {
    return (op.kind == ATTENTION ? 2 : 1) * PIECE *
           (padded(op.head_dim) * cache_element_bytes(format) + (format == INT8 ? 4 : 0));
}

struct Engine;

struct Parcel {
    uint8_t* bytes;
    uint64_t size;
};

#pragma GCC visibility push(default)
extern "C" {
// The instruction sets that this CPU can run, best first; null past the last.
const char* midspan_instruction_set(int index);
Engine* midspan_open(int instruction_set, int threads);
void midspan_close(Engine* engine);

size_t midspan_matrix_bytes(Format format, int outputs, int inputs);
size_t midspan_cache_head_bytes(Format format, const Op* op);
// Packs row-major `source` as the rows from `first` on, which is a multiple of PIECE.
void midspan_pack(Engine* engine, const Matrix* matrix, const void* source, Format format, int first, int rows);

// `spans` holds, for each: start, count, sampled rows, a branch's source block or -1, number of blocks, the blocks.
// Unless they are null, `ends` gets each op's end in nanoseconds from the call's start, and `states` the normed
// rows that the logits come from. Returns the rows written, or a Failure.
int midspan_run(Engine* engine, const Program* program, const int32_t* spans, int span_count, int rows,
                const void* input, void* output, int64_t* ends, float* states);
// A part of the program's one op, from float rows to float rows. Returns 0 or a Failure.
int midspan_part(Engine* engine, const Program* program, Part part, const int32_t* spans, int span_count, int rows,
                 const float* input, const float* picks, float* output);
// Writes a token for each row, or -1 for a row that holds NaN or has no finite maximum.
int midspan_sample(Engine* engine, const float* logits, int vocabulary, const Draw* draws, int rows, int32_t* tokens);

// Of the zeroed memory that so many processes must share.
size_t midspan_rings_bytes(int ranks);
// `parcels` has one to send to each rank, then one to receive from each. Returns once all have been moved.
void midspan_swap(void* memory, int ranks, int rank, Parcel* parcels);
// Adds every rank's `own` to `total`, in the order of the ranks.
void midspan_all_reduce(void* memory, int ranks, int rank, float* total, float* own, size_t count);

// The machine's two roofs, for benchmarks: read `bytes` once; do multiply-adds and return how many.
float midspan_read_memory(Engine* engine, const uint8_t* memory, size_t bytes, int streams);
double midspan_multiply_add(Engine* engine, int rounds);
}
#pragma GCC visibility pop
