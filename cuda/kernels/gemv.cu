// Products for a step of at most eight tokens, where the time goes to reading weights and to the
// gaps between kernels. So each does its neighbours' work too: the norm before it, the choice of
// experts, and the gate or the addition to the residual stream after it.
//
// A block takes tiles of 16 weight rows. Its warps split a tile's depth into units of one line a
// row, each warp with a ring of its own that it fills before its inputs are ready. Activations stay
// in 16 bits: bf16, or beside FP8 weights f16 with a scale for each 128 channels.
#include "guess.cuh"

constexpr int WARPS = GEMV_WARPS, TILE_ROWS = 16, UNIT = TILE_ROWS * LINE, MAX_SLOTS = GEMV_SLOTS;
constexpr int UNIT_CHANNELS = FP8 ? 128 : 64, DEPTH = CHANNELS / UNIT_CHANNELS, SPANS = div_ceil(CHANNELS, 128);

// About how long memory takes to give every block one unit.
constexpr int PACE_CYCLES = 120;

constexpr int STAGED_ROW = CHANNELS * 2 + GEMV_ROW_GAP;

// ADD reads bf16 rows. The others norm the residual stream.
enum Sink { STORE_BF16, STORE_F32, GATE, ADD, ROUTE };
constexpr bool CHOOSES = ROUTED && SINK == GATE, COMBINES = ROUTED && SINK == ADD;
constexpr int ACROSS = COLUMNS / TILE_ROWS, TILES_PER_ITEM = SINK == GATE ? 2 : 1;

struct Arguments : Launch {
    Matrices weights;
    u8* input;
    const Eight* norm;
    const float* router_logits;
    const float* router_bias;
    u32* expert_load;
    u8* output;
    int slots;  // in each warp's ring
    int by_reads;
    int paced;  // it starts long before its inputs are ready
#if SINK == 4
    Guess guess;
#endif
};

// A router has a block for each tile, then as many for the next layer's, and then those that fetch.
struct Task {
    const u8* weights;
    const Eight* norm;
    u8* output;

    DEVICE Task(const Arguments& a) : weights(a.weights.blocks), norm(a.norm), output(a.output) {
#if SINK == 4
        if (blockIdx.x >= ACROSS) weights = a.guess.next_router, norm = a.guess.next_norm, output = (u8*)a.guess.logits;
#endif
    }
};

template <int TOKENS>
struct Routing {
    static constexpr int ALL = EXPERTS + SHARED_EXPERT;

    int count;
    unsigned short experts[TOKENS * TOP_K];  // that any token picked
    alignas(8) signed char slot[ALL][8];  // of each expert for each token, or -1
    float weight[TOKENS * TOP_K];

    DEVICE void clear() {
        for (int expert = threadIdx.x; expert < ALL; expert += blockDim.x) *(u64*)slot[expert] = ~0ull;
        __syncthreads();
    }

    DEVICE void choose(const Arguments& a, int tokens) {
        int token = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (token < tokens) {
            Logits logits;
            load_logits(logits, a.router_logits, token);
            Choice choice = choose_experts(logits, a.router_bias, 0, CHOOSES && blockIdx.x == gridDim.x - 1 ? a.expert_load : nullptr);
            if (lane < TOP_K) slot[choice.expert][token] = lane, weight[token * TOP_K + lane] = choice.weight;
            if (TOKENS == 1 && lane < TOP_K) experts[lane] = choice.expert;
        }
        __syncthreads();
        if (TOKENS == 1) return;
        if (token == 0) {
            int found = 0;
            UNROLL for (int i = 0; i < div_ceil(ALL, 32); i++) {
                int expert = lane + 32 * i;
                bool picked = expert < ALL && ~*(u64*)slot[expert];
                u32 all = __ballot_sync(ALL_LANES, picked);
                if (picked) experts[found + __popc(all & ((1u << lane) - 1))] = expert;
                found += __popc(all);
            }
            if (lane == 0) count = found;
        }
        __syncthreads();
    }

