//! What workers say of their requests. Only the rank on which a request is placed speaks for it.

use baton_proto::v1::cluster::{Ending, Output, output::Kind};

use super::{Action, Cluster, Outside, Seat, Stage};
use crate::{Failure, Finish};

impl Cluster {
    /// The leader, which speaks for a standby's requests, has no seat.
    pub(super) fn hear(&mut self, seat: Option<Seat>, output: Output) {
        let (id, Outside { now, actions, timings, .. }) = (output.request, &mut self.outside);
        let request = self.requests.get_mut(&id).filter(|request| request.seat == seat);
        let mut emit = |event| actions.push(Action::Event(id, event));
        match (output.kind, request) {
            (Some(Kind::Adopted(adopted)), _) if let Some(seat) = seat => {
                self.answered(seat, id, Ok(adopted))
            }
            (Some(Kind::Saturated(releases)), _) if let Some(seat) = seat => {
                self.answered(seat, id, Err(releases))
            }
            (None | Some(Kind::Adopted(_) | Kind::Saturated(_)), _) | (_, None) => {}
            (Some(Kind::Started(cached_tokens)), Some(request)) => {
                request.start(cached_tokens, *now, &mut emit);
                timings.push((id, request.timing));
                self.handoffs.entry(id).and_modify(|handoff| handoff.admitted = true);
            }
            (Some(Kind::Score(score)), Some(request)) => request.score(score.into(), &mut emit),
            (Some(Kind::Token(token)), Some(request)) => {
                request.extend(token.into(), &mut emit);
                if request.stage() == Stage::Prefill {
                    let moves = self.handoffs.contains_key(&id);
                    request.enter(if moves { Stage::Transfer } else { Stage::Generation });
                }
                if request.prefilled(*now) {
                    timings.push((id, request.timing));
                }
                if let (prefilled @ 1.., Some(seat)) = (std::mem::take(&mut request.backlog), seat)
                {
                    self.member(seat).expect("the seat is taken").backlog -= prefilled;
                }
            }
            (Some(Kind::Offered(offered)), _) => self.offered(id, offered),
            (Some(Kind::Refused(reason)), _) => self.end(id, Some(Err(Failure::Internal(reason)))),
            (Some(Kind::Stuck(cause)), _) => self.end(id, Some(Err(Failure::Grammar(cause)))),
            (Some(Kind::Ended(ending)), Some(request)) => {
                if request.prefilled(*now) {
                    timings.push((id, request.timing));
                }
                let outcome = match Ending::try_from(ending) {
                    Ok(Ending::Stop) => Ok(Finish::Stop),
                    Ok(Ending::Length) => Ok(Finish::Length),
                    _ => Err(Failure::Internal("it ended for no known reason".into())),
                };
                self.remember_reply(id);
                self.end(id, Some(outcome));
            }
        }
    }
}
