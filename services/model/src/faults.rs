//! Faults injected for tests with real processes, read once from [`VARIABLE`].
//!
//! It lists `point:rank` or `point:rank:count`, with commas between. The second form strikes only
//! from that count on, of tokens unless the point says otherwise: `between-dispatch-and-combine:1:200`.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::{Chunk, Error, Result, Step};

/// The environment variable that lists the faults.
pub const VARIABLE: &str = "BATON_FAULTS";

/// Where a fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// `between-dispatch-and-combine`: memory runs out while peers wait for this rank's experts.
    BetweenDispatchAndCombine,
    /// `one-sided-workspace`: its set-up fails after the allocation.
    OneSidedWorkspace,
    /// `peer-access-absent`: the driver reports no access to peers.
    PeerAccessAbsent,
    /// `peer-writes-dropped`: access is reported, but writes do not arrive.
    PeerWritesDropped,
    /// `probe-error`: the probe itself fails.
    ProbeError,
    /// `abort-at-step`: the rank ends each epoch in place of launching the step of that number,
    /// which its peers have been promised.
    AbortAtStep,
    /// `stream-stalls`: no pages reach the rank by gRPC. This and the next two count pages.
    StreamStalls,
    /// `stream-cut`: the rank's gRPC stream ends after one page.
    StreamCut,
    /// `write-delayed`: pages that reach the rank by gRPC are written a second late.
    WriteDelayed,
    /// `step-fails`: the CPU fails as a device would. This and the next three count the tokens of the
    /// step's longest sequence.
    StepFails,
    /// `step-hangs`: the CPU's step never ends.
    StepHangs,
    /// `step-crawls`: the CPU's step computes for four seconds more.
    StepCrawls,
    /// `step-spins`: the CPU's step computes for ever.
    StepSpins,
}

#[derive(Debug, PartialEq)]
struct Fault {
    point: Point,
    rank: u32,
    from: usize,
}

static FAULTS: LazyLock<Vec<Fault>> = LazyLock::new(|| {
    let list = std::env::var(VARIABLE).unwrap_or_default();
    let announce = |entry| {
        let fault = parse(entry);
        let verdict = if fault.is_some() { "injects a fault" } else { "has a malformed entry" };
        tracing::warn!(entry, "{VARIABLE} {verdict}");
        fault
    };
    list.split_terminator(',').filter_map(announce).collect()
});

fn parse(entry: &str) -> Option<Fault> {
    let (point, numbers) = entry.split_once(':')?;
    let (rank, from) = numbers.split_once(':').unwrap_or((numbers, "0"));
    let point = match point {
        "between-dispatch-and-combine" => Point::BetweenDispatchAndCombine,
        "one-sided-workspace" => Point::OneSidedWorkspace,
        "peer-access-absent" => Point::PeerAccessAbsent,
        "peer-writes-dropped" => Point::PeerWritesDropped,
        "probe-error" => Point::ProbeError,
        "abort-at-step" => Point::AbortAtStep,
        "stream-stalls" => Point::StreamStalls,
        "stream-cut" => Point::StreamCut,
        "write-delayed" => Point::WriteDelayed,
        "step-fails" => Point::StepFails,
        "step-hangs" => Point::StepHangs,
        "step-crawls" => Point::StepCrawls,
        "step-spins" => Point::StepSpins,
        _ => return None,
    };
    Some(Fault { point, rank: rank.parse().ok()?, from: from.parse().ok()? })
}

/// Whether `rank` is to fail at `point` with this count.
pub fn strikes(point: Point, rank: u32, count: usize) -> bool {
    FAULTS.iter().any(|fault| (fault.point, fault.rank) == (point, rank) && count >= fault.from)
}

/// Whether `rank` is to fail at `point`.
pub fn is_set(point: Point, rank: u32) -> bool {
    strikes(point, rank, usize::MAX)
}

/// Runs out of memory if `rank` is to fail at `point` in a step of `tokens`.
pub fn check(point: Point, rank: u32, tokens: usize) -> Result<()> {
    if strikes(point, rank, tokens) {
        return Err(Error::OutOfMemory(format!("injected by {VARIABLE} at {tokens} tokens")));
    }
    Ok(())
}

/// Fails, hangs, spins or crawls if `rank` is to in this step.
pub fn disturb(rank: u32, step: &Step) -> Result<()> {
    const CRAWL: Duration = Duration::from_secs(4);
    let longest = step.chunks.iter().map(Chunk::end).max().unwrap_or(0) as usize;
    while strikes(Point::StepHangs, rank, longest) {
        std::thread::park();
    }
    while strikes(Point::StepSpins, rank, longest) {
        std::thread::yield_now();
    }
    if strikes(Point::StepCrawls, rank, longest) {
        let began = Instant::now();
        while began.elapsed() < CRAWL {
            std::thread::yield_now();
        }
    }
    if strikes(Point::StepFails, rank, longest) {
        return Err(Error::Device(format!("a failure injected by {VARIABLE}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_names_a_point_a_rank_and_perhaps_a_count() {
        let fault = |point, rank, from| Some(Fault { point, rank, from });
        assert_eq!(parse("probe-error:2"), fault(Point::ProbeError, 2, 0));
        let between = fault(Point::BetweenDispatchAndCombine, 1, 200);
        assert_eq!(parse("between-dispatch-and-combine:1:200"), between);
        for malformed in ["probe-error", "probe:1", "probe-error:x", "probe-error:1:2:3"] {
            assert_eq!(parse(malformed), None);
        }
    }
}
