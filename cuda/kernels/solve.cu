// The part of Gated DeltaNet's longer chunks that needs no state: it convolves each stride, and solves
// for how its tokens' changes depend on one another. strides.cuh says what it leaves.
//
// Persistent warpgroups take one key head of one stride at a time, in order, while scan.cu follows
// on any multiprocessors that they leave free.
#include "strides.cuh"

constexpr int WARPGROUPS = SOLVE_THREADS / 128, GATE_COLUMNS = div_ceil(2 * VALUE_HEADS, 64) * 64;

struct Arguments : Batch {
    const float* gates;
};

// A warpgroup's shared memory.
struct Tiles {
    KeyTiles keys;
    u8 coupling[BLOCK], inverse[BLOCK];
};
static_assert(sizeof(Tiles) * WARPGROUPS == SOLVE_SHARED);

struct alignas(8) TokenGates {
    float rates[STRIDE], log_decays[STRIDE];  // the second since the stride began
};

DEVICE void meet() { meet(1 + threadIdx.x / 128, 128); }

// One warp calls it, two tokens to a lane.
DEVICE void open_gates(const Arguments& a, u64 first_token, int tokens, int head, TokenGates& to, Decays& decays) {
    Gates gates(a, head);
    int lane = threadIdx.x % 32;
    float logs[2];
    UNROLL for (int i = 0; i < 2; i++) {
        int token = 2 * lane + i;
        const float* projected = a.gates + (first_token + min(token, tokens - 1)) * GATE_COLUMNS + rate_column(head);
        float rate = logistic(projected[0]), log = gates.log_decay(projected[RATIO]);
        to.rates[token] = token < tokens ? rate : 0, logs[i] = token < tokens ? log : 0;
    }
    float through = logs[0] + logs[1];
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        float before = __shfl_up_sync(ALL_LANES, through, gap);
        if (lane >= gap) through += before;
    }
    float all = __shfl_sync(ALL_LANES, through, 31);
    UNROLL for (int i = 0; i < 2; i++) {
        float log = to.log_decays[2 * lane + i] = i ? through : through - logs[1];
        decays.so_far[2 * lane + i] = power_of_two(log), decays.carry[2 * lane + i] = power_of_two(all - log);
    }
}

// One warp calls it. A thread takes eight channels of half the stride, a few tokens at a time while
// the next are fetched. Queries and keys go to `near` as well as to `far`.
DEVICE void convolve_part(const Arguments& a, const Chunk& chunk, Span span, int head, int part, u8* near, u8* far) {
    constexpr int AT_ONCE = 4, ROW = PROJECTED_WIDTH / 8;
    int piece = threadIdx.x % 16, first = threadIdx.x % 32 / 16 * (STRIDE / 2);
    const uint4* rows = (const uint4*)a.row(chunk.first_token + span.start + first, head, part) + piece;
    uint4 next[AT_ONCE];
    auto fetch = [&](int done) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) next[i] = done + i < min(span.tokens - first, STRIDE / 2) ? __ldcs(rows + (done + i) * ROW) : uint4{};
    };
    fetch(0);
    Eight window[HISTORY + AT_ONCE];
    float4 taps[8];
    UNROLL for (int c = 0; c < 8; c++) taps[c] = a.taps_of(head, part)[piece * 8 + c];
    UNROLL for (int i = 0; i < HISTORY; i++)
        window[i] = Eight::from_bf16(a.input<uint4>(chunk, span.start + min(first, span.tokens) + i - HISTORY, head, part, piece));
    int half = piece / 8 * (part == VALUE ? BLOCK : 2 * BLOCK);
    ROLLED for (int done = 0; done < STRIDE / 2; done += AT_ONCE) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) window[HISTORY + i] = Eight::from_bf16(next[i]);
        fetch(done + AT_ONCE);
        Eight x[AT_ONCE];
        UNROLL for (int i = 0; i < AT_ONCE; i++)
            UNROLL for (int c = 0; c < 8; c++) x[i].at[c] = convolve(taps[c], window[i].at[c], window[i + 1].at[c], window[i + 2].at[c], window[i + 3].at[c]);
        UNROLL for (int i = 0; i < HISTORY; i++) window[i] = window[AT_ONCE + i];
        if (part != VALUE) {
            // Shuffles keep their order, so the tokens' sums go in step.
            float squares[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) squares[i] = x[i].squares();
            UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) squares[i % AT_ONCE] += __shfl_xor_sync(ALL_LANES, squares[i % AT_ONCE], 1 << i / AT_ONCE);
            UNROLL for (int i = 0; i < AT_ONCE; i++) x[i] = x[i].times(inverse_length(squares[i]) * (part == QUERY ? QUERY_SCALE : 1));
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            int at = half + swizzled(first + done + i, piece);
            *(uint4*)(far + at) = x[i].to_bf16();
            if (part != VALUE) *(uint4*)(near + at) = x[i].to_bf16();
        }
    }
}

