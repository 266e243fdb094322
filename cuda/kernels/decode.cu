// Attention for tokens that are alone in their chunks, with their rotation and cache write.
//
// A block takes one split for one KV head, whose query heads are the rows of its products. Each
// warp takes 16 keys of every page. Pages are fetched before the token's own key exists, so the
// block that holds the last page puts that key in. merge.cu joins the splits.
#include "rotary.cuh"
#include "step.cuh"

constexpr int WARPS = 4, THREADS = WARPS * 32, WARP_KEYS = PAGE_TOKENS / WARPS, AT_ONCE = THREADS / HEAD_LANES;
constexpr int HALVES = div_ceil(GROUP, 8);  // of a product's 16 rows that are in use
constexpr float EXPONENT = ATTENTION_SCALE * LOG2_E;

struct Arguments : Launch {
    Rotary rotary;
    const bf16* qkv;
    u8* cache;
    float* means;   // of the values, for each split and head
    float* masses;  // their total weights, as powers of two
    const u8* next_cache;  // of the next layer
    int stages;
    int pages_ahead;
    int beside_prefill;  // which has awaited the same inputs, and may still be running
};

struct Shared {
    Barrier landed[MAX_DECODE_STAGES];
    uint4 queries[8 * HALVES][HEAD_LANES + 1];
    uint4 own[2][HEAD_LANES];  // key and value
    float reference[WARPS][GROUP], total[WARPS][GROUP];
};

// One warp's attention so far. Lane l has query heads l / 4 and 8 further.
struct Attention {
    u32 queries[HEAD_DIM / 16][4];
    float sum[HEAD_DIM / 8][4] = {};
    float reference[2] = {MINUS_INFINITY, MINUS_INFINITY}, total[2] = {};

    DEVICE Attention(const Shared& shared) {
        UNROLL for (int k = 0; k < HEAD_DIM / 16; k++)
            UNROLL for (int i = 0; i < 4; i++) {
                int head = threadIdx.x % 32 / 4 + i % 2 * 8;
                queries[k][i] = i % 2 < HALVES ? ((const u32*)&shared.queries[head][2 * k + i / 2])[threadIdx.x % 4] : 0;
            }
    }

