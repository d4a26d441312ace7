//! The JSON reply to a load. Connectors parse its field names and its statuses, so they must not
//! change.

use std::time::Instant;

use axum::response::Response;
use freshet_types::WriteId;
use serde_json::json;

use super::json_reply;
use crate::{LoadCounts, LoadFailure};

/// What is known of a load so far.
pub struct LoadProgress {
    pub label: String,
    pub is_two_phase: bool,
    pub started: Instant,
    pub id: Option<WriteId>,
    pub counts: LoadCounts,
    pub error_url: Option<String>,
}

impl LoadProgress {
    pub fn new(label: String, is_two_phase: bool) -> Self {
        Self {
            label,
            is_two_phase,
            started: Instant::now(),
            id: None,
            counts: LoadCounts::default(),
            error_url: None,
        }
    }

    pub fn reply(&self, outcome: Result<(), LoadFailure>) -> Response {
        let counts = &self.counts;
        let (status, message, loaded_rows) = match &outcome {
            Ok(()) => ("Success", "OK", counts.loaded_rows),
            Err(LoadFailure { error, label: None }) => ("Fail", error.message.as_str(), 0),
            Err(LoadFailure { error, .. }) => ("Label Already Exists", error.message.as_str(), 0),
        };
        let mut reply = json!({
            "TxnId": self.id.map_or(json!(-1), |id| json!(id.0)),
            "Label": self.label,
            "TwoPhaseCommit": self.is_two_phase.to_string(),
            "Status": status,
            "Message": message,
            "NumberTotalRows": loaded_rows + counts.filtered_rows + counts.unselected_rows,
            "NumberLoadedRows": loaded_rows,
            "NumberFilteredRows": counts.filtered_rows,
            "NumberUnselectedRows": counts.unselected_rows,
            "LoadBytes": counts.bytes,
            "LoadTimeMs": self.started.elapsed().as_millis() as u64,
        });
        let refusal = outcome.as_ref().err();
        if let Some(status) = refusal.and_then(|refusal| refusal.label) {
            reply["ExistingJobStatus"] = json!(status);
        }
        if counts.blank_lines > 0 {
            reply["NumberBlankLines"] = json!(counts.blank_lines);
        }
        if let Some(url) = &self.error_url {
            reply["ErrorURL"] = json!(url);
        }
        // The Kafka connector treats any status other than 200 as success, and drops the batch.
        json_reply(&reply, None)
    }
}
