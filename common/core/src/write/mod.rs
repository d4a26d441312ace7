//! The writer's half of staging: finding each row's tablet, and sending it to the replicas.

mod lane;
mod route;
mod stager;

pub use route::{PartitionFinder, Unplaced, bucket_of_each};
pub use stager::{Homes, Staged, Stager};
