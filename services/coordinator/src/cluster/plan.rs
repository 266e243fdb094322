//! A group's memory plan: on every rank, workspaces, pages and slots of recurrent state fit the
//! memory, and the longest sequence fits the pages. Limits shrink until that holds, and the plan
//! says so.
//!
//! Only the device knows what a workspace costs, so the planner offers a ladder of ever smaller
//! limits, each rank prices them all in one answer, and the first that leaves enough cache wins.

use std::fmt;
use std::iter::successors;

use baton_model::Limits;
use baton_proto::v1::cluster::Profile;

use crate::Settings;

const MIB: u64 = 1 << 20;
/// Snapshots that a row has use for: one of its prompt, and one of its output.
const SNAPSHOTS_PER_ROW: u32 = 2;
/// When slots are short, one in so many is kept for snapshots.
const SLOTS_PER_SNAPSHOT: u32 = 8;

/// Plans the memory of one group.
pub struct Planner {
    /// The worst of the ranks' profiles, in each respect.
    profile: Profile,
    /// The user's limits over the device's.
    wanted: Limits,
    /// Whether the user set the cache's size.
    cache_is_set: bool,
}

/// What each rank of a group sets aside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The sizes that follow.
    pub limits: Limits,
    /// Bytes of all workspaces, the exchange's included.
    pub workspace_bytes: u64,
    /// Bytes of the KV cache.
    pub cache_bytes: u64,
    /// Tokens in the KV cache.
    pub cache_tokens: u64,
    /// Bytes of recurrent state, for rows and snapshots.
    pub state_bytes: u64,
    /// A sentence for each limit that is lower than was wanted.
    pub lowered: Vec<String>,
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Limits { rows, context, step_tokens, .. } = self.limits;
        let (workspace, cache) = (self.workspace_bytes / MIB, self.cache_bytes / MIB);
        write!(
            out,
            "{rows} sequences, a context of {context}, {step_tokens} tokens a step; {workspace} \
             MiB of workspace and {cache} MiB of cache for {} tokens",
            self.cache_tokens
        )?;
        if self.state_bytes > 0 {
            let (state, snapshots) = (self.state_bytes.div_ceil(MIB), self.limits.snapshots);
            write!(out, "; {state} MiB of state, with {snapshots} snapshots")?;
        }
        Ok(())
    }
}

/// A profile that neither of two ranks falls short of.
fn worse(a: Profile, b: &Profile) -> Result<Profile, String> {
    if a.page_tokens != b.page_tokens {
        return Err(format!("{} and {} have pages of different lengths", a.device, b.device));
    }
    let (mut limits, other) = (a.preferred.unwrap_or_default(), b.preferred.unwrap_or_default());
    limits.rows = limits.rows.min(other.rows);
    limits.pages = limits.pages.min(other.pages);
    limits.context = limits.context.min(other.context);
    limits.step_tokens = limits.step_tokens.min(other.step_tokens);
    limits.step_reads = limits.step_reads.min(other.step_reads);
    let (page_bytes, memory) = (a.page_bytes.max(b.page_bytes), a.memory.min(b.memory));
    let state_bytes = a.state_bytes.max(b.state_bytes);
    Ok(Profile { page_bytes, state_bytes, memory, preferred: Some(limits), ..a })
}

impl Planner {
    /// For a group whose ranks have these profiles.
    pub fn new(profiles: &[Profile], settings: &Settings) -> Result<Self, String> {
        let (first, others) = profiles.split_first().ok_or("a group needs a rank")?;
        let profile = others.iter().try_fold(first.clone(), worse)?;
        if let Some(context) = settings.max_context.filter(|&set| set > profile.max_context) {
            let trained = profile.max_context;
            return Err(format!(
                "--max-context {context} is more than the {trained} tokens that the model was \
                 trained for"
            ));
        }
        let preferred = profile.preferred.unwrap_or_default();
        let rows = settings.max_sequences.unwrap_or(preferred.rows);
        let context = settings.max_context.unwrap_or(preferred.context);
        if profile.page_tokens == 0 || profile.page_bytes == 0 {
            return Err("its device has pages of no size".into());
        }
        let pages_for = |tokens: u32| tokens.div_ceil(profile.page_tokens);
        let pages = match settings.cache_tokens {
            Some(tokens) => pages_for(tokens),
            None => preferred.pages.max(settings.max_context.map_or(0, pages_for)),
        };
        if rows == 0 || pages == 0 || context == 0 {
            return Err("the limits on sequences, cache and context must be at least 1".into());
        }
        let (step_tokens, step_reads) =
            (preferred.step_tokens.max(rows), preferred.step_reads.max(rows));
        let wanted = Limits { rows, pages, context, step_tokens, step_reads, snapshots: 0 };
        Ok(Self { profile, wanted, cache_is_set: settings.cache_tokens.is_some() })
    }

