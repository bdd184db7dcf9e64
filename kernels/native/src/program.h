// The fused ops, and the loop that runs a stage's worth of them in one call.
#pragma once

// Drops every row that will not be sampled.
inline void keep_sampled_rows(Pass& pass) {
    const size_t stride = padded(pass.program.width);
    int rows = 0, spans = 0;
    for (int index = 0; index < pass.span_count; ++index) {
        const Span span = pass.spans[index];
        if (!span.sampled) continue;
        const int dropped = span.count - span.sampled;
        memmove(pass.hidden + rows * stride, pass.hidden + (span.row + dropped) * stride,
                span.sampled * stride * sizeof(float));
        pass.spans[spans++] = {rows, span.start + dropped, span.sampled, span.sampled, span.source, span.blocks};
        rows += span.sampled;
    }
    pass.rows = rows;
    pass.span_count = spans;
    pass.turned_for = nullptr;
}

inline void run_attention(Pass& pass, const Op& op) {
    const size_t query_width = padded(op.matrices[0].outputs), kv_width = padded(op.matrices[1].outputs);
    float* queries = pass.engine.wide.reserve<float>(pass.rows * (query_width + 2 * kv_width));
    float* const targets[] = {queries, queries + pass.rows * query_width,
                              queries + pass.rows * (query_width + kv_width)};
    const auto project_range = [&](int first, int end) {
        project(pass, normed_operand(pass, op), op.matrices + first, end - first,
                [&](int which, int row, int output, const float* sums) {
                    memcpy(targets[first + which] + row * (first + which ? kv_width : query_width) + output, sums,
                           PIECE * sizeof(float));
                });
        compute_turns(pass, op);
    };
    int sampled = 0;
    for (int index = 0; index < pass.span_count; ++index) sampled += pass.spans[index].sampled;
    const bool narrows = op.narrow && sampled < pass.rows;

    project_range(narrows ? 1 : 0, 3);
    write_cache(pass, op, targets[1], targets[2]);
    if (narrows) {
        keep_sampled_rows(pass);
        if (!pass.rows) return;
        project_range(0, 1);
    }
    attend(pass, op, queries);
    project_into_residual(pass, plain_operand(pass, queries, op.matrices[3]), op.matrices[3]);
}

inline void run_gated_mlp(Pass& pass, const Op& op) {
    const Matrix& down = op.matrices[2];
    project_into_residual(pass, project_gated(pass, normed_operand(pass, op), op.matrices[0], op.matrices[1], down),
                          down);
}

inline void run_logits(Pass& pass, const Op& op, float* logits) {
    const int vocabulary = op.matrices[0].outputs;
    project(pass, normed_operand(pass, op, pass.states), op.matrices, 1, [&](int, int row, int output, const float* sums) {
        memcpy(logits + size_t(row) * vocabulary + output, sums, lesser(PIECE, vocabulary - output) * sizeof(float));
    });
}

void run(Pass& pass, const void* input, void* output) {
    const Program& program = pass.program;
    const size_t stride = padded(program.width);
    const auto offset = [&](int row, Format format) { return size_t(row) * program.width * (format == F32 ? 4 : 2); };
    for_rows(pass, [&](int row) {
        float* hidden = pass.hidden + row * stride;
        if (program.ops[0].kind == EMBED)
            return unpack_row(program.ops[0].matrices[0], static_cast<const int32_t*>(input)[row], hidden);
        widen(static_cast<const uint8_t*>(input) + offset(row, program.input_format), program.input_format,
              program.width, hidden);
    });
    for (int index = 0; index < program.op_count; ++index) {
        const Op& op = program.ops[index];
        if (pass.rows && op.kind == ATTENTION) run_attention(pass, op);
        if (pass.rows && op.kind == GATED_MLP) run_gated_mlp(pass, op);
        if (pass.rows && op.kind == LOGITS) run_logits(pass, op, static_cast<float*>(output));
        if (pass.ends) pass.ends[index] = nanoseconds() - pass.began;
        if (op.kind == LOGITS) return;
    }
    for_rows(pass, [&](int row) {
        narrow(pass.hidden + row * stride, program.width, program.output_format,
               static_cast<uint8_t*>(output) + offset(row, program.output_format));
    });
}
