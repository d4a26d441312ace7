//! Shows the progress of a backup or a restore on standard error: as a bar on a terminal, and
//! otherwise as a line every few seconds.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct TransferProgress {
    bar: ProgressBar,
    unit: &'static str,
    last_line: Option<Instant>,
}

impl TransferProgress {
    pub fn new(unit: &'static str) -> Result<Self> {
        let bar = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{wide_bar} {msg} {elapsed}")?)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self {
            bar,
            unit,
            last_line: None,
        })
    }

    pub fn show(&mut self, done: u64, total: u64, bytes: u64) {
        let text = format!("{done} of {total} {}, {}", self.unit, HumanBytes(bytes));
        if !self.bar.is_hidden() {
            self.bar.set_length(total);
            self.bar.set_position(done);
            self.bar.set_message(text);
        } else if self
            .last_line
            .is_none_or(|last| last.elapsed() >= LINE_INTERVAL)
        {
            self.last_line = Some(Instant::now());
            let _ = writeln!(io::stderr(), "{text}");
        }
    }
}
