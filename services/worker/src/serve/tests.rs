//! The step loop, on the scheduler's fake engine.

#[path = "../../../scheduler/tests/scheduling/fake.rs"]
mod fake;

use baton_model::{Pick, Sampling};
use tokio::sync::mpsc;

use self::fake::{Fake, alone};
use super::*;

#[test]
fn steps_go_on_while_reports_find_no_room_and_then_leave_together() {
    let limits =
        Limits { rows: 1, pages: 8, context: 16, step_tokens: 4, step_reads: 1, snapshots: 0 };
    let mut engine = Fake::new(limits, 4, 1).hybrid();
    engine.reserve(&limits).unwrap();
    let ((inbox, orders), (reports, mut outbox)) = (mpsc::channel(1), mpsc::channel(1));
    let (mut rank, mut port) = (
        Rank::new(limits, &engine, Loans::default()),
        Port { orders, reports, pulse: Default::default() },
    );
    let mut tokens = vec![7];
    let submit = Submit { prompt: tokens.clone(), max_tokens: 9, ..Submit::default() };
    inbox.try_send(order::Kind::Submit(submit)).unwrap();

    let mut tokens_after = |steps: usize| {
        (0..2 * steps).for_each(|_| rank.turn(&mut engine, &mut port, None).unwrap());
        let Ok(report::Kind::Stepped(step)) = outbox.try_recv() else { panic!("no report") };
        let drawn = step.outputs.into_iter().filter_map(|output| match output.kind {
            Some(output::Kind::Token(picked)) => Some(picked.token),
            _ => None,
        });
        drawn.collect::<Vec<_>>()
    };
    let reported = [tokens_after(5), tokens_after(1)];
    for _ in 0..5 {
        tokens.push(alone(&tokens, Pick::Sample(Sampling::GREEDY), None).token);
    }
    assert_eq!(reported, [&[], &tokens[1..]]);
}
