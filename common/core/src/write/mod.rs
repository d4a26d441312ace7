//! The writer's half of staging: completing rows, finding each one's tablet, and sending it to the
//! replicas. It runs on a frontend, or on a backend that was given a [`Commission`].

mod buffer;
mod commission;
mod lane;
mod route;
mod shape;
mod size;
mod stager;
mod writer;

pub use commission::{Commission, Layout, LayoutPlacement, Receipt, Site};
pub use route::{PartitionFinder, Unplaced, bucket_of_each};
pub use shape::{Shape, default_text, missing_default};
pub use size::{overhead_bytes, split};
pub use stager::{Homes, Staged, Stager};
pub use writer::{Destination, Placement, Rows, Sealed, TableWriter, Target};
