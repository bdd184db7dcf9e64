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
    int sampled = 0;
    for (int index = 0; index < pass.span_count; ++index) sampled += pass.spans[index].sampled;
    const bool narrows = op.narrow && sampled < pass.rows && pass.sums == pass.hidden;
    const Heads heads(pass, op);
    open_heads(pass, op, heads, narrows ? KEYS : BOTH);
    write_cache(pass, op, heads.keys, heads.values);
    if (narrows) {
        keep_sampled_rows(pass);
        if (!pass.rows) return;
        open_heads(pass, op, heads, QUERIES);
    }
    attend(pass, op, heads.queries);
    close_heads(pass, op, heads);
}

inline void run_logits(Pass& pass, const Op& op, float* logits) {
    const int vocabulary = op.matrices[0].outputs;
    if (op.narrow && pass.sums == pass.hidden) {
        const size_t width = pass.program.width;
        if (float* states = pass.states)
            for_rows(pass, [&](int row) {
                normalise(pass.hidden + row * padded(width), width, op.norm, states + row * width);
            });
        pass.states = nullptr;
        keep_sampled_rows(pass);
        if (!pass.rows) return;
    }
    project(pass, normed_operand(pass, op, op.matrices[0], pass.states), op.matrices, 1, [&](int, int row, int output, const float* sums) {
        memcpy(logits + size_t(row) * vocabulary + output, sums, lesser(PIECE, vocabulary - output) * sizeof(float));
    });
}

inline void run_op(Pass& pass, const Op& op, float* logits) {
    if (attends(op.kind)) run_attention(pass, op);
    if (op.kind == GATED_MLP) project_into_residual(pass, project_gated(pass, op), op.matrices[2]);
    if (op.kind == EXPERTS) run_experts(pass, op);
    if (op.kind == LOGITS) run_logits(pass, op, logits);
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
        if (pass.rows) run_op(pass, op, static_cast<float*>(output));
        if (pass.ends) pass.ends[index] = nanoseconds() - pass.began;
        if (op.kind == LOGITS) return;
    }
    for_rows(pass, [&](int row) {
        narrow(pass.hidden + row * stride, program.width, program.output_format,
               static_cast<uint8_t*>(output) + offset(row, program.output_format));
    });
}
