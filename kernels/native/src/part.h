// One part of one op, for ranks that exchange rows between the parts. Its rows come and go with no padding.
#pragma once

// Calls copy(a row's queries, keys or values, where they lie in the part's row, how many floats) for all of them.
template <class Copy>
void for_opened(Pass& pass, const Op& op, const Heads& heads, const Copy& copy) {
    const size_t queries = op.heads * op.head_dim, keys = op.kv_heads * op.head_dim;
    const size_t stride = queries + keys * (op.kind == ATTENTION ? 2 : 1);
    for_rows(pass, [&](int row) {
        copy(heads.queries + row * heads.query_width, row * stride, queries);
        copy(heads.keys + row * heads.kv_width, row * stride + queries, keys);
        if (op.kind == ATTENTION) copy(heads.values + row * heads.kv_width, row * stride + queries + keys, keys);
    });
}

inline void run_attention_part(Pass& pass, const Op& op, Part part, const float* input, float* output) {
    const Heads heads(pass, op);
    if (part == OPEN) {
        open_heads(pass, op, heads, BOTH);
        for_opened(pass, op, heads, [&](float* own, size_t at, size_t count) { narrow(own, count, F32, output + at); });
    } else if (part == ATTEND) {
        for_opened(pass, op, heads, [&](float* own, size_t at, size_t count) { widen(input + at, F32, count, own); });
        write_cache(pass, op, heads.keys, heads.values);
        attend(pass, op, heads.queries, output);
    } else {
        for_rows(pass, [&](int row) {
            float* own = heads.queries + row * heads.query_width;
            memset(own + heads.query_width - PIECE, 0, PIECE * sizeof(float));
            for (int head = 0; head < op.heads; ++head)
                narrow(input + (size_t(row) * op.heads + head) * op.value_dim, op.value_dim, F32, own + head * op.head_dim);
        });
        close_heads(pass, op, heads);
    }
}

void run_part(Pass& pass, Part part, const float* input, const float* picks, float* output) {
    const Op& op = *pass.program.ops;
    const size_t width = pass.program.width, stride = padded(width);
    if (part == NORM)
        return for_rows(pass, [&](int row) { normalise(input + row * width, width, op.norm, output + row * width); });
    for_rows(pass, [&](int row) {
        if (part != ATTEND && part != CLOSE) widen(input + row * width, F32, width, pass.hidden + row * stride);
        memset(pass.sums + row * stride, 0, stride * sizeof(float));
    });
    if (part == WHOLE || part == NORMED) run_op(pass, op, output);
    if (part == OPEN || part == ATTEND || part == CLOSE) run_attention_part(pass, op, part, input, output);
    if (part == ROUTE) route(pass, op, output);
    if (part == ROUTED) add_routed(pass, op, picks);
    if (part == SHARED) add_shared(pass, op);
    if (op.kind != LOGITS && part != OPEN && part != ATTEND && part != ROUTE)
        for_rows(pass, [&](int row) { narrow(pass.sums + row * stride, width, F32, output + row * width); });
}
