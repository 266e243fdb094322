// Answers reads by the rule of baton_model::sampling. A cluster of blocks holds a row of logits in
// its registers, so that every pass after the first reads no memory.
#include "cluster.cuh"
#include "numbers.cuh"
#include "step.cuh"

constexpr int BLOCKS = SAMPLE_BLOCKS, THREADS = SAMPLE_THREADS, WARPS = BLOCKS * THREADS / 32;
constexpr int EACH = div_ceil(VOCAB, BLOCKS * THREADS), LOGITS_WIDTH = div_ceil(VOCAB, 64) * 64;

struct Arguments : Launch {
    const float* logits;
    int* drawn;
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

DEVICE int token_at(int i) { return (i * BLOCKS + blockIdx.x % BLOCKS) * THREADS + threadIdx.x; }

__device__ __noinline__ float gumbel(u64 key, int token) {
    u64 x = key + token + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return -logf(-logf(((u32)((x ^ x >> 31) >> 41) + 0.5f) * (1.0f / (1 << 23))));
}

// The best of the candidates below `limit`.
DEVICE u64 best_below(Cluster& cluster, const float (&x)[EACH], u64 limit) {
    u64 best = 0;
    UNROLL for (int i = 0; i < EACH; i++)
        if (u64 next = candidate(x[i], token_at(i)); token_at(i) < VOCAB && next < limit && next > best) best = next;
    return cluster.most(best);
}

// Clears all but the largest masses whose count, or else whose sum, reaches `goal`. Masses lie in
// [0, 1], where floats order as their bits, so the cut is found bit by bit.
template <bool BY_COUNT>
DEVICE void keep_largest(Cluster& cluster, float (&mass)[EACH], float goal) {
    u32 cut = 0;
    ROLLED for (u32 bit = 1 << 29; bit; bit /= 2) {
        float kept = 0, trial = __uint_as_float(cut | bit);
        UNROLL for (int i = 0; i < EACH; i++) kept += mass[i] >= trial ? (BY_COUNT ? 1.0f : mass[i]) : 0.0f;
        kept = cluster.sum(kept);
        if (kept >= goal) cut |= bit;
        if (BY_COUNT && kept == goal) break;
    }
    UNROLL for (int i = 0; i < EACH; i++) mass[i] = mass[i] >= __uint_as_float(cut) ? mass[i] : 0.0f;
}

DEVICE int draw(Cluster& cluster, float (&x)[EACH], const Read& read, u64 best) {
    float sharpness = fminf(LOG2_E / read.temperature, 1e30f), total = 0;
    UNROLL for (int i = 0; i < EACH; i++) x[i] = power_of_two((x[i] - value_of(best)) * sharpness);
    if (read.top_k && read.top_k < VOCAB) keep_largest<true>(cluster, x, read.top_k);
    if (read.top_p < 1) {
        UNROLL for (int i = 0; i < EACH; i++) total += x[i];
        keep_largest<false>(cluster, x, cluster.sum(total) * read.top_p);
    }
    // The noise spans less than 20, so it cannot lift a mass below e^-20 past the best one's.
    u64 winner = candidate(MINUS_INFINITY, token_of(best));
    UNROLL for (int i = 0; i < EACH; i++)
        if (x[i] > 2e-9f) winner = max(winner, candidate(__logf(x[i]) + gumbel(read.noise_key, token_at(i)), token_at(i)));
    return token_of(cluster.most(winner));
}

KERNEL __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS, 1) sample(ARGUMENTS a) {
    __shared__ u64 exchange[2][WARPS];
    a.admit_next();
    u64 row = blockIdx.x / BLOCKS;
    bool real = row < a.step->reads, writes = blockIdx.x % BLOCKS == 0 && threadIdx.x == 0;
    Read read = real ? a.step->read[row] : Read{};
    Answer& answer = a.step->answer[row];
    sync_cluster();
    a.await_inputs();
    if (!real) return;

    const float* logits = a.logits + row * LOGITS_WIDTH;
    float x[EACH], log_total = 0;
    UNROLL for (int i = 0; i < EACH; i++) x[i] = token_at(i) < VOCAB ? logits[token_at(i)] * LOGIT_SCALE : MINUS_INFINITY;
    Cluster cluster{exchange};
    u64 best = best_below(cluster, x, ~0ull);
    if (read.logprobs >= 0) {
        UNROLL for (int i = 0; i < EACH; i++) log_total += __expf(x[i] - value_of(best));
        log_total = logf(cluster.sum(log_total));
        u64 next = best;
        ROLLED for (int place = 0; place < read.logprobs; place++) {
            if (place) next = best_below(cluster, x, next);
            if (writes) answer.top_tokens[place] = token_of(next), answer.top_logprobs[place] = value_of(next) - value_of(best) - log_total;
        }
    }
    int token = read.given >= 0 ? read.given : read.temperature > 0 ? draw(cluster, x, read, best) : token_of(best);
    if (!writes) return;
    answer.token = token;
    if (read.logprobs >= 0) answer.logprob = __fmul_rn(logits[token], LOGIT_SCALE) - value_of(best) - log_total;
    if (read.given < 0) a.drawn[read.row] = token;
}
