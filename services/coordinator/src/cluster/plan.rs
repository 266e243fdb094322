//! A worker's memory plan: workspaces and pages fit its memory, and the longest sequence fits its
//! pages. Limits shrink until that holds, and the log says so.
//!
//! Only the device knows what a workspace costs, so the planner offers a ladder of ever smaller
//! limits, the worker prices them all in one answer, and the first that leaves enough cache wins.

use std::iter::successors;

use baton_model::Limits;
use baton_proto::v1::cluster::Profile;

use crate::Settings;

const MIB: u64 = 1 << 20;

pub struct Planner {
    profile: Profile,
    /// The user's limits over the device's.
    wanted: Limits,
    /// Whether the user set the cache's size.
    cache_is_set: bool,
}

impl Planner {
    pub fn new(profile: Profile, settings: &Settings) -> Result<Self, String> {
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
        let wanted = Limits { rows, pages, context, step_tokens, step_reads };
        Ok(Self { profile, wanted, cache_is_set: settings.cache_tokens.is_some() })
    }

    pub fn cache_tokens(&self, limits: &Limits) -> u64 {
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

    /// Picks the limits, given what each candidate needs beside its pages.
    pub fn decide(&self, workspace_bytes: &[u64]) -> Result<Limits, String> {
        let Profile { memory, page_bytes, page_tokens, .. } = self.profile;
        let priced: Vec<_> = self.candidates().zip(workspace_bytes.iter().copied()).collect();
        let &(smallest, least) = priced.last().ok_or("it priced no limits")?;
        let spare = memory.saturating_sub(least);
        if spare < page_bytes {
            return Err(format!(
                "out of memory: the smallest workspace and one page of cache need {} MiB, and the \
                 weights leave {} MiB",
                (least + page_bytes).div_ceil(MIB),
                memory / MIB,
            ));
        }
        // Steps give way to a cache that holds one whole context, but to no more than half.
        let one_context = u64::from(smallest.context.div_ceil(page_tokens)) * page_bytes;
        let allowed = memory - one_context.min(spare / 2).max(page_bytes);
        let fitting = priced.into_iter().find(|&(_, bytes)| bytes <= allowed);
        let (limits, workspace) = fitting.unwrap_or((smallest, least));
        let limits = self.within(limits, memory - workspace);
        self.log(&limits, workspace);
        Ok(limits)
    }

    /// Cuts the cache to `bytes`, and the rest to the cache: each sequence needs a page.
    fn within(&self, mut limits: Limits, bytes: u64) -> Limits {
        limits.pages = (bytes / self.profile.page_bytes).clamp(1, limits.pages.into()) as u32;
        limits.context = self.cache_tokens(&limits).min(limits.context.into()) as u32;
        limits.rows = limits.rows.min(limits.pages);
        limits
    }

    fn log(&self, limits: &Limits, workspace: u64) {
        let (wanted, cache) = (&self.wanted, self.cache_tokens(limits));
        let wanted_cache = if self.cache_is_set { self.cache_tokens(wanted) } else { 0 };
        let free = self.profile.memory / MIB;
        for (name, wanted, planned) in [
            ("sequences", wanted.rows.into(), limits.rows.into()),
            ("cache tokens", wanted_cache, cache),
            ("context tokens", wanted.context.into(), limits.context.into()),
            ("tokens a step", wanted.step_tokens.into(), limits.step_tokens.into()),
            ("logit rows a step", wanted.step_reads.into(), limits.step_reads.into()),
        ] {
            if planned < wanted {
                tracing::warn!(
                    "{name} lowered from {wanted} to {planned}, to fit {free} MiB of free memory \
                     and a cache of {cache} tokens"
                );
            }
        }
        tracing::info!(
            "{} sequences, a context of {}, {} tokens a step; {} MiB of workspace and {} MiB of \
             cache for {cache} tokens",
            limits.rows,
            limits.context,
            limits.step_tokens,
            workspace / MIB,
            u64::from(limits.pages) * self.profile.page_bytes / MIB,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREFERRED: Limits =
        Limits { rows: 64, pages: 1000, context: 4096, step_tokens: 512, step_reads: 128 };

    /// A page of 16 tokens and a token of a step each cost 1 MiB, beside a fixed 10 MiB.
    fn plan(memory: u64, settings: Settings) -> Result<Limits, String> {
        let (memory, preferred) = (memory * MIB, Some(PREFERRED.into()));
        let profile =
            Profile { device: String::new(), page_tokens: 16, page_bytes: MIB, memory, preferred };
        let planner = Planner::new(profile, &settings)?;
        let price = |limits: Limits| (10 + u64::from(limits.step_tokens)) * MIB;
        planner.decide(&planner.candidates().map(price).collect::<Vec<_>>())
    }

    #[test]
    fn the_cache_gives_way_first_and_then_the_step() {
        let plan = |memory| plan(memory, Settings::default()).unwrap();
        assert_eq!(plan(2000), PREFERRED);
        assert_eq!(plan(822), Limits { pages: 300, ..PREFERRED });
        assert_eq!(plan(600), Limits { pages: 334, step_tokens: 256, ..PREFERRED });
    }

    #[test]
    fn every_plan_fits_its_memory_and_is_consistent() {
        for memory in 12..2000 {
            let limits = plan(memory, Settings::default()).unwrap();
            assert!(u64::from(10 + limits.step_tokens + limits.pages) <= memory, "{limits:?}");
            assert!(limits.context <= limits.pages * 16, "{limits:?}");
            let most_rows = limits.step_tokens.min(limits.step_reads).min(limits.pages);
            assert!((1..=most_rows).contains(&limits.rows), "{limits:?}");
        }
    }

    #[test]
    fn too_little_memory_is_an_error_that_gives_both_figures() {
        let error = plan(11, Settings::default()).unwrap_err();
        assert!(error.contains("need 12 MiB") && error.contains("leave 11 MiB"), "{error}");
    }

    #[test]
    fn the_users_limits_win_and_the_others_follow() {
        let many = Settings { max_sequences: Some(600), ..Settings::default() };
        let limits = Limits { rows: 600, step_tokens: 600, step_reads: 600, ..PREFERRED };
        assert_eq!(plan(2000, many), Ok(limits));
        let small = Settings { cache_tokens: Some(100), ..Settings::default() };
        assert_eq!(plan(2000, small), Ok(Limits { rows: 7, pages: 7, context: 112, ..PREFERRED }));
    }
}
