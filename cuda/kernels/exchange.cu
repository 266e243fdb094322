// Packs and unpacks what the ranks of a group send each other. src/exchange moves it.
//
// Every rank has the same number of slots in a step, and a token keeps its slot throughout, so no
// counts travel. A parcel is a token's choices, then its activations, then their scales.
#include "layout.cuh"
#include "parts.cuh"
#include "router.cuh"
#include "step.cuh"

constexpr int CHOICES_BYTES = div_ceil(TOP_K, 2) * 16;

// Where rows for other ranks are written: in their own inboxes, or here for NCCL to take.
struct Post {
    u8* const* bases;
    u64 offset;
    int slots, row_bytes;
    int copies;  // one for each rank, or one for all
    int direct;

    DEVICE u8* at(int rank, u32 slot) const { return bases[rank] + offset + ((u64)(direct ? RANK : rank) * slots + slot) * row_bytes; }
};

// Calls `values` with the offset of each 16 bytes of a token's activations, and `scale` with each
// index of a scale, across a warp. It gives each the place in a parcel too.
template <class Values, class Scale>
DEVICE void each_piece(u8* parcel, bool fp8, Values values, Scale scale) {
    u32 bytes = fp8 ? HIDDEN : 2 * HIDDEN, lane = threadIdx.x % 32;
    u8* payload = parcel + CHOICES_BYTES;
    _Pragma("unroll 4") for (u32 at = lane * 16; at < bytes; at += 32 * 16) values(*(uint4*)(payload + at), at, bytes / LINE);
    for (u32 span = lane; fp8 && span < HIDDEN / 128; span += 32) scale(((float*)(payload + bytes))[span], span);
}

struct Dispatch : Launch {
    Router router;
    Operand normed;
    Post post;
    u32* targets;  // for each token, a bit for each rank that has one of its experts
    int* counts;
};

// Routes the tokens and sends each once to each rank that needs it. One warp a slot.
KERNEL dispatch(const __grid_constant__ Dispatch a) {
    a.admit_next();
    u32 token = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    bool real = a.router.wants(a.step, token);
    a.await_inputs();
    if (blockIdx.x == 0) clear_counts(a.counts);
    if (token >= a.post.slots) return;

    Choice choice = real ? a.router.choose(token, RANK) : Choice{-1, 0};
    int holder = lane < PICKS ? ((choice.expert + 1) * RANKS - 1) / EXPERTS : RANK;
    u32 targets = __reduce_or_sync(ALL_LANES, real && lane < TOP_K ? 1u << holder : 0);
    if (lane == 0) a.targets[token] = targets;
    for (int rank = 0; rank < a.post.copies; rank++) {
        u8* parcel = a.post.at(rank, token);
        if (lane < TOP_K) ((Choice*)parcel)[lane] = choice;
        if (!(a.post.copies == 1 ? targets : targets >> rank & 1)) continue;
        each_piece(parcel, a.normed.scales, [&](uint4& to, u32 at, u32 depth) { to = a.normed.at<uint4>(token, at, depth); },
                   [&](float& to, u32 span) { to = a.normed.scales[token * (HIDDEN / 128) + span]; });
    }
}

struct Unpack : Launch {
    u8* inbox;
    Operand gathered;
    Lists lists;
    u32* slots_here;
    int rows, row_bytes;
};

// Lists the tokens that have come for this rank's experts. One warp a parcel.
KERNEL unpack(const __grid_constant__ Unpack a) {
    a.admit_next();
    a.await_inputs();
    u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= a.rows) return;
    u8* parcel = a.inbox + (u64)row * a.row_bytes;
    Choice choice = lane < TOP_K ? ((Choice*)parcel)[lane] : Choice{-1, 0};
    // An aborted exchange may leave a torn parcel, which must not overfill a list.
    if (__match_any_sync(ALL_LANES, choice.expert) & ((1u << lane) - 1)) choice.expert = -1;
    u32 here = a.lists.add(row, choice);
    if (lane == 0) a.slots_here[row] = here;
    if (!here) return;
    each_piece(parcel, a.gathered.scales, [&](uint4& from, u32 at, u32 depth) { a.gathered.at<uint4>(row, at, depth) = from; },
               [&](float& from, u32 span) { a.gathered.scales[row * (HIDDEN / 128) + span] = from; });
}

struct Reply : Launch {
    Parts parts;
    Post post;
    int to_all;  // or else to the rank that sent the token
};

// Sums a token's parts on this rank and sends the sum. One block a row.
KERNEL reply(const __grid_constant__ Reply a) {
    a.admit_next();
    a.await_inputs();
    u32 parts = a.parts.of(blockIdx.x), sender = blockIdx.x / a.post.slots, slot = blockIdx.x % a.post.slots;
    if (!parts && a.post.direct && !a.to_all) return;
    for (int piece = threadIdx.x; piece < PIECES; piece += blockDim.x) {
        uint4 sum = a.parts.sum(blockIdx.x, parts, piece).to_bf16();
        for (int rank = sender; rank < (a.to_all ? a.post.copies : sender + 1); rank++) ((uint4*)a.post.at(rank, slot))[piece] = sum;
    }
}