// Writes a 64 by 64 product, packed, as a block.
DEVICE void store_block(u8* block, const Packed& packed) {
    int line = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 16;
    UNROLL for (int k = 0; k < 4; k++) store_matrices<false>(shared_address(block) + swizzled(line, 2 * k + threadIdx.x % 32 / 16), packed[k]);
}

// The same in global memory, by way of the warp's own lines of `spare`.
DEVICE void send_block(u8* to, u8* spare, const Packed& packed) {
    store_block(spare, packed);
    __syncwarp();
    int first = threadIdx.x % 128 / 32 * 128 + threadIdx.x % 32;
    UNROLL for (int i = 0; i < 4; i++) ((uint4*)to)[first + 32 * i] = ((const uint4*)spare)[first + 32 * i];
    __syncwarp();
}

// sum (+)= a b in f16, all 64 by 64
DEVICE void multiply_square(float (&sum)[32], const Packed& a, const u8* b, bool adds) {
    begin_products();
    UNROLL for (int k = 0; k < 4; k++) {
        bool add = adds || k;
        WGMMA(32, "m64n64k16.f32.f16.f16", "%37", "{%32, %33, %34, %35}, %36, add, 1, 1, 1", FOUR(a[k]),
              "l"(describe(shared_address(b), BLOCK) + (k * 16 * LINE >> 4)));
    }
    commit_products();
    await_products(sum);
}

// The row and the first column of the thread's sums 2i and 2i + 1.
DEVICE int row_of(int i) { return product_row() % 64 + i % 2 * 8; }
DEVICE int column_of(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2; }

