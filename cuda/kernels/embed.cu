// Starts the residual stream. One block a token.
#include "layout.cuh"
#include "step.cuh"

struct Arguments : Launch {
    Matrices table;
    const int* drawn;  // each row's last sampled token
    Eight* residual;
};

KERNEL embed(ARGUMENTS a) {
    a.admit_next();
    a.await_inputs();
    if (blockIdx.x >= a.step->tokens) return;
    int id = a.step->token[blockIdx.x].id, row = interleaved(id < 0 ? a.drawn[~id] : id);
    const u8* panel = a.table.blocks + (u64)(row / BLOCK_LINES) * (HIDDEN / 64) * BLOCK;
    for (int piece = threadIdx.x; piece < HIDDEN / 8; piece += blockDim.x) {
        uint4 packed = *(const uint4*)(panel + piece / 8 * BLOCK + swizzled(row % BLOCK_LINES, piece));
        a.residual[(u64)blockIdx.x * (HIDDEN / 8) + piece] = Eight::from_bf16(packed).times(EMBEDDING_SCALE);
    }
}

// Marks the end of a timed step.
KERNEL end(const __grid_constant__ Launch launch) { launch.await_inputs(); }
