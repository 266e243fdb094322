// Writes the rotated keys and the values of longer chunks to the cache. One thread for each eight
// channels of a token's KV head.
#include "rotary.cuh"
#include "step.cuh"

struct Arguments : Launch {
    Rotary rotary;
    const bf16* qkv;
    u8* cache;
};

KERNEL rotate(ARGUMENTS a) {
    a.admit_next();
    u32 head = (blockIdx.x * blockDim.x + threadIdx.x) / HEAD_LANES, kv_head = head % KV_HEADS;
    u32 index = min(head / KV_HEADS, a.step->tokens - 1), piece = threadIdx.x % HEAD_LANES;
    Token token = a.step->token[index];
    Rotation rotation(a.rotary, token.position);
    a.await_inputs();

    const bf16* row = a.qkv + (u64)index * QKV_WIDTH;
    uint4 value = load_value_piece(row, kv_head, piece), key = rotation.apply(load_piece(row, HEADS + kv_head, piece), true);
    if (token.alone || index < head / KV_HEADS) return;
    u64 page = page_offset(token.page, kv_head);
    int line = token.position % PAGE_TOKENS;
    store_cached(a.cache, page + key_offset(line, piece), key);
    store_cached(a.cache, page + VALUES + key_offset(line, piece), value);
    // Attention weighs the rest of the page by zero, which would not cancel a stale NaN.
    if (token.ends_chunk)
        for (int rest = line + 1; rest < PAGE_TOKENS; rest++) store_cached(a.cache, page + VALUES + key_offset(rest, piece), {});
}
