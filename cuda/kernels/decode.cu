// Attention for tokens that are alone in their chunks, with their rotation and cache write.
//
// A block takes one split for one KV head, whose query heads are the columns of its products. Each
// warp takes 16 keys of every page. Pages are fetched before the token's own key exists, so the
// block that holds the last page puts that key in. merge.cu joins the splits.
#include "rotary.cuh"
#include "step.cuh"

constexpr int THREADS = DECODE_THREADS, WARPS = THREADS / 32, WARP_KEYS = PAGE_TOKENS / WARPS, AT_ONCE = THREADS / HEAD_LANES;
constexpr int HALVES = div_ceil(GROUP, 8);  // of eight query heads each
constexpr int STAGE = PAGE_HEAD_BYTES / SHRINK;

struct Arguments : Launch {
    Rotary rotary;
    const bf16* qkv;
    u8* cache;
    float* means;   // of the values, for each split and head
    float* masses;  // their total weights, as powers of two
    Operand output;  // for tokens that are not split
    const u8* next_cache;  // of the next layer
    int stages;
    int pages_ahead;
    int early_blocks;  // that start while memory is idle
    int beside_prefill;  // which has awaited the same inputs, and may still be running
};

struct Shared {
    Barrier landed[MAX_DECODE_STAGES];
    uint4 queries[8 * HALVES][HEAD_LANES + 1];
    uint4 own[2][HEAD_LANES];  // key and value
    Eight gates[GATED ? GROUP : 1][HEAD_LANES];
    float reference[WARPS][GROUP], total[WARPS][GROUP];
};

// One warp's attention so far. Of each eight query heads, lane l has 2 (l % 4) and the next.
struct Attention {
    u32 queries[HALVES][HEAD_DIM / 16][2];
    float sum[HALVES][HEAD_DIM / 16][4] = {}, reference[HALVES][2], total[HALVES][2] = {};

    DEVICE Attention(const Shared& shared) {
        UNROLL for (int h = 0; h < HALVES; h++) {
            reference[h][0] = reference[h][1] = MINUS_INFINITY;
            UNROLL for (int piece = 0; piece < HEAD_LANES; piece++)
                queries[h][piece / 2][piece % 2] = ((const u32*)&shared.queries[8 * h + threadIdx.x % 32 / 4][piece])[threadIdx.x % 4];
        }
    }

    DEVICE void raise_reference(int h, const float (&scores)[4]) {
        UNROLL for (int i = 0; i < 2; i++) {
            float next = fmaxf(reference[h][i], max_over<8, 4>(fmaxf(scores[i], scores[i + 2])));
            float correction = power_of_two(reference[h][i] - next);
            reference[h][i] = next, total[h][i] *= correction;
            UNROLL for (int n = 0; n < HEAD_DIM / 16; n++) sum[h][n][i] *= correction, sum[h][n][i + 2] *= correction;
        }
    }

    // Takes in the first `keys` of the warp's lines of a page.
    DEVICE void add(u32 page, int keys) {
        int lane = threadIdx.x % 32, line = threadIdx.x / 32 * WARP_KEYS + lane % 16;
        float parts[HALVES][2][4] = {};
        u32 values[HEAD_DIM / 16][4];
        UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) {
            u32 key[4];
            load_matrices(key, page + key_offset(line, 2 * k + lane / 16));
            UNROLL for (int h = 0; h < HALVES; h++) mma_bf16(parts[h][k % 2], key, queries[h][k][0], queries[h][k][1]);
        }
        UNROLL for (int n = 0; n < HEAD_DIM / 16; n++) load_matrices_transposed(values[n], page + VALUES + key_offset(line, 2 * n + lane / 16));
        UNROLL for (int h = 0; h < HALVES; h++) {
            float scores[4];
            bool rises = false;
            UNROLL for (int i = 0; i < 4; i++) {
                scores[i] = lane / 4 + i / 2 * 8 < keys ? (parts[h][0][i] + parts[h][1][i]) * EXPONENT : MINUS_INFINITY;
                rises |= scores[i] > reference[h][i % 2] + HEADROOM;
            }
            if (__any_sync(ALL_LANES, rises)) raise_reference(h, scores);
            UNROLL for (int i = 0; i < 4; i++) total[h][i % 2] += scores[i] = power_of_two(scores[i] - reference[h][i % 2]);
            u32 first = transposed(pack_bf16(scores[0], scores[1])), second = transposed(pack_bf16(scores[2], scores[3]));
            UNROLL for (int n = 0; n < HEAD_DIM / 16; n++)
                mma_bf16(sum[h][n], {values[n][0], values[n][2], values[n][1], values[n][3]}, first, second);
        }
    }
};

