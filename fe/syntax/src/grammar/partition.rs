//! Parses PARTITION BY, and the definitions of partitions.

use freshet_types::{Result, bail};

use crate::error::unsupported;
use crate::parser::Parser;
use crate::{
    BoundLiteral, CalendarUnit, PartitionByClause, PartitionDefinition, PartitionItem,
    PartitionMethod, PartitionValues,
};

const UNITS: [(&str, CalendarUnit); 5] = [
    ("YEAR", CalendarUnit::Year),
    ("MONTH", CalendarUnit::Month),
    ("WEEK", CalendarUnit::Week),
    ("DAY", CalendarUnit::Day),
    ("HOUR", CalendarUnit::Hour),
];

impl Parser<'_> {
    pub(super) fn partitioning(&mut self) -> Result<PartitionByClause> {
        let auto = self.eat("AUTO");
        self.expect("PARTITION BY")?;
        let (method, columns) = if self.eat("LIST") {
            let method = if auto {
                PartitionMethod::AutoList
            } else {
                PartitionMethod::List
            };
            (method, self.partition_columns()?)
        } else if !self.eat("RANGE") {
            return Err(self.unknown_form("PARTITION BY"));
        } else if self.at("( date_trunc (") {
            // As in Doris, `date_trunc` makes the partitioning automatic even without AUTO.
            let (column, unit) = self.parenthesized(Self::date_trunc)?;
            (PartitionMethod::AutoRange(unit), vec![column])
        } else if auto {
            return Err(unsupported(
                "AUTO PARTITION BY RANGE without date_trunc(column, 'unit')",
            ));
        } else {
            (PartitionMethod::Range, self.partition_columns()?)
        };
        let partitions = if self.at("(") {
            self.tuple_or_empty(Self::partition_item)?
        } else {
            Vec::new()
        };
        Ok(PartitionByClause {
            method,
            columns,
            partitions,
        })
    }

    fn partition_columns(&mut self) -> Result<Vec<String>> {
        self.eat("COLUMNS");
        self.tuple(|parser| {
            let column = parser.identifier()?;
            if parser.at("(") {
                return Err(unsupported(format_args!("Partitioning by {column}()")));
            }
            Ok(column)
        })
    }

    pub(super) fn date_trunc(&mut self) -> Result<(String, CalendarUnit)> {
        self.expect("date_trunc (")?;
        let column = self.identifier()?;
        self.expect(",")?;
        let name = self.string()?;
        self.expect(")")?;
        match UNITS
            .iter()
            .find(|(unit, _)| unit.eq_ignore_ascii_case(&name))
        {
            Some((_, unit)) => Ok((column, *unit)),
            None => Err(unsupported(format_args!("Partitioning by '{name}'"))),
        }
    }

    fn partition_item(&mut self) -> Result<PartitionItem> {
        if !self.eat("FROM") {
            self.expect("PARTITION")?;
            self.eat("IF NOT EXISTS");
            return self.partition_definition().map(PartitionItem::Single);
        }
        let from = self.parenthesized(Self::literal)?;
        self.expect("TO")?;
        let to = self.parenthesized(Self::literal)?;
        self.expect("INTERVAL")?;
        let step = self.number_in_range("A partition INTERVAL", 1..=u64::MAX)?;
        let unit = self.eat_choice(&UNITS);
        self.refuse_more_options("A partition INTERVAL")?;
        Ok(PartitionItem::Series {
            from,
            to,
            step,
            unit,
        })
    }

    /// Parses `name VALUES ...`.
    pub(super) fn partition_definition(&mut self) -> Result<PartitionDefinition> {
        let name = self.identifier()?;
        self.expect("VALUES")?;
        let values = if self.eat("LESS THAN MAXVALUE") {
            PartitionValues::LessThan(vec![BoundLiteral::MaxValue])
        } else if self.eat("LESS THAN") {
            PartitionValues::LessThan(self.tuple(Self::bound)?)
        } else if self.eat("[") {
            let low = self.tuple(Self::bound)?;
            self.expect(",")?;
            let high = self.tuple(Self::bound)?;
            self.expect(")")?;
            PartitionValues::Range { low, high }
        } else if self.eat("IN") {
            let tuples = self.tuple(|parser| {
                if parser.at("(") {
                    parser.tuple(Self::bound)
                } else {
                    Ok(vec![parser.bound()?])
                }
            })?;
            if tuples
                .iter()
                .flatten()
                .any(|bound| *bound == BoundLiteral::MaxValue)
            {
                bail!(
                    Invalid,
                    "Partition '{name}' cannot have MAXVALUE in a list of values"
                );
            }
            PartitionValues::In(tuples)
        } else {
            return Err(self.expected("LESS THAN, IN or ["));
        };
        if self.token.is_any(&["(", "PROPERTIES", "DISTRIBUTED"]) {
            return Err(unsupported(
                "A partition with its own properties or distribution",
            ));
        }
        Ok(PartitionDefinition { name, values })
    }

    fn bound(&mut self) -> Result<BoundLiteral> {
        if self.eat("NULL") {
            Ok(BoundLiteral::Null)
        } else if self.eat("MAXVALUE") {
            Ok(BoundLiteral::MaxValue)
        } else {
            self.literal().map(BoundLiteral::Text)
        }
    }
}
