//! Tests of a whole node, through the `Backend` and `Frontend` traits.

mod faults;
mod harness;
mod model;
mod random;
mod replicas;
mod upkeep;
