//! A hand-off's pages on the move. All that are ready go in one pull, to each rank that holds some
//! of the target's heads, and the next pull waits for all their answers. A recurrent state goes
//! with the last.
//!
//! The target's pages are not released while a pull is unanswered, and yield no token before it is.

use baton_proto::v1::cluster::{Offered, Pull, Pulled, Resume, Rows, order};

use super::{Cluster, RequestId, Seat, Stage};

impl Cluster {
    pub(super) fn holders(&self, seat: Seat) -> Vec<Seat> {
        let group = self.groups.get(&seat.group).into_iter();
        group.flat_map(|group| group.holders(seat.rank)).map(|rank| rank.seat()).collect()
    }

    pub(super) fn offered(&mut self, id: RequestId, mut offered: Offered) {
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        if offered.state.is_some_and(|state| state.tokens as usize != handoff.prompt) {
            tracing::warn!(request = id, "the state that was offered does not end with the prompt");
            return self.abandon(id);
        }
        if handoff.offer.lease == offered.lease {
            offered.pages.splice(..0, handoff.offer.pages.drain(..));
        }
        if let Some(request) = self.requests.get_mut(&id).filter(|_| offered.whole) {
            request.lap(self.outside.now);
        }
        handoff.offer = offered;
        self.advance_handoff(id);
    }

    pub(super) fn pulled(&mut self, seat: Seat, pulled: Pulled) {
        self.pairings.count(seat, &pulled);
        let id = pulled.request;
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        let target = handoff.target.as_mut();
        let Some(target) = target.filter(|to| to.seat.group == seat.group && to.pulling > 0) else {
            return;
        };
        target.pulling -= 1;
        match pulled.error {
            None if target.resumes => self.hand_over(id),
            Some(error) if !handoff.abandoned => {
                tracing::warn!(request = id, "a transfer failed: {error}");
                self.abandon(id);
            }
            _ => self.advance_handoff(id),
        }
    }

    /// Does whatever a hand-off is ready for.
    pub(super) fn advance_handoff(&mut self, id: RequestId) {
        let Some(handoff) = self.handoffs.get(&id) else { return };
        match &handoff.target {
            Some(target) if target.pulling > 0 => {}
            _ if handoff.abandoned => self.recompute(id),
            _ => drop(self.pull(id)),
        }
    }

    fn pull(&mut self, id: RequestId) -> Option<()> {
        let (handoff, request) = (self.handoffs.get(&id)?, self.requests.get(&id)?);
        let (source, offer, target) = (handoff.source, &handoff.offer, handoff.target.as_ref()?);
        let (seat, fresh) = (target.seat, target.covered..offer.pages.len());
        let pages = target.pages.as_ref()?;
        let token = request.tokens().get(handoff.prompt).filter(|_| offer.whole);
        let resume = token.map(|&token| Resume { request: id, token });
        let state = offer
            .state
            .filter(|_| !target.has_state)
            .map(|state| Rows { from: state.row, to: target.row });
        if fresh.is_empty() && state.is_none() {
            self.order(seat, order::Kind::Resume(resume?));
            self.hand_over(id);
            return Some(());
        }
        let (group, receivers) = (&self.groups[&source.group], self.holders(seat));
        let pull = Pull {
            request: id,
            senders: Vec::new(),
            lender: group.ranks[source.rank as usize].as_ref()?.cache.incarnation,
            lease: offer.lease,
            from: offer.pages[fresh.clone()].to_vec(),
            to: pages.get(fresh.clone())?.to_vec(),
            // A rank that has nobody to wait for is spared the way here and back.
            then: resume.filter(|_| receivers.len() == 1),
            state,
        };
        let address =
            |to| (to, Pull { senders: self.pairings.senders(group, source, to), ..pull.clone() });
        let orders: Vec<_> = receivers.into_iter().map(address).collect();
        let target = self.handoffs.get_mut(&id)?.target.as_mut()?;
        target.has_state |= state.is_some();
        (target.covered, target.pulling, target.resumes) =
            (fresh.end, orders.len(), pull.then.is_some());
        orders.into_iter().for_each(|(to, pull)| self.order(to, order::Kind::Pull(pull)));
        Some(())
    }

    /// The target has all the pages, and goes on.
    fn hand_over(&mut self, id: RequestId) {
        let Some(target) = self.handoffs.remove(&id).and_then(|handoff| handoff.target) else {
            return;
        };
        self.release_source(id);
        let Some(request) = self.requests.get_mut(&id) else {
            return self.release_target(id, target.seat);
        };
        let took = request.lap(self.outside.now);
        request.timing.transfer += took;
        request.seat = Some(target.seat);
        request.enter(Stage::Generation);
        self.outside.timings.push((id, request.timing));
        self.handoff_counts.done += 1;
    }

    /// Ends an abandoned hand-off. A request that is still wanted starts over on its target, or else
    /// in the queue.
    fn recompute(&mut self, id: RequestId) {
        let target = self.handoffs.remove(&id).and_then(|handoff| handoff.target).map(|to| to.seat);
        let Some(request) = self.requests.get_mut(&id) else {
            return target.into_iter().for_each(|seat| self.release_target(id, seat));
        };
        tracing::info!(parent: request.span(), request = id, "computing a prompt again");
        self.handoff_counts.recomputes += 1;
        (request.seat, request.stays_local) = (target, true);
        request.enter(Stage::Queue);
        match target {
            Some(seat) => {
                let submit = request.submit(id, false);
                self.order(seat, order::Kind::Release(id));
                self.order(seat, order::Kind::Submit(submit));
            }
            None => drop(self.queue.insert(id, request.priority())),
        }
    }

    fn release_target(&mut self, id: RequestId, seat: Seat) {
        self.server(seat).into_iter().for_each(|member| member.status.requests -= 1);
        self.order(seat, order::Kind::Release(id));
    }
}
