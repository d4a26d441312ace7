//! The JSON that answers a load. Connectors parse its names and its statuses.

use std::time::Duration;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use freshet_common::{ErrorKind, Result, WriteId};
use serde_json::json;

/// What is known of a load so far.
#[derive(Default)]
pub struct Progress {
    pub label: String,
    pub id: Option<WriteId>,
    pub bytes: u64,
    pub written_rows: u64,
    pub filtered_rows: u64,
}

impl Progress {
    pub fn reply(&self, outcome: &Result<()>, elapsed: Duration) -> Response {
        let label_used = outcome
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::LabelUsed);
        let (status, message, loaded_rows) = match outcome {
            Ok(()) => ("Success", "OK", self.written_rows),
            Err(error) if label_used => ("Label Already Exists", error.message.as_str(), 0),
            Err(error) => ("Fail", error.message.as_str(), 0),
        };
        let mut reply = json!({
            "TxnId": self.id.map_or(json!(-1), |id| json!(id.0)),
            "Label": self.label,
            "TwoPhaseCommit": "false",
            "Status": status,
            "Message": message,
            "NumberTotalRows": loaded_rows + self.filtered_rows,
            "NumberLoadedRows": loaded_rows,
            "NumberFilteredRows": self.filtered_rows,
            "NumberUnselectedRows": 0,
            "LoadBytes": self.bytes,
            "LoadTimeMs": elapsed.as_millis() as u64,
        });
        if label_used {
            reply["ExistingJobStatus"] = json!("FINISHED");
        }
        ([(CONTENT_TYPE, "application/json")], format!("{reply:#}\n")).into_response()
    }
}
