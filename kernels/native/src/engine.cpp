// The C interface: picks an instruction set, checks a batch, and hands it to that set's kernels.
#include "engine.h"

#include <sys/mman.h>

#include <chrono>
#include <new>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512vnni_kernels, avx512bf16_kernels,
    neon_kernels;

namespace {

struct InstructionSet {
    const char* name;
    const Kernels* kernels;
};

std::vector<InstructionSet> instruction_sets() {
    std::vector<InstructionSet> sets;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#if defined(MIDSPAN_EMULATE_DOTS)
    const bool vnni = avx512, bf16 = avx512;
#else
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16");
#endif
    if (bf16) sets.push_back({"avx512bf16", &avx512bf16_kernels});
    if (vnni) sets.push_back({"avx512vnni", &avx512vnni_kernels});
    if (avx512) sets.push_back({"avx512", &avx512_kernels});
    if (avx2) sets.push_back({"avx2", &avx2_kernels});
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"neon", &neon_kernels});
#elif defined(__aarch64__) && defined(__APPLE__)
    sets.push_back({"neon", &neon_kernels});
#endif
    sets.push_back({"portable", &portable_kernels});
    return sets;
}

// Keeps the threads spinning for the length of one call.
struct Awake {
    Pool& pool;
    explicit Awake(Engine* engine) : pool(engine->pool) { pool.wake(); }
    ~Awake() { pool.rest(); }
};

// The cloud takes these numbers from the network, so none is trusted.
int read_spans(const Program& program, const int32_t* words, Span* spans, int span_count, int rows, int least = 0) {
    int row = 0;
    for (int index = 0; index < span_count; ++index) {
        const Span span = spans[index] = {row, words[0], words[1], words[2], words[3], words + 5};
        const int blocks = words[4];
        if (span.start < 0 || span.count < 1 || span.count > rows - row || span.sampled < 0 ||
            span.sampled > span.count || int64_t(span.start) + span.count > int64_t(blocks) * PIECE)
            return BAD_SPAN;
        if (span.source < -1 || span.source >= program.blocks) return BAD_BLOCK;
        for (int block = 0; block < blocks; ++block)
            if (span.blocks[block] < least || span.blocks[block] >= program.blocks) return BAD_BLOCK;
        if (span.source >= 0 && span.blocks[span.start / PIECE] < 0) return BAD_BLOCK;
        row += span.count;
        words += 5 + blocks;
    }
    return row == rows ? 0 : BAD_SPAN;
}

}  // namespace

int64_t nanoseconds() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

Buffer::Buffer() : memory(nullptr), capacity(0) {}

Buffer::~Buffer() {
    if (memory) munmap(memory, capacity);
}

void* Buffer::reserve_bytes(size_t bytes) {
    if (bytes <= capacity) return memory;
    // Pages cost nothing until they are touched, so spare room is free.
    void* grown = mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (grown == MAP_FAILED) throw std::bad_alloc();
    if (memory) munmap(memory, capacity);
    capacity = 2 * bytes;
    return memory = grown;
}

const char* midspan_instruction_set(int index) {
    const auto sets = instruction_sets();
    return size_t(index) < sets.size() ? sets[index].name : nullptr;
}

Engine* midspan_open(int instruction_set, int threads) {
    try {
        return new Engine{*instruction_sets().at(instruction_set).kernels, Pool(threads)};
    } catch (const std::exception&) {
        return nullptr;
    }
}

void midspan_close(Engine* engine) { delete engine; }

size_t midspan_matrix_bytes(Format format, int outputs, int inputs) {
    return record_bytes(format) * pieces(outputs) * pieces(inputs);
}

size_t midspan_cache_head_bytes(Format format, const Op* op) { return cache_head_bytes(format, *op); }

void midspan_pack(Engine* engine, const Matrix* matrix, const void* source, Format format, int first, int rows) {
    Awake awake(engine);
    engine->kernels.pack(*engine, *matrix, source, format, first, rows);
}

int midspan_run(Engine* engine, const Program* program, const int32_t* words, int span_count, int rows,
                const void* input, void* output, int64_t* ends, float* states) try {
    const int64_t began = nanoseconds();
    Awake awake(engine);
    Span* spans = engine->spans.reserve<Span>(span_count);
    bool caches = false;
    for (int index = 0; index < program->op_count; ++index)
        caches |= attends(program->ops[index].kind) || program->ops[index].narrow;
    if (caches)
        if (int failure = read_spans(*program, words, spans, span_count, rows)) return failure;
    if (program->ops[0].kind == EMBED)
        for (int row = 0; row < rows; ++row)
            if (static_cast<const uint32_t*>(input)[row] >= uint32_t(program->ops[0].matrices[0].outputs))
                return BAD_TOKEN;
    float* hidden = engine->hidden.reserve<float>(size_t(rows) * padded(program->width));
    Pass pass{*engine, *program, spans, span_count, rows, hidden, nullptr, nullptr, began, ends, states, hidden, false};
    engine->kernels.run(pass, input, output);
    return pass.rows;
} catch (const std::bad_alloc&) {
    return NO_MEMORY;
}

int midspan_part(Engine* engine, const Program* program, Part part, const int32_t* words, int span_count, int rows,
                 const float* input, const float* picks, float* output) try {
    Awake awake(engine);
    Span* spans = engine->spans.reserve<Span>(span_count);
    if (attends(program->ops->kind) && (part == WHOLE || part == NORMED || part == ATTEND))
        if (int failure = read_spans(*program, words, spans, span_count, rows, part == ATTEND ? -1 : 0)) return failure;
    const size_t size = size_t(rows) * padded(program->width);
    float *hidden = engine->hidden.reserve<float>(size), *sums = engine->sums.reserve<float>(size);
    Pass pass{*engine, *program, spans, span_count, rows, hidden, nullptr, nullptr, 0, nullptr, nullptr, sums, part > WHOLE};
    engine->kernels.part(pass, part, input, picks, output);
    return 0;
} catch (const std::bad_alloc&) {
    return NO_MEMORY;
}

int midspan_sample(Engine* engine, const float* logits, int vocabulary, const Draw* draws, int rows,
                   int32_t* tokens) try {
    if (rows > 1) engine->pool.wake();
    engine->kernels.sample(*engine, logits, vocabulary, draws, rows, tokens);
    engine->pool.rest();
    return rows;
} catch (const std::bad_alloc&) {
    engine->pool.rest();
    return NO_MEMORY;
}

float midspan_read_memory(Engine* engine, const uint8_t* memory, size_t bytes, int streams) {
    Awake awake(engine);
    return engine->kernels.read_memory(*engine, memory, bytes, streams);
}

double midspan_multiply_add(Engine* engine, int rounds) {
    Awake awake(engine);
    return engine->kernels.multiply_add(*engine, rounds);
}
