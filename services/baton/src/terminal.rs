//! Standard error: progress bars, with messages and logs above them. Where it is not a terminal, a
//! bar is one plain line as it starts and one as it ends.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::logging::say;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes one line. A closed standard error is no reason to stop serving.
pub fn write_line(line: impl Display) {
    let _ = AboveBars.write_all(format!("{line}\n").as_bytes());
}

/// Has bars write plain lines, even on a terminal.
pub fn hide_bars() {
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

pub struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write_all(bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// What a bar counts.
#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Steps,
}

/// The progress of one stage. It leaves a line behind only if it is finished.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn start(label: String, unit: Unit) -> Self {
        if BARS.is_hidden() {
            say(format_args!("{label} ..."));
        }
        let count = match unit {
            Unit::Bytes => "{bytes:>10} of {total_bytes:<10}",
            Unit::Steps => "{pos:>10} of {len:<10}",
        };
        let template = format!("{{msg:30!}} {{wide_bar:.cyan/dim}} {count} {{elapsed:>3}}");
        let style = ProgressStyle::with_template(&template).expect("the template is well formed");
        let bar = ProgressBar::no_length().with_style(style.progress_chars("━╸─"));
        let bar = BARS.add(bar.with_message(label));
        bar.enable_steady_tick(Duration::from_millis(100));
        Self(bar)
    }

    /// A total of zero is one that is not known yet.
    pub fn set(&self, done: u64, total: u64) {
        if total > 0 {
            self.0.set_length(total);
        }
        self.0.set_position(done);
    }

    pub fn finish(self) {
        let line = format!("{}: {:.1} s", self.0.message(), self.0.elapsed().as_secs_f32());
        drop(self);
        say(line);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
        BARS.remove(&self.0);
    }
}
