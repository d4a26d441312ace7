//! Writing to and reading from a tablet's replicas.

pub mod failover;
#[cfg(test)]
mod tests;
pub mod write;
