// Products for a step of at most eight tokens, where the time goes to reading weights and to the
// gaps between kernels. So each does its neighbours' work too: the norm before it, the choice of
// experts, and the gate or the addition to the residual stream after it.
//
// A block takes tiles of 16 weight rows. Its warps split a tile's depth into units of one line a
// row, each warp with a ring of its own that it fills before its inputs are ready. Activations stay
// in 16 bits: bf16, or beside FP8 weights f16 with a scale for each 128 channels.
#include "experts.cuh"
#include "layout.cuh"
#include "step.cuh"

constexpr int WARPS = 16, TILE_ROWS = 16, UNIT = TILE_ROWS * LINE, MAX_SLOTS = 4;
constexpr int UNIT_CHANNELS = FP8 ? 128 : 64, DEPTH = CHANNELS / UNIT_CHANNELS, SPANS = div_ceil(CHANNELS, 128);

// Staged rows lie half a line out of step, so that two can be read at once.
constexpr int STAGED_ROW = CHANNELS * 2 + 64;

// ADD reads bf16 rows. The others norm the residual stream.
enum Sink { STORE_BF16, STORE_F32, GATE, ADD };
constexpr bool COMBINES = ROUTED && SINK == ADD;
constexpr int TILES_PER_ITEM = SINK == GATE ? 2 : 1;

struct Arguments : Launch {
    Matrices weights;
    const void* input;
    const float4* norm;
    const float* router_logits;
    void* output;
    int columns;  // of the output
    int slots;    // in each warp's ring
    int by_reads;
};

template <int TOKENS>
struct Routing {
    int count;
    short experts[TOKENS * TOP_K];  // that any token picked
    alignas(8) signed char slot[EXPERTS][8];  // of each expert for each token, or -1
    float weight[TOKENS * TOP_K];

