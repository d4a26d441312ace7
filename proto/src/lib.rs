//! The gRPC services between Freshet's nodes, generated from the files in `freshet/`.

tonic::include_proto!("freshet");

/// The service for operators. Its messages also serialize, for `freshet admin --json`.
pub mod admin {
    tonic::include_proto!("freshet.admin");

    /// An encoded `FileDescriptorSet`, for reflection.
    pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/admin.descriptors"));
}
