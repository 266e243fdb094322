//! A request's way from a prefill rank, its source, to a generation rank, its target.
//!
//! Once the source has admitted it, a target is asked for a row and pages. If there is none with
//! room the request keeps its place in line, and the source keeps its pages. A hand-off that goes
//! wrong is abandoned, and its prompt is computed again on the generation side.

use baton_proto::v1::cluster::{Adopt, Adopted, Offered, order};

use super::placement::Prompt;
use super::{Cluster, GroupId, RequestId, Seat};

pub struct Handoff {
    pub source: Seat,
    /// Tokens that its pages will cover.
    pub prompt: usize,
    pub admitted: bool,
    /// All that has been offered under the latest lease.
    pub offer: Offered,
    pub target: Option<Target>,
    /// Whether it has found no room, and none since.
    refused: bool,
    pub abandoned: bool,
}

pub struct Target {
    pub seat: Seat,
    /// Unset until it has answered.
    pub pages: Option<Vec<u32>>,
    pub row: u32,
    /// Whether it has the recurrent state, or is pulling it.
    pub has_state: bool,
    /// Leading pages that it has, or is pulling.
    pub covered: usize,
    /// Ranks that have yet to answer a pull, and until then may write.
    pub pulling: usize,
    /// Whether it goes on by itself if that pull succeeds.
    pub resumes: bool,
}

impl Handoff {
    pub fn new(source: Seat, prompt: usize) -> Self {
        let offer = Offered::default();
        Self {
            source,
            prompt,
            admitted: false,
            offer,
            target: None,
            refused: false,
            abandoned: false,
        }
    }
}

impl Cluster {
    /// The hand-offs that need a target, oldest first.
    pub(super) fn waiting(&self) -> impl Iterator<Item = RequestId> {
        let waits = |handoff: &Handoff| handoff.admitted && handoff.target.is_none();
        self.handoffs.iter().filter(move |(_, handoff)| waits(handoff)).map(|(&id, _)| id)
    }

    /// The groups to which `source` can hand off a request of this length.
    pub(super) fn partners(&self, source: GroupId, length: u32) -> impl Iterator<Item = GroupId> {
        let able = self.groups.iter().filter(move |(_, group)| group.context() >= Some(length));
        able.map(|(&id, _)| id).filter(move |&id| self.pairings.is_up(source, id))
    }

    pub(super) fn seek_targets(&mut self) {
        for id in self.waiting().collect::<Vec<_>>() {
            let (source, length) = (self.handoffs[&id].source, self.requests[&id].length());
            let partners: Vec<_> = self.partners(source.group, length).collect();
            if partners.is_empty() {
                self.abandon(id);
            } else if self.ask(id, &partners).is_none() && !self.handoffs[&id].refused {
                self.refuse(id);
            }
        }
    }

    fn ask(&mut self, id: RequestId, partners: &[GroupId]) -> Option<()> {
        let (handoff, request) = (self.handoffs.get_mut(&id)?, self.requests.get(&id)?);
        let groups = self.groups.iter_mut().filter(|(id, _)| partners.contains(id));
        let mut open = groups
            .flat_map(|(_, group)| group.schedulers())
            .filter(|rank| rank.may_adopt())
            .peekable();
        open.peek()?;
        let prompt = Prompt::new(&request.tokens()[..handoff.prompt], request.cache_salt());
        let member = open.min_by_key(|rank| prompt.cost(rank))?;
        let submit = Some(request.sequel(id, handoff.prompt));
        let (seat, adopt) = (member.seat(), Adopt { submit, first_in_line: member.asked == 0 });
        (member.asked, member.saturated) = (member.asked + 1, None);
        member.status.requests += 1;
        member.status.placed += 1;
        // A prompt that is pulled leaves no snapshot, so a recurrent model could not start from it.
        if member.cache.state.is_none() {
            prompt.remember(member);
        }
        handoff.target = Some(Target {
            seat,
            pages: None,
            row: 0,
            has_state: false,
            covered: 0,
            pulling: 0,
            resumes: false,
        });
        self.order(seat, order::Kind::Adopt(adopt));
        Some(())
    }

    fn refuse(&mut self, id: RequestId) -> Option<()> {
        self.handoffs.get_mut(&id)?.refused = true;
        self.handoff_counts.retries += 1;
        let timing = &mut self.requests.get_mut(&id)?.timing;
        timing.retries += 1;
        self.outside.timings.push((id, *timing));
        Some(())
    }

    /// Takes a rank's answer to an adoption. A refusal gives its count of releases.
    pub(super) fn answered(&mut self, seat: Seat, id: RequestId, answer: Result<Adopted, u64>) {
        let member = self.member(seat).expect("the seat is taken");
        member.asked = member.asked.saturating_sub(1);
        member.saturated = member.saturated.or(answer.as_ref().err().copied());
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        let Some(target) = handoff.target.as_mut().filter(|target| target.seat == seat) else {
            return;
        };
        let Ok(Adopted { pages, present, row }) = answer else {
            handoff.target = None;
            let status = &mut self.member(seat).expect("the seat is taken").status;
            (status.requests, status.placed) = (status.requests - 1, status.placed - 1);
            self.refuse(id);
            return;
        };
        (target.pages, target.covered, target.row) = (Some(pages), present as usize, row);
        if std::mem::take(&mut handoff.refused)
            && handoff.offer.whole
            && let Some(request) = self.requests.get_mut(&id)
        {
            let waited = request.lap(self.outside.now);
            request.timing.retry += waited;
        }
        self.advance_handoff(id);
    }

    /// Gives a hand-off up. The source is freed now, and the target once nothing can write to it.
    pub(super) fn abandon(&mut self, id: RequestId) {
        let Some(handoff) = self.handoffs.get_mut(&id) else { return };
        handoff.abandoned = true;
        let pulling = handoff.target.as_ref().filter(|target| target.pulling > 0);
        for seat in pulling
            .map(|target| target.seat)
            .into_iter()
            .flat_map(|seat| self.holders(seat))
            .collect::<Vec<_>>()
        {
            self.order(seat, order::Kind::StopPull(id));
        }
        self.release_source(id);
        self.advance_handoff(id);
    }

    pub(super) fn release_source(&mut self, id: RequestId) {
        if let Some(source) = self.unplace(id) {
            self.order(source, order::Kind::Release(id));
        }
    }

    /// Before the lost group's requests are rescued. A source's pages outlast a lost target.
    pub(super) fn rescue_handoffs(&mut self, lost: GroupId) {
        for id in self.handoffs.keys().copied().collect::<Vec<_>>() {
            let handoff = self.handoffs.get_mut(&id).expect("each is visited once");
            if handoff.target.take_if(|target| target.seat.group == lost).is_some() {
                self.advance_handoff(id);
            } else if handoff.source.group == lost && handoff.target.is_none() {
                self.handoffs.remove(&id);
            } else if handoff.source.group == lost {
                self.abandon(id);
            }
        }
    }
}
