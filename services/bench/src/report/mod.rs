//! Shows runs to people: the same tables and notes on a terminal and in an HTML page with charts.

mod axis;
mod charts;
mod page;
mod tables;

use std::io::{self, Write};

pub use page::page;

use crate::results::Run;

/// Runs that differ only in their load: a heading in tables, and a line in charts.
struct Series<'a> {
    name: String,
    runs: Vec<&'a Run>,
}

/// A series is named by its label, which is numbered if several have it.
fn series(runs: &[Run]) -> Vec<Series<'_>> {
    let mut all: Vec<Series> = Vec::new();
    let same = |a: &Run, b: &Run| {
        (&a.label, &a.workload, &a.url, &a.model) == (&b.label, &b.workload, &b.url, &b.model)
            && a.limits == b.limits
            && a.figures.req_s.is_some() == b.figures.req_s.is_some()
    };
    for run in runs {
        if let Some(series) = all.iter_mut().find(|series| same(series.runs[0], run)) {
            series.runs.push(run);
            continue;
        }
        let name = match all.iter().filter(|series| series.runs[0].label == run.label).count() {
            0 => run.label.clone(),
            earlier => format!("{} ({})", run.label, earlier + 1),
        };
        all.push(Series { name, runs: vec![run] });
    }
    all
}

impl Series<'_> {
    fn describe(&self) -> String {
        let Run { workload, url, limits, .. } = self.runs[0];
        let limits =
            [("ttft", limits.max_ttft), ("tpot", limits.max_tpot), ("e2e", limits.max_e2e)];
        let limit = |(name, ms): (_, Option<f64>)| Some(format!("{name} ≤ {} ms", ms?));
        let limits = Vec::from_iter(limits.into_iter().filter_map(limit)).join(", ");
        let good = if limits.is_empty() { "" } else { "; good if " };
        format!("{workload}; {}{good}{limits}", url.trim_end_matches('/'))
    }
}

/// Three significant digits, or all of a longer whole part, in groups of three.
fn number(value: f64) -> String {
    match value {
        0.0 => "0".into(),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}

pub fn print(runs: &[Run], out: &mut impl Write) -> io::Result<()> {
    let series = series(runs);
    if !series.is_empty() {
        writeln!(out)?;
    }
    for series in &series {
        writeln!(out, "{}: {}", series.name, series.describe())?;
    }
    for table in tables::tables(&series) {
        let mut rows = vec![[vec![table.title.into()], table.headings].concat()];
        for row in table.rows {
            let name = if series.len() > 1 { format!("{}, ", row.name) } else { String::new() };
            rows.push([vec![name + row.load], row.cells].concat());
        }
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
        writeln!(out)?;
        for row in &rows {
            write!(out, "{:1$}", row[0], widths[0])?;
            for (cell, width) in row.iter().zip(&widths).skip(1) {
                write!(out, "  {cell:>width$}")?;
            }
            writeln!(out)?;
        }
    }
    let notes = tables::notes(&series);
    if !notes.is_empty() {
        writeln!(out, "\n{}", notes.join("\n"))?;
    }
    Ok(())
}
