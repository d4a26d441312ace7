//! Memory that is charged to an execution.

use std::sync::atomic::Ordering::Relaxed;

use freshet_types::Result;

use super::{RESERVED_IN_ADVANCE, UNCHECKED_BYTES_MAX, check_part};
use crate::execution::Execution;

/// Memory that is charged to an execution until this is dropped.
pub struct Reservation {
    execution: Execution,
    bytes: usize,
}

impl Execution {
    /// Starts an empty reservation.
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

    /// Reserves memory that the caller is about to allocate, or fails if `mem_limit` does not allow
    /// it.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        check_part(self.bytes, bytes, self.execution.bytes())?;
        self.execution.grow(bytes);
        self.bytes += bytes;
        Ok(())
    }

    /// Sets the size to that of rows in flight, which are already allocated. It fails only if the
    /// heap has used up its overdraft and no other execution is larger.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.execution.shrink(self.bytes);
        self.execution.grow(bytes);
        self.bytes = bytes;
        match bytes {
            ..=UNCHECKED_BYTES_MAX => Ok(()),
            _ => check_part(0, 0, self.execution.bytes()),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.execution.shrink(self.bytes);
    }
}

/// Memory that is set aside for work that will allocate it later, with no chance to ask then.
/// Unlike a plain [`Reservation`], it counts as used while it is not yet on the heap.
pub struct AdvanceReservation(Reservation);

impl AdvanceReservation {
    pub fn new(execution: &Execution) -> Self {
        Self(execution.reserve())
    }

    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        self.0.grow(bytes)?;
        RESERVED_IN_ADVANCE.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for AdvanceReservation {
    fn drop(&mut self) {
        RESERVED_IN_ADVANCE.fetch_sub(self.0.bytes(), Relaxed);
    }
}
