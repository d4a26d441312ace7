//! The writer's half of staging: completing rows, finding each one's tablet, and sending it to the
//! replicas. It runs on a frontend, or on a backend that was given a [`Commission`].

mod buffer;
mod column_list;
mod delegated;
mod replica_stream;
mod route;
mod stager;
mod writer;

pub use column_list::Shape;
pub use delegated::{Commission, LayoutPlacement, Receipt, Site};
pub use route::{PartitionFinder, Unplaced, bucket_of_each};
pub use stager::{Staged, Stager};
pub use writer::{Placement, Rows, Sealed, TableWriter, Target};
