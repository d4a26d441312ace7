//! Parses CREATE TABLE.

use freshet_types::schema::KeyModel;
use freshet_types::{Result, bail};

use crate::error::unsupported;
use crate::parser::Parser;
use crate::{
    ColumnDefinition, CreateTable, DistributedByClause, IndexClause, KeyClause, Statement,
    TableColumns,
};

#[rustfmt::skip]
const UNSUPPORTED_CLAUSES: &[&str] = &[
    "AGGREGATE KEY", "AUTO_INCREMENT", "BROKER PROPERTIES", "CHARACTER SET", "CHARSET",
    "CLUSTER BY", "COLLATE", "DEFAULT CHARACTER SET", "DEFAULT CHARSET", "ORDER BY", "PRIMARY KEY",
    "ROLLUP", "ROW_FORMAT",
];

/// What the parentheses after the table's name hold.
#[derive(Default)]
struct TableElements {
    columns: Vec<ColumnDefinition>,
    key: Option<KeyClause>,
    indexes: Vec<IndexClause>,
}

impl TableElements {
    fn set_key(&mut self, model: KeyModel, columns: Vec<String>) -> Result<()> {
        if self.key.replace(KeyClause { model, columns }).is_some() {
            bail!(
                Invalid,
                "A table can have only one PRIMARY, UNIQUE or DUPLICATE KEY"
            );
        }
        Ok(())
    }
}

impl Parser<'_> {
    pub(super) fn create_table(&mut self) -> Result<Statement> {
        let if_not_exists = self.eat("IF NOT EXISTS");
        let name = self.name()?;
        if let Some(like) = self.if_after("LIKE", Self::name)? {
            self.refuse("CREATE TABLE LIKE ...", &["WITH ROLLUP"])?;
            return Ok(Statement::CreateTableLike {
                name,
                if_not_exists,
                like,
            });
        }

        let mut elements = TableElements::default();
        let mut names = None;
        if self.at("(") && !self.ahead().at_query() {
            if self.ahead().ahead().token.is_any(&[",", ")"]) {
                names = Some(self.identifiers()?);
            } else {
                self.tuple(|parser| parser.table_element(&mut elements))?;
            }
        }

        let (mut comment, mut partitioning, mut distribution, mut properties) =
            (None, None, None, None);
        let models = [
            ("UNIQUE KEY", KeyModel::Unique),
            ("DUPLICATE KEY", KeyModel::Duplicate),
        ];
        loop {
            if self.eat_any(&["ENGINE =", "ENGINE"]) {
                let engine = self.word_or_string()?;
                if !engine.eq_ignore_ascii_case("OLAP") {
                    return Err(unsupported(format_args!("ENGINE = {engine}")));
                }
            } else if let Some(model) = self.eat_choice(&models) {
                elements.set_key(model, self.identifiers()?)?;
            } else if comment.is_none() && self.eat_any(&["COMMENT =", "COMMENT"]) {
                comment = Some(self.string()?);
            } else if partitioning.is_none() && self.token.is_any(&["PARTITION", "AUTO"]) {
                partitioning = Some(self.partitioning()?);
            } else if distribution.is_none() && self.eat("DISTRIBUTED BY") {
                distribution = Some(self.distribution()?);
            } else if properties.is_none() && self.eat("PROPERTIES") {
                properties = Some(self.properties()?);
            } else {
                break;
            }
        }
        self.refuse("", UNSUPPORTED_CLAUSES)?;

        let columns = match (
            self.eat("AS") || self.at_query(),
            elements.columns.is_empty(),
        ) {
            (true, true) => TableColumns::Query {
                names,
                query: self.query()?,
            },
            (true, false) => return Err(unsupported("CREATE TABLE AS with column definitions")),
            (false, true) => return Err(self.expected("columns with types, or AS and a query")),
            (false, false) => TableColumns::Defined(elements.columns),
        };
        Ok(Statement::CreateTable(Box::new(CreateTable {
            name,
            if_not_exists,
            columns,
            key: elements.key,
            indexes: elements.indexes,
            comment: comment.unwrap_or_default(),
            partitioning,
            distribution,
            properties: properties.unwrap_or_default(),
        })))
    }

    fn table_element(&mut self, elements: &mut TableElements) -> Result<()> {
        if self.eat("CONSTRAINT")
            && !self
                .token
                .is_any(&["PRIMARY", "UNIQUE", "FOREIGN", "CHECK"])
        {
            self.identifier()?;
        }
        let constraints = ["UNIQUE", "FOREIGN KEY", "CHECK", "FULLTEXT", "SPATIAL"];
        self.refuse("The index or constraint", &constraints)?;
        if self.eat("PRIMARY KEY") {
            return elements.set_key(KeyModel::Unique, self.identifiers()?);
        }
        if self.at_index() {
            self.advance();
            elements.indexes.push(self.index_clause()?);
            return Ok(());
        }
        let (column, primary) = self.column_definition("PRIMARY KEY")?;
        if primary {
            elements.set_key(KeyModel::Unique, vec![column.name.clone()])?;
        }
        elements.columns.push(column);
        Ok(())
    }

    pub(super) fn distribution(&mut self) -> Result<DistributedByClause> {
        let hash_columns = match self.if_after("HASH", Self::identifiers)? {
            Some(columns) => columns,
            None if self.eat("RANDOM") => Vec::new(),
            None => return Err(self.expected("HASH or RANDOM")),
        };
        let buckets = if self.eat("BUCKETS AUTO") {
            None
        } else {
            self.if_after("BUCKETS", |parser| {
                parser.number_in_range("The number of buckets", 1..=u32::MAX)
            })?
        };
        Ok(DistributedByClause {
            hash_columns,
            buckets,
        })
    }
}
