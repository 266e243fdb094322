//! The CPU's endpoint: messages from host to host. Nothing in one is used before it is checked.
//!
//! - Dispatch sends a token once to each rank that holds any of its experts: a `u32` for each slot,
//!   which is the expert's index in that rank or [`ELSEWHERE`], then its row of the stream.
//! - Combine returns one row for each slot that named an expert, in the same order and not yet
//!   weighted, so that the token's rank sums exactly what a rank alone would.
//! - All-reduce sends the whole partial sum to every rank, and each adds them in rank order.

use std::ops::Range;
use std::sync::Arc;

use baton_model::{Config, Endpoint, Error, Limits, Parallelism, Peers, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use bytes::Bytes;

use crate::pass::Pass;

const ELSEWHERE: u32 = u32::MAX;
const WORD: usize = 4;

pub struct Sockets {
    peers: Arc<dyn Peers>,
    step_tokens: usize,
    ranks: Vec<Rank>,
}

/// One rank of the group, and the exchange with it that is under way.
struct Rank {
    experts: Range<usize>,
    /// The slots that it was sent.
    slots: Vec<usize>,
    /// The visits of its tokens to this rank's experts.
    visits: Range<usize>,
}

impl Sockets {
    /// The most that one exchange holds in messages, sent and received.
    pub fn bytes(config: &Config, limits: &Limits) -> usize {
        let top_k = config.routing.map_or(0, |routing| routing.top_k);
        let ranks = config.shard.ranks as usize;
        let rows = match config.shard.parallelism {
            Parallelism::Data => (ranks + 1) * top_k,
            Parallelism::Tensor => ranks,
        };
        limits.step_tokens as usize * rows * (top_k + config.hidden) * WORD
    }

    /// Greets every rank, then tells them all whether their greetings were as expected, so that the
    /// whole group comes to one verdict.
    pub fn connect(config: &Config, limits: &Limits, peers: Arc<dyn Peers>) -> Result<Self> {
        let (shard, here) = (config.shard, config.shard.rank);
        let greet = |from, to| greeting(config, limits, from, to);
        let heard = peers.exchange((0..shard.ranks).map(|to| greet(here, to).into()).collect())?;
        let doubt = (0..).zip(heard).find(|(from, heard)| *heard != greet(*from, here));
        let verdict = doubt.map_or(String::new(), |(from, heard)| {
            let (heard, expected) = (String::from_utf8_lossy(&heard), greet(from, here));
            format!("rank {here} expected `{expected}` but read `{heard}`")
        });
        let verdicts = peers.exchange(vec![verdict.into(); shard.ranks as usize])?;
        if let Some(verdict) = verdicts.iter().find(|verdict| !verdict.is_empty()) {
            return Err(Error::Device(String::from_utf8_lossy(verdict).into()));
        }
        let total = config.routing.map_or(0, |routing| routing.experts);
        let experts = shard.group().map(|rank| rank.experts(total));
        let ranks = experts.map(|experts| Rank { experts, slots: Vec::new(), visits: 0..0 });
        Ok(Self { peers, step_tokens: limits.step_tokens as usize, ranks: ranks.collect() })
    }
}

/// What two ranks must agree on. Under tensor parallelism each routes and samples for itself, so
/// they must also round alike.
fn greeting(config: &Config, limits: &Limits, from: u32, to: u32) -> String {
    let &Config { shard, hidden, layers, .. } = config;
    let (ranks, tokens) = (shard.ranks, limits.step_tokens);
    let split = match shard.parallelism {
        Parallelism::Data => "data parallel".into(),
        Parallelism::Tensor => {
            let level = std::mem::discriminant(&pulp::Arch::new());
            format!("tensor parallel on {} with SIMD {level:?}", std::env::consts::ARCH)
        }
    };
    format!("{from} to {to} of {ranks}, {layers} layers of {hidden}, {tokens} tokens, {split}")
}

impl Endpoint<Pass> for Sockets {
    fn dispatch(&mut self, pass: &mut Pass) -> Result<()> {
        let incoming =
            self.peers.exchange(self.ranks.iter_mut().map(|to| to.pack(pass)).collect())?;
        let (hidden, top_k) = (pass.config.hidden, pass.routes.slots_per_token);
        let record = (top_k + hidden) * WORD;
        let own = self.ranks[pass.config.shard.rank as usize].experts.len();
        pass.visits.clear(own);
        pass.arrivals = 0;
        for (from, (rank, message)) in self.ranks.iter_mut().zip(incoming).enumerate() {
            if message.len() % record != 0 || message.len() / record > self.step_tokens {
                return Err(malformed(from, format!("{} bytes of tokens", message.len())));
            }
            let first = pass.visits.all.len();
            for token in message.chunks_exact(record) {
                let (slots, row) = token.split_at(top_k * WORD);
                for expert in slots.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)) {
                    if (expert as usize) < own {
                        pass.visits.push(pass.arrivals, expert as usize);
                    } else if expert != ELSEWHERE {
                        return Err(malformed(
                            from,
                            format!("a token for expert {expert} of {own}"),
                        ));
                    }
                }
                store(pass, pass.arrivals, row);
                pass.arrivals += 1;
            }
            rank.visits = first..pass.visits.all.len();
        }
        Ok(())
    }

    fn combine(&mut self, pass: &mut Pass) -> Result<()> {
        let row = pass.config.hidden * WORD;
        let outputs = |to: &Rank| {
            let mut message = Vec::with_capacity(to.visits.len() * row);
            for piece in to.visits.clone().flat_map(|visit| pass.expert_output(visit)) {
                message.extend_from_slice(cast_slice(piece));
            }
            Bytes::from(message)
        };
        let incoming = self.peers.exchange(self.ranks.iter().map(outputs).collect())?;
        for (from, (rank, message)) in self.ranks.iter().zip(incoming).enumerate() {
            expect_bytes(from, &message, rank.slots.len() * row)?;
            for (&slot, output) in rank.slots.iter().zip(message.chunks_exact(row)) {
                store(pass, slot, output);
            }
        }
        Ok(())
    }

    fn all_reduce(&mut self, pass: &mut Pass) -> Result<()> {
        let sums = pass.exchanged.first(pass.batch.tokens.len() * pass.config.hidden);
        let own = Bytes::copy_from_slice(cast_slice(sums));
        sums.fill(0.0);
        for (from, part) in self.peers.exchange(vec![own; self.ranks.len()])?.iter().enumerate() {
            expect_bytes(from, part, size_of_val(sums))?;
            for (sum, &word) in sums.iter_mut().zip(part.as_chunks().0) {
                *sum += f32::from_le_bytes(word);
            }
        }
        Ok(())
    }
}

