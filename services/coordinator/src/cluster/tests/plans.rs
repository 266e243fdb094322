//! The memory planner.

use baton_model::Limits;
use baton_proto::v1::cluster::Profile;

use crate::{Plan, Planner, Settings};

const MIB: u64 = 1 << 20;
const PREFERRED: Limits = Limits {
    rows: 64,
    pages: 1000,
    context: 4096,
    step_tokens: 512,
    step_reads: 128,
    snapshots: 0,
};

fn profile(memory: u64) -> Profile {
    Profile {
        page_tokens: 16,
        page_bytes: MIB,
        memory: memory * MIB,
        preferred: Some(PREFERRED.into()),
        max_context: 8192,
        ..Profile::default()
    }
}

/// A page of 16 tokens and a token of a step each cost 1 MiB, beside a fixed 10 MiB.
fn plan(memory: u64, settings: Settings) -> Result<Limits, String> {
    let planner = Planner::new(&[profile(memory)], &settings)?;
    let price = |limits: Limits| (10 + u64::from(limits.step_tokens)) * MIB;
    Ok(planner.decide(&[planner.candidates().map(price).collect()])?.limits)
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

#[test]
fn a_group_plans_for_its_poorest_rank_and_its_dearest_workspace() {
    let planner = Planner::new(&[profile(2000), profile(900)], &Settings::default()).unwrap();
    let plan = planner.decide(&[vec![100 * MIB], vec![50 * MIB]]).unwrap();
    assert_eq!(plan.limits, Limits { pages: 800, ..PREFERRED });
}

#[test]
fn a_context_beyond_the_trained_one_is_refused() {
    let with = |context| Settings { max_context: Some(context), ..Settings::default() };
    assert_eq!(plan(2000, with(8192)).unwrap().context, 8192);
    assert!(plan(2000, with(8193)).unwrap_err().contains("8192 tokens"));
}

fn hybrid(memory: u64, state: u64, settings: &Settings) -> Result<Plan, String> {
    let preferred = Some(Limits { pages: 1 << 20, ..PREFERRED }.into());
    let profile = Profile { state_bytes: state * MIB, preferred, ..profile(memory) };
    let planner = Planner::new(&[profile], settings)?;
    planner.decide(&[planner
        .candidates()
        .map(|limits| u64::from(limits.step_tokens) * MIB / 4)
        .collect()])
}

#[test]
fn sequences_whose_states_want_twice_the_memory_are_lowered_with_the_reason() {
    let many = Settings { max_sequences: Some(2048), ..Settings::default() };
    let plan = hybrid(36 << 10, 36, &many).unwrap();
    assert_eq!((plan.limits.rows, plan.limits.snapshots), (441, 63));
    let said = &plan.lowered[0];
    assert!(
        said.contains("from 2048 to 441") && said.contains("state of 2048 would take 73728 MiB"),
        "{said}"
    );

    let small_cache = Settings { cache_tokens: Some(16 << 10), ..many };
    assert_eq!(hybrid(36 << 10, 36, &small_cache).unwrap().limits.rows, 859);
    let roomy = hybrid(36 << 10, 36, &Settings::default()).unwrap();
    assert_eq!((roomy.limits.rows, roomy.limits.snapshots, roomy.lowered), (64, 128, vec![]));
}

#[test]
fn every_hybrid_plan_fits_its_memory() {
    assert!(hybrid(37, 36, &Settings::default()).unwrap_err().contains("need 38 MiB"));
    for memory in 38..3000 {
        let plan = hybrid(memory, 36, &Settings::default()).unwrap();
        assert!(
            plan.workspace_bytes + plan.cache_bytes + plan.state_bytes <= memory * MIB,
            "{plan:?}"
        );
        assert!((1..=plan.limits.pages).contains(&plan.limits.rows), "{plan:?}");
    }
}
