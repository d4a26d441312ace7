//! The writer's half of staging: finding each row's tablet, and sending it to the replicas.

mod route;
mod stager;

pub use route::{PartitionFinder, Unplaced, bucket_of_each};
pub use stager::{Staged, Stager};
