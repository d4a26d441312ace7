//! The gRPC services between Freshet's nodes, generated from the files in `freshet/`.
//!
//! It uses no other Freshet crate. Start with `backend.proto` and `frontend.proto`. Nodes of two
//! releases talk to each other during an upgrade, so package, service and method names and field
//! numbers must never change. Operators also see the message and field names of `admin.proto`.

tonic::include_proto!("freshet");

/// The service for operators. Its messages also serialize, for `freshet admin --json`.
pub mod admin {
    tonic::include_proto!("freshet.admin");

    /// An encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin.descriptors"));
}
