//! Reduces a run's replies to its figures, which are defined as in `bench/load.py`. A failed reply
//! adds time and no tokens; a short one counts for what it gave, but is never good.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::options::Limits;
use crate::reply::{Chunk, Reply, Timing};
use crate::workload::Window;

#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    pub requests: usize,
    pub failed: usize,
    pub short: usize,
    /// What went wrong, and how many times.
    pub problems: BTreeMap<String, usize>,
    pub seconds: f64,
    pub req_s: Option<f64>,
    pub in_tok_s: Option<f64>,
    pub out_tok_s: Option<f64>,
    /// The median reply's rate after its first chunk.
    pub user_tok_s: Option<f64>,
    pub cached_percent: Option<f64>,
    pub ttft_ms: Option<Spread>,
    pub tpot_ms: Option<Spread>,
    pub gap_ms: Option<Spread>,
    pub e2e_ms: Option<Spread>,
    /// How far the client itself fell behind the plan.
    pub late_ms: Option<Spread>,
    pub goodput: Option<Goodput>,
    pub split: Option<Split>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spread {
    pub mean: f64,
    pub min: f64,
    pub p25: f64,
    pub p50: f64,
    pub p75: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// The whole replies that kept within every limit.
#[derive(Serialize, Deserialize)]
pub struct Goodput {
    pub percent: f64,
    pub req_s: Option<f64>,
    pub out_tok_s: f64,
}

/// Over the replies that carried a timing.
#[derive(Serialize, Deserialize)]
pub struct Split {
    pub queue_ms: Spread,
    pub prefill_ms: Spread,
    pub transfer_ms: Spread,
    pub retry_ms: Spread,
    pub retries: u64,
}

/// The part of a reply that lies in the timed window.
struct Timed<'a> {
    reply: &'a Reply,
    /// Never empty.
    chunks: &'a [Chunk],
    tokens: u32,
}

impl Timed<'_> {
    fn tpot(&self) -> Option<f64> {
        let [first, .., last] = self.chunks else { return None };
        let later = self.tokens.saturating_sub(first.tokens);
        (later > 0 && last.at > first.at).then(|| (last.at - first.at) / f64::from(later))
    }
}

