// Adds the last block's output to the residual stream, then norms and quantises it. One block a row.
#include "experts.cuh"
#include "layout.cuh"
#include "parts.cuh"

constexpr int THREADS = PLAIN_THREADS, ROUNDS = div_ceil(PIECES, THREADS);

struct Arguments : Launch {
    Stream residual;
    Parts parts;
    const Eight* weight;  // null to add and no more
    Operand plain, quantised;  // the result in bf16 and in FP8, each if wanted
    int* counts;          // if experts come next, their counters to clear
    int by_reads;  // rows are the step's reads, and the stream is left as it was
    int discards;  // the parts
};

KERNEL __launch_bounds__(THREADS, ROUNDS == 1 ? 4 : 2) norm_rows(ARGUMENTS a) {
    a.admit_next();
    // Backwards, so that it starts on what the last product left in L2 and ends where the next starts.
    u64 row = gridDim.x - 1 - blockIdx.x;
    bool real = row < (a.by_reads ? a.step->reads : a.step->tokens);
    u64 token = real && a.by_reads ? a.step->read[row].token : row;
    if (a.weight && blockIdx.x == 0 && threadIdx.x == 0) prefetch(a.weight, HIDDEN * 4);
    a.await_inputs();
    if (a.counts && row == 0) clear_counts(a.counts);
    if (!real) return;

    Eight x[ROUNDS] = {}, weight[ROUNDS] = {};
    float squares = 0, unit = a.residual.scales[token];
    u32 parts = a.parts.of(token);
    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int piece = round * THREADS + threadIdx.x;
        if (piece >= PIECES) break;
        uint4 packed = a.residual.rows[token * PIECES + piece];
        Eight added = a.parts.sum(token, parts, piece);
        x[round] = Eight::from_f16(packed).times(unit);
        UNROLL for (int i = 0; i < 8; i++) x[round].at[i] += RESIDUAL_SCALE * added.at[i];
        squares += x[round].squares();
        if (a.weight) weight[round] = a.weight[piece];
    }
    squares = sum_over_block(squares);
    UNROLL for (int round = 0; round < ROUNDS; round++)
        if (int piece = round * THREADS + threadIdx.x; piece < PIECES && parts && !a.by_reads) a.residual.store(token, piece, x[round], squares);
    if (a.discards) a.parts.discard(token);
    if (!a.weight) return;

    float inverse = rsqrtf(squares * (1.0f / HIDDEN) + NORM_EPS);

    UNROLL for (int round = 0; round < ROUNDS; round++) {
        int piece = round * THREADS + threadIdx.x;
        UNROLL for (int i = 0; i < 8; i++) x[round].at[i] *= inverse * weight[round].at[i];
        float scale = fp8_scale(max_over<16>(x[round].largest()));
        if (piece >= PIECES) break;
        if (a.plain.values) a.plain.at<uint4>(row, piece * 16, HIDDEN / 64) = x[round].to_bf16();
        if (!a.quantised.values) continue;
        a.quantised.at<uint2>(row, piece * 8, HIDDEN / 128) = x[round].times(reciprocal(scale)).to_fp8();
        // Experts gather their rows, and want each one's scales together.
        u32 at = a.counts ? (row * PIECES + piece) / 16 : Operand::line(row, piece / 16, HIDDEN / 128);
        if (piece % 16 == 0) a.quantised.scales[at] = scale;
    }
}
