// Starts the residual stream. One block a token.
#include "layout.cuh"
#include "parts.cuh"
#include "step.cuh"

struct Arguments : Launch {
    Matrices table;
    const int* drawn;  // each row's last sampled token
    Stream residual;
};

KERNEL embed(ARGUMENTS a) {
    a.admit_next();
    a.await_inputs();
    if (blockIdx.x >= a.step->tokens) return;
    int id = a.step->token[blockIdx.x].id, row = interleaved(id < 0 ? a.drawn[~id] : id);
    const u8* panel = a.table.blocks + (u64)(row / BLOCK_LINES) * (HIDDEN / 64) * BLOCK;
    auto load = [&](int piece) {
        return Eight::from_bf16(*(const uint4*)(panel + piece / 8 * BLOCK + swizzled(row % BLOCK_LINES, piece))).times(EMBEDDING_SCALE);
    };
    float squares = 0;
    for (int piece = threadIdx.x; piece < PIECES; piece += PLAIN_THREADS) squares += load(piece).squares();
    squares = sum_over_block(squares);
    for (int piece = threadIdx.x; piece < PIECES; piece += PLAIN_THREADS) a.residual.store(blockIdx.x, piece, load(piece), squares);
}

// Marks the end of a timed step.
KERNEL end(const __grid_constant__ Launch launch) { launch.await_inputs(); }
