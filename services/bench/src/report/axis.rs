//! A chart's axis: round ticks that enclose the data, and where a value falls between two pixels.

use super::number;

pub struct Axis {
    /// At least two, rising.
    ticks: Vec<f64>,
    scale: fn(f64) -> f64,
    pixels: (f64, f64),
}

impl Axis {
    /// From zero, in steps of 1, 2 or 5 times a power of ten.
    pub fn linear(most: f64, pixels: (f64, f64)) -> Self {
        let most = most.max(0.1);
        let power = 10f64.powf((most / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * power * 6.0 >= most);
        let step = step.unwrap_or(10.0) * power;
        let ticks = (0..=(most / step).ceil() as u32).map(|n| f64::from(n) * step).collect();
        Self { ticks, scale: |value| value, pixels }
    }

    /// In powers of ten, from no lower than 0.01.
    pub fn logarithmic(least: f64, most: f64, pixels: (f64, f64)) -> Self {
        let first = least.max(0.01).log10().floor() as i32;
        let last = (most.log10().ceil() as i32).max(first + 1);
        let steps: &[f64] = if last - first > 2 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let ticks = (first..last).flat_map(|n| steps.iter().map(move |step| step * 10f64.powi(n)));
        Self { ticks: ticks.chain([10f64.powi(last)]).collect(), scale: f64::log10, pixels }
    }

    pub fn place(&self, value: f64) -> f64 {
        let (low, high) = (self.ticks[0], self.ticks[self.ticks.len() - 1]);
        let [low, high, value] = [low, high, value.clamp(low, high)].map(self.scale);
        let pixel = self.pixels.0 + (self.pixels.1 - self.pixels.0) * (value - low) / (high - low);
        (pixel * 10.0).round() / 10.0
    }

    /// Each tick's pixel and label.
    pub fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        self.ticks.iter().map(|&tick| {
            let label = number(tick);
            let short = label.trim_end_matches('0').trim_end_matches('.');
            (self.place(tick), if label.contains('.') { short.into() } else { label })
        })
    }
}
