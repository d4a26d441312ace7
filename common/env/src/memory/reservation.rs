//! Memory that is charged to an execution.

use std::sync::atomic::Ordering::Relaxed;

use freshet_types::Result;

use super::{PROMISED, SLIGHT_BYTES, require};
use crate::execution::Execution;

/// Memory that counts as an execution's until this is dropped.
pub struct Reservation {
    execution: Execution,
    bytes: usize,
}

impl Execution {
    /// An empty reservation.
    pub fn reserve(&self) -> Reservation {
        Reservation {
            execution: self.clone(),
            bytes: 0,
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// For memory that is about to be taken.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        require(self.bytes, bytes, self.execution.bytes())?;
        self.execution.grow(bytes);
        self.bytes += bytes;
        Ok(())
    }

    /// For rows on their way, which exist already. It fails only if the heap has used up its
    /// overdraft, and no other execution is larger.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.execution.shrink(self.bytes);
        self.execution.grow(bytes);
        self.bytes = bytes;
        match bytes {
            ..=SLIGHT_BYTES => Ok(()),
            _ => require(0, 0, self.execution.bytes()),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.execution.shrink(self.bytes);
    }
}

/// Room that is kept for work which will take it with no chance to ask again.
pub struct Promise(Reservation);

impl Promise {
    pub fn new(execution: &Execution) -> Self {
        Self(execution.reserve())
    }

    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.0.grow(bytes)?;
        PROMISED.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0.bytes(), Relaxed);
    }
}
