// Adds a bias to the projected queries, keys and values. One block a token.
#include "numbers.cuh"
#include "step.cuh"

struct Arguments : Launch {
    uint4* rows;
    const Eight* bias;
    int pieces;  // in a row
};

KERNEL add_bias(ARGUMENTS a) {
    a.admit_next();
    bool real = blockIdx.x < a.step->tokens;
    a.await_inputs();
    for (int piece = threadIdx.x; real && piece < a.pieces; piece += blockDim.x) {
        uint4& packed = a.rows[(u64)blockIdx.x * a.pieces + piece];
        Eight x = Eight::from_bf16(packed), bias = a.bias[piece];
        UNROLL for (int i = 0; i < 8; i++) x.at[i] += bias.at[i];
        packed = x.to_bf16();
    }
}