// Rotates the queries, and the token's key if this split holds it, into shared memory.
DEVICE void prepare(const Arguments& a, Shared& shared, const Rotation& rotation, int token, int kv_head, bool holds_token) {
    constexpr int ROUNDS = div_ceil(8 * HALVES, AT_ONCE);
    const bf16* row = a.qkv + (u64)token * QKV_WIDTH;
    int piece = threadIdx.x % HEAD_LANES, first_head = threadIdx.x / HEAD_LANES;
    uint4 queries[ROUNDS] = {}, own = {};
    UNROLL for (int i = 0; i < ROUNDS; i++)
        if (int head = first_head + i * AT_ONCE; head < GROUP) queries[i] = load_piece(row, kv_head * GROUP + head, piece);
    if (GATED) UNROLL for (int i = 0; i < ROUNDS; i++)
        if (int head = first_head + i * AT_ONCE; head < GROUP) shared.gates[head][piece] = load_gates(row, kv_head * GROUP + head, piece);
    int warp = threadIdx.x / 32;
    if (holds_token && warp == 0) own = load_piece(row, HEADS + kv_head, piece);
    if (holds_token && warp == 1) own = load_value_piece(row, kv_head, piece);
    UNROLL for (int i = 0; i < ROUNDS; i++) {
        uint4 rotated = rotation.apply(queries[i], false);
        if (int head = first_head + i * AT_ONCE; head < 8 * HALVES) shared.queries[head][piece] = rotated;
    }
    if (holds_token && warp == 0) own = rotation.apply(own, true);
    if (warp < 2 && threadIdx.x % 32 < HEAD_LANES) shared.own[warp][piece] = own;
    __syncthreads();
}

// Copies the warp's lines of an FP8 page to their places in a bf16 one.
DEVICE void widen(const u8* narrow, u8* wide) {
    auto offset = [](int i) { return i / 4 * BLOCK + threadIdx.x / 32 * WARP_KEYS * LINE + (i % 4 * 32 + threadIdx.x % 32) * 16; };
    uint2 pieces[8 * HEAD_BLOCKS];
    UNROLL for (int i = 0; i < 8 * HEAD_BLOCKS; i++) pieces[i] = *(const uint2*)(narrow + offset(i) / 2);
    UNROLL for (int i = 0; i < 8 * HEAD_BLOCKS; i++) *(uint4*)(wide + offset(i)) = fp8_to_bf16(pieces[i]);
    __syncwarp();
}

// Puts the token's key and value in its page, cached and staged, and clears the values that the
// warp would weigh by zero.
DEVICE void insert(const Arguments& a, const Shared& shared, u64 page, u8* staged, int line) {
    int part = threadIdx.x % 32 / HEAD_LANES, piece = threadIdx.x % HEAD_LANES;
    for (int half = part; half < 2; half += 32 / HEAD_LANES) {
        int offset = half * VALUES + key_offset(line, piece);
        store_cached(a.cache, page + offset, *(uint4*)(staged + offset) = shared.own[half][piece]);
    }
    for (int rest = line + 1 + part; rest <= (line | (WARP_KEYS - 1)); rest += 32 / HEAD_LANES)
        *(uint4*)(staged + VALUES + key_offset(rest, piece)) = {};
    __syncwarp();
}

// Joins the warps' results, through the stages' memory.
DEVICE void store(const Arguments& a, Shared& shared, const Attention& attention, const Split& split, int kv_head, bool whole) {
    auto sums = (float(*)[GROUP][HEAD_DIM + 4])dynamic_shared();
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2 * HALVES; i++) {
        int h = i / 2, head = 8 * h + lane % 4 * 2 + i % 2;
        float total = sum_over<8, 4>(attention.total[h][i % 2]), *own = sums[warp][head] + interleaved(lane / 4);
        if (head >= GROUP) continue;
        if (lane < 4) shared.reference[warp][head] = attention.reference[h][i % 2], shared.total[warp][head] = total;
        UNROLL for (int piece = 0; piece < HEAD_LANES; piece++) own[interleaved(8 * piece)] = attention.sum[h][piece / 2][piece % 2 * 2 + i % 2];
    }
    __syncthreads();
    int piece = threadIdx.x % HEAD_LANES;
    UNROLL for (int first = 0; first < GROUP; first += AT_ONCE) {
        int head = min(first + threadIdx.x / HEAD_LANES, GROUP - 1);
        float reference = MINUS_INFINITY, total = 0;
        Eight sum = {};
        UNROLL for (int w = 0; w < WARPS; w++) reference = fmaxf(reference, shared.reference[w][head]);
        UNROLL for (int w = 0; w < WARPS; w++) {
            float share = power_of_two(shared.reference[w][head] - reference);
            Eight part = ((const Eight*)sums[w][head])[piece];
            total += share * shared.total[w][head];
            UNROLL for (int i = 0; i < 8; i++) sum.at[i] += share * part.at[i];
        }
        sum = sum.times(reciprocal(total));
        if (GATED) UNROLL for (int i = 0; i < 8; i++) sum.at[i] *= shared.gates[head][piece].at[i];
        // Threads past the last head repeat it, as a whole warp must quantise.
        head += kv_head * GROUP;
        if (HEAD_IS_SPAN && whole) {
            a.output.store(split.token, head * HEAD_LANES + piece, QUERY_WIDTH, sum);
        } else {
            ((Eight*)a.means)[((u64)split.index * HEADS + head) * HEAD_LANES + piece] = sum;
            if (piece == 0) a.masses[split.index * HEADS + head] = reference + __log2f(total);
        }
    }
}

