//! Replies and type names in the form that Doris's connectors expect.

use axum::response::Response;
use freshet_load::http::json_reply;
use freshet_types::Result;
use freshet_types::schema::ColumnType;
use serde_json::{Value, json};

pub fn reply(data: Result<Value>) -> Response {
    match data {
        Ok(data) => json_reply(&json!({"code": 0, "msg": "success", "data": data}), None),
        Err(error) => json_reply(
            &json!({"code": 1, "msg": error.message, "data": null}),
            Some(&error),
        ),
    }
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
