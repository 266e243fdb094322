//! Which part of each weight a rank holds. A split that one rank cannot make is refused on all.

use std::ops::Range;

use crate::group::part;
use crate::{Config, Error, Parallelism, Recurrent, Result, SCALE_BLOCK, Shard};

/// A dense bf16 MLP is cut at multiples of this many channels, which is the depth of a GPU's tile.
const BF16_CUT: usize = 64;

/// One rank's channels and experts, counted in the whole model.
pub(crate) struct Split {
    pub whole: Config,
    pub shard: Shard,
    /// Rows of the query projection, and columns of the output projection.
    pub queries: Range<usize>,
    /// Rows of the key and value projections.
    pub keys: Range<usize>,
    /// Inner channels of a dense MLP.
    pub dense: Range<usize>,
    pub experts: Range<usize>,
    /// Of a recurrent layer.
    pub key_heads: Range<usize>,
}

impl Split {
    pub fn new(whole: Config, shard: Shard, fp8: bool) -> Result<Self> {
        let cut = if fp8 { SCALE_BLOCK } else { BF16_CUT };
        if let Some(cause) = obstacle(&whole, shard, cut, fp8) {
            let ranks = shard.ranks;
            return Err(Error::Checkpoint(format!("cannot split over {ranks} ranks: {cause}")));
        }
        let experts = shard.experts(whole.routing.map_or(0, |routing| routing.experts));
        let sliced = if shard.parallelism == Parallelism::Tensor { shard } else { Shard::ALONE };
        let [queries, keys] = head_channels(&whole, sliced);
        let cuts = part(whole.dense_inner.div_ceil(cut), sliced.rank as _, sliced.ranks as _);
        let dense = cuts.start * cut..whole.dense_inner.min(cuts.end * cut);
        let key_heads = key_heads(&whole, sliced);
        Ok(Self { whole, shard, queries, keys, dense, experts, key_heads })
    }

    /// The model as this rank sees it.
    pub fn config(&self) -> Config {
        Config {
            shard: self.shard,
            heads: self.queries.len() / self.whole.head_dim,
            kv_heads: self.keys.len() / self.whole.head_dim,
            first_kv_head: self.keys.start / self.whole.head_dim,
            dense_inner: self.dense.len(),
            recurrent: self.whole.recurrent.map(|whole| Recurrent {
                key_heads: self.key_heads.len(),
                first_key_head: self.key_heads.start,
                value_heads: self.key_heads.len() * whole.group(),
                ..whole
            }),
            ..self.whole.clone()
        }
    }
}

fn obstacle(whole: &Config, shard: Shard, cut: usize, fp8: bool) -> Option<String> {
    let &Config { heads, head_dim, dense_inner, .. } = whole;
    let (ranks, experts) = (shard.ranks as usize, whole.routing.map(|routing| routing.experts));
    let width = whole.latent.map_or(head_dim, |latent| latent.query_width(whole));
    let cuts_a_block = |rank| {
        head_channels(whole, rank)
            .iter()
            .any(|part| !(part.start / head_dim * width).is_multiple_of(cut))
    };
    Some(match (shard.parallelism, experts) {
        _ if shard.rank >= shard.ranks => format!("there is no rank {}", shard.rank),
        _ if ranks == 1 => return None,
        (_, Some(experts)) if experts < ranks => format!("the model has only {experts} experts"),
        (Parallelism::Data, Some(_)) => return None,
        (Parallelism::Data, None) => {
            "the model has no experts; use more groups, or tensor parallelism".into()
        }
        _ if heads < ranks => format!("the model has only {heads} query heads"),
        _ if fp8 && shard.group().any(cuts_a_block) => {
            format!("heads of {width} channels would cut an FP8 block of {cut}")
        }
        _ if (1..ranks).contains(&dense_inner.div_ceil(cut)) => {
            format!("a dense MLP of {dense_inner} channels is cut only at multiples of {cut}")
        }
        _ => return recurrent_obstacle(whole, shard, fp8),
    })
}

fn recurrent_obstacle(whole: &Config, shard: Shard, fp8: bool) -> Option<String> {
    let recurrent = whole.recurrent?;
    let widths = [recurrent.group_width(), recurrent.group() * recurrent.value_dim];
    let cuts_a_block = |rank| {
        widths
            .iter()
            .any(|width| !(key_heads(whole, rank).start * width).is_multiple_of(SCALE_BLOCK))
    };
    if recurrent.key_heads < shard.ranks as usize {
        return Some(format!("its recurrent layers have only {} key heads", recurrent.key_heads));
    }
    let cut = fp8 && shard.group().any(cuts_a_block);
    cut.then(|| format!("its recurrent heads would cut an FP8 block of {SCALE_BLOCK}"))
}

fn key_heads(whole: &Config, shard: Shard) -> Range<usize> {
    part(whole.recurrent.map_or(0, |all| all.key_heads), shard.rank as _, shard.ranks as _)
}

/// A rank's query channels and key channels. With more ranks than KV heads, several ranks keep a
/// copy of one and share out its query heads.
fn head_channels(whole: &Config, shard: Shard) -> [Range<usize>; 2] {
    let (rank, ranks) = (shard.rank as usize, shard.ranks as usize);
    let (kv_heads, group) = (whole.kv_heads, whole.heads / whole.kv_heads);
    let heads = if ranks <= kv_heads {
        let keys = part(kv_heads, rank, ranks);
        [keys.start * group..keys.end * group, keys]
    } else {
        let key = (0..kv_heads).take_while(|&key| part(ranks, key, kv_heads).end <= rank).count();
        let holders = part(ranks, key, kv_heads);
        let own = part(group, rank - holders.start, holders.len());
        [key * group + own.start..key * group + own.end, key..key + 1]
    };
    heads.map(|heads| heads.start * whole.head_dim..heads.end * whole.head_dim)
}
