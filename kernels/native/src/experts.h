// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once for all of its rows.
// A row's experts are added in the order of their numbers, whatever else is in the batch.
#pragma once

constexpr int MAX_EXPERTS = 1024;

// The largest that has not been taken. With NaN about it is any of them, and the weights then carry the NaN on.
INLINE int take_best(const float* values, bool* taken, int count) {
    int best = -1;
    for (int at = 0; at < count; ++at)
        if (!taken[at] && (best < 0 || values[at] > values[best])) best = at;
    taken[best] = true;
    return best;
}

inline void pick_experts(const Routing& routing, const float* logits, int experts, float* picks) {
    float peak = -INFINITY, total = 0, scores[MAX_EXPERTS], ranked[MAX_EXPERTS];
    for (int at = 0; at < experts; ++at) peak = greater(peak, logits[at]);
    for (int at = 0; at < experts; ++at)
        total += scores[at] = routing.sigmoid ? 1 / (1 + expf(-logits[at])) : expf(logits[at] - peak);
    for (int at = 0; at < experts; ++at) {
        if (!routing.sigmoid) scores[at] /= total;
        ranked[at] = scores[at] + (routing.bias ? routing.bias[at] : 0);
    }
    bool taken[MAX_EXPERTS] = {};
    if (routing.kept_groups < routing.groups) {
        const int size = experts / routing.groups;
        float merits[MAX_EXPERTS] = {};
        bool kept[MAX_EXPERTS] = {};
        for (int group = 0; group < routing.groups; ++group)
            for (int best = 0; best < routing.group_best; ++best)
                merits[group] += ranked[group * size + take_best(ranked + group * size, taken + group * size, size)];
        for (int group = 0; group < routing.kept_groups; ++group) take_best(merits, kept, routing.groups);
        for (int at = 0; at < experts; ++at) taken[at] = !kept[at / size];
    }
    float *weights = picks + routing.top_k, sum = 1e-20f;
    for (int at = 0; at < routing.top_k; ++at) {
        const int expert = take_best(ranked, taken, experts);
        picks[at] = expert;
        sum += weights[at] = scores[expert];
    }
    for (int at = 0; at < routing.top_k; ++at) weights[at] = weights[at] / (routing.normalise ? sum : 1) * routing.scale;
    if (!routing.expert_scales) return;
    for (int at = 0; at < routing.top_k; ++at) weights[at] *= routing.expert_scales[int(picks[at])];
}

inline void run_route(Pass& pass, const Instruction& op) {
    const Rows &logits = input_of(pass, op), &picks = output_of(pass, op);
    for_rows(pass, [&](int row) {
        pick_experts(op.routing, logits.at(row), logits.width, picks.at(row));
        clear_padding(picks, row);
    });
}

// One row's visit to one expert.
struct Visit {
    int row;
    float weight;
};

// Consecutive visits to one expert: no more than a task takes.
struct Party {
    int expert, first, count;
};

// The visits to the experts that are held here, in the order of the experts.
struct Visits {
    Visit* visits;
    Party* parties;
    int count = 0, party_count = 0;

    Visits(Pass& pass, const Rows& picks, int first, int held)
        : visits(pass.engine.tiles.reserve<Visit>(size_t(pass.rows) * picks.width / 2)),
          parties(pass.engine.partials.reserve<Party>(size_t(pass.rows) * picks.width / 2)) {
        const int top_k = picks.width / 2;
        const auto for_each = [&](const auto& note) {
            for (int row = 0; row < pass.rows; ++row) {
                const float* own = picks.at(row);
                for (int at = 0; at < top_k; ++at)
                    if (own[at] >= first && own[at] < first + held) note(int(own[at]) - first, Visit{row, own[top_k + at]});
            }
        };
        int places[MAX_EXPERTS] = {};
        for_each([&](int expert, Visit) { ++places[expert]; });
        for (int expert = 0; expert < held; ++expert) {
            const int end = count + places[expert];
            for (places[expert] = count; count < end; count += parties[party_count++].count)
                parties[party_count] = {expert, count, lesser(MAX_TASK_ROWS, end - count)};
        }
        for_each([&](int expert, Visit visit) { visits[places[expert]++] = visit; });
    }
};

INLINE void add_piece(float* to, const float* sums, float weight) {
    UNROLL for (int at = 0; at < PIECE; at += LANES) store(to + at, load<Floats>(to + at) + load<Floats>(sums + at) * weight);
}

inline void run_experts(Pass& pass, const Instruction& op) {
    const int held = op.matrix_count / 3;
    const Matrix *gates = op.matrices, *ups = gates + held, *downs = ups + held;
    const Visits all(pass, input_of(pass, op, 1), op.first, held);
    const Operand rows = operand_of(pass, input_of(pass, op), {}, *gates);
    const Rows& output = output_of(pass, op);
    const size_t bytes = size_t(pass.rows) * padded(output.width) * sizeof(float);
    op.residual == NONE ? memset(output.data, 0, bytes) : memmove(output.data, pass.buffers[op.residual].data, bytes);
    if (!all.count) return;

    Pool& pool = pass.engine.pool;
    const Operand grouped(pass, *gates, pass.engine.inner, all.count), gated(pass, *downs, pass.engine.wide, all.count);
    pool.run(pieces(gates->inputs), [&](int group, int) {
        for (int at = 0; at < all.count; ++at)
            memcpy(grouped.cell(group, at), rows.cell(group, all.visits[at].row), rows.method.cell_bytes);
    });
    float* scratch = pass.engine.per_thread.reserve<float>(size_t(pool.threads) * 2 * TASK_SUMS);
    const auto patch_of = [](const Party& party, const Matrix& matrix, int first, int strips) {
        return Patch{party.first, party.count, first, lesser(strips, pieces(matrix.outputs) - first)};
    };

    int strips = lesser(divide_up(pieces(gates->outputs) * all.party_count, 8 * pool.threads), MAX_TASK_STRIPS);
    const int across = divide_up(pieces(gates->outputs), strips);
    pool.run(all.party_count * across, [&](int task, int thread) {
        const Party& party = all.parties[task / across];
        gate_patch(op.activation, gates[party.expert], ups[party.expert], grouped, Blocking(pass, 1, party.count),
                   patch_of(party, *gates, task % across * strips, strips), scratch + size_t(thread) * 2 * TASK_SUMS, gated);
    });

    // A task owns some outputs, and walks the experts.
    strips = lesser(divide_up(pieces(downs->outputs), 4 * pool.threads), MAX_TASK_STRIPS);
    pool.run(divide_up(pieces(downs->outputs), strips), [&](int task, int thread) {
        float* sums = scratch + size_t(thread) * 2 * TASK_SUMS;
        for (const Party* party = all.parties; party < all.parties + all.party_count; ++party) {
            const Patch patch = patch_of(*party, *downs, task * strips, strips);
            multiply_patch(downs[party->expert], gated, Blocking(pass, 1, party->count), patch, sums);
            for (int row = 0; row < patch.rows; ++row) {
                const Visit& visit = all.visits[party->first + row];
                for (int strip = 0; strip < patch.strips; ++strip)
                    add_piece(output.at(visit.row) + (patch.first_strip + strip) * PIECE, sums + (strip * patch.rows + row) * PIECE, visit.weight);
            }
        }
    });
}
