//! The report's charts, as inline SVG whose labels are text. A chart with no data is `None`.

use super::axis::Axis;
use super::page::{colour, escape};
use super::{Series, number};
use crate::figures::{Figures, Spread, least, most};

pub const STAGES: [&str; 4] = ["queue", "prefill", "transfer", "retry"];

/// Charts with one row for each run: their width, a row's height, and the plot's two edges.
const WIDTH: f64 = 520.0;
const ROW: f64 = 20.0;
const PLOT: (f64, f64) = (120.0, 490.0);

/// Throughput against each user's speed, with a line through each series.
pub fn frontier(all: &[Series]) -> Option<String> {
    let point = |figures: &Figures| figures.user_tok_s.zip(figures.out_tok_s);
    let points: Vec<_> =
        all.iter().flat_map(|s| &s.runs).filter_map(|r| point(&r.figures)).collect();
    points.first()?;
    let (left, right, top, bottom) = (80.0, 1040.0, 20.0, 380.0);
    let across = Axis::linear(1.08 * most(points.iter().map(|point| point.0)), (left, right));
    let up = Axis::linear(1.05 * most(points.iter().map(|point| point.1)), (bottom, top));
    let mut svg = grid(&across, top, bottom, "tokens a second for the median user");
    for (y, label) in up.ticks() {
        svg += &format!(r#"<path class="grid" d="M{left} {y}H{right}"/>"#);
        svg += &text("end", left - 8.0, y + 4.0, &label);
    }
    let title = text("middle", -(top + bottom) / 2.0, 16.0, "output tokens a second in all");
    svg += &format!(r#"<g transform="rotate(-90)">{title}</g>"#);
    let mut labelled: Vec<(f64, f64)> = Vec::new();
    for (index, series) in all.iter().enumerate() {
        let (mut line, mut marks) = (String::new(), String::new());
        for run in &series.runs {
            let Some((speed, total)) = point(&run.figures) else { continue };
            let (x, y) = (across.place(speed), up.place(total));
            line += &format!("{x},{y} ");
            let (speed, total) = (number(speed), number(total));
            let tip = tip(&format!("{}, {}: {total} in all, {speed} each", series.name, run.load));
            marks += &format!(r#"<circle cx="{x}" cy="{y}" r="4.5">{tip}</circle>"#);
            let free = |y: &f64| {
                !labelled.iter().any(|l| (l.0 - x).abs() < 70.0 && (l.1 - y).abs() < 13.0)
            };
            if let Some(y) = [y - 7.0, y + 16.0].into_iter().find(free) {
                marks += &text("point", x + 7.0, y, &run.load);
                labelled.push((x, y));
            }
        }
        let colour = colour(index);
        svg += &format!(r#"<g class="{colour}"><polyline points="{line}"/>{marks}</g>"#);
    }
    Some(frame(1080.0, bottom + 46.0, &svg))
}

/// One latency's distribution in each run, on a logarithmic axis.
pub fn boxes(all: &[Series], of: fn(&Figures) -> Option<Spread>) -> Option<String> {
    let spreads = || all.iter().flat_map(|s| &s.runs).filter_map(|run| of(&run.figures));
    spreads().next()?;
    let (low, high) = (least(spreads().map(|s| s.min)), most(spreads().map(|s| s.max)));
    let axis = Axis::logarithmic(low, high, PLOT);
    Some(rows(all, &axis, "milliseconds, logarithmic", |figures| {
        let s = of(figures)?;
        let [min, p25, p50, p75, p99, max] =
            [s.min, s.p25, s.p50, s.p75, s.p99, s.max].map(|value| axis.place(value));
        let [median, tail, worst] = [s.p50, s.p99, s.max].map(number);
        Some(format!(
            r#"{}<path class="whisker" d="M{min} 0H{max}"/><path class="median" d="M{p50} -7V7"/><rect class="box" x="{p25}" y="-5" width="{:.1}" height="10"/><circle cx="{p99}" r="2.5"/>"#,
            tip(&format!("p50 {median} ms, p99 {tail} ms, most {worst} ms")),
            p75 - p25,
        ))
    }))
}

/// The mean time in each of [`STAGES`], stacked.
pub fn split(all: &[Series]) -> Option<String> {
    let means = |figures: &Figures| {
        let split = figures.split.as_ref()?;
        Some([split.queue_ms, split.prefill_ms, split.transfer_ms, split.retry_ms].map(|s| s.mean))
    };
    let stacks = || all.iter().flat_map(|s| &s.runs).filter_map(|run| means(&run.figures));
    stacks().next()?;
    let axis = Axis::linear(most(stacks().map(|stack| stack.iter().sum())), PLOT);
    Some(rows(all, &axis, "mean milliseconds", |figures| {
        let mut total = 0.0;
        let bar = |(stage, mean): (&str, f64)| {
            let x = axis.place(total);
            total += mean;
            let (width, tip) =
                (axis.place(total) - x, tip(&format!("{stage} {} ms", number(mean))));
            format!(
                r#"<rect class="{stage}" x="{x}" y="-7" width="{width:.1}" height="14">{tip}</rect>"#
            )
        };
        Some(STAGES.into_iter().zip(means(figures)?).map(bar).collect())
    }))
}

/// A row for each run that `draw` has marks for, under its series' name.
fn rows(
    all: &[Series],
    axis: &Axis,
    unit: &str,
    draw: impl Fn(&Figures) -> Option<String>,
) -> String {
    let (mut svg, mut y) = (String::new(), -ROW / 2.0);
    for (index, series) in all.iter().enumerate() {
        let drawn = series.runs.iter().filter_map(|run| Some((&run.load, draw(&run.figures)?)));
        svg += &format!(r#"<g class="{}">"#, colour(index));
        for (row, (load, marks)) in drawn.enumerate() {
            if row == 0 && all.len() > 1 {
                y += ROW;
                svg += &text("name", 0.0, y + 5.0, &series.name);
            }
            y += ROW;
            let label = text("end", PLOT.0 - 10.0, 4.0, load);
            svg += &format!(r#"<g transform="translate(0 {y})">{marks}{label}</g>"#);
        }
        svg += "</g>";
    }
    let bottom = y + ROW / 2.0 + 2.0;
    frame(WIDTH, bottom + 46.0, &(grid(axis, 0.0, bottom, unit) + &svg))
}

/// The upright lines of a horizontal axis, with its labels and title below.
fn grid(axis: &Axis, top: f64, bottom: f64, title: &str) -> String {
    let mut svg = String::new();
    for (x, label) in axis.ticks() {
        svg += &format!(r#"<path class="grid" d="M{x} {top}V{bottom}"/>"#);
        svg += &text("middle", x, bottom + 17.0, &label);
    }
    let middle = (axis.place(0.0) + axis.place(f64::MAX)) / 2.0;
    svg + &text("middle", middle, bottom + 38.0, title)
}

fn text(class: &str, x: f64, y: f64, words: &str) -> String {
    format!(r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{}</text>"#, escape(words))
}

fn tip(words: &str) -> String {
    format!("<title>{}</title>", escape(words))
}

fn frame(width: f64, height: f64, svg: &str) -> String {
    format!(
        r#"<svg viewBox="0 0 {width} {height}" style="min-width:{}px">{svg}</svg>"#,
        width * 0.7
    )
}
