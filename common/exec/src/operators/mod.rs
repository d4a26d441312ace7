//! Plan nodes that wrap or feed DataFusion's operators, to keep them correct and within the memory
//! limit. The planner puts them in plans.

pub mod barrier;
pub mod counted;
pub mod few_groups;
pub mod join;
pub mod temporary;
mod timed;
pub mod window;
