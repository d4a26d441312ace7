//! Parses RECOVER and DROP CATALOG RECYCLE BIN.

use freshet_types::{Result, bail};

use crate::lexer::TokenKind;
use crate::parser::Parser;
use crate::{Recover, RecoveredObject, RecycledKind, Statement};

impl Parser<'_> {
    pub(super) fn recover(&mut self) -> Result<Recover> {
        let (object, id, new_name);
        if self.eat_any(&["DATABASE", "SCHEMA"]) {
            object = RecoveredObject::Database(self.database_name()?);
            (id, new_name) = self.id_and_new_name()?;
        } else if self.eat("TABLE") {
            object = RecoveredObject::Table(self.name()?);
            (id, new_name) = self.id_and_new_name()?;
        } else if self.eat("PARTITION") {
            let name = self.identifier()?;
            (id, new_name) = self.id_and_new_name()?;
            self.expect("FROM")?;
            let table = self.name()?;
            object = RecoveredObject::Partition { table, name };
        } else {
            return Err(self.expected("DATABASE, TABLE or PARTITION"));
        }
        Ok(Recover {
            object,
            id,
            new_name,
        })
    }

    fn id_and_new_name(&mut self) -> Result<(Option<u64>, Option<String>)> {
        let id = (self.token.kind == TokenKind::Number).then(|| self.unsigned("an id"));
        Ok((id.transpose()?, self.if_after("AS", Self::identifier)?))
    }

    pub(super) fn drop_recycled(&mut self) -> Result<Statement> {
        self.expect("WHERE")?;
        let column = self.word_or_string()?;
        let kind = match column.to_ascii_lowercase().as_str() {
            "dbid" => RecycledKind::Database,
            "tableid" => RecycledKind::Table,
            "partitionid" => RecycledKind::Partition,
            _ => bail!(
                Invalid,
                "DROP CATALOG RECYCLE BIN needs 'DbId', 'TableId' or 'PartitionId', not '{column:.64}'"
            ),
        };
        self.expect("=")?;
        Ok(Statement::PurgeRecycled(kind, self.unsigned("an id")?))
    }
}
