// What the kernels of every instruction set share: threads, working memory and their entry points.
#pragma once

#include "api.h"
#include "pool.h"

// Working memory that only grows, so that a step allocates nothing once its shape has been seen.
class Buffer {
public:
    Buffer();
    ~Buffer();

    // Growing loses the contents. Throws std::bad_alloc.
    template <class T>
    T* reserve(size_t count) {
        return static_cast<T*>(reserve_bytes(count * sizeof(T)));
    }

private:
    void* reserve_bytes(size_t bytes);
    void* memory;
    size_t capacity;
};

// Consecutive tokens of one sequence, as rows of the batch.
struct Span {
    int row, start, count, sampled, source;
    const int32_t* blocks;
};

// One run of a program over one batch.
struct Pass {
    Engine& engine;
    const Program& program;
    Span* spans;
    int span_count, rows;
    float* hidden;            // [rows][padded width]: the residual stream
    const float* turned_for;  // the frequencies that `turns` was computed from
    float* turns;             // [rows][cosines, sines]
    int64_t began;
    int64_t* ends;  // [op], or null
    float* states;  // [rows][width], or null
    float* sums;    // what an op adds to: `hidden` itself, unless a part is run
    bool normed;    // `hidden` has been through the op's norm
};

int64_t nanoseconds();

struct Kernels {
    void (*pack)(Engine&, const Matrix&, const void*, Format, int, int);
    void (*run)(Pass&, const void*, void*);
    void (*part)(Pass&, Part, const float*, const float*, float*);
    void (*sample)(Engine&, const float*, int, const Draw*, int, int32_t*);
    float (*read_memory)(Engine&, const uint8_t*, size_t, int);
    double (*multiply_add)(Engine&, int);
};

struct Engine {
    const Kernels& kernels;
    Pool pool;
    Buffer spans{}, hidden{}, sums{}, turns{}, operand{}, wide{}, inner{}, picks{}, tiles{}, partials{}, per_thread{};
};
