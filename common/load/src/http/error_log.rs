//! Serves the page at a load's `ErrorURL`, which lists its filtered rows. The node that took the
//! load keeps the page in memory for a while.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Path, State};
use axum::http::header::X_CONTENT_TYPE_OPTIONS;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use parking_lot::Mutex;

use super::{StreamLoadService, authorize, marking_denial};
use crate::{LoadCounts, LoadTableName, RequiredAccess};

pub const PATH: &str = "/api/_load_error_log/{name}";
const LOGS_MAX: usize = 256;

/// The pages of the most recent loads, with the newest last.
#[derive(Default)]
pub struct ErrorLogs(Mutex<VecDeque<Arc<ErrorLog>>>);

struct ErrorLog {
    name: String,
    table: LoadTableName,
    text: String,
}

impl ErrorLogs {
    /// Stores the load's page and returns its path, or returns `None` if no row was filtered.
    pub fn keep(&self, table: LoadTableName, counts: &LoadCounts) -> Option<String> {
        counts.bad_rows.first()?;
        let mut text: String = counts
            .bad_rows
            .iter()
            .map(|row| format!("{row}\n"))
            .collect();
        match counts.filtered_rows - counts.bad_rows.len() as u64 {
            0 => {}
            more => text += &format!("and {more} more\n"),
        }
        let name = format!("{:032x}", rand::random::<u128>());
        let path = PATH.replace("{name}", &name);
        let mut logs = self.0.lock();
        if logs.len() == LOGS_MAX {
            logs.pop_front();
        }
        logs.push_back(Arc::new(ErrorLog { name, table, text }));
        Some(path)
    }

    fn find(&self, name: &str) -> Option<Arc<ErrorLog>> {
        self.0.lock().iter().find(|log| log.name == name).cloned()
    }
}

pub async fn serve(
    State(service): State<Arc<StreamLoadService>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(name): Path<String>,
    headers: HeaderMap,
) -> Response {
    let log = service.error_logs.find(&name);
    let need = (log.as_ref()).map_or(RequiredAccess::Login, |log| {
        RequiredAccess::Load(log.table.clone())
    });
    match (
        authorize(&*service.loader, &headers, peer, &need).await,
        log,
    ) {
        (Ok(_), Some(log)) => {
            ([(X_CONTENT_TYPE_OPTIONS, "nosniff")], log.text.clone()).into_response()
        }
        (Ok(_), None) => {
            let gone = format!("A node keeps the last {LOGS_MAX} of these, until it restarts\n");
            (StatusCode::NOT_FOUND, gone).into_response()
        }
        (Err(error), _) => {
            let unserved = (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n"));
            marking_denial(Some(&error), unserved)
        }
    }
}
