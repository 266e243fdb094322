// Norms what a latent model's first projection made of each token: the compressed query for the
// product that expands it, and the compressed key for the cache. One warp for each of the two.
#include "latent.cuh"
#include "step.cuh"

// These norms do not follow the config's.
constexpr float EPS = 1e-6f;
constexpr int KEY_COLUMN = QUERY_RANK ? QUERY_RANK : EXPANDED_WIDTH;

struct Arguments : Launch {
    const bf16* projected;
    const Eight *query_norm, *key_norm;
    const float* frequencies;
    Operand query;
    u8* cache;
};

// Calls `store` with each piece of a normed row, across a warp. Lanes past the end repeat its start.
template <int WIDTH, class Store>
DEVICE void norm(const bf16* row, const Eight* weight, Store store) {
    constexpr int PIECES = WIDTH / 8, ROUNDS = div_ceil(PIECES, 32);
    int lane = threadIdx.x % 32;
    Eight x[ROUNDS];
    float squares = 0;
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        x[i] = Eight::from_bf16(((const uint4*)row)[(32 * i + lane) % PIECES]);
        if (32 * i + lane < PIECES) squares += x[i].squares();
    }
    float inverse = rsqrtf(sum_over<32>(squares) * (1.0f / WIDTH) + EPS);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        int piece = (32 * i + lane) % PIECES;
        Eight scales = weight[piece];
        UNROLL for (int c = 0; c < 8; c++) x[i].at[c] *= inverse * scales.at[c];
        store(piece, x[i]);
    }
}

KERNEL norm_compressed(ARGUMENTS a) {
    a.admit_next();
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, index = warp / 2, lane = threadIdx.x % 32;
    bool real = index < a.step->tokens;
    Token token = real ? a.step->token[index] : Token{};
    a.await_inputs();
    if (!real) return;

    const bf16* row = a.projected + (u64)index * (KEY_COLUMN + HEAD_DIM);
    if (warp % 2) {
#if QUERY_RANK
        norm<QUERY_RANK>(row, a.query_norm, [&](int piece, const Eight& x) { a.query.store(index, piece, QUERY_RANK, x); });
#endif
        return;
    }
    u8* page = a.cache + (u64)token.page * LATENT_PAGE;
    int line = token.position % PAGE_TOKENS;
    uint4 turning = ((const uint4*)(row + KEY_COLUMN + COMPRESSED))[lane % 8];
    norm<COMPRESSED>(row + KEY_COLUMN, a.key_norm, [&](int piece, const Eight& x) { *(uint4*)(page + key_offset(line, piece)) = x.to_bf16(); });
    if (lane < 8) *(uint4*)(page + TURNED_BLOCK + swizzled(line, lane)) = turn_piece(turning, lane, token.position, a.frequencies);
    // Attention weighs the rest of the page by zero, which would not cancel a stale NaN. A lone token
    // finds it cleared, unless it starts the page.
    if (!token.ends_chunk || (token.alone && line > 0)) return;
    for (int block = 0; block < TURNED_BLOCK; block += BLOCK)
        for (int at = (line + 1) * LINE + lane * 16; at < BLOCK; at += 32 * 16) *(uint4*)(page + block + at) = {};
}
