//! The current time and the time zone, as a statement sees them.

use std::any::Any;

use chrono::{DateTime, Utc};
use datafusion::common::config::{ConfigEntry, ConfigExtension, ExtensionOptions};
use datafusion::common::{Result, config_datafusion_err, config_err};
use freshet_env::time_zone::TimeZone;

use crate::external;

/// A statement's clock. It is stored in DataFusion's options, whose text form carries it to other
/// nodes, so every node sees the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatementClock {
    /// When the statement started.
    pub now: DateTime<Utc>,
    pub time_zone: TimeZone,
}

impl Default for StatementClock {
    fn default() -> Self {
        Self {
            now: Utc::now(),
            time_zone: TimeZone::system(),
        }
    }
}

impl ConfigExtension for StatementClock {
    const PREFIX: &'static str = "clock";
}

impl ExtensionOptions for StatementClock {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(*self)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "now" => {
                self.now = value
                    .parse()
                    .map_err(|cause| config_datafusion_err!("clock.now: {cause}"))?
            }
            "time_zone" => self.time_zone = value.parse().map_err(external)?,
            _ => return config_err!("the clock has no option {key}"),
        }
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |key: &str, value, description| ConfigEntry {
            key: key.to_owned(),
            value: Some(value),
            description,
        };
        vec![
            entry("now", self.now.to_rfc3339(), "When the statement started"),
            entry(
                "time_zone",
                self.time_zone.to_string(),
                "The session's time zone",
            ),
        ]
    }
}
