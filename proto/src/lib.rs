//! The gRPC services between Freshet's nodes, generated from the files in `freshet/`.

tonic::include_proto!("freshet");
