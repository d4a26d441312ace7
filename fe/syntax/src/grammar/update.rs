//! Parses UPDATE, whose other tables come after FROM as in Doris, or before SET as in MySQL.

use freshet_types::{Result, bail};
use sqlparser::ast::{TableFactor, TableWithJoins};

use super::write::MODIFIERS;
use crate::parser::Parser;
use crate::{QualifiedName, ReadMode, TableSource, TargetClause, Update};

impl Parser<'_> {
    pub(super) fn update(&mut self) -> Result<Update> {
        self.refuse("UPDATE", MODIFIERS)?;
        let mut ahead = *self;
        let alone = ahead.target().ok().filter(|_| ahead.at("SET"));
        let is_target_joined = alone.is_none();
        let (target, mut from) = match alone {
            Some(target) => {
                *self = ahead;
                (target, Vec::new())
            }
            None => {
                let tables = self.tables()?;
                (self.joined_target(&tables)?, tables)
            }
        };
        self.expect("SET")?;
        let assignments = self.list(|parser| {
            if is_target_joined && parser.qualifier().is_some_and(|it| !target.has_name(&it)) {
                bail!(
                    Unsupported,
                    "Changing more than one table in an UPDATE is not supported"
                );
            }
            parser.assignment(&target)
        })?;
        if !is_target_joined {
            from = self.if_after("FROM", Self::tables)?.unwrap_or_default();
        }
        Ok(Update {
            condition: self.if_after("WHERE", Self::expression)?,
            limit: self.row_limit("UPDATE", !from.is_empty())?,
            target,
            assignments,
            from,
            is_target_joined,
        })
    }

    /// Finds the target among the tables before SET, which must be the next token. It is the table
    /// that qualifies the first assigned column, or the first table if that column has no
    /// qualifier.
    fn joined_target(&self, tables: &[TableWithJoins]) -> Result<TargetClause> {
        let mut ahead = *self;
        ahead.expect("SET")?;
        let qualifier = ahead.qualifier();
        let mut factors = Vec::new();
        tables.iter().for_each(|it| flatten(it, &mut factors));
        if qualifier.is_none() {
            factors.truncate(1);
        }
        let mut targets = factors.into_iter().filter_map(as_target);
        match targets.find(|target| qualifier.as_ref().is_none_or(|it| target.has_name(it))) {
            Some(target) => Ok(target),
            None => bail!(
                Invalid,
                "The target of the UPDATE is not updatable: qualify the columns after SET with \
                 the name of one of its tables, read as it is now"
            ),
        }
    }

    /// Returns the table that qualifies the next column name, if one does.
    fn qualifier(mut self) -> Option<QualifiedName> {
        let mut path = self.path().ok()?;
        path.pop();
        QualifiedName::from_path(path).ok()
    }
}

fn flatten<'a>(tables: &'a TableWithJoins, factors: &mut Vec<&'a TableFactor>) {
    let joined = tables.joins.iter().map(|join| &join.relation);
    for factor in [&tables.relation].into_iter().chain(joined) {
        match factor {
            TableFactor::NestedJoin {
                table_with_joins, ..
            } => flatten(table_with_joins, factors),
            factor => factors.push(factor),
        }
    }
}

fn as_target(factor: &TableFactor) -> Option<TargetClause> {
    match (factor, TableSource::of(factor).ok()??) {
        (
            TableFactor::Table { alias, .. },
            TableSource::Table {
                name,
                read: ReadMode::Present,
                partitions,
                tablets: None,
            },
        ) => Some(TargetClause {
            table: name,
            partitions,
            alias: alias.as_ref().map(|alias| alias.name.value.clone()),
        }),
        _ => None,
    }
}
