// Answers reads by the rule of baton_model::sampling. A cluster of blocks holds a row of logits in
// shared memory, so that every pass after the first reads no other.
#include "cluster.cuh"
#include "numbers.cuh"
#include "step.cuh"

constexpr int BLOCKS = SAMPLE_BLOCKS, THREADS = SAMPLE_THREADS, WARPS = BLOCKS * THREADS / 32;
constexpr int SHARE = div_ceil(VOCAB, 32 * BLOCKS) * 32, LOGITS_WIDTH = div_ceil(VOCAB, 64) * 64;

// A read's `baton_model::Steering`. Each list is an index in the words that these records begin, or zero.
struct Steering {
    u32 allowed, repeated, offsets, offset_count;
    float repetition;
};

struct Arguments : Launch {
    const float* logits;
    int* drawn;
    const Steering* steerings;  // in host memory; a step that is steered draws only once they are given
};

// Reductions over the cluster. Every thread gets the same result, summed in a fixed order.
struct Cluster {
    u64 (*exchange)[WARPS];
    int turn = 0;

    template <class T, class Join>
    DEVICE T reduce(T value, Join join) {
        auto over_warp = [&] {
            UNROLL for (int gap = 16; gap; gap /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, gap));
        };
        over_warp();
        int lane = threadIdx.x % 32;
        u64* values = exchange[turn ^= 1];
        u64* mine = values + blockIdx.x % BLOCKS * (THREADS / 32) + threadIdx.x / 32;
        if (lane < BLOCKS) {
            asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(lane));
            *(T*)mine = value;
        }
        sync_cluster();
        value = *(T*)(values + lane);
        UNROLL for (int i = 32; i < WARPS; i += 32) value = join(value, *(T*)(values + lane + i));
        over_warp();
        return value;
    }
    DEVICE float sum(float value) {
        return reduce(value, [](float a, float b) { return a + b; });
    }
    DEVICE u64 most(u64 value) {
        return reduce(value, [](u64 a, u64 b) { return a > b ? a : b; });
    }
};

// A value and its token in one number. Larger values, and then lower ids, come out on top.
DEVICE u64 candidate(float value, int token) { return (u64)to_rank(value) << 32 | (u32)~token; }
DEVICE int token_of(u64 candidate) { return ~(u32)candidate; }
DEVICE float value_of(u64 candidate) { return from_rank(candidate >> 32); }

// The block's share of the row. A thread always has the same fours of it.
DEVICE float4* held() { return (float4*)dynamic_shared<16>(); }
DEVICE int first_token() { return blockIdx.x % BLOCKS * SHARE; }

// Calls `visit` with each of the thread's values and its token, and keeps what it leaves if it WRITES.
template <bool WRITES = false, class Visit>
DEVICE void each(Visit visit) {
    _Pragma("unroll 2") for (int four = threadIdx.x; four < SHARE / 4; four += THREADS) {
        float4 x = held()[four];
        int token = first_token() + 4 * four;
        visit(x.x, token), visit(x.y, token + 1), visit(x.z, token + 2), visit(x.w, token + 3);
        if (WRITES) held()[four] = x;
    }
}

DEVICE void load(const float* logits) {
    for (int four = threadIdx.x; four < SHARE / 4 && first_token() + 4 * four < VOCAB; four += THREADS)
        copy_16(shared_address(held() + four), logits + first_token() + 4 * four);
    await_copies();
    each<true>([](float& x, int token) { x = token < VOCAB ? x * LOGIT_SCALE : MINUS_INFINITY; });
}

// Calls `change` with the values whose bits in a list of words are as `wanted`.
template <class Change>
DEVICE void change_listed(const u32* words, bool wanted, Change change) {
    __shared__ u32 own[SHARE / 32];
    for (int word = threadIdx.x; word < SHARE / 32 && first_token() + 32 * word < VOCAB; word += THREADS) own[word] = words[first_token() / 32 + word];
    __syncthreads();
    each<true>([&](float& x, int token) {
        if (token < VOCAB && (own[(token - first_token()) / 32] >> token % 32 & 1) == wanted) change(x);
    });
    __syncthreads();
}

