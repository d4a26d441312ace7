//! Parses ALTER SYSTEM, which removes nodes from the cluster.

use freshet_types::Result;

use crate::Statement;
use crate::parser::Parser;

impl Parser<'_> {
    pub(super) fn alter_system(&mut self) -> Result<Statement> {
        if self.eat("DROP FOLLOWER") {
            let address = self.string()?;
            return Ok(Statement::DropFrontend { address });
        }
        if self.eat("DECOMMISSION BACKEND") {
            let address = self.string()?;
            return Ok(Statement::DecommissionBackend { address });
        }
        Err(self.unknown_form("ALTER SYSTEM"))
    }
}