    DEVICE void clear() {
        for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) *(u64*)slot[expert] = ~0ull;
        __syncthreads();
    }

    DEVICE void choose(const float* router_logits, int tokens) {
        int token = threadIdx.x / 32, lane = threadIdx.x % 32;
        if (token < tokens) {
            float logits[LOGITS_PER_LANE];
            UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) logits[i] = __ldcg(router_logits + token * ROUTER_WIDTH + lane + 32 * i);
            Choice choice = choose_experts(logits);
            if (lane < TOP_K) slot[choice.expert][token] = lane, weight[token * TOP_K + lane] = choice.weight;
            if (TOKENS == 1 && lane < TOP_K) experts[lane] = choice.expert;
        }
        __syncthreads();
        if (TOKENS == 1) return;
        if (token == 0) {
            int found = 0;
            UNROLL for (int i = 0; i < LOGITS_PER_LANE; i++) {
                int expert = lane + 32 * i;
                bool picked = expert < EXPERTS && ~*(u64*)slot[expert];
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

template <int TOKENS>
struct Product {
    static constexpr int ROWS = COMBINES ? TOKENS * TOP_K : TOKENS;
    // Tiles whose warps' sums are kept before they are added up.
    static constexpr int BATCH = SINK == ADD ? 1 : TOKENS < 4 ? 8 / TOKENS : 2;

    Barrier landed[WARPS][MAX_SLOTS];
    float weight_scales[WARPS][MAX_SLOTS];
    float input_scales[ROWS][SPANS], squares[TOKENS][SPANS];
    float sums[BATCH][WARPS][TOKENS][TILE_ROWS];
    Routing<ROUTED ? TOKENS : 1> routing;

    struct Place {
        int expert, row;  // the tile's first, as stored
        int column;       // of that row in the output, before interleaving
    };

    DEVICE Place place(const Arguments& a, int tile) const {
        u32 item = blockIdx.x + tile / TILES_PER_ITEM * gridDim.x, across = a.columns / TILE_ROWS;
        if (SINK != GATE) return {0, int(item * TILE_ROWS), int(item * TILE_ROWS)};
        int column = (ROUTED ? item % across : item) * TILE_ROWS;
        return {ROUTED ? routing.experts[item / across] : 0, column / 128 * 256 + tile % 2 * 128 + column % 128, column};
    }

    DEVICE u8* staged(const Arguments& a) const { return dynamic_shared<LINE>() + WARPS * a.slots * UNIT; }

    DEVICE u32 unit_address(const Arguments& a, int slot) const {
        return shared_address(dynamic_shared<LINE>()) + (threadIdx.x / 32 * a.slots + slot) * UNIT;
    }

    // One lane calls it.
    DEVICE void fetch(const Arguments& a, int tile, u32 unit, int slot) {
        Place at = place(a, tile);
        int expert = COMBINES ? routing.experts[unit / DEPTH] : at.expert, warp = threadIdx.x / 32;
        u64 block = (expert * a.weights.panels + at.row / BLOCK_LINES) * DEPTH + unit % DEPTH;
        Barrier& barrier = landed[warp][slot];
        barrier.expect(UNIT);
        copy_bulk(unit_address(a, slot), a.weights.blocks + block * BLOCK + at.row % BLOCK_LINES * LINE, UNIT, barrier, read_once());
        if (FP8) copy_4(shared_address(&weight_scales[warp][slot]), a.weights.scales + block), barrier.arrive_after_copies();
    }

    // Brings the activations into shared memory, each 32 channels in the order that `multiply` reads.
    DEVICE void stage(const Arguments& a, int tokens) {
        constexpr int ITEMS = ROWS * SPANS, ROUNDS = div_ceil(ITEMS, WARPS), MOST = SINK == ADD ? 12 : 4;
        constexpr int IN_FLIGHT = ROUNDS < MOST ? ROUNDS : MOST;
        int lane = threadIdx.x % 32, items = tokens * (ROWS / TOKENS) * SPANS;
        for (int first = threadIdx.x / 32; first < items; first += IN_FLIGHT * WARPS) {
            float4 wide[IN_FLIGHT] = {}, norm[IN_FLIGHT] = {};
            uint2 narrow[IN_FLIGHT] = {};
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                int item = first + i * WARPS, row = item / SPANS, quad = item % SPANS * 32 + lane;
                if (item >= items || quad >= CHANNELS / 4) continue;
                if (SINK == STORE_F32 && a.by_reads) row = a.step->read[row].token;
                if (SINK == ADD) narrow[i] = __ldcg((const uint2*)a.input + row * (CHANNELS / 4) + quad);
                else wide[i] = __ldcg((const float4*)a.input + row * (CHANNELS / 4) + quad), norm[i] = a.norm[quad];
            }
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                int item = first + i * WARPS, row = item / SPANS, span = item % SPANS;
                if (item >= items) break;
                float4 x = SINK == ADD ? unpack_bf16(narrow[i]) : wide[i];
                if constexpr (SINK != ADD) {
                    float sum = sum_over<32>(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w);
                    if (lane == 0) squares[row][span] = sum;
                    x = {x.x * norm[i].x, x.y * norm[i].y, x.z * norm[i].z, x.w * norm[i].w};
                }
                u8* group = staged(a) + row * STAGED_ROW + span * 256 + lane / 8 * 64;
                if (FP8) {
                    float scale = fp8_scale(largest_in_warp(x)), inverse = reciprocal(scale);
                    if (lane == 0) input_scales[row][span] = scale;
                    *(uint2*)(group + lane % 4 * 16 + lane % 8 / 4 * 8) = {pack_f16(x.x * inverse, x.y * inverse),
                                                                         pack_f16(x.z * inverse, x.w * inverse)};
                } else if (span * 32 + lane < CHANNELS / 4) {
                    u32* pair = (u32*)(group + lane % 2 * 32) + lane % 8 / 2;
                    pair[0] = pack_bf16(x.x, x.y), pair[4] = pack_bf16(x.z, x.w);
                }
            }
        }
    }

    // Adds a unit's products to `sum`: rows lane / 4 and 8 below, tokens 2 (lane % 4) and the next.
    DEVICE void multiply(const Arguments& a, float (&sum)[4], u32 unit, int slot) {
        int lane = threadIdx.x % 32, token = lane / 4 % TOKENS, block = unit % DEPTH, row = token;
        bool routed = true;
        if (COMBINES) {
            int expert = routing.experts[unit / DEPTH], picked = routing.slot[expert][token];
            routed = picked >= 0, row = routed ? token * TOP_K + picked : 0;
        }
        const uint4* x = (const uint4*)(staged(a) + row * STAGED_ROW + block * UNIT_CHANNELS * 2) + lane % 4;
        uint4 b[UNIT_CHANNELS / 32];
        UNROLL for (int i = 0; i < UNIT_CHANNELS / 32; i++) b[i] = x[4 * i];
        float part[2][4] = {};
        UNROLL for (int i = 0; i < 4; i++) {
            u32 w[4];
            load_matrices(w, unit_address(a, slot) + swizzled(lane % 16, 2 * i + lane / 16));
            if constexpr (FP8) {
                u32 wide[2][4];
                UNROLL for (int j = 0; j < 4; j++)
#ifdef NOCVT
 wide[j / 2][j % 2] = wide[j / 2][j % 2 + 2] = w[j] & 0x8fff8fff;
#else
 widen_fp8(w[j], wide[j / 2][j % 2], wide[j / 2][j % 2 + 2]);
#endif
                mma_f16(part[0], wide[0], b[i].x, b[i].y);
                mma_f16(part[1], wide[1], b[i].z, b[i].w);
            } else {
                mma_bf16(part[i % 2], w, i % 2 ? b[i / 2].z : b[i / 2].x, i % 2 ? b[i / 2].w : b[i / 2].y);
            }
        }
        float own = FP8 ? input_scales[row][block] * weight_scales[threadIdx.x / 32][slot] : 1;
        UNROLL for (int i = 0; i < (TOKENS == 1 ? 1 : 2); i++) {
            float scale = TOKENS == 1 ? own : __shfl_sync(ALL_LANES, routed ? own : 0, lane % 4 * 8 + 4 * i);
            if (COMBINES && scale == 0) continue;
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
        Place at = place(a, first + tile);
        if constexpr (SINK == GATE) result = silu(result) * value[1] * factor;
        if constexpr (SINK == GATE && ROUTED) {
            int picked = routing.slot[at.expert][token];
            if (picked < 0) return;
            token = token * TOP_K + picked;
            result *= routing.weight[token];
        }
        int index = token * a.columns + interleaved(at.column + row);
        // No other thread adds to this element; the atomic only spares the wait for a load.
        if (SINK == ADD) atomicAdd((float*)a.output + index, result);
        else if (SINK == STORE_F32) ((float*)a.output)[index] = result;
        else ((bf16*)a.output)[index] = pack_bf16(result, 0);
    }
};

#ifdef FINE
#define PROBE_INIT u32 pr[9]
#define PROBE(i) pr[i] = clock()
#define PROBE_END PROBE(8); if (blockIdx.x == 5 && threadIdx.x == 0 && ((u64)a.started & 511) / 8 % 9 == 1) printf("FINE T%d sink%d K%d: init %d choose %d fetch %d wait %d stage %d loop %d sync %d finish %d\n", TOKENS, SINK, CHANNELS, pr[1]-pr[0], pr[2]-pr[1], pr[3]-pr[2], pr[4]-pr[3], pr[5]-pr[4], pr[6]-pr[5], pr[7]-pr[6], pr[8]-pr[7])
#else
#define PROBE_INIT
#define PROBE(i)
#define PROBE_END
#endif
template <int TOKENS>
DEVICE void gemv(const Arguments& a) {
    using Shared = Product<TOKENS>;
    __shared__ Shared shared;
    constexpr bool CHOOSES = ROUTED && SINK == GATE;
    int warp = warp_index(), lane = threadIdx.x % 32, tokens = a.by_reads ? a.step->reads : a.step->tokens;
    PROBE_INIT; PROBE(0);
    if (!CHOOSES) a.admit_next();
    if (lane < MAX_SLOTS) shared.landed[warp][lane].init(FP8 ? 2 : 1), publish_barriers();
    if (SINK != ADD && blockIdx.x == 0 && threadIdx.x == 0) prefetch(a.norm, CHANNELS * 4);
    __syncwarp();
    if (ROUTED) shared.routing.clear();
    // The experts' second product starts only when the router's logits are whole, and may read them at once.
    if (CHOOSES) a.await_inputs(), a.admit_next();
    PROBE(1);
    if (ROUTED) shared.routing.choose(a.router_logits, tokens);
    PROBE(2);

    int items = a.columns / TILE_ROWS * (CHOOSES ? shared.routing.picked() : 1);
    int tiles = div_ceil(items - blockIdx.x, gridDim.x) * TILES_PER_ITEM;
    int units = DEPTH * (COMBINES ? shared.routing.picked() : 1);
    int next_tile = warp < units ? 0 : tiles, next_unit = warp;
    auto fetch_next = [&](int slot) {
        if (next_tile == tiles) return;
        if (one_lane()) shared.fetch(a, next_tile, next_unit, slot);
        if ((next_unit += WARPS) >= units) next_unit = warp, next_tile++;
    };
    ROLLED for (int slot = 0; slot < a.slots; slot++) fetch_next(slot);
    PROBE(3);
    if (!CHOOSES) a.await_inputs();
    PROBE(4);
    shared.stage(a, tokens);
    __syncthreads();
    PROBE(5);

    Ring ring;
    ROLLED for (int tile = 0; tile < tiles; tile++) {
        int kept = tile % Shared::BATCH;
        float sum[4] = {};
        ROLLED for (int unit = warp; unit < units; unit += WARPS, ring.advance(a.slots)) {
            shared.landed[warp][ring.slot].wait(ring.lap);
            shared.multiply(a, sum, unit, ring.slot);
            __syncwarp();
            fetch_next(ring.slot);
        }
        UNROLL for (int i = 0; i < 4; i++)
            if (int token = lane % 4 * 2 + i % 2; token < TOKENS) shared.sums[kept][warp][token][lane / 4 + i / 2 * 8] = sum[i];
        if (kept + 1 < Shared::BATCH && tile + 1 < tiles) continue;
        PROBE(6);
        __syncthreads();
        PROBE(7);
        shared.finish(a, tokens, tile - kept, kept + 1);
        if (tile + 1 < tiles) __syncthreads();
    }
    PROBE_END;
}

KERNEL __launch_bounds__(WARPS * 32, 2) gemv_1(ARGUMENTS a) { gemv<1>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_2(ARGUMENTS a) { gemv<2>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_4(ARGUMENTS a) { gemv<4>(a); }
KERNEL __launch_bounds__(WARPS * 32, 2) gemv_8(ARGUMENTS a) { gemv<8>(a); }