DEVICE void steer(const u32* words, Steering steering) {
    if (steering.repeated) change_listed(words + steering.repeated, true, [&](float& x) { x = x > 0 ? x / steering.repetition : x * steering.repetition; });
    __syncthreads();
    for (u32 i = threadIdx.x; i < steering.offset_count; i += THREADS) {
        const u32* pair = words + steering.offsets + 2 * i;
        if (u32 at = pair[0] - first_token(); at < SHARE) ((float*)held())[at] += __uint_as_float(pair[1]);
    }
    __syncthreads();
    if (steering.allowed) change_listed(words + steering.allowed, false, [](float& x) { x = MINUS_INFINITY; });
}

__device__ __noinline__ float gumbel(u64 key, int token) {
    u64 x = key + token + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return -logf(-logf(((u32)((x ^ x >> 31) >> 41) + 0.5f) * (1.0f / (1 << 23))));
}

// The best of the candidates below `limit`.
DEVICE u64 best_below(Cluster& cluster, u64 limit) {
    u64 best = 0;
    each([&](float x, int token) {
        if (u64 next = candidate(x, token); token < VOCAB && next < limit && next > best) best = next;
    });
    return cluster.most(best);
}

// The cut that keeps the largest masses whose count, or else whose sum, reaches `goal`. Masses lie in
// [0, 1], where floats order as their bits, so it is found bit by bit.
template <bool BY_COUNT>
DEVICE float find_cut(Cluster& cluster, float goal) {
    u32 cut = 0;
    ROLLED for (u32 bit = 1 << 29; bit; bit /= 2) {
        float kept = 0, trial = __uint_as_float(cut | bit);
        each([&](float mass, int) { kept += mass >= trial ? (BY_COUNT ? 1.0f : mass) : 0.0f; });
        kept = cluster.sum(kept);
        if (kept >= goal) cut |= bit;
        if (BY_COUNT && kept == goal) break;
    }
    return __uint_as_float(cut);
}

DEVICE int draw(Cluster& cluster, const Read& read, u64 best) {
    float sharpness = fminf(LOG2_E / read.temperature, 1e30f), total = 0, cut = read.min_p;
    each<true>([&](float& x, int) { x = power_of_two((x - value_of(best)) * sharpness); });
    if (read.top_k && read.top_k < VOCAB) cut = fmaxf(cut, find_cut<true>(cluster, read.top_k));
    if (read.top_p < 1) {
        each([&](float mass, int) { total += mass >= cut ? mass : 0.0f; });
        cut = fmaxf(cut, find_cut<false>(cluster, cluster.sum(total) * read.top_p));
    }
    // The noise spans less than 20, so it cannot lift a mass below e^-20 past the best one's.
    cut = fmaxf(cut, 2e-9f);
    u64 winner = candidate(MINUS_INFINITY, token_of(best));
    each([&](float mass, int token) {
        if (mass >= cut) winner = max(winner, candidate(__logf(mass) + gumbel(read.noise_key, token), token));
    });
    return token_of(cluster.most(winner));
}

KERNEL __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 2) sample(ARGUMENTS a) {
    __shared__ u64 exchange[2][WARPS];
    a.admit_next();
    u64 row = blockIdx.x / BLOCKS;
    bool real = row < a.step->reads && (a.steerings || !a.step->steered), writes = blockIdx.x % BLOCKS == 0 && threadIdx.x == 0;
    Read read = real ? a.step->read[row] : Read{};
    Answer& answer = a.step->answer[row];
    if (real) sync_cluster();
    a.await_inputs();
    if (!real) return;

    const float* logits = a.logits + row * LOGITS_WIDTH;
    load(logits);
    Cluster cluster{exchange};
    u64 best = best_below(cluster, ~0ull);
    float most = value_of(best), log_total = 0;
    if (read.logprobs >= 0) {
        each([&](float x, int) { log_total += __expf(x - most); });
        log_total = logf(cluster.sum(log_total));
        u64 next = best;
        ROLLED for (int place = 0; place < read.logprobs; place++) {
            if (place) next = best_below(cluster, next);
            if (writes) answer.top_tokens[place] = token_of(next), answer.top_logprobs[place] = value_of(next) - most - log_total;
        }
    }
    if (a.steerings) {
        steer((const u32*)a.steerings, a.steerings[row]);
        best = best_below(cluster, ~0ull);
    }
    int token = read.given >= 0 ? read.given : read.temperature > 0 ? draw(cluster, read, best) : token_of(best);
    if (!writes) return;
    answer.token = token;
    if (read.logprobs >= 0) answer.logprob = __fmul_rn(logits[token], LOGIT_SCALE) - most - log_total;
    if (read.given < 0) a.drawn[read.row] = token;
}
