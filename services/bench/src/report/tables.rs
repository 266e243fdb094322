//! Which figures are shown. A column, a row or a table that would be empty is left out.

use super::{Series, number};
use crate::figures::Figures;

/// Lateness that would show in a server's figures.
const LATE_MS: f64 = 100.0;

/// Kinds of problem listed for one run. The JSON has them all.
const PROBLEMS_SHOWN: usize = 5;

type Column = (&'static str, fn(&Figures) -> Option<String>);

const THROUGHPUT: &[Column] = &[
    ("requests", |f| Some(f.requests.to_string())),
    ("failed", |f| Some(f.failed.to_string())),
    ("short", |f| Some(f.short.to_string())),
    ("seconds", |f| f.out_tok_s.and(Some(number(f.seconds)))),
    ("req/s", |f| f.req_s.map(number)),
    ("in tok/s", |f| f.in_tok_s.map(number)),
    ("out tok/s", |f| f.out_tok_s.map(number)),
    ("user tok/s", |f| f.user_tok_s.map(number)),
    ("cached", |f| f.cached_percent.filter(|&share| share > 0.0).map(percent)),
];

const LATENCY: &[Column] = &[
    ("ttft p50", |f| Some(number(f.ttft_ms?.p50))),
    ("p90", |f| Some(number(f.ttft_ms?.p90))),
    ("p99", |f| Some(number(f.ttft_ms?.p99))),
    ("tpot p50", |f| Some(number(f.tpot_ms?.p50))),
    ("p99", |f| Some(number(f.tpot_ms?.p99))),
    ("gap p50", |f| Some(number(f.gap_ms?.p50))),
    ("p99.9", |f| Some(number(f.gap_ms?.p999))),
    ("e2e p50", |f| Some(number(f.e2e_ms?.p50))),
    ("p99", |f| Some(number(f.e2e_ms?.p99))),
];

const GOODPUT: &[Column] = &[
    ("good", |f| Some(percent(f.goodput.as_ref()?.percent))),
    ("req/s", |f| f.goodput.as_ref()?.req_s.map(number)),
    ("out tok/s", |f| Some(number(f.goodput.as_ref()?.out_tok_s))),
];

const SPLIT: &[Column] = &[
    ("queue mean", |f| Some(number(f.split.as_ref()?.queue_ms.mean))),
    ("p99", |f| Some(number(f.split.as_ref()?.queue_ms.p99))),
    ("prefill mean", |f| Some(number(f.split.as_ref()?.prefill_ms.mean))),
    ("p99", |f| Some(number(f.split.as_ref()?.prefill_ms.p99))),
    ("transfer mean", |f| Some(number(f.split.as_ref()?.transfer_ms.mean))),
    ("p99", |f| Some(number(f.split.as_ref()?.transfer_ms.p99))),
    ("retry mean", |f| Some(number(f.split.as_ref()?.retry_ms.mean))),
    ("p99", |f| Some(number(f.split.as_ref()?.retry_ms.p99))),
    ("retries", |f| Some(f.split.as_ref()?.retries.to_string())),
];

pub struct Table<'a> {
    pub title: &'static str,
    pub headings: Vec<String>,
    pub rows: Vec<Row<'a>>,
}

pub struct Row<'a> {
    /// Its series' place and name.
    pub series: usize,
    pub name: &'a str,
    pub load: &'a str,
    pub cells: Vec<String>,
}

pub fn tables<'a>(all: &'a [Series]) -> Vec<Table<'a>> {
    let runs = || all.iter().enumerate().flat_map(|(n, s)| s.runs.iter().map(move |r| (n, *r)));
    let table = |(title, columns): (_, &[Column])| {
        let used = |(_, cell): &&Column| runs().any(|(_, run)| cell(&run.figures).is_some());
        let columns: Vec<_> = columns.iter().filter(used).collect();
        let rows = runs().filter_map(|(series, run)| {
            let cells: Vec<_> = columns.iter().map(|(_, cell)| cell(&run.figures)).collect();
            cells.iter().any(Option::is_some).then(|| Row {
                series,
                name: &all[series].name,
                load: &run.load,
                cells: cells.into_iter().map(|cell| cell.unwrap_or("-".into())).collect(),
            })
        });
        let headings = columns.iter().map(|(heading, _)| heading.to_string()).collect();
        Table { title, headings, rows: rows.collect() }
    };
    let tables = [
        ("Throughput", THROUGHPUT),
        ("Latency, ms", LATENCY),
        ("Goodput", GOODPUT),
        ("Split, ms", SPLIT),
    ];
    tables.into_iter().map(table).filter(|table| !table.rows.is_empty()).collect()
}

/// What a reader must know before trusting the figures.
pub fn notes(all: &[Series]) -> Vec<String> {
    let mut notes = Vec::new();
    for series in all {
        for run in &series.runs {
            let mut note = |text| notes.push(format!("{}, {}: {text}", series.name, run.load));
            let mut problems = Vec::from_iter(&run.figures.problems);
            problems.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
            let rest = problems.split_off(problems.len().min(PROBLEMS_SHOWN));
            problems.iter().for_each(|(cause, count)| note(format!("{count} × {cause}")));
            if !rest.is_empty() {
                note(format!("{} × other causes", rest.iter().map(|(_, n)| **n).sum::<usize>()));
            }
            if let Some(late) = run.figures.late_ms.filter(|late| late.p99 > LATE_MS) {
                note(format!("the client sent requests up to {} ms late", number(late.max)));
            }
        }
    }
    notes
}

fn percent(value: f64) -> String {
    format!("{value:.1}%")
}
