//! What synthetic workloads and traces send, and when.

use super::parse;
use crate::options::{Form, Lengths, Mode};
use crate::prompt::Prompt;
use crate::workload::{self, Plan};

const LENGTHS: Lengths =
    Lengths { input: 1024, output: 256, spread: 20, prefix_tokens: None, prefixes: 1 };

fn trace(text: &str, options: &str) -> Result<Plan, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let line = format!("trace {} {options}", file.path().display());
    let Mode::Trace { replay, .. } = parse(line.trim()).mode else { panic!("not a trace") };
    crate::trace::plans(&replay).map(|mut plans| plans.remove(0)).map_err(|e| format!("{e:#}"))
}

/// Tokens that two lanes' first prompts start with in common, each made in the run of its salt.
fn common(plan: &Plan, lanes: [(usize, u64); 2]) -> usize {
    let [a, b] = lanes.map(|(lane, salt)| {
        match plan.lanes[lane].requests[0].prompt.make(Form::Ids, u32::MAX, salt) {
            Prompt::Ids(ids) => ids,
            Prompt::Text(_) => panic!("not ids"),
        }
    });
    a.iter().zip(&b).take_while(|(a, b)| a == b).count()
}

#[test]
fn lengths_are_those_that_load_py_draws() {
    let plan = workload::users(6, 3, &LENGTHS);
    let lengths = |user: usize| {
        Vec::from_iter(plan.lanes[user].requests.iter().map(|r| (r.prompt.tokens(), r.output)))
    };
    assert_eq!(lengths(0), [(1165, 282), (991, 231), (1029, 246)]);
    assert_eq!(lengths(5), [(1074, 281), (1145, 301), (1122, 299)]);
}

#[test]
fn arrivals_have_the_rate_and_exponential_gaps() {
    let lanes = workload::poisson(10.0, 2000, &LENGTHS).lanes;
    assert!((199.0..200.0).contains(&lanes[1999].start.as_secs_f64()));
    let long = lanes.windows(2).filter(|two| (two[1].start - two[0].start).as_millis() >= 100);
    assert!((680..790).contains(&long.count()), "1/e of the gaps exceed the mean");
}

#[test]
fn a_prefix_is_shared_within_its_group_and_its_run() {
    let plan = workload::users(3, 1, &Lengths { prefix_tokens: Some(40), prefixes: 2, ..LENGTHS });
    assert_eq!(common(&plan, [(0, 100), (2, 100)]), 40);
    assert_eq!(common(&plan, [(0, 100), (1, 100)]), 0);
    assert_eq!(common(&plan, [(0, 100), (0, 200)]), 0);
}

#[test]
fn a_mooncake_trace_keeps_its_times_lengths_and_shared_blocks() {
    let text = "\u{feff}{\"timestamp\":5000,\"input_length\":1100,\"output_length\":7,\"hash_ids\":[0,1,2]}\r\n\r\n\
        {\"timestamp\":1000,\"input_length\":1030.0,\"output_length\":9,\"hash_ids\":[0,1,3]}";
    let plan = trace(text, "--speed 2").unwrap();
    let lanes = plan.lanes.iter().map(|lane| (lane.start.as_secs_f64(), &lane.requests[0]));
    let seen = Vec::from_iter(lanes.map(|(start, r)| (start, r.prompt.tokens(), r.output)));
    assert_eq!(seen, [(0.0, 1030, 9), (2.0, 1100, 7)]);
    assert_eq!(common(&plan, [(0, 1), (1, 1)]), 1024);
    assert_eq!(trace(text, "--users 1").unwrap().lanes[0].requests.len(), 2);
    assert_eq!(trace(text, "--first 1").unwrap().lanes.len(), 1);
}

#[test]
fn a_line_that_cannot_be_replayed_is_refused_by_number() {
    for (fields, cause) in [
        (r#""input_length":4"#, "no timestamp"),
        (r#""timestamp":0,"prompt":"""#, "empty prompt"),
        (r#""timestamp":0,"input_length":4.5"#, "input_length is 4.5"),
        (r#""timestamp":0,"input_length":4,"delay":9"#, "unknown field `delay`"),
        (r#""timestamp":0,"input_length":32,"hash_ids":[1,2]"#, "--block-tokens"),
    ] {
        let error = trace(&format!("\n{{\"output_length\":1,{fields}}}"), "").err().unwrap();
        assert!(error.contains("line 2") && error.contains(cause), "{error}");
    }
}
