//! Builds the answer to one Prometheus scrape. Nearly every figure is read at the time of the
//! scrape, so no registry has to be kept in step with the streams, jobs and nodes that come and go.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
pub use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
pub use prometheus_text::CONTENT_TYPE;

type Gauge = prometheus_client::metrics::gauge::Gauge<u64, AtomicU64>;

pub type MetricLabels = Vec<(&'static str, String)>;

/// The metrics of one scrape. Every name gets the prefix `freshet_`, and a counter's name also gets
/// the suffix `_total`.
pub struct Metrics(Registry);

impl Default for Metrics {
    fn default() -> Self {
        Self(Registry::with_prefix("freshet"))
    }
}

impl Metrics {
    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = (MetricLabels, u64)>,
    ) {
        let family = Family::<MetricLabels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter = Counter::<u64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = (MetricLabels, u64)>,
    ) {
        let family = Family::<MetricLabels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.0.register(name, help, histogram.clone());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).expect("a string takes any text");
        text
    }
}
