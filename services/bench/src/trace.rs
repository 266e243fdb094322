//! JSONL traces, of which Mooncake's format is one case. A line is replayed as written or refused
//! by its number: an unknown field may change what the trace means, so it is not skipped.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::figures::least;
use crate::options::{MAX_TOKENS, Replay};
use crate::prompt::{Block, Source};
use crate::workload::{Lane, Plan, Request, Window, name_users};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "one JSON object a line")]
struct Line {
    /// Milliseconds from any origin.
    timestamp: Option<f64>,
    #[serde(alias = "input_tokens")]
    input_length: Option<f64>,
    #[serde(alias = "output_tokens")]
    output_length: f64,
    hash_ids: Option<Vec<HashId>>,
    #[serde(alias = "text_input")]
    prompt: Option<String>,
}

#[derive(Deserialize, Hash)]
#[serde(untagged, expecting = "expected a whole number or a string")]
enum HashId {
    Unsigned(u64),
    Signed(i64),
    Text(String),
}

/// One plan for each speed or count of users.
pub fn plans(replay: &Replay) -> Result<Vec<Plan>> {
    let entries = read(replay).with_context(|| replay.file.display().to_string())?;
    let name = replay.file.file_name().unwrap_or_default().display();
    let workload = format!("{} requests of {name}", entries.len());
    let plan =
        |load, lanes| Plan { load, workload: workload.clone(), window: Window::Whole, lanes };
    if !replay.users.is_empty() {
        let dealt = |&users: &u32| {
            let lane = |user| {
                let own = entries.iter().skip(user).step_by(users as usize);
                Lane { start: Duration::ZERO, requests: own.map(|(_, r)| r.clone()).collect() }
            };
            let users = users.min(entries.len() as u32);
            plan(name_users(users), (0..users as usize).map(lane).collect())
        };
        return Ok(replay.users.iter().map(dealt).collect());
    }
    let origin = least(entries.iter().map(|(time, _)| *time));
    let timed = |speed: &f64| {
        let lane = |(time, request): &(f64, Request)| Lane {
            start: Duration::from_secs_f64((time - origin) / 1e3 / speed),
            requests: vec![request.clone()],
        };
        let mut lanes: Vec<_> = entries.iter().map(lane).collect();
        lanes.sort_by_key(|lane| lane.start);
        plan(format!("trace ×{speed}"), lanes)
    };
    Ok(replay.speed.iter().map(timed).collect())
}

/// Each request with its timestamp.
fn read(replay: &Replay) -> Result<Vec<(f64, Request)>> {
    let mut entries = Vec::new();
    for (text, number) in BufReader::new(File::open(&replay.file)?).lines().zip(1..) {
        let place = || format!("line {number}");
        let text = text.with_context(place)?;
        let text = text.trim_start_matches('\u{feff}').trim();
        if !text.is_empty() {
            entries.push(entry(text, replay).with_context(place)?);
        }
        if replay.first == Some(entries.len() as u32) {
            break;
        }
    }
    ensure!(!entries.is_empty(), "holds no request");
    Ok(entries)
}

fn entry(text: &str, replay: &Replay) -> Result<(f64, Request)> {
    ensure!(text.starts_with('{'), "is not a JSON object; a trace has one on each line");
    let mut json = serde_json::Deserializer::from_str(text);
    // The parser sees a single line, so its own line number would mislead.
    let cause = |error: String| anyhow!(error.replace(" at line 1 column", " at column"));
    let line: Line =
        serde_path_to_error::deserialize(&mut json).map_err(|error| cause(error.to_string()))?;
    json.end().map_err(|error| cause(error.to_string()))?;
    let time = match line.timestamp {
        _ if !replay.users.is_empty() => 0.0,
        Some(time) if (0.0..1e14).contains(&time) => time,
        Some(time) => bail!("timestamp {time} is not a time in milliseconds"),
        None => bail!("has no timestamp; --users replays a trace without them"),
    };
    let prompt = match (line.prompt, line.input_length) {
        (Some(text), _) if text.is_empty() => bail!("has an empty prompt"),
        (Some(text), _) => Source::Text(text),
        (None, Some(input)) => {
            let ids = line.hash_ids.unwrap_or_default();
            blocks(length("input_length", input)?, &ids, replay.block_tokens.get())?
        }
        (None, None) => bail!("has neither input_length nor prompt"),
    };
    Ok((time, Request { prompt, output: length("output_length", line.output_length)? }))
}

/// Takes `12.0` too, which is how data frames write a column of counts that has a gap.
fn length(field: &str, value: f64) -> Result<u32> {
    let whole = value.fract() == 0.0 && (1.0..=f64::from(MAX_TOKENS)).contains(&value);
    ensure!(whole, "{field} is {value}, not a whole number from 1 to {MAX_TOKENS}");
    Ok(value as u32)
}

/// The last, partial block may have an id or not.
fn blocks(input: u32, ids: &[HashId], size: u32) -> Result<Source> {
    let count = ids.len() as u32;
    ensure!(
        count == 0 || (input / size..=input.div_ceil(size)).contains(&count),
        "{count} hash_ids do not cover {input} tokens in blocks of {size}; set --block-tokens"
    );
    let mut fresh = input;
    let block = |id: &HashId| {
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        let tokens = size.min(fresh);
        fresh -= tokens;
        Block { id: hasher.finish(), tokens }
    };
    let shared = ids.iter().map(block).collect();
    Ok(Source::Random { shared, fresh })
}
