//! The HTML report: one file with no script and nothing to fetch. Whatever came from a user, a
//! server or an earlier file passes through [`escape`].

use super::tables::{self, Table};
use super::{charts, series};
use crate::figures::{Figures, Spread};
use crate::results::Run;

/// As many as `style.css` defines.
const COLOURS: usize = 8;

type Latency = (&'static str, fn(&Figures) -> Option<Spread>);

const LATENCIES: [Latency; 4] = [
    ("Time to the first token (ttft)", |figures| figures.ttft_ms),
    ("A reply's time for each later token (tpot)", |figures| figures.tpot_ms),
    ("Gap between chunks (gap)", |figures| figures.gap_ms),
    ("End to end (e2e)", |figures| figures.e2e_ms),
];

pub fn page(runs: &[Run]) -> String {
    let all = series(runs);
    let mut body = String::from("<h1>Serving benchmark</h1>\n<ul class=\"legend\">\n");
    for (index, series) in all.iter().enumerate() {
        let Run { model, started, .. } = series.runs[0];
        let about = escape(&format!("{}; {model}; {started}", series.describe()));
        body += &format!("<li>{} <span>{about}</span></li>\n", key(&colour(index), &series.name));
    }
    body += "</ul>\n";
    for note in tables::notes(&all) {
        body += &format!("<p class=\"problem\">{}</p>\n", escape(&note));
    }
    if let Some(chart) = charts::frontier(&all) {
        body += "<h2>Throughput against per-user speed</h2>\n<p>Up and to the right is better.</p>";
        body += &format!("<figure>{chart}</figure>\n");
    }
    let mut panels = String::new();
    let mut panel = |caption: &str, chart: Option<String>| {
        panels.extend(chart.map(|svg| format!("<figure><h3>{caption}</h3>{svg}</figure>\n")));
    };
    for (caption, of) in LATENCIES {
        panel(caption, charts::boxes(&all, of));
    }
    let stages = charts::STAGES.map(|stage| key(stage, stage)).join(" ");
    panel(&format!("A request's split {stages}"), charts::split(&all));
    if !panels.is_empty() {
        body += "<h2>Latency distributions</h2>\n<p>The line runs from the least to the most, the \
                 box holds the middle half, the bar is the median and the dot is p99.</p>\n";
        body += &format!("<div class=\"panels\">{panels}</div>\n");
    }
    body.extend(tables::tables(&all).iter().map(table));
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Serving benchmark</title>\n<style>\n{}</style>\n{body}</html>\n",
        include_str!("style.css")
    )
}

fn table(table: &Table) -> String {
    let cells = |tag: &str, cells: &[String]| -> String {
        cells.iter().map(|cell| format!("<{tag}>{cell}</{tag}>")).collect()
    };
    let mut rows = format!("<tr><th>run</th><th>load</th>{}</tr>\n", cells("th", &table.headings));
    for row in &table.rows {
        let names = [key(&colour(row.series), row.name), escape(row.load)];
        rows += &format!("<tr>{}{}</tr>\n", cells("td", &names), cells("td", &row.cells));
    }
    format!("<h2>{}</h2>\n<figure><table>\n{rows}</table></figure>\n", table.title)
}

/// A name after a dot of its colour.
fn key(class: &str, name: &str) -> String {
    format!("<b class=\"key {class}\">{}</b>", escape(name))
}

/// The class that colours a series.
pub fn colour(series: usize) -> String {
    format!("c{}", series % COLOURS)
}

/// Makes text safe between tags. None is ever put in an attribute.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
