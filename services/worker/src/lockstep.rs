//! How the ranks of a group come to run the same steps, with no word to the coordinator.
//!
//! Before each step every rank tells every other how many tokens it has. All hear the same numbers,
//! so all launch or none does, and they always have equally many steps in flight. On a GPU this
//! talk is about the next step, while the device runs the last.

use std::sync::Arc;
use std::time::Duration;

use baton_model::faults::{self, Point};
use baton_model::{Error, Parallelism, Peers, Result, Steering, Step};
use baton_proto::v1::cluster::{Proposal, Steerings};
use bytes::Bytes;
use prost::Message;

use crate::mesh::Mesh;

/// Long enough for the peers' devices to be waiting when an abort is injected.
const ABORT_DELAY: Duration = Duration::from_millis(100);

pub struct Lockstep {
    pub mesh: Arc<Mesh>,
    parallelism: Parallelism,
    /// Steps launched in this epoch.
    step: u64,
}

impl Lockstep {
    pub fn new(mesh: Arc<Mesh>, parallelism: Parallelism) -> Self {
        Self { mesh, parallelism, step: 0 }
    }

    /// What this rank must launch, given what its scheduler planned. `None` if no rank has work.
    pub fn agree(&mut self, planned: Option<Step>) -> Result<Option<Step>> {
        let (mut own, epoch) = (planned.unwrap_or_default(), self.mesh.epoch);
        let shared = self.parallelism == Parallelism::Tensor;
        let chunks = own.chunks.iter().filter(|_| shared).map(Into::into).collect();
        let proposal = Proposal {
            epoch,
            step: self.step,
            tokens: own.tokens() as u32,
            chunks,
            steered: own.steered,
        };
        for (rank, part) in self.tell_all(proposal.encode_to_vec().into())?.into_iter().enumerate()
        {
            let heard = Proposal::decode(part).ok();
            let Some(heard) = heard.filter(|heard| (heard.epoch, heard.step) == (epoch, self.step))
            else {
                self.mesh.end(format!("rank {rank} is not at step {}", self.step));
                return Err(Error::Aborted);
            };
            own.group_tokens = own.group_tokens.max(heard.tokens);
            if shared && rank == 0 && self.mesh.rank != 0 {
                own.chunks = heard.chunks.into_iter().map(Into::into).collect();
                own.steered = heard.steered;
            }
        }
        let (rank, step) = (self.mesh.rank as u32, self.step as usize);
        if own.group_tokens > 0 && faults::strikes(Point::AbortAtStep, rank, step) {
            std::thread::sleep(ABORT_DELAY);
            self.mesh.end(format!("injected by {}", faults::VARIABLE));
            return Err(Error::Aborted);
        }
        self.step += u64::from(own.group_tokens > 0);
        Ok((own.group_tokens > 0).then_some(own))
    }

    /// What steers this rank's step, given its scheduler's. Tensor-parallel ranks all draw, so all
    /// take rank 0's.
    pub fn steer(&self, own: Vec<Steering>) -> Result<Vec<Steering>> {
        if self.parallelism != Parallelism::Tensor {
            return Ok(own);
        }
        let message = Steerings { steerings: own.iter().map(Into::into).collect() };
        let first = self.tell_all(message.encode_to_vec().into())?.swap_remove(0);
        if self.mesh.rank == 0 {
            return Ok(own);
        }
        let heard = Steerings::decode(first).map_err(|_| {
            self.mesh.end("rank 0 did not steer its step");
            Error::Aborted
        });
        Ok(heard?.steerings.into_iter().map(Into::into).collect())
    }

    /// Waits until every rank has finished the oldest step within the epoch. Until then its answers
    /// may be garbage: a rank that an abort has freed runs on, and may feed one that has not heard.
    pub fn confirm(&self) -> Result<()> {
        self.tell_all(Bytes::new()).map(drop)
    }

    fn tell_all(&self, message: Bytes) -> Result<Vec<Bytes>> {
        self.mesh.exchange(vec![message; self.mesh.ranks()])
    }
}
