//! Parses ALTER TABLE, STREAM, VIEW and DATABASE.

use freshet_types::{Result, bail};

use crate::error::unsupported;
use crate::parser::Parser;
use crate::{AlterAction, ColumnPosition, SeekClause, Statement, parse_column_type};

#[rustfmt::skip]
const UNSUPPORTED_ACTIONS: &[&str] = &[
    "ADD CHECK", "ADD CONSTRAINT", "ADD FOREIGN KEY", "ADD FULLTEXT", "ADD PARTITIONS",
    "ADD PRIMARY KEY", "ADD ROLLUP", "ADD TEMPORARY", "ADD UNIQUE", "ALTER", "AUTO_INCREMENT",
    "CHANGE", "COMMENT", "CONVERT", "DISABLE", "DROP CHECK", "DROP CONSTRAINT", "DROP FOREIGN KEY",
    "DROP PRIMARY KEY", "DROP ROLLUP", "DROP TEMPORARY", "ENGINE", "MODIFY DISTRIBUTION",
    "MODIFY ENGINE", "MODIFY PARTITION", "RENAME ROLLUP", "REPLACE PARTITION", "TRUNCATE",
];

impl Parser<'_> {
    pub(super) fn alter(&mut self) -> Result<Statement> {
        if self.eat("STREAM") {
            let name = self.name()?;
            if self.eat("SEEK") {
                let point = self.seek_point()?;
                return Ok(Statement::SeekStream { name, point });
            }
            if !self.at("SET COMMENT") && self.eat("SET") {
                let properties = self.properties()?;
                return Ok(Statement::SetStreamProperties { name, properties });
            }
            if !self.eat_any(&["SET COMMENT", "MODIFY COMMENT"]) {
                return Err(self.unknown_form("ALTER STREAM ..."));
            }
            return Ok(Statement::CommentStream {
                name,
                comment: self.string()?,
            });
        }
        if self.eat("VIEW") {
            let name = self.name()?;
            return match self.if_after("MODIFY COMMENT", Self::string)? {
                Some(comment) => Ok(Statement::CommentView { name, comment }),
                None => self.view_definition(name).map(Statement::AlterView),
            };
        }
        if self.eat_any(&["DATABASE", "SCHEMA"]) {
            let name = self.database_name()?;
            if !self.eat("SET PROPERTIES") {
                self.eat("SET");
                return Err(self.unknown_form("ALTER DATABASE ..."));
            }
            let properties = self.properties()?;
            return Ok(Statement::SetDatabaseProperties { name, properties });
        }
        if !self.eat("TABLE") {
            return self.unknown_object("ALTER");
        }
        let table = self.name()?;
        let actions = self
            .list(Self::alter_actions)?
            .into_iter()
            .flatten()
            .collect();
        self.refuse("ALTER TABLE with", &["PROPERTIES", "TO", "IN", "FROM"])?;
        Ok(Statement::AlterTable { table, actions })
    }

    fn seek_point(&mut self) -> Result<SeekClause> {
        self.expect("TO")?;
        if self.eat("VERSION") {
            return self.version().map(SeekClause::Version);
        }
        if self.eat("TIME") {
            return self.string().map(SeekClause::Time);
        }
        let end = self.eat_choice(&[
            ("EARLIEST", SeekClause::Earliest),
            ("LATEST", SeekClause::Latest),
        ]);
        end.ok_or_else(|| self.expected("VERSION, TIME, EARLIEST or LATEST"))
    }

    fn alter_actions(&mut self) -> Result<Vec<AlterAction>> {
        self.refuse("ALTER TABLE ...", UNSUPPORTED_ACTIONS)?;
        if self.eat_any(&["ADD INDEX", "ADD KEY"]) {
            return Ok(vec![AlterAction::AddIndex(self.index_clause()?)]);
        }
        if self.at("ADD PARTITION") || !self.eat_any(&["ADD COLUMN", "ADD"]) {
            return Ok(vec![self.alter_action()?]);
        }
        let add = |parser: &mut Self| {
            let (column, is_key) = parser.column_definition("KEY")?;
            if is_key {
                return Err(unsupported("Adding a key column"));
            }
            let position = parser.position()?;
            Ok(AlterAction::AddColumn { column, position })
        };
        if self.at("(") {
            self.tuple(add)
        } else {
            Ok(vec![add(self)?])
        }
    }

    fn alter_action(&mut self) -> Result<AlterAction> {
        Ok(if self.eat("ADD PARTITION") {
            let if_not_exists = self.eat("IF NOT EXISTS");
            AlterAction::AddPartition {
                partition: self.partition_definition()?,
                if_not_exists,
            }
        } else if self.eat("DROP PARTITION") {
            let if_exists = self.eat("IF EXISTS");
            let name = self.identifier()?;
            let force = self.eat("FORCE");
            AlterAction::DropPartition {
                name,
                if_exists,
                force,
            }
        } else if self.eat_any(&["DROP INDEX", "DROP KEY"]) {
            self.drop_index_action()?
        } else if self.eat_any(&["DROP COLUMN", "DROP"]) {
            AlterAction::DropColumn {
                name: self.identifier()?,
            }
        } else if self.eat("MODIFY COMMENT") {
            AlterAction::ModifyComment {
                comment: self.string()?,
            }
        } else if self.eat_any(&["MODIFY COLUMN", "MODIFY"]) {
            if self.ahead().at("COMMENT") {
                let name = self.identifier()?;
                AlterAction::ModifyColumnComment {
                    name,
                    comment: self.optional_comment()?,
                }
            } else {
                let (column, is_key) = self.column_definition("KEY")?;
                AlterAction::ModifyColumn {
                    column,
                    is_key,
                    position: self.position()?,
                }
            }
        } else if self.eat("RENAME COLUMN") {
            let (from, to) = self.renaming()?;
            AlterAction::RenameColumn { from, to }
        } else if self.eat_any(&["RENAME INDEX", "RENAME KEY"]) {
            let (from, to) = self.renaming()?;
            AlterAction::RenameIndex { from, to }
        } else if self.eat("RENAME PARTITION") {
            let (from, to) = self.renaming()?;
            AlterAction::RenamePartition { from, to }
        } else if self.eat_any(&["RENAME TO", "RENAME AS", "RENAME"]) {
            AlterAction::Rename {
                to: self.unqualified_table()?,
            }
        } else if self.eat("ORDER BY") {
            AlterAction::OrderBy {
                columns: self.identifiers()?,
            }
        } else if self.eat("SET") {
            AlterAction::SetProperties(self.properties()?)
        } else if self.eat("REPLACE WITH TABLE") {
            self.replace_with()?
        } else if self.eat("ENABLE") {
            self.enable_feature()?
        } else {
            return Err(self.expected("ADD, DROP, MODIFY, RENAME, REPLACE or SET"));
        })
    }

    fn enable_feature(&mut self) -> Result<AlterAction> {
        const SEQUENCE_TYPE: &str = "function_column.sequence_type";
        if !self.eat("FEATURE") {
            return Err(self.unknown_form("ALTER TABLE ... ENABLE"));
        }
        let feature = self.string()?;
        if !feature.eq_ignore_ascii_case("SEQUENCE_LOAD") {
            return Err(unsupported(format_args!("ENABLE FEATURE '{feature}'")));
        }
        let properties = self.if_after("WITH PROPERTIES", Self::properties)?;
        match properties.as_deref() {
            Some([(key, value)]) if key.eq_ignore_ascii_case(SEQUENCE_TYPE) => {
                parse_column_type(value).map(AlterAction::AddSequenceColumn)
            }
            _ => bail!(
                Invalid,
                "SEQUENCE_LOAD takes one property: WITH PROPERTIES (\"{SEQUENCE_TYPE}\" = \"type\")"
            ),
        }
    }

    fn position(&mut self) -> Result<Option<ColumnPosition>> {
        if self.eat("FIRST") {
            return Ok(Some(ColumnPosition::First));
        }
        Ok(self
            .if_after("AFTER", Self::identifier)?
            .map(ColumnPosition::After))
    }

    fn renaming(&mut self) -> Result<(String, String)> {
        let from = self.identifier()?;
        self.eat("TO");
        Ok((from, self.identifier()?))
    }

    fn unqualified_table(&mut self) -> Result<String> {
        let table = self.name()?;
        match table.database {
            Some(_) => Err(unsupported(
                "A database before the second table in ALTER TABLE",
            )),
            None => Ok(table.name),
        }
    }

    fn replace_with(&mut self) -> Result<AlterAction> {
        let table = self.unqualified_table()?;
        let mut swap = true;
        for (key, value) in self.optional_properties()? {
            swap = match (key.as_str(), value.to_ascii_lowercase().parse()) {
                ("swap", Ok(swap)) => swap,
                ("swap", Err(_)) => bail!(Invalid, "swap must be `true` or `false`, not '{value}'"),
                _ => bail!(Invalid, "Unknown properties: {key}"),
            };
        }
        let force = self.eat("FORCE");
        Ok(AlterAction::ReplaceWith { table, swap, force })
    }
}