KERNEL __launch_bounds__(THREADS) decode(ARGUMENTS a) {
    __shared__ Shared shared;
    a.admit_next();
    int index = blockIdx.x / KV_HEADS, kv_head = blockIdx.x % KV_HEADS;
    if (index >= a.step->splits) {
        if (index == 0) a.await_inputs();
        return;
    }
    Split split = a.step->split[index];
    const int* pages = a.step->page + split.first_page;
    int keys = split.position + 1 - split.first_key;
    auto fetch = [&](int index, int page, int slot) {
        int bytes = min(PAGE_TOKENS, keys - index * PAGE_TOKENS) * (LINE / SHRINK);
        u32 to = shared_address(dynamic_shared()) + slot * STAGE;
        const u8* from = a.cache + page_offset(page, kv_head) / SHRINK;
        shared.landed[slot].expect(2 * HEAD_BLOCKS * bytes);
        if (bytes == BLOCK / SHRINK) return copy_bulk(to, from, STAGE, shared.landed[slot], read_once());
        UNROLL for (int at = 0; at < STAGE; at += BLOCK / SHRINK) copy_bulk(to + at, from + at, bytes, shared.landed[slot], read_once());
    };
    if (threadIdx.x < min(a.stages, split.pages)) {
        shared.landed[threadIdx.x].init(1), publish_barriers();
        fetch(threadIdx.x, pages[threadIdx.x], threadIdx.x);
    }
    if (int page = threadIdx.x; blockIdx.x < a.early_blocks && page >= a.stages && page < min(2 * a.stages, split.pages))
        prefetch(a.cache + page_offset(pages[page], kv_head) / SHRINK, STAGE);
    u64 last_page = page_offset(pages[split.pages - 1], kv_head);
    Rotation rotation(a.rotary, split.position);
    if (!a.beside_prefill) a.await_inputs();
    bool holds_token = keys <= split.pages * PAGE_TOKENS;
    prepare(a, shared, rotation, split.token, kv_head, holds_token);

    Attention attention(shared);
    Ring ring;
    int own = keys - warp_index() * WARP_KEYS;
    for (int page = 0; page < split.pages; page++, own -= PAGE_TOKENS, ring.advance(a.stages)) {
        bool refills = threadIdx.x == 0 && page + a.stages < split.pages;
        int next = refills ? pages[page + a.stages] : 0;
        u8* staged = dynamic_shared() + ring.slot * STAGE;
        shared.landed[ring.slot].wait(ring.lap);
        if (FP8_CACHE) {
            widen(staged, dynamic_shared() + a.stages * STAGE);
            staged = dynamic_shared() + a.stages * STAGE;
        }
        if (own > 0 && own <= WARP_KEYS) insert(a, shared, last_page, staged, split.position % PAGE_TOKENS);
        if (own > 0) attention.add(shared_address(staged), own);
        __syncthreads();
        if (refills) fetch(page + a.stages, next, ring.slot);
    }
    // Memory is about to fall idle, so L2 is asked for some of the next layer's pages. They are spread
    // through those that the ring will not hold at first, so that memory is kept busy between them.
    if (int later = split.pages - a.stages; threadIdx.x < a.pages_ahead && later > a.pages_ahead) {
        int page = a.stages + (2 * threadIdx.x + 1) * later / (2 * a.pages_ahead);
        prefetch(a.next_cache + page_offset(pages[page], kv_head) / SHRINK, STAGE);
    }
    store(a, shared, attention, split, kv_head, holds_token && split.first_key == 0);
    if (a.beside_prefill && blockIdx.x == 0) a.await_inputs();
}