    fn cache_tokens(&self, limits: &Limits) -> u64 {
        u64::from(limits.pages) * u64::from(self.profile.page_tokens)
    }

    /// The ladder. Each rung halves the largest of the step's sizes.
    pub fn candidates(&self) -> impl Iterator<Item = Limits> {
        successors(Some(self.within(self.wanted, self.profile.memory)), |&limits| {
            let most = limits.step_tokens.max(limits.step_reads) / 2;
            (most > 0).then_some(Limits {
                rows: limits.rows.min(most),
                step_tokens: limits.step_tokens.min(most),
                step_reads: limits.step_reads.min(most),
                ..limits
            })
        })
    }

    /// Picks the limits, given for each rank what each candidate needs beside its pages and slots.
    pub fn decide(&self, prices: &[Vec<u64>]) -> Result<Plan, String> {
        let Profile { memory, page_bytes, state_bytes, page_tokens, .. } = self.profile;
        let dearest = (0..).map_while(|rung| prices.iter().filter_map(|rank| rank.get(rung)).max());
        let priced: Vec<_> = self.candidates().zip(dearest.copied()).collect();
        let &(smallest, least) = priced.last().ok_or("it priced no limits")?;
        let spare = memory.saturating_sub(least);
        if spare < page_bytes + state_bytes {
            return Err(format!(
                "out of memory: the smallest workspace and one short sequence need {} MiB, and the \
                 weights leave {} MiB",
                (least + page_bytes + state_bytes).div_ceil(MIB),
                memory / MIB,
            ));
        }
        // Steps give way to a cache that holds one whole context, but to no more than half.
        let one_context = u64::from(smallest.context.div_ceil(page_tokens)) * page_bytes;
        let allowed = memory - one_context.min(spare / 2).max(page_bytes + state_bytes);
        let fitting = priced.into_iter().find(|&(_, bytes)| bytes <= allowed);
        let (limits, workspace) = fitting.unwrap_or((smallest, least));
        let limits = self.within(limits, memory - workspace);
        Ok(Plan {
            limits,
            workspace_bytes: workspace,
            cache_bytes: u64::from(limits.pages) * page_bytes,
            cache_tokens: self.cache_tokens(&limits),
            state_bytes: self.state_bytes(&limits),
            lowered: self.lowered(&limits),
        })
    }

    fn state_bytes(&self, limits: &Limits) -> u64 {
        (u64::from(limits.rows) + u64::from(limits.snapshots)) * self.profile.state_bytes
    }

    /// Cuts states and cache to `bytes`, and the rest to the cache: each sequence needs a page.
    /// States get half, or more if the cache wants less.
    fn within(&self, mut limits: Limits, bytes: u64) -> Limits {
        let cache = (u64::from(limits.pages) * self.profile.page_bytes).min(bytes / 2);
        let share = bytes.saturating_sub(cache.max(self.profile.page_bytes));
        if let Some(slots) = share.checked_div(self.profile.state_bytes) {
            let slots = slots.clamp(1, u32::MAX.into()) as u32;
            limits.rows = limits.rows.min(limits.pages).min(slots - slots / SLOTS_PER_SNAPSHOT);
            limits.snapshots =
                limits.rows.saturating_mul(SNAPSHOTS_PER_ROW).min(slots - limits.rows);
        }
        let bytes = bytes.saturating_sub(self.state_bytes(&limits));
        limits.pages = (bytes / self.profile.page_bytes).clamp(1, limits.pages.into()) as u32;
        limits.context = self.cache_tokens(&limits).min(limits.context.into()) as u32;
        limits.rows = limits.rows.min(limits.pages);
        limits
    }

    fn lowered(&self, limits: &Limits) -> Vec<String> {
        let (wanted, cache) = (&self.wanted, self.cache_tokens(limits));
        let wanted_cache = if self.cache_is_set { self.cache_tokens(wanted) } else { 0 };
        let free = self.profile.memory / MIB;
        let figures = [
            ("sequences", wanted.rows.into(), limits.rows.into()),
            ("cache tokens", wanted_cache, cache),
            ("context tokens", wanted.context.into(), limits.context.into()),
            ("tokens a step", wanted.step_tokens.into(), limits.step_tokens.into()),
            ("logit rows a step", wanted.step_reads.into(), limits.step_reads.into()),
        ];
        let lowered = figures.into_iter().filter(|(_, wanted, planned)| planned < wanted);
        let sentence = |(name, wanted, planned)| {
            format!(
                "{name} lowered from {wanted} to {planned}, to fit {free} MiB of free memory and a \
                 cache of {cache} tokens"
            )
        };
        let mut sentences: Vec<_> = lowered.map(sentence).collect();
        if self.profile.state_bytes > 0 && limits.rows < wanted.rows.min(limits.pages) {
            let all = self.state_bytes(wanted).div_ceil(MIB);
            sentences[0] +=
                &format!(": the recurrent state of {} would take {all} MiB", wanted.rows);
        }
        sentences
    }
}
