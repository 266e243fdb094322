//! A job's rules hold alike wherever it runs. The fake model's tokens are a to i, ab, cd and `</s>`.

use baton_coordinator::{Event, Failure, Finish, Job};
use baton_model::Rules;
use tokio_stream::StreamExt;

use crate::handoff::{LONG, Sides};
use crate::mock::Mock;
use crate::rig::{Rig, engine, gated_engine, job};

const END: u32 = 11;

pub fn jobs() -> impl Iterator<Item = Job> {
    let penalized = Rules {
        presence_penalty: 1.5,
        frequency_penalty: 0.7,
        repetition_penalty: 1.3,
        min_tokens: 40,
        logit_bias: vec![(END, 99.0)],
        grammar: None,
    };
    let lark = Some("start: /(a[e-g]b[h-i]){10}/".into());
    let all = [penalized.clone(), Rules { grammar: lark, ..penalized }];
    let ruled = |(seed, rules)| Job { rules, stop_tokens: vec![END], ..job(seed, 45) };
    (0..4).zip(all.into_iter().cycle()).map(ruled)
}

pub async fn together(rig: &Rig, jobs: impl Iterator<Item = Job>) -> Vec<Vec<Event>> {
    let (mut streams, mut replies) = (Vec::new(), Vec::new());
    for job in jobs {
        streams.push(rig.handle.submit(job).await.unwrap());
    }
    for events in streams {
        replies.push(events.skip(1).collect().await);
    }
    replies
}

pub async fn each_alone() -> Vec<Vec<Event>> {
    let (rig, mut replies) = (Rig::start(None).await, Vec::new());
    rig.add(0, engine()).await;
    for job in jobs() {
        replies.extend(together(&rig, [job].into_iter()).await);
    }
    replies
}

fn tokens(events: &[Event]) -> Vec<u32> {
    let token =
        |event: &Event| if let Event::Token(picked) = event { Some(picked.token) } else { None };
    events.iter().filter_map(token).collect()
}

#[tokio::test]
async fn replies_keep_to_their_rules() {
    for (job, reply) in jobs().zip(each_alone().await) {
        let tokens = tokens(&reply);
        assert_eq!(
            (&tokens[40..], reply.last()),
            (&[END][..], Some(&Event::End(Ok(Finish::Stop))))
        );
        let fits = |word: &[u32]| matches!(word, [0, 4..=6, 1, 7..=8]);
        assert_eq!(tokens[..40].chunks(4).all(fits), job.rules.grammar.is_some());
    }
}

#[tokio::test]
async fn preemption_and_a_hand_off_of_a_hybrid_model_change_nothing() {
    let (expected, rig) = (each_alone().await, Rig::start(None).await);
    let (steps, gate) = std::sync::mpsc::channel();
    rig.add(0, Box::new(Mock { gate: Some(gate), ..Mock::hybrid() })).await;
    let release = async {
        rig.until(|status| status.workers[0].requests == 4).await;
        rig.step_until(&steps, |worker| worker.preemptions > 0 || worker.requests == 0).await;
        (0..9999).for_each(|_| steps.send(()).unwrap());
    };
    assert_eq!(tokio::join!(together(&rig, jobs()), release).0, expected);
    assert!(rig.until_idle().await.workers[0].preemptions > 0);

    let sides = Sides::of(Mock::hybrid, &[], None, LONG).await;
    assert_eq!(together(&sides.rig, jobs()).await, expected);
    assert_eq!(sides.rig.until_idle().await.handoffs.done, 4);
}

#[tokio::test]
async fn a_replay_goes_on_as_if_nothing_had_happened() {
    for (job, expected) in jobs().zip(each_alone().await).take(2) {
        let (rig, (failing, steps)) = (Rig::start(None).await, gated_engine());
        rig.add(0, failing).await;
        let mut events = rig.handle.submit(job).await.unwrap().skip(1);
        (0..20).for_each(|_| steps.send(()).unwrap());
        let mut reply: Vec<_> = (&mut events).take(15).collect().await;
        rig.add(1, engine()).await;
        drop(steps);
        reply.extend(events.collect::<Vec<_>>().await);
        assert_eq!(reply, expected);
    }
}

#[tokio::test]
async fn a_grammar_that_is_stuck_fails_its_job_and_frees_its_pages() {
    let rig = Rig::start(None).await;
    rig.add(0, engine()).await;
    // No token has a z.
    let rules = Rules { grammar: Some("start: /ez/".into()), ..Rules::default() };
    let stuck = Job { rules, stop_tokens: vec![END], ..job(1, 9) };
    let reply = together(&rig, [stuck].into_iter()).await.remove(0);
    assert!(
        matches!(reply[..], [Event::Token(_), Event::End(Err(Failure::Grammar(_)))]),
        "{reply:?}"
    );
    rig.until_idle().await;
}
