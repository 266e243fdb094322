//! What ranks send each other, and how a group fares when that goes wrong.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use baton_model::Parallelism::{Data, Tensor};
use baton_model::seeded::{Seeded, peers};
use baton_model::{Error, Peers, Result, Strategy};
use bytes::Bytes;

use super::ranks::Ranks;
use super::*;

/// An epoch's exchanges in order: the probe takes two.
const GREETING: usize = 0;
const DISPATCH: usize = 2;
const COMBINE: usize = 3;
const ALL_REDUCE: usize = 2;
/// Bytes that the seeded Granite dispatches for a token: four slots and a row.
const RECORD: usize = 4 * (4 + 256);
const TEXT: [u32; 9] = [3, 1, 4, 15, 9, 2, 6, 53, 5];

/// Passes the messages of one exchange through `edit` before they are sent.
struct Edited<F> {
    peers: Arc<dyn Peers>,
    at: usize,
    calls: AtomicUsize,
    edit: F,
}

impl<F: Fn(&mut [Bytes]) -> Result<()> + Send + Sync> Peers for Edited<F> {
    fn exchange(&self, mut outgoing: Vec<Bytes>) -> Result<Vec<Bytes>> {
        if self.calls.fetch_add(1, Ordering::Relaxed) == self.at {
            (self.edit)(&mut outgoing)?;
        }
        self.peers.exchange(outgoing)
    }

    fn abort(&self) {
        self.peers.abort();
    }

    fn on_abort(&self, release: Box<dyn FnOnce() + Send>) {
        self.peers.on_abort(release);
    }
}

/// Three ranks, of which rank 1 edits what it sends in exchange `at`.
fn edited(
    at: usize,
    edit: impl Fn(&mut [Bytes]) -> Result<()> + Send + Sync + 'static,
) -> Vec<Arc<dyn Peers>> {
    let mut all = peers(3);
    all[1] = Arc::new(Edited { peers: all[1].clone(), at, calls: 0.into(), edit });
    all
}

fn prompts() -> Vec<Vec<Chunk>> {
    vec![vec![Sequence::new(0, 0..1).score(&TEXT, 8)]; 3]
}

#[test]
fn a_failure_in_any_exchange_frees_every_rank_and_a_new_epoch_serves() {
    let draft = Seeded::GraniteMoe.draft();
    for (parallelism, at) in [(Data, DISPATCH), (Data, COMBINE), (Tensor, ALL_REDUCE)] {
        let mut group = Ranks::new(&draft, 3, parallelism);
        let expected = group.step(&prompts());
        group.connect(&edited(at, |_| Err(Error::OutOfMemory("a message".into()))));
        let ends = group.try_step(&prompts());
        use Error::{Aborted, OutOfMemory};
        assert!(matches!(ends[..], [Err(Aborted), Err(OutOfMemory(_)), Err(Aborted)]), "{ends:?}");

        group.each(|_, engine| engine.disconnect());
        assert!(matches!(group.try_step(&prompts())[0], Err(Error::Step(_))));
        group.connect(&peers(3));
        let unlisted = vec![vec![Chunk { new_pages: vec![], ..prompts()[0][0].clone() }]; 3];
        assert!(matches!(group.try_step(&unlisted)[0], Err(Error::Step(_))));
        assert_eq!(group.step(&prompts()), expected);
    }
}

#[test]
fn a_token_is_sent_once_to_a_rank_and_a_row_returns_for_each_slot() {
    let mut group = Ranks::new(&Seeded::GraniteMoe.draft(), 3, Data);
    let mut sent = |at| {
        let sizes = Arc::new(Mutex::new(Vec::new()));
        let seen = sizes.clone();
        group.connect(&edited(at, move |messages| {
            seen.lock().unwrap().extend(messages.iter().map(Bytes::len));
            Ok(())
        }));
        group.step(&prompts());
        sizes.lock().unwrap().clone()
    };
    let tokens = sent(DISPATCH)[1] / RECORD;
    let rows = sent(COMBINE)[1] / (4 * 256);
    assert!((1..rows).contains(&tokens), "{tokens} tokens, {rows} rows");
}

#[test]
fn a_message_that_does_not_fit_is_named_and_ends_the_epoch() {
    let draft = Seeded::GraniteMoe.draft();
    let token = |expert: u32| [&expert.to_le_bytes()[..], &[0; RECORD - 4]].concat();
    for (parallelism, at, message, cause) in [
        (Data, DISPATCH, vec![0; 7], "7 bytes of tokens"),
        (Data, DISPATCH, token(0).repeat(161), "167440 bytes of tokens"),
        (Data, DISPATCH, token(3), "a token for expert 3 of 3"),
        (Data, COMBINE, vec![], "0 bytes in place of"),
        (Tensor, ALL_REDUCE, vec![0; 1024], "1024 bytes in place of 8192"),
    ] {
        let mut group = Ranks::new(&draft, 3, parallelism);
        group.connect(&edited(at, move |messages| {
            messages[0] = message.clone().into();
            Ok(())
        }));
        let ends = group.try_step(&prompts());
        let reason = ends[0].as_ref().unwrap_err().to_string();
        assert!(reason.starts_with("rank 1") && reason.contains(cause), "{reason}");
        assert!(ends[1..].iter().all(|end| matches!(end, Err(Error::Aborted))));
    }
}

#[test]
fn a_probe_that_fails_between_two_ranks_fails_on_all_and_may_be_tried_again() {
    let mut group = Ranks::new(&Seeded::GraniteMoe.draft(), 3, Data);
    let lossy = edited(GREETING, |messages| {
        messages[2].clear();
        Ok(())
    });
    for end in group.connect(&lossy) {
        assert!(end.unwrap_err().to_string().starts_with("rank 2 expected `1 to 2 of 3"));
    }
    let limits = |rank| Limits { step_tokens: 100 + rank as u32, ..LIMITS };
    let unequal = group
        .each(|rank, engine| engine.connect(Strategy::Sockets, &limits(rank), lossy[rank].clone()));
    assert!(unequal.iter().all(Result::is_err));
    assert!(group.connect(&lossy).iter().all(Result::is_ok));
}

#[test]
fn a_strategy_that_one_rank_lacks_leaves_no_other_waiting() {
    let (mut group, peers) = (Ranks::new(&Seeded::GraniteMoe.draft(), 2, Data), peers(2));
    let strategies = [Strategy::Sockets, Strategy::OneSided];
    let ends =
        group.each(|rank, engine| engine.connect(strategies[rank], &LIMITS, peers[rank].clone()));
    assert!(matches!(ends[..], [Err(Error::Aborted), Err(Error::Device(_))]));
}
