//! Conversions between the messages of `freshet-api` and their protobuf forms.

pub mod data;
pub mod feed;
pub mod maintenance;
pub mod replica;
