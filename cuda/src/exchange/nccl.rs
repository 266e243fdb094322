//! The two strategies over NCCL. Kernels fill an outbox, and every rank moves all its slots.

use std::sync::Arc;

use baton_model::{Endpoint, Error, Result};

use super::{Connection, PROBES, Setup, Transport};
use crate::driver::{Buffer, Collective, Communicator, Mark};
use crate::program::{Link, Post, Program};

struct Nccl {
    // It goes first, as freeing the workspace waits for its kernels.
    communicator: Communicator,
    post: Post,
    workspace: Arc<Buffer>,
}

/// With `collective`, all-gather and reduce-scatter; else sends and receives.
pub fn open(setup: &Setup, bytes: usize, collective: bool) -> Result<Connection> {
    let (rank, ranks) = (setup.shard.rank, setup.shard.ranks);
    let prepare = || {
        Communicator::available()?;
        let workspace = setup.workspace(bytes)?;
        let post = setup.post(
            &workspace,
            &vec![workspace.address(); ranks as usize],
            false,
            collective,
        )?;
        Ok((
            Arc::new(workspace),
            post,
            if rank == 0 { Communicator::invitation()? } else { Vec::new() },
        ))
    };
    let ((workspace, post, _), invitations) =
        setup.agree(prepare(), |(.., invitation)| invitation.clone())?;

    let probe = || {
        let communicator =
            Communicator::join(&setup.gpu, &invitations[0], rank, ranks, setup.ended.clone())?;
        let nccl = Nccl { communicator, post, workspace: workspace.clone() };
        workspace.put(PROBES, &[rank + 1])?;
        nccl.communicator.run(
            nccl.share(0),
            workspace.address() + PROBES as u64,
            post.inboxes[0],
            4,
        )?;
        // A collective sets itself up when it is first used, which should be before pages are taken.
        for summing in
            [Collective::ReduceScatter, Collective::AllReduce].into_iter().filter(|_| collective)
        {
            nccl.communicator.run(
                summing,
                workspace.address() + post.outboxes[1],
                post.inboxes[1],
                16,
            )?;
        }
        nccl.wait(&setup.gpu.mark()?)?;
        let arrived = workspace.read::<u32>(super::INBOXES, ranks as usize)?;
        match (1..).zip(arrived).position(|(sent, arrived)| sent != arrived) {
            Some(peer) => Err(Error::Device(format!("NCCL did not bring rank {peer}'s probe"))),
            None => Ok(nccl),
        }
    };
    // Peers may be waiting inside NCCL, where only the end of the epoch reaches them.
    let (nccl, _) = setup.agree(probe().inspect_err(|_| setup.peers.abort()), |_| Vec::new())?;
    let transport = Arc::new(nccl);
    Ok(Connection {
        shared: None,
        link: Link::new(Box::new(transport.clone()), setup.peers.clone(), rank),
        post,
        transport,
    })
}

impl Nccl {
    /// How each rank gets its own bytes from every other, `stride` apart in the outbox.
    fn share(&self, stride: usize) -> Collective {
        if self.post.collective { Collective::AllGather } else { Collective::SendRecv { stride } }
    }

    fn plan(
        self: &Arc<Self>,
        program: &mut Program,
        collective: Collective,
        inbox: usize,
        bytes: usize,
    ) -> Result<()> {
        let (this, from) = (self.clone(), self.workspace.address() + self.post.outboxes[inbox]);
        program.call(Box::new(move || {
            this.communicator.run(collective, from, this.post.inboxes[inbox], bytes)
        }))
    }
}

impl Endpoint<Program> for Arc<Nccl> {
    fn dispatch(&mut self, program: &mut Program) -> Result<()> {
        let bytes = program.dispatch_bytes();
        self.plan(program, self.share(bytes), 0, bytes)
    }

    fn combine(&mut self, program: &mut Program) -> Result<()> {
        let bytes = program.reply_bytes();
        self.plan(
            program,
            if self.post.collective { Collective::ReduceScatter } else { self.share(bytes) },
            1,
            bytes,
        )
    }

    fn all_reduce(&mut self, program: &mut Program) -> Result<()> {
        let collective = if self.post.collective { Collective::AllReduce } else { self.share(0) };
        self.plan(program, collective, program.reduction_inbox(), program.reply_bytes())
    }
}

impl Transport for Nccl {
    fn wait(&self, mark: &Mark) -> Result<()> {
        self.communicator.wait(mark)
    }

    fn lost_a_peer(&self) -> bool {
        self.communicator.lost_a_peer()
    }

    fn release(&self) -> Result<()> {
        self.communicator.abort();
        Ok(())
    }
}
