//! Serves `_stream_load_2pc`, which commits or aborts a two-phase load.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Path, State};
use axum::http::HeaderMap;
use axum::response::Response;
use freshet_types::{Error, Result, WriteId, bail};
use serde::Deserialize;
use serde_json::json;

use super::options::LoadHeaders;
use super::{StreamLoadService, authorize, json_reply};
use crate::{LoadName, RequiredAccess, TwoPhaseDecision};

#[derive(Deserialize)]
pub struct DecisionPath {
    database: String,
    table: Option<String>,
}

pub async fn serve(
    State(service): State<Arc<StreamLoadService>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(scope): Path<DecisionPath>,
    headers: HeaderMap,
) -> Response {
    let decide = async {
        // The frontend checks the caller again, once it knows the load's table.
        let caller = authorize(&*service.loader, &headers, peer, &RequiredAccess::Login).await?;
        let decision = decision(scope, LoadHeaders(&headers))?;
        let id = service.loader.decide(&caller, &decision).await?;
        let verb = if decision.is_commit {
            "commit"
        } else {
            "abort"
        };
        Ok::<_, Error>(format!("transaction [{id}] {verb} successfully."))
    };
    match decide.await {
        Ok(message) => json_reply(&json!({"status": "Success", "msg": message}), None),
        Err(error) => json_reply(
            &json!({"status": "Fail", "msg": error.message}),
            Some(&error),
        ),
    }
}

fn decision(scope: DecisionPath, headers: LoadHeaders) -> Result<TwoPhaseDecision> {
    let operations = [("commit", true), ("abort", false)];
    let Some(is_commit) = headers.choice("txn_operation", &operations)? else {
        bail!(
            Invalid,
            "The header `txn_operation` must say `commit` or `abort`"
        );
    };
    let id = headers.number("txn_id", "a load's TxnId", |_| true)?;
    let load = match (id, headers.text("label")?) {
        (Some(id), _) => LoadName::Id(WriteId(id)),
        (None, Some(label)) => LoadName::Label(label.to_owned()),
        (None, None) => bail!(Invalid, "The header `txn_id` or `label` must name the load"),
    };
    Ok(TwoPhaseDecision {
        database: scope.database,
        table: scope.table,
        load,
        is_commit,
    })
}
