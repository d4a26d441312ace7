//! What a function knows of the statement that calls it: its clock, and the list for its warnings.
//! Both are stored in DataFusion's options.

mod clock;
mod warnings;

pub use clock::StatementClock;
pub use warnings::QueryWarnings;
