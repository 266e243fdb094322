//! A run's progress on standard error: a bar on a terminal, and elsewhere a line at each end.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

pub struct Progress {
    bar: ProgressBar,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    tokens: AtomicU64,
    failed: AtomicU64,
}

impl Counts {
    fn describe(&self, elapsed: Duration) -> String {
        let rate = self.tokens.load(Relaxed) as f64 / elapsed.as_secs_f64().max(1e-3);
        match self.failed.load(Relaxed) {
            0 => format!("{rate:.0} tok/s"),
            failed => format!("{rate:.0} tok/s, {failed} failed"),
        }
    }
}

impl Progress {
    pub fn start(name: String, requests: usize) -> Self {
        let counts = Arc::<Counts>::default();
        let shown = counts.clone();
        let template = "{msg:16} {wide_bar:.cyan/dim} {pos:>5} of {len}  {counts}  {elapsed:>3}";
        let style = ProgressStyle::with_template(template).expect("the template is well formed");
        let style = style.with_key(
            "counts",
            move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                let _ = out.write_str(&shown.describe(state.elapsed()));
            },
        );
        let bar = ProgressBar::new(requests as u64).with_style(style.progress_chars("━╸─"));
        if bar.is_hidden() {
            say(&format!("{name} ..."));
        }
        bar.set_message(name);
        bar.enable_steady_tick(Duration::from_millis(200));
        Self { bar, counts }
    }

    pub fn add_tokens(&self, tokens: u32) {
        self.counts.tokens.fetch_add(tokens.into(), Relaxed);
    }

    pub fn add_reply(&self, failed: bool) {
        self.counts.failed.fetch_add(failed.into(), Relaxed);
        self.bar.inc(1);
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        let (name, replies, elapsed) =
            (self.bar.message(), self.bar.position(), self.bar.elapsed());
        let counts = self.counts.describe(elapsed);
        say(&format!("{name}: {replies} requests in {:.1} s, {counts}", elapsed.as_secs_f32()));
    }
}

/// A closed standard error is no reason to lose a measurement.
fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
