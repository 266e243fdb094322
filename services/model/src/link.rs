//! The only way to a strategy's endpoint. An exchange cannot stay half done: whatever keeps a rank
//! from finishing one, an error or a panic, ends the epoch and so frees the ranks that wait for it.

use std::sync::Arc;

use crate::faults::{self, Point};
use crate::{Peers, Result};

/// One strategy's end of the exchanges, for a back end's state `D`. One workspace serves all layers.
pub trait Endpoint<D>: Send {
    /// Sends routed tokens to the ranks of their experts, and takes in those routed here.
    fn dispatch(&mut self, device: &mut D) -> Result<()>;

    /// Returns the experts' outputs to their tokens' ranks.
    fn combine(&mut self, device: &mut D) -> Result<()>;

    /// Sums a partial result over the group, to the same bits on every rank.
    fn all_reduce(&mut self, device: &mut D) -> Result<()>;
}

/// An endpoint with its epoch's peers.
pub struct Link<D> {
    endpoint: Box<dyn Endpoint<D>>,
    peers: Arc<dyn Peers>,
    rank: u32,
}

/// A dispatch that awaits its combine. Dropping it ends the epoch.
#[must_use = "dropping an exchange ends the epoch"]
pub struct Exchange<'a, D> {
    link: &'a mut Link<D>,
    done: bool,
}

impl<D> Link<D> {
    /// Wraps the endpoint of `rank`.
    pub fn new(endpoint: Box<dyn Endpoint<D>>, peers: Arc<dyn Peers>, rank: u32) -> Self {
        Self { endpoint, peers, rank }
    }

    /// See [`Endpoint::dispatch`]. `tokens` is this rank's count in the step.
    pub fn dispatch(&mut self, device: &mut D, tokens: usize) -> Result<Exchange<'_, D>> {
        let exchange = Exchange { link: self, done: false };
        exchange.link.endpoint.dispatch(device)?;
        faults::check(Point::BetweenDispatchAndCombine, exchange.link.rank, tokens)?;
        Ok(exchange)
    }

    /// See [`Endpoint::all_reduce`].
    pub fn all_reduce(&mut self, device: &mut D) -> Result<()> {
        Exchange { link: self, done: false }.end(|endpoint| endpoint.all_reduce(device))
    }
}

impl<D> Exchange<'_, D> {
    /// See [`Endpoint::combine`].
    pub fn combine(self, device: &mut D) -> Result<()> {
        self.end(|endpoint| endpoint.combine(device))
    }

    fn end(mut self, last: impl FnOnce(&mut dyn Endpoint<D>) -> Result<()>) -> Result<()> {
        last(&mut *self.link.endpoint)?;
        self.done = true;
        Ok(())
    }
}

impl<D> Drop for Exchange<'_, D> {
    fn drop(&mut self) {
        if !self.done {
            self.link.peers.abort();
        }
    }
}
