//! A frontend's routes for loads: the redirect, and the look-ups that connectors begin with.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{ConnectInfo, Path, Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post};
use freshet_client::write::Site;
use freshet_load::http::{Service, authorize, json_reply};
use freshet_load::{Need, TableName};
use freshet_types::Result;
use freshet_types::schema::{Column, ColumnType, KeyModel};
use rand::seq::IteratorRandom;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Loads, find_table, http_query};
use crate::node::Node;

pub fn routes(node: Arc<Node>) -> Router {
    let loads = Arc::new(Loads(node.clone()));
    let site = Site {
        frontend: node.clone(),
        connections: node.connections().clone(),
    };
    let has_tls = node.credentials.server_tls().is_some();
    let service = Service::new(loads.clone(), site, node.load_resources.clone(), has_tls);
    let service = service.with_redirect(Box::new(move || choose_backend(&node)));
    Router::new()
        .route("/api/backends", get(backends))
        .route("/api/{database}/{table}/_schema", get(schema))
        .route(
            "/api/enable_light_schema_change/{database}/{table}",
            get(light_schema_change),
        )
        .route("/api/query/{catalog}/{database}", post(http_query::serve))
        .route("/rest/v2/manager/node/frontends", get(frontends))
        .with_state(loads)
        .merge(service.into_router())
}

/// None if a backend shares this process, or if none is alive.
fn choose_backend(node: &Node) -> Option<String> {
    let state = node.meta.latest();
    if state
        .backends()
        .any(|(id, _)| node.connections().local(id).is_some())
    {
        return None;
    }
    let open = state.backends();
    let open = open.filter(|(id, entry)| node.backends.is_alive(*id) && entry.draining.is_none());
    let (_, entry) = open.choose(&mut rand::rng())?;
    Some(format!(
        "{}:{}",
        entry.address.host, entry.address.http_port
    ))
}

#[derive(Deserialize)]
struct Wanted {
    #[serde(default)]
    is_alive: bool,
}

async fn backends(
    State(loads): State<Arc<Loads>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Query(wanted): Query<Wanted>,
    headers: HeaderMap,
) -> Response {
    let look_up = async {
        authorize(&*loads, &headers, peer, &Need::Login).await?;
        let state = loads.0.snapshot().await?.state;
        let listed = state.backends().filter_map(|(id, entry)| {
            let (address, is_alive) = (&entry.address, loads.0.backends.is_alive(id));
            (is_alive || !wanted.is_alive).then(
                || json!({"ip": address.host, "http_port": address.http_port, "is_alive": is_alive}),
            )
        });
        Ok(json!({"backends": listed.collect::<Value>()}))
    };
    reply(look_up.await)
}

/// Spark sends its requests to each frontend that is listed, so those that are down are left out.
async fn frontends(
    State(loads): State<Arc<Loads>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    let look_up = async {
        authorize(&*loads, &headers, peer, &Need::Login).await?;
        let alive = loads.0.meta.members().into_iter().filter(|it| it.is_alive);
        let rows = alive.filter_map(|member| {
            let ((host, _), ports) = (member.address.rsplit_once(':')?, member.ports?);
            Some(json!([
                host,
                ports.http.to_string(),
                ports.query.to_string()
            ]))
        });
        let names = ["Host", "HttpPort", "QueryPort"];
        Ok(json!({"columnNames": names, "rows": rows.collect::<Value>()}))
    };
    reply(look_up.await)
}

/// Flink asks before each ALTER whether it will be complete when it returns. Every ALTER is, so the
/// change that the body describes does not matter.
async fn light_schema_change(
    State(loads): State<Arc<Loads>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(name): Path<TableName>,
    headers: HeaderMap,
    _change: Bytes,
) -> Response {
    let look_up = async {
        authorize(&*loads, &headers, peer, &Need::See(name.clone())).await?;
        find_table(&loads.0.snapshot().await?.state, &name).map(|_| Value::Null)
    };
    reply(look_up.await)
}

async fn schema(
    State(loads): State<Arc<Loads>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Path(name): Path<TableName>,
    headers: HeaderMap,
) -> Response {
    let look_up = async {
        authorize(&*loads, &headers, peer, &Need::See(name.clone())).await?;
        let state = loads.0.snapshot().await?.state;
        let schema = find_table(&state, &name)?.schema();
        let keys = match schema.model {
            KeyModel::Unique => "UNIQUE_KEYS",
            KeyModel::Duplicate => "DUP_KEYS",
        };
        let columns: Value = schema.visible().map(describe).collect();
        Ok(json!({"status": 200, "keysType": keys, "properties": columns}))
    };
    reply(look_up.await)
}

/// Connectors take a type's name alone, and a decimal's digits beside it.
fn describe(column: &Column) -> Value {
    let name = type_name(column.column_type);
    let mut described = json!({"name": column.name, "type": name, "comment": column.comment});
    if let ColumnType::Decimal { precision, scale } = column.column_type {
        described["precision"] = json!(precision);
        described["scale"] = json!(scale);
    }
    described
}

pub fn type_name(column_type: ColumnType) -> String {
    let spelled = column_type.to_string().to_uppercase();
    match column_type {
        ColumnType::String => "STRING".into(),
        _ => spelled
            .split_once('(')
            .map_or(&*spelled, |(name, _)| name)
            .into(),
    }
}

pub fn reply(data: Result<Value>) -> Response {
    match data {
        Ok(data) => json_reply(&json!({"code": 0, "msg": "success", "data": data}), None),
        Err(error) => json_reply(
            &json!({"code": 1, "msg": error.message, "data": null}),
            Some(&error),
        ),
    }
}
