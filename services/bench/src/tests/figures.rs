//! Figures from replies whose times are given.

use crate::figures::Figures;
use crate::options::Limits;
use crate::reply::{Chunk, Reply};
use crate::workload::Window;

/// A whole reply to 100 tokens, sent at zero.
fn reply(chunks: &[(f64, u32)]) -> Reply {
    let chunks: Vec<_> = chunks.iter().map(|&(at, tokens)| Chunk { at, tokens }).collect();
    let (output, ended) = (chunks.iter().map(|c| c.tokens).sum(), chunks.last().unwrap().at);
    Reply { ended, chunks, input: 100, asked: output, output, ..Reply::default() }
}

#[test]
fn rates_span_the_whole_run_and_a_users_speed_leaves_out_its_first_chunk() {
    let replies = [reply(&[(100.0, 2), (200.0, 1), (500.0, 3)]), reply(&[(300.0, 1), (400.0, 2)])];
    let figures = Figures::of(&replies, Window::Whole, &Limits::default());
    assert_eq!((figures.in_tok_s, figures.out_tok_s), (Some(400.0), Some(18.0)));
    assert_eq!(figures.user_tok_s, Some(15.0));
    let medians = [figures.ttft_ms, figures.tpot_ms, figures.gap_ms, figures.e2e_ms];
    assert_eq!(medians.map(|spread| spread.unwrap().p50), [200.0, 75.0, 100.0, 450.0]);
}

#[test]
fn only_whole_replies_within_every_limit_are_good() {
    let quick = reply(&[(10.0, 1), (20.0, 1)]);
    let replies = [
        Reply { asked: 3, ..quick.clone() },
        Reply { error: Some("refused".into()), ended: 1000.0, ..quick.clone() },
        reply(&[(60.0, 1), (70.0, 1)]),
        reply(&[(10.0, 1), (40.0, 1)]),
        reply(&[(10.0, 1), (110.0, 10)]),
        quick,
    ];
    let limits = Limits { max_ttft: Some(50.0), max_tpot: Some(20.0), max_e2e: Some(100.0) };
    let figures = Figures::of(&replies, Window::Whole, &limits);
    assert_eq!((figures.failed, figures.short, figures.out_tok_s), (1, 1, Some(19.0)));
    let good = figures.goodput.unwrap();
    assert_eq!((good.percent, good.req_s, good.out_tok_s), (100.0 / 6.0, Some(1.0), 2.0));
}

#[test]
fn generation_is_timed_only_while_every_reply_generates() {
    let early = reply(&[(1.0, 1), (2.0, 1), (500.0, 1), (750.0, 1), (1000.0, 1)]);
    let late = reply(&[(400.0, 1), (500.0, 1), (750.0, 1), (1000.0, 1), (9000.0, 1)]);
    let figures = Figures::of(&[early, late.clone()], Window::Generation, &Limits::default());
    assert_eq!((figures.seconds, figures.out_tok_s), (0.5, Some(8.0)));
    assert_eq!((figures.user_tok_s, figures.ttft_ms.is_none()), (Some(4.0), true));

    let gone = reply(&[(1.0, 1), (2.0, 1), (450.0, 1)]);
    let figures = Figures::of(&[gone, late], Window::Generation, &Limits::default());
    assert_eq!((figures.out_tok_s, figures.problems.len()), (None, 1));
}