impl Rank {
    /// The tokens that chose any of this rank's experts.
    fn pack(&mut self, pass: &Pass) -> Bytes {
        let (hidden, routes) = (pass.config.hidden, &pass.routes);
        let holds = |expert| self.experts.contains(&expert);
        let tokens = (0..pass.batch.tokens.len())
            .filter(|&token| routes.of(token).any(|(_, slot)| holds(slot.expert)));
        let record = (routes.slots_per_token + hidden) * WORD;
        let mut message = Vec::with_capacity(tokens.clone().count() * record);
        self.slots.clear();
        for token in tokens {
            for (index, slot) in routes.of(token) {
                let mut expert = ELSEWHERE;
                if holds(slot.expert) {
                    self.slots.push(index);
                    expert = (slot.expert - self.experts.start) as u32;
                }
                message.extend(expert.to_le_bytes());
            }
            message.extend_from_slice(cast_slice(&pass.stream.all()[token * hidden..][..hidden]));
        }
        message.into()
    }
}

/// Writes one row of [`Pass::exchanged`].
fn store(pass: &mut Pass, index: usize, row: &[u8]) {
    let hidden = pass.config.hidden;
    let floats = &mut pass.exchanged.first((index + 1) * hidden)[index * hidden..];
    cast_slice_mut(floats).copy_from_slice(row);
}

fn expect_bytes(from: usize, message: &[u8], expected: usize) -> Result<()> {
    match message.len() {
        len if len == expected => Ok(()),
        len => Err(malformed(from, format!("{len} bytes in place of {expected}"))),
    }
}

fn malformed(from: usize, what: String) -> Error {
    Error::Device(format!("rank {from} is out of step: it sent {what}"))
}
