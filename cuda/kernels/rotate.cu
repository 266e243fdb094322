// Readies longer chunks for attention: rotates queries in place and writes keys and values to the
// cache. One block a token.
#include "rotary.cuh"
#include "step.cuh"

constexpr int THREADS = 128, AT_ONCE = THREADS / HEAD_LANES, ROTATED = HEADS + KV_HEADS;

struct Arguments : Launch {
    Rotary rotary;
    bf16* qkv;
    u8* cache;
};

KERNEL __launch_bounds__(THREADS) rotate(ARGUMENTS a) {
    a.admit_next();
    Token token = a.step->token[blockIdx.x];
    Rotation rotation(a.rotary, token.position);
    a.await_inputs();
    if (token.splits) return;

    bf16* row = a.qkv + (u64)blockIdx.x * QKV_WIDTH;
    int piece = threadIdx.x % HEAD_LANES, first_head = threadIdx.x / HEAD_LANES, line = token.position % PAGE_TOKENS;
    uint4 heads[div_ceil(ROTATED, AT_ONCE)] = {};
    UNROLL for (int i = 0; i * AT_ONCE < ROTATED; i++)
        if (first_head + i * AT_ONCE < ROTATED) heads[i] = ((uint4*)row)[threadIdx.x + i * THREADS];

    for (int head = first_head; head < KV_HEADS; head += AT_ONCE) {
        u8* values = a.cache + page_offset(token.page, head) + VALUES;
        *(uint4*)(values + key_offset(line, piece)) = load_value_piece(row + (ROTATED + head) * HEAD_DIM, piece);
        // Attention weighs the rest of the page by zero, which would not cancel a stale NaN.
        if (token.ends_chunk)
            for (int rest = line + 1; rest < PAGE_TOKENS; rest++) *(uint4*)(values + key_offset(rest, piece)) = {};
    }
    UNROLL for (int i = 0; i * AT_ONCE < ROTATED; i++) {
        int head = first_head + i * AT_ONCE;
        uint4 rotated = rotation.apply(heads[i], head >= HEADS);
        if (head < HEADS) ((uint4*)row)[threadIdx.x + i * THREADS] = rotated;
        else if (head < ROTATED) *(uint4*)(a.cache + page_offset(token.page, head - HEADS) + key_offset(line, piece)) = rotated;
    }
}
