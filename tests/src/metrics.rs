//! One scrape of `GET /metrics`.

use crate::{Cluster, http};

/// The text of a scrape.
pub struct Metrics(pub String);

impl Metrics {
    /// Scrapes `cluster`.
    pub fn of(cluster: &Cluster) -> Self {
        Self(http::get_text(&cluster.http, "/metrics"))
    }

    /// The sum of the series of `baton_NAME`, or of `baton_NAME{LABEL="VALUE"}`. There must be one.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        let (name, label) = selector.split_once('{').unwrap_or((selector, ""));
        let (start, label) = (format!("baton_{name}{{"), label.trim_end_matches('}'));
        let series = self.0.lines().filter(|line| line.starts_with(&start) && line.contains(label));
        let values = series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
        let sum = values.reduce(|sum, value| sum + value);
        sum.unwrap_or_else(|| panic!("there is no {selector} in:\n{}", self.0))
    }

    /// Checks the sum of each selector.
    #[track_caller]
    pub fn has(&self, expected: &[(&str, u32)]) {
        for &(selector, value) in expected {
            assert_eq!(self.sum(selector), f64::from(value), "{selector}");
        }
    }
}