    // Takes in the first `keys` of the warp's lines of a page.
    DEVICE void add(u32 page, int keys) {
        int lane = threadIdx.x % 32, line = threadIdx.x / 32 * WARP_KEYS + lane % 16;
        float scores[2][4] = {};
        UNROLL for (int k = 0; k < HEAD_DIM / 16; k++) {
            u32 key[4];
            load_matrices(key, page + key_offset(line, 2 * k + lane / 16));
            mma_bf16(scores[0], queries[k], key[0], key[2]);
            mma_bf16(scores[1], queries[k], key[1], key[3]);
        }
        u32 weights[4] = {};
        UNROLL for (int h = 0; h < HALVES; h++) {
            float score[4];
            UNROLL for (int i = 0; i < 4; i++)
                score[i] = i / 2 * 8 + lane % 4 * 2 + i % 2 < keys ? scores[i / 2][2 * h + i % 2] * EXPONENT : MINUS_INFINITY;
            float next = fmaxf(reference[h], max_over<4>(fmaxf(fmaxf(score[0], score[1]), fmaxf(score[2], score[3]))));
            float correction = power_of_two(reference[h] - next);
            reference[h] = next;
            total[h] *= correction;
            UNROLL for (int i = 0; i < 4; i++) total[h] += score[i] = power_of_two(score[i] - next);
            weights[h] = pack_bf16(score[0], score[1]), weights[h + 2] = pack_bf16(score[2], score[3]);
            UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) sum[n][2 * h] *= correction, sum[n][2 * h + 1] *= correction;
        }
        UNROLL for (int n = 0; n < HEAD_DIM / 16; n++) {
            u32 value[4];
            load_matrices_transposed(value, page + VALUES + key_offset(line, 2 * n + lane / 16));
            mma_bf16(sum[2 * n], weights, value[0], value[1]);
            mma_bf16(sum[2 * n + 1], weights, value[2], value[3]);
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

// Puts the token's key and value in its page, cached and staged, and clears the values that the
// warp would weigh by zero.
DEVICE void insert(const Shared& shared, u8* cached, u8* staged, int line) {
    int part = threadIdx.x % 32 / HEAD_LANES, piece = threadIdx.x % HEAD_LANES;
    if (part < 2) {
        int offset = part * VALUES + key_offset(line, piece);
        *(uint4*)(cached + offset) = *(uint4*)(staged + offset) = shared.own[part][piece];
    }
    for (int rest = line + 1 + part; rest <= (line | (WARP_KEYS - 1)); rest += 32 / HEAD_LANES)
        *(uint4*)(staged + VALUES + key_offset(rest, piece)) = {};
    __syncwarp();
}

// Joins the warps' results, through the stages' memory.
DEVICE void store(const Arguments& a, Shared& shared, const Attention& attention, u64 first_head) {
    auto sums = (float(*)[GROUP][HEAD_DIM + 4])dynamic_shared();
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL for (int h = 0; h < HALVES; h++) {
        int head = lane / 4 + 8 * h;
        float total = sum_over<4>(attention.total[h]);
        if (head >= GROUP) continue;
        if (lane % 4 == 0) shared.reference[warp][head] = attention.reference[h], shared.total[warp][head] = total;
        UNROLL for (int n = 0; n < HEAD_DIM / 8; n += 2)
            *(float4*)&sums[warp][head][interleaved(8 * n + lane % 4 * 2)] = {
                attention.sum[n][2 * h], attention.sum[n][2 * h + 1], attention.sum[n + 1][2 * h], attention.sum[n + 1][2 * h + 1]};
    }
    __syncthreads();
    int piece = threadIdx.x % HEAD_LANES;
    for (int head = threadIdx.x / HEAD_LANES; head < GROUP; head += AT_ONCE) {
        float reference = MINUS_INFINITY, total = 0;
        Eight sum = {};
        UNROLL for (int w = 0; w < WARPS; w++) reference = fmaxf(reference, shared.reference[w][head]);
        UNROLL for (int w = 0; w < WARPS; w++) {
            float share = power_of_two(shared.reference[w][head] - reference);
            Eight part = ((const Eight*)sums[w][head])[piece];
            total += share * shared.total[w][head];
            UNROLL for (int i = 0; i < 8; i++) sum.at[i] += share * part.at[i];
        }
        ((Eight*)a.means)[(first_head + head) * HEAD_LANES + piece] = sum.times(reciprocal(total));
        if (piece == 0) a.masses[first_head + head] = reference + __log2f(total);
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
    auto fetch = [&](int page, int slot) {
        shared.landed[slot].expect(PAGE_HEAD_BYTES);
        copy_bulk(shared_address(dynamic_shared()) + slot * PAGE_HEAD_BYTES, a.cache + page_offset(page, kv_head),
                  PAGE_HEAD_BYTES, shared.landed[slot], read_once());
    };
    if (threadIdx.x < min(a.stages, split.pages)) {
        shared.landed[threadIdx.x].init(1), publish_barriers();
        fetch(pages[threadIdx.x], threadIdx.x);
    }
    u8* last_page = a.cache + page_offset(pages[split.pages - 1], kv_head);
    int keys = split.position + 1 - split.first_key;
    Rotation rotation(a.rotary, split.position);
    if (!a.beside_prefill) a.await_inputs();
    prepare(a, shared, rotation, split.token, kv_head, keys <= split.pages * PAGE_TOKENS);

    Attention attention(shared);
    Ring ring;
    keys -= warp_index() * WARP_KEYS;
    for (int page = 0; page < split.pages; page++, keys -= PAGE_TOKENS, ring.advance(a.stages)) {
        bool refills = threadIdx.x == 0 && page + a.stages < split.pages;
        int next = refills ? pages[page + a.stages] : 0;
        u8* staged = dynamic_shared() + ring.slot * PAGE_HEAD_BYTES;
        shared.landed[ring.slot].wait(ring.lap);
        if (keys > 0 && keys <= WARP_KEYS) insert(shared, last_page, staged, split.position % PAGE_TOKENS);
        if (keys > 0) attention.add(shared_address(staged), keys);
        __syncthreads();
        if (refills) fetch(next, ring.slot);
    }
    // Memory is about to fall idle. Of the next layer's pages, the ring will take the first in good time.
    if (int page = a.stages + threadIdx.x; threadIdx.x < a.pages_ahead && page < split.pages)
#ifdef LAST
        { u64 policy; asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(a.next_cache + page_offset(pages[page], kv_head)), "r"(PAGE_HEAD_BYTES), "l"(policy) : "memory"); }
#else
        prefetch(a.next_cache + page_offset(pages[page], kv_head), PAGE_HEAD_BYTES);
#endif
    store(a, shared, attention, (u64)index * HEADS + kv_head * GROUP);
    if (a.beside_prefill && blockIdx.x == 0) a.await_inputs();
}