// Token i's change is its own part plus the coupling C times earlier changes, so `solve` is the
// inverse of 1 - C, times the rates. From the inverse T of the diagonal blocks of one size, that of
// twice the size is T + T C T, with C cut down to what lies between two such blocks. No entry passes
// one, so f16 holds them.
DEVICE void solve_head(Tiles& tiles, const TokenGates& gates, ValueTiles& to) {
    float key_key[32], query_key[32], inverse[32];
    u64 keys = describe(shared_address(&tiles.keys));
    begin_products();
    UNROLL for (int k = 0; k < WIDTH / 16; k++) {
        multiply<false>(key_key, keys + key_step(k), keys + key_step(k), k);
        multiply<false>(query_key, keys + (BLOCK >> 4) + key_step(k), keys + key_step(k), k);
    }
    commit_products();
    await_products(key_key), await_products(query_key);

    Packed coupling, packed;
    UNROLL for (int i = 0; i < 16; i++) {
        int row = row_of(i);
        float2 logs = columns(gates.log_decays, i / 2);
        float coupled[2], mixed[2];
        UNROLL for (int b = 0; b < 2; b++) {
            int column = column_of(i) + b;
            float decay = column <= row ? power_of_two(gates.log_decays[row] - (b ? logs.y : logs.x)) : 0;
            mixed[b] = decay * query_key[2 * i + b], coupled[b] = column < row ? -gates.rates[row] * decay * key_key[2 * i + b] : 0;
            inverse[2 * i + b] = column == row ? 1 : (column ^ row) == 1 ? coupled[b] : 0;
        }
        coupling[i / 4][i % 4] = pack_f16(coupled[0], coupled[1]), packed[i / 4][i % 4] = pack_bf16(mixed[0], mixed[1]);
    }
    send_block(to.mix, tiles.inverse, packed);
    store_block(tiles.coupling, coupling);

    ROLLED for (u32 size = 2; size < STRIDE; size *= 2) {
        UNROLL for (int i = 0; i < 16; i++) packed[i / 4][i % 4] = pack_f16(inverse[2 * i], inverse[2 * i + 1]);
        store_block(tiles.inverse, packed);
        fence_before_barrier(), meet();
        float between[32];
        multiply_square(between, packed, tiles.coupling, false);
        UNROLL for (int i = 0; i < 16; i++)
            packed[i / 4][i % 4] = (row_of(i) ^ column_of(i)) - size < size ? pack_f16(between[2 * i], between[2 * i + 1]) : 0;
        multiply_square(inverse, packed, tiles.inverse, true);
        meet();
    }
    UNROLL for (int i = 0; i < 16; i++) {
        float2 rates = columns(gates.rates, i / 2);
        packed[i / 4][i % 4] = pack_bf16(inverse[2 * i] * rates.x, inverse[2 * i + 1] * rates.y);
    }
    send_block(to.solve, tiles.inverse, packed);
}

KERNEL __launch_bounds__(SOLVE_THREADS, 1) solve(ARGUMENTS a) {
    __shared__ TokenGates all_gates[WARPGROUPS][RATIO];
    int warp = warp_index(), lane = threadIdx.x % 32;
    Tiles& tiles = ((Tiles*)dynamic_shared())[warp / 4];
    TokenGates* gates = all_gates[warp / 4];
    __shared__ Chunk chunks[BATCH_CHUNKS];
    static_assert(BATCH_CHUNKS == 32);
    if (warp == 0) chunks[lane] = a.chunk(min(lane, a.chunks - 1));
    __syncthreads();
    // The scan reads the projection on the strength of this wait.
    a.await_inputs();
    a.admit_next();

    ROLLED for (int item = warp / 4 * gridDim.x + blockIdx.x;; item += WARPGROUPS * gridDim.x) {
        int first_head = item % KEY_HEADS * RATIO, stride = chunks[0].first_stride + item / KEY_HEADS;
        int earlier = __popc(__ballot_sync(ALL_LANES, chunks[lane].first_stride + strides(chunks[lane]) <= stride));
        if (earlier == BATCH_CHUNKS) return;
        const Chunk& chunk = chunks[earlier];
        Span span(chunk, stride - chunk.first_stride);
        Solved& solved = a.solved[item];
        // Warpgroups start at different parts, which gives each scheduler some of each.
        ROLLED for (int task = (warp + warp / 4) % 4; task < VALUE + RATIO; task += 4) {
            int part = min(task, VALUE), own = task - part, first_token = chunk.first_token + span.start;
            UNROLL for (int i = 0; i < 4; i++) prefetch_line(a.row(first_token + min(16 * i + lane / 2, span.tokens - 1), first_head + own, part) + lane % 2 * 64);
            if (part == VALUE) open_gates(a, first_token, span.tokens, first_head + own, gates[own], solved.heads[own].decays);
            u8* far = part == VALUE ? solved.heads[own].tiles.values[0] : solved.keys.halves[0][part == QUERY];
            convolve_part(a, chunk, span, first_head + own, part, tiles.keys.halves[0][part == QUERY], far);
        }
        fence_before_barrier(), meet();
        ROLLED for (int i = 0; i < RATIO; i++) solve_head(tiles, gates[i], solved.heads[i].tiles);
        meet();
        if (threadIdx.x % 128 < RATIO) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(&solved.heads[threadIdx.x % 128].ready) : "memory");
    }
}