impl Figures {
    pub fn of(replies: &[Reply], window: Window, limits: &Limits) -> Self {
        let mut figures = Self::count(replies);
        let served: Vec<_> = replies.iter().filter(|reply| reply.error.is_none()).collect();
        if served.is_empty() {
            return figures;
        }
        let whole = window == Window::Whole;
        let (from, until) = if whole {
            (least(replies.iter().map(|r| r.sent)), most(replies.iter().map(|r| r.ended)))
        } else {
            // The first token comes from the prefill side, so only the second shows generation.
            let generating = |r: &&Reply| r.chunks.get(1).map_or(r.ended, |chunk| chunk.at);
            (most(served.iter().map(generating)), least(served.iter().map(|r| r.ended)))
        };
        if until <= from {
            let cause = "a reply ended before all were generating; raise --output, or use fewer \
                         users than the server runs at once";
            figures.problems.insert(cause.into(), 1);
            return figures;
        }
        let timed: Vec<_> = served.iter().filter_map(|r| clip(r, whole, from, until)).collect();
        let seconds = (until - from) / 1e3;
        let tokens = |part: &Timed| f64::from(part.tokens);
        let ttft = |reply: &Reply| whole.then(|| reply.chunks[0].at - reply.sent);
        let e2e = |reply: &Reply| whole.then_some(reply.ended - reply.sent);
        let input: f64 = served.iter().map(|reply| f64::from(reply.input)).sum();
        let cached = served.iter().map(|reply| reply.cached.map(f64::from)).sum::<Option<f64>>();
        let gaps = timed.iter().flat_map(|t| t.chunks.windows(2).map(|two| two[1].at - two[0].at));
        let speeds = timed.iter().filter_map(Timed::tpot).map(|tpot| 1e3 / tpot);

        let within =
            |time: Option<f64>, limit: Option<f64>| time.zip(limit).is_none_or(|(t, l)| t <= l);
        let good = timed.iter().filter(|part| {
            part.reply.output == part.reply.asked
                && within(ttft(part.reply), limits.max_ttft)
                && within(part.tpot(), limits.max_tpot)
                && within(e2e(part.reply), limits.max_e2e)
        });
        let good_count = good.clone().count() as f64;
        Self {
            seconds,
            req_s: whole.then(|| served.len() as f64 / seconds),
            in_tok_s: whole.then(|| input / seconds),
            out_tok_s: Some(timed.iter().map(tokens).sum::<f64>() / seconds),
            user_tok_s: Spread::of(speeds).map(|speeds| speeds.p50),
            cached_percent: cached.map(|cached| 100.0 * cached / input.max(1.0)),
            ttft_ms: Spread::of(served.iter().filter_map(|reply| ttft(reply))),
            tpot_ms: Spread::of(timed.iter().filter_map(Timed::tpot)),
            gap_ms: Spread::of(gaps),
            e2e_ms: Spread::of(served.iter().filter_map(|reply| e2e(reply))),
            late_ms: Spread::of(replies.iter().map(|reply| reply.late)),
            goodput: (*limits != Limits::default()).then(|| Goodput {
                percent: 100.0 * good_count / replies.len() as f64,
                req_s: whole.then(|| good_count / seconds),
                out_tok_s: good.map(tokens).fold(0.0, |sum, tokens| sum + tokens) / seconds,
            }),
            split: Split::of(&Vec::from_iter(served.iter().filter_map(|reply| reply.timing))),
            ..figures
        }
    }

    fn count(replies: &[Reply]) -> Self {
        let mut figures = Self { requests: replies.len(), ..Self::default() };
        for reply in replies {
            let (count, cause) = match &reply.error {
                Some(error) => (&mut figures.failed, error.as_str()),
                None if reply.output < reply.asked => {
                    (&mut figures.short, "the reply had fewer tokens than were asked for")
                }
                None => continue,
            };
            *count += 1;
            *figures.problems.entry(cause.into()).or_default() += 1;
        }
        figures
    }
}

fn clip(reply: &Reply, whole: bool, from: f64, until: f64) -> Option<Timed<'_>> {
    if whole {
        return Some(Timed { reply, chunks: &reply.chunks, tokens: reply.output });
    }
    let after = |time| reply.chunks.partition_point(|chunk| chunk.at <= time);
    let chunks = &reply.chunks[after(from)..after(until)];
    let tokens = chunks.iter().map(|chunk| chunk.tokens).sum();
    (tokens > 0).then_some(Timed { reply, chunks, tokens })
}

impl Spread {
    /// A percentile that falls between two values is interpolated.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_unstable_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let [min, p25, p50, p75, p90, p99, p999, max] =
            [0.0, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999, 1.0].map(|share| {
                let place = share * last as f64;
                let (below, above) = (values[place as usize], values[place.ceil() as usize]);
                below + (above - below) * place.fract()
            });
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        Some(Self { mean, min, p25, p50, p75, p90, p99, p999, max })
    }
}

impl Split {
    fn of(timings: &[Timing]) -> Option<Self> {
        let stage = |of: fn(&Timing) -> f64| Spread::of(timings.iter().map(of));
        Some(Self {
            queue_ms: stage(|timing| timing.queue_ms)?,
            prefill_ms: stage(|timing| timing.prefill_ms)?,
            transfer_ms: stage(|timing| timing.transfer_ms)?,
            retry_ms: stage(|timing| timing.retry_ms)?,
            retries: timings.iter().map(|timing| u64::from(timing.retries)).sum(),
        })
    }
}

pub fn least(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::INFINITY, f64::min)
}

pub fn most(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}
