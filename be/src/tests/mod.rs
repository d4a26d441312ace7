//! Tests of a whole node, through the `Backend` and `Frontend` traits.

mod faults;
mod files;
mod harness;
mod inline;
mod maintenance;
mod memory;
mod model;
mod random;
mod replicas;