    DEVICE int picked() const { return TOKENS == 1 ? TOP_K : count; }
};

// An address that stays in a register. The compiler would rather derive it anew for every unit.
template <class T>
DEVICE T* held(T* shared) {
    return (T*)__cvta_shared_to_generic(__shfl_sync(ALL_LANES, shared_address(shared), threadIdx.x % 32));
}

// What comes with a unit.
struct alignas(16) Slot {
    Barrier landed;
    float scale;
};

// A lane takes 8 bytes of every 32 in a line of weights. These are the activations for them.
struct alignas(FP8 ? 16 : 8) Inputs {
    u32 pairs[FP8 ? 4 : 2];
};

// Those of a whole unit, straight from bf16 rows in memory.
struct Unstaged {
    Inputs steps[4] = {};

    DEVICE void load(u8* rows, u32 row, u32 block) {
        UNROLL for (int i = 0; i < 4; i++) steps[i] = Operand{rows}.at<Inputs>(row, (block * 16 + i * 4 + threadIdx.x % 4) * sizeof(Inputs), CHANNELS / 64);
    }

    // Turns them into f16, and returns their scale.
    DEVICE float narrow() {
        u32 largest = 0;
        UNROLL for (Inputs& step : steps) UNROLL for (u32 pair : step.pairs) largest = larger_bf16(largest, pair);
        float scale = fp8_scale(max_over<4>(fmaxf(fabsf(low_bf16(largest)), fabsf(high_bf16(largest))))), inverse = reciprocal(scale);
        UNROLL for (Inputs& step : steps) UNROLL for (u32& pair : step.pairs) pair = pack_f16(low_bf16(pair) * inverse, high_bf16(pair) * inverse);
        return scale;
    }
};

template <int TOKENS>
struct Product {
    static constexpr int ROWS = COMBINES ? TOKENS * TOP_K : TOKENS;
    // Large rows would leave no room for the kernels before and after to overlap this one, and a block
    // with one tile reads them only once.
    static constexpr bool STAGES = SINK != ADD || ROWS * STAGED_ROW <= GEMV_SMALL_ROWS || COLUMNS > GEMV_NARROW;
    // Tiles whose warps' sums are kept before they are added up.
    static constexpr int BATCH = SINK == ADD || SINK == ROUTE ? 1 : TOKENS < 4 ? 8 / TOKENS : 2;

    Slot slots[WARPS][MAX_SLOTS];
    float input_scales[STAGES ? ROWS : TOKENS][SPANS], squares[TOKENS][SPANS];
    float sums[BATCH][WARPS][TOKENS][TILE_ROWS];
    Routing<ROUTED ? TOKENS : 1> routing;

    struct Place {
        u32 expert, row;  // the tile's first, as stored
        u32 column;       // of that row in the output, before interleaving
    };

    DEVICE Place place(u32 tile) const {
        u32 item = blockIdx.x + tile / TILES_PER_ITEM * gridDim.x, column = (CHOOSES || SINK == ROUTE ? item % ACROSS : item) * TILE_ROWS;
        if (SINK != GATE) return {0, column, column};
        return {ROUTED ? routing.experts[item / ACROSS] : 0u, column / 128 * 256 + tile % 2 * 128 + column % 128, column};
    }

    // Where a unit lies among the weights, counted in units.
    DEVICE u32 locate(const Arguments& a, u32 tile, u32 unit) const {
        Place at = place(tile);
        u32 expert = COMBINES ? routing.experts[unit / DEPTH] : at.expert;
        u32 block = (expert * (u32)a.weights.panels + at.row / BLOCK_LINES) * DEPTH + unit % DEPTH;
        return block * (BLOCK / UNIT) + at.row % BLOCK_LINES / TILE_ROWS;
    }

