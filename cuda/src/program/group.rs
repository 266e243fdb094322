//! The launches around an exchange between ranks: `kernels/exchange.cu` packs and unpacks, and the
//! link's endpoint adds what moves the bytes.

use baton_model::{Config, Error, Parallelism, Result};

use super::{Action, Call, Launch, Operand, Parts, Program, grid, work};
use crate::driver::Arguments;
use crate::kernels::Module;
use crate::kernels::constants::OPERAND_ROWS;
use crate::shapes::parcel_bytes;
use crate::workspace::Space;

pub type Link = baton_model::Link<Program>;

/// The memory through which a rank exchanges. Tokens arrive in the first inbox and their experts'
/// outputs in the second; all-reduces use both in turn.
#[derive(Clone, Copy)]
pub struct Post {
    pub inboxes: [u64; 2],
    /// The size of each.
    pub bytes: usize,
    /// The address of a table with an address for each rank, from which the offsets count.
    pub bases: u64,
    /// Where to write what is bound for each inbox.
    pub outboxes: [u64; 2],
    /// Kernels write straight into the peers' inboxes.
    pub direct: bool,
    /// One copy is gathered by all, and replies arrive already summed.
    pub collective: bool,
}

fn unconnected() -> Error {
    Error::Step("the rank is not connected to its group".into())
}

impl Program {
    pub(super) fn exchanges_tokens(&self) -> bool {
        let shard = self.setting.config.shard;
        shard.ranks > 1 && shard.parallelism == Parallelism::Data
    }

    /// Tokens that may come to this rank's experts.
    pub fn expert_tokens(&self) -> usize {
        if self.exchanges_tokens() { self.ranks() * self.sizes.slots } else { self.sizes.tokens }
    }

    /// Where those tokens are.
    pub fn expert_input(&self, fp8: bool) -> Result<Operand> {
        let (rows, hidden) = (self.expert_tokens(), self.setting.config.hidden);
        match self.exchanges_tokens() {
            true => {
                self.operand(Space::Gathered, rows.next_multiple_of(OPERAND_ROWS) * hidden, fp8)
            }
            false => self.input(rows, hidden, fp8),
        }
    }

    /// Bytes that each rank has for each other in a dispatch.
    pub fn dispatch_bytes(&self) -> usize {
        self.sizes.slots * self.parcel_bytes
    }

    /// The same in a combine or an all-reduce.
    pub fn reply_bytes(&self) -> usize {
        self.sizes.slots * self.setting.config.hidden * 2
    }

    /// The inbox of the all-reduce that is being planned.
    pub fn reduction_inbox(&self) -> usize {
        self.reductions % 2
    }

    /// For endpoints: adds what moves the bytes.
    pub fn call(&mut self, call: Call) -> Result<()> {
        self.launches.push(Launch { action: Action::Exchange(call), work: work("exchange", 0) });
        Ok(())
    }

    fn ranks(&self) -> usize {
        self.setting.config.shard.ranks as usize
    }

    /// For each token at this rank's experts, which of its slots they fill.
    pub(super) fn slots_here(&self) -> Result<u64> {
        self.space(Space::SlotsHere, self.expert_tokens() * 4)
    }

    /// The post, once it is known to hold `bytes` from every rank.
    fn post(&self, bytes: usize) -> Result<Post> {
        let post = self.setting.post.ok_or_else(unconnected)?;
        if self.ranks() * bytes > post.bytes {
            return Err(Error::Step(format!(
                "{} tokens a rank are more than the exchange holds",
                self.sizes.slots
            )));
        }
        Ok(post)
    }

    /// Adds `Post` of `kernels/exchange.cu`.
    fn posting(
        &self,
        arguments: Arguments,
        inbox: usize,
        row_bytes: usize,
        one_copy: bool,
    ) -> Result<Arguments> {
        let post = self.post(self.sizes.slots * row_bytes)?;
        let arguments =
            arguments.wide([post.bases, post.outboxes[inbox]]).int(self.sizes.slots).int(row_bytes);
        Ok(arguments.int(if one_copy { 1 } else { self.ranks() }).int(post.direct.into()))
    }

    /// Sends each token to its experts' ranks, runs `experts` on those that come here, and leaves
    /// what comes back as the parts of the block's output.
    pub(super) fn exchange(
        &mut self,
        link: Option<&mut Link>,
        routed: Arguments,
        normed: Operand,
        experts: impl FnOnce(&mut Self, Operand) -> Result<()>,
    ) -> Result<()> {
        let (slots, rows, fp8) = (self.sizes.slots, self.expert_tokens(), normed[1] != 0);
        self.parcel_bytes = parcel_bytes(&self.setting.config, fp8);
        let (post, targets) =
            (self.post(self.dispatch_bytes())?, self.space(Space::Targets, slots * 4)?);
        let arguments = self.posting(routed.wide(normed), 0, self.parcel_bytes, post.collective)?;
        let arguments = arguments.wide([targets, self.lists()?[0]]);
        let bytes = rows * self.parcel_bytes;
        self.push(
            (Module::Exchange, 0),
            grid(slots.div_ceil(4), 128),
            arguments,
            work("dispatch", bytes),
        );

        let exchange = link.ok_or_else(unconnected)?.dispatch(self, self.sizes.tokens)?;
        let gathered = self.expert_input(fp8)?;
        let arguments = self.arguments().wide([post.inboxes[0]]).wide(gathered).wide(self.lists()?);
        let arguments = arguments.wide([self.slots_here()?]).int(rows).int(self.parcel_bytes);
        self.push(
            (Module::Exchange, 1),
            grid(rows.div_ceil(4), 128),
            arguments,
            work("unpack", 2 * bytes),
        );
        experts(self, gathered)?;
        self.reply(1, rows, targets)?;
        exchange.combine(self)
    }

    /// Under tensor parallelism, turns this rank's parts into the group's.
    pub(super) fn all_reduce(&mut self, link: Option<&mut Link>) -> Result<()> {
        if self.ranks() == 1 || self.exchanges_tokens() {
            return Ok(());
        }
        self.reply(self.reduction_inbox(), self.sizes.tokens, 0)?;
        link.ok_or_else(unconnected)?.all_reduce(self)?;
        self.reductions += 1;
        Ok(())
    }

    /// Sends the sums of the parts of so many rows, and expects the ranks' sums in their place.
    fn reply(&mut self, inbox: usize, rows: usize, senders: u64) -> Result<()> {
        let (Config { hidden, .. }, post) = (&self.setting.config, self.post(self.reply_bytes())?);
        let arguments =
            self.posting(self.parts.after(self.arguments()), inbox, hidden * 2, !post.direct)?;
        let (arguments, bytes) =
            (arguments.int((!self.exchanges_tokens()).into()), rows * hidden * 4);
        self.push((Module::Exchange, 2), grid(rows, 256), arguments, work("reply", bytes));
        let (count, present) = if post.collective { (1, 0) } else { (self.ranks(), senders) };
        self.parts =
            Parts { rows: post.inboxes[inbox], present, count, strides: [1, self.sizes.slots] };
        Ok(())
    }
}
