//! The small line chart of a stream's backlog over time.

use freshet_cluster::BacklogSample;
use itertools::Itertools;

use crate::figures;

pub const WIDTH: f64 = 200.0;
pub const HEIGHT: f64 = 32.0;

pub struct BacklogChart {
    /// The points of an SVG polyline. Zero is at the bottom, and the peak is at the top.
    pub points: String,
    pub peak: String,
    pub span: String,
}

impl BacklogChart {
    /// Returns `None` until there are two samples.
    pub fn of(samples: &[BacklogSample]) -> Option<Self> {
        let [first, .., last] = samples else {
            return None;
        };
        let peak = samples.iter().map(|sample| sample.records).max()?;
        let span_ms = (last.unix_ms - first.unix_ms).max(1);
        let mut points = samples.iter().map(|sample| {
            let x = WIDTH * (sample.unix_ms - first.unix_ms) as f64 / span_ms as f64;
            let y = HEIGHT * (1.0 - sample.records as f64 / peak.max(1) as f64);
            format!("{x:.1},{y:.1}")
        });
        Some(Self {
            points: points.join(" "),
            peak: figures::count(peak),
            span: figures::span_between(first.unix_ms, last.unix_ms),
        })
    }
}