    // Brings the activations into shared memory. Half a warp takes a span of 128 channels.
    DEVICE void stage(const Arguments& a, u8* staged, int tokens) {
        constexpr int AT_ONCE = 2 * WARPS, ROUNDS = div_ceil(ROWS * SPANS, AT_ONCE), MOST = SINK == ADD ? 8 : 4;
        constexpr int IN_FLIGHT = ROUNDS < MOST ? ROUNDS : MOST;
        constexpr bool SAME_SPAN = AT_ONCE % SPANS == 0;
        u32 lane = threadIdx.x % 16, items = tokens * (ROWS / TOKENS) * SPANS;
        auto piece_of = [&](u32 item) { return min(item % SPANS * 16 + lane, CHANNELS / 8 - 1); };
        Eight norm;
        if (SINK != ADD && SAME_SPAN) norm = Task(a).norm[piece_of(threadIdx.x / 16)];
        if (!CHOOSES) a.await_inputs();
        ROLLED for (u32 done = 0; done + threadIdx.x / 32 * 2 < items; done += IN_FLIGHT * AT_ONCE) {
            Eight wide[IN_FLIGHT];
            uint4 narrow[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                u32 item = min(done + i * AT_ONCE + threadIdx.x / 16, items - 1), row = item / SPANS;
                if (SINK == STORE_F32 && a.by_reads) row = a.step->read[row].token;
                if (SINK == ADD) narrow[i] = Operand{a.input}.at<uint4>(row, piece_of(item) * 16, CHANNELS / 64);
                else wide[i] = ((const Eight*)a.input)[row * (CHANNELS / 8) + piece_of(item)];
            }
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                u32 item = done + i * AT_ONCE + threadIdx.x / 16, row = item / SPANS, span = item % SPANS;
                bool real = item < items && (CHANNELS % 128 == 0 || span * 16 + lane < CHANNELS / 8);
                Eight x = SINK == ADD ? Eight::from_bf16(narrow[i]) : wide[i];
                if constexpr (SINK != ADD) {
                    float sum = sum_over<16>(real ? x.squares() : 0);
                    if (real && lane == 0) squares[row][span] = sum;
                    if (!SAME_SPAN) norm = Task(a).norm[piece_of(item)];
                    UNROLL for (int j = 0; j < 8; j++) x.at[j] *= norm.at[j];
                }
                if constexpr (FP8) {
                    float scale = fp8_scale(max_over<16>(x.largest()));
                    x = x.times(reciprocal(scale));
                    if (real && lane == 0) input_scales[row][span] = scale;
                }
                if (real) ((uint4*)(staged + row * STAGED_ROW))[span * 16 + lane] = FP8 ? x.to_f16() : x.to_bf16();
            }
        }
    }

    // Waits for a unit, and adds its products to `sum`: the lane's row and 8 below, tokens 2 (lane % 4) and the
    // next. `line` is the lane's first bytes of the unit, and `staged` its first of the activations.
    DEVICE void multiply(const Arguments& a, float (&sum)[4], u32 unit, Slot& slot, int lap, u32 line, const u8* staged, const float* scales) {
        u32 token = threadIdx.x % 32 / 4 % TOKENS, block = COMBINES ? unit % DEPTH : unit, row = 0;
        bool routed = true;
        if (COMBINES) {
            int picked = TOKENS == 1 ? unit / DEPTH : routing.slot[routing.experts[unit / DEPTH]][token];
            routed = picked >= 0, row = routed ? token * TOP_K + picked : 0;
        }
        const Inputs* x = (const Inputs*)(staged + row * STAGED_ROW + block * UNIT_CHANNELS * 2);
        Unstaged unstaged;
        if (!STAGES && routed) unstaged.load(a.input, COMBINES ? row : token, block);
        slot.landed.wait(lap);
        float input_scale = !FP8 ? 1 : STAGES ? scales[row * SPANS + block] : unstaged.narrow();
        float part[2][4] = {}, own = FP8 ? input_scale * slot.scale : 1;
        UNROLL for (int i = 0; i < 4; i++) {
            u32 w[4];
            load_8(w[0], w[2], line ^ 32 * i), load_8(w[1], w[3], (line ^ 32 * i) + 8 * LINE);
            Inputs b = STAGES ? x[4 * i] : unstaged.steps[i];
            if constexpr (FP8) {
                u32 wide[2][4];
                UNROLL for (int j = 0; j < 4; j++) widen_fp8(w[j], wide[j / 2][j % 2], wide[j / 2][j % 2 + 2]);
                UNROLL for (int j = 0; j < 2; j++) mma_f16(part[j], wide[j], b.pairs[2 * j], b.pairs[2 * j + 1]);
            } else {
                mma_bf16(part[i % 2], w, b.pairs[0], b.pairs[1]);
            }
        }
        UNROLL for (int i = 0; i < (TOKENS == 1 ? 1 : 2); i++) {
            float scale = TOKENS == 1 ? own : __shfl_sync(ALL_LANES, routed ? own : 0, threadIdx.x % 4 * 8 + 4 * i);
            if (COMBINES && TOKENS > 1 && scale == 0) continue;
            sum[i] += (part[0][i] + part[1][i]) * scale, sum[i + 2] += (part[0][i + 2] + part[1][i + 2]) * scale;
        }
    }

    // Adds up the warps' sums for `count` tiles from `first`, a thread for each result.
    DEVICE void finish(const Arguments& a, int tokens, int first, int count) {
        int row = threadIdx.x % TILE_ROWS, token = threadIdx.x / TILE_ROWS % TOKENS;
        int tile = threadIdx.x / (TILE_ROWS * TOKENS) * TILES_PER_ITEM;
        if (tile >= count || token >= tokens) return;
        float value[TILES_PER_ITEM] = {}, factor = RESIDUAL_SCALE;
        UNROLL for (int i = 0; i < TILES_PER_ITEM; i++)
            UNROLL for (int warp = 0; warp < WARPS; warp++) value[i] += sums[tile + i][warp][token][row];
        if constexpr (SINK != ADD) {
            float total = 0;
            UNROLL for (int span = 0; span < SPANS; span++) total += squares[token][span];
            factor = rsqrtf(total * (1.0f / CHANNELS) + NORM_EPS);
        }
        float result = value[0] * factor;
        Place at = place(first + tile);
        if constexpr (SINK == GATE) result = silu(result) * value[1] * factor;
        if constexpr (SINK == GATE && ROUTED) {
            int picked = routing.slot[at.expert][token];
            if (picked < 0) return;
            token = token * TOP_K + picked;
            result *= routing.weight[token];
        }
        int column = interleaved(at.column + row), index = token * COLUMNS + column;
        // No other thread adds to this element; the atomic only spares the wait for a load.
        if (SINK == ADD) atomicAdd((float*)a.output + index, result);
        else if (SINK == STORE_F32 || SINK == ROUTE) ((float*)Task(a).output)[index] = result;
        else if (SINK == GATE) Operand{a.output}.at<bf16>(token, column * 2, COLUMNS / 64) = pack_bf16(result, 0);
        else ((bf16*)a.output)[index] = pack_bf16(result, 0);
    }
};

