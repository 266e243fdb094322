//! Workers that want to leave. Their groups get no more requests, and they are let go once those
//! groups have none left, be it running or waiting to be pulled.

use super::{Action, Cluster, Seat, WorkerId};

impl Cluster {
    pub(super) fn drain(&mut self, id: WorkerId, seat: Seat) {
        let before = self.context();
        self.leaving.insert(id);
        self.groups.get_mut(&seat.group).expect("a seat is in a group").drain();
        self.note_outage(before);
        self.note_routes();
    }

    pub(super) fn let_go(&mut self) {
        let is_free = |id: &&WorkerId| {
            let group = &self.groups[&self.seats[id].group];
            group.members().all(|member| member.status.requests == 0)
        };
        for id in self.leaving.iter().filter(is_free).copied().collect::<Vec<_>>() {
            // Letting one rank go may have failed the others.
            let Some(member) = self.unseat(id) else { continue };
            tracing::info!(worker = id.0, "a worker has drained");
            self.outside.actions.push(Action::Close(id));
            self.advance(member.seat().group);
        }
    }
}
