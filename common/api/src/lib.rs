//! The two main traits through which frontends and backends talk to each other, and their messages.
//!
//! The frontend's crates and the backend's never import each other. A frontend calls a
//! [`backend::Backend`] to stage and read rows, and a backend calls a [`frontend::Frontend`] to
//! join the cluster and to learn of commits. Within one process these are direct calls, and between
//! processes `freshet-rpc` carries them over gRPC. Two other kinds of call also cross between
//! nodes: those of loads (`Loader`) and those of query stages (`stages.proto`).
//!
//! This crate uses only `freshet-types`. Start with the two traits.

pub mod backend;
pub mod frontend;
pub mod ipc;