template <int TOKENS>
DEVICE void gemv(const Arguments& a) {
    using Shared = Product<TOKENS>;
    __shared__ Shared shared;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_token = lane / 4 % TOKENS;
    int tokens = a.by_reads ? a.step->reads : a.step->tokens;
    if (!CHOOSES) a.admit_next();
#if SINK == 4
    if (blockIdx.x >= 2 * ACROSS) return a.guess.fetch(a, a.router_bias, tokens, blockIdx.x - 2 * ACROSS, gridDim.x - 2 * ACROSS);
    if (!Task(a).weights) return;
#endif
    if (lane < MAX_SLOTS) shared.slots[warp][lane].landed.init(FP8 ? 2 : 1), publish_barriers();
    u8* staged = dynamic_shared<LINE>() + WARPS * a.slots * UNIT;
    u8* units_here = held(dynamic_shared<LINE>() + warp * a.slots * UNIT);
    // Half a warp reads rows that lie in different banks.
    u32 own_row = lane / 4 % 4 * 2 + lane / 16;
    u32 line = shared_address(held(units_here + swizzled(own_row, lane % 4 / 2) + lane % 2 * 8));
    Slot* slots = held(shared.slots[warp]);
    const u8* own_staged = held(staged + (COMBINES ? 0 : own_token * STAGED_ROW) + lane % 4 * sizeof(Inputs));
    const float* own_scales = held(shared.input_scales[COMBINES ? 0 : own_token]);
    float* own_sums = held(&shared.sums[0][warp][lane % 4 * 2 % TOKENS][own_row]);
    if (ROUTED) shared.routing.clear();
    // The experts' second product starts only when the router's logits are whole, and may read them at once.
    if (CHOOSES) a.await_inputs(), a.admit_next();
    if (ROUTED) shared.routing.choose(a, tokens);

    u32 items = ACROSS * (CHOOSES ? shared.routing.picked() : 1), units = DEPTH * (COMBINES ? shared.routing.picked() : 1);
    u32 tiles = SINK == ROUTE ? 1 : (items - blockIdx.x + gridDim.x - 1) / gridDim.x * TILES_PER_ITEM;
    // The warp's units are numbered through all tiles, and its lanes locate 32 at a time.
    u32 each = COMBINES || DEPTH % WARPS ? (units + WARPS - 1 - warp) / WARPS : DEPTH / WARPS;
    u32 fetched = 0, total = tiles * each, located;
    auto fetch = [&](int slot) {
        if (fetched % 32 == 0) {
            u32 index = min(fetched + lane, total - 1);
            located = shared.locate(a, index / each, index % each * WARPS + warp);
        }
        u64 unit = __shfl_sync(ALL_LANES, located, fetched++);
        if (!one_lane()) return;
        Barrier& landed = slots[slot].landed;
        landed.expect(UNIT);
        copy_bulk(shared_address(units_here) + slot * UNIT, Task(a).weights + unit * UNIT, UNIT, landed, read_once());
        if (FP8) copy_4(shared_address(&slots[slot].scale), a.weights.scales + unit / (BLOCK / UNIT)), landed.arrive_after_copies();
    };
    u32 begun = clock();
    ROLLED for (int slot = 0; slot < a.slots && fetched < total; slot++) {
        // A burst would hold up the reads of the kernel that is running.
        while (a.paced && (u32)clock() - begun < (slot * WARPS + warp) * PACE_CYCLES) __nanosleep(100);
        fetch(slot);
    }
    Shared::STAGES ? shared.stage(a, staged, tokens) : a.await_inputs();
    __syncthreads();

    Ring ring;
    ROLLED for (u32 tile = 0; tile < tiles; tile++) {
        float sum[4] = {};
        ROLLED for (u32 i = 0; i < each; i++, ring.advance(a.slots)) {
            shared.multiply(a, sum, i * WARPS + warp, slots[ring.slot], ring.lap, line + ring.slot * UNIT, own_staged, own_scales);
            __syncwarp();
            if (fetched < total) fetch(ring.slot);
        }
        u32 kept = tile % Shared::BATCH;
        float* to = own_sums + kept * (WARPS * TOKENS * TILE_ROWS);
        UNROLL for (int i = 0; i < 4; i++)
            if (lane % 4 * 2 + i % 2 < TOKENS) to[i % 2 * TILE_ROWS + i / 2 * 8] = sum[i];
        if (kept + 1 < Shared::BATCH && tile + 1 < tiles) continue;
        __syncthreads();
        shared.finish(a, tokens, tile - kept, kept + 1);
        if (tile + 1 < tiles) __syncthreads();
    }
}

KERNEL __launch_bounds__(WARPS * 32, 2) gemv_1(ARGUMENTS a) { gemv<1>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_2(ARGUMENTS a) { gemv<2>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_4(ARGUMENTS a) { gemv<4>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_8(ARGUMENTS a) { gemv<8>(a); }
