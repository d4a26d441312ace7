//! Turns each table reference of a query into something that the planner can scan.

use std::sync::Arc;

use freshet_api::backend::{self, ScanColumn};
use freshet_exec::{Group, Output, PartitionRead, Removal, TabletRead};
use freshet_meta::{Object, Partition, RetiredPartition, State, Table};
use freshet_planner::{Binding, Catalog, Plan, Relation};
use freshet_syntax::{Name, Read, Source};
use freshet_types::access::Privilege;
use freshet_types::schema::{ColumnType, KeyModel, Recording};
use freshet_types::{Result, StreamId, TabletId, Tso, bail, error};
use itertools::Itertools;
use sqlparser::ast::Query;

use super::Purpose;
use super::changes::Piece;
use super::next::Next;
use super::pending::Windows;
use super::provider::{Columns, TableRead};
use super::selection::Selection;
use crate::access::Rights;
use crate::context::Context;
use crate::names::{self, Names};
use crate::show::SystemTable;
use crate::transaction::Pin;

pub struct Resolver<'r, 'a> {
    pub context: &'r mut Context<'a>,
    pub purpose: Purpose,
    /// What a SELECT reads of each stream that its transaction has not pinned.
    pub unpinned: Vec<(StreamId, Pin, Windows)>,
    /// It is waited for only once the whole query has proved valid.
    pub unmeasured: Option<Next>,
    /// The definers of the views whose queries are being resolved, the innermost last.
    definers: Vec<Rights>,
}

impl Catalog for Resolver<'_, '_> {
    fn resolve(&mut self, source: &Source, default_database: Option<&str>) -> Result<Relation> {
        let state = self.context.state.clone();
        let names = Names {
            state: &state,
            default_database,
        };
        let (name, read, partitions, tablets) = match source {
            Source::Table {
                name,
                read,
                partitions,
                tablets,
            } => (name, read, partitions.as_deref(), tablets.as_deref()),
            Source::Function { name, parameters } if name == "binlog" || name == "changelog" => {
                return self.binlog(names, parameters);
            }
            Source::Function { name, .. } => {
                bail!(UnknownFunction, "Unknown table function '{name}'")
            }
        };
        self.authorize(names, name)?;
        let plain = || match (read, partitions, tablets) {
            (Read::Present, None, None) => Ok(()),
            _ => Err(error!(
                Unsupported,
                "'{name}' is a view, so @ forms, time travel, PARTITION and TABLET are not supported on it"
            )),
        };
        let database = names.database_name(name.database.as_deref())?;
        if let Some(table) = SystemTable::named(database, &name.name)? {
            plain()?;
            // The rows of `columns` come from planning views, which may themselves read it.
            let listing = match self.purpose.runs() {
                true => table.with_rows(self.context)?,
                false => table.without_rows(),
            };
            return listing.into_relation();
        }
        match names.object(name)? {
            Object::View(view) => {
                plain()?;
                let query = freshet_syntax::parse_query(&view.query)?;
                let definer = Rights::of(&state, &view.definer).map_err(|_| {
                    error!(
                        PrivilegeDenied,
                        "Access denied: view '{name}' was made by account {}, which has been dropped; create the view again",
                        view.definer.name
                    )
                })?;
                self.definers.push(definer);
                Ok(Relation::View {
                    query,
                    database: view.default_database.clone(),
                    columns: view.columns.clone(),
                })
            }
            Object::Stream(id) => self.stream(names, state.stream(*id)?, read, partitions, tablets),
            Object::Table(id) => self.table(
                name,
                read,
                &Selection::new(state.table(*id)?, partitions, tablets)?,
            ),
        }
    }

    fn close_view(&mut self) {
        self.definers.pop();
    }

    fn note_binding(&mut self, name: &str, binding: Binding) {
        if self.purpose == Purpose::Rehearse {
            self.context.bindings.push((name.to_lowercase(), binding));
        }
    }
}

impl<'r, 'a> Resolver<'r, 'a> {
    pub fn new(context: &'r mut Context<'a>, purpose: Purpose) -> Self {
        Self {
            context,
            purpose,
            unpinned: Vec::new(),
            unmeasured: None,
            definers: Vec::new(),
        }
    }

    /// Fails unless the name may be read. It must come before the name is looked up.
    pub(super) fn authorize(&self, names: Names<'_>, name: &Name) -> Result<()> {
        let level = names.level(name)?;
        match (self.definers.last(), self.purpose) {
            (Some(definer), _) => definer.require(Privilege::Select, &level),
            (None, Purpose::Describe) => self.context.rights.require(Privilege::Show, &level),
            (None, _) => self.context.rights.require(Privilege::Select, &level),
        }
    }

    pub fn plan(&mut self, query: &Query) -> Result<Plan> {
        let (node, environment) = (self.context.node, self.context.environment.clone());
        let mut plan = node.planner.plan(query, self, &environment)?;
        if self.unmeasured.is_some() {
            self.context.unmeasured = self.unmeasured.take();
            bail!(Unavailable, "The batch of @next is not measured yet");
        }
        if self.context.may_spread
            && let Some(coordinator) = node.coordinator(&self.context.state)
        {
            plan.spread_by(coordinator);
        }
        Ok(plan)
    }

    fn table(&mut self, name: &Name, read: &Read, selection: &Selection) -> Result<Relation> {
        match read {
            Read::Present => self.present(selection),
            Read::Form {
                name: form,
                parameters,
            } if form == "incr" => self.incr(selection, parameters),
            Read::Form { name: form, .. } => {
                bail!(
                    Invalid,
                    "Invalid param type for olap table: '{name}' has no @{form}(), only @incr()"
                )
            }
            Read::AsOfVersion(version) => self.past(selection, *version),
            Read::AsOfTime(time) => self.past(selection, Tso::last_of(self.context.unix_ms(time)?)),
        }
    }

    pub(super) fn present(&self, selection: &Selection) -> Result<Relation> {
        let schema = selection.table.schema();
        let mut columns = Columns::visible(schema, true);
        let shown = self.context.variables.show_hidden_columns;
        let for_dml = !matches!(self.purpose, Purpose::Select | Purpose::Acknowledge);
        if shown && schema.model == KeyModel::Unique {
            columns.add(
                names::DELETE_SIGN,
                ColumnType::TinyInt,
                Output::DeleteSign,
                false,
            );
        }
        for column in schema
            .columns
            .iter()
            .filter(|column| column.hidden && (shown || for_dml))
        {
            let output = Output::Stored(ScanColumn::Value(column.id));
            columns.add(&column.name, column.column_type, output, !shown);
        }
        if shown && schema.recording != Recording::Off {
            columns.add(
                names::COMMIT_TSO,
                ColumnType::BigInt,
                Output::Stored(ScanColumn::Tso),
                false,
            );
        }
        if for_dml {
            columns.add(
                names::ROW_TABLET,
                ColumnType::BigInt,
                Output::TabletId,
                true,
            );
            columns.add(
                names::ROW_TSO,
                ColumnType::BigInt,
                Output::Stored(ScanColumn::Tso),
                true,
            );
            columns.add(
                names::ROW_LSN,
                ColumnType::BigInt,
                Output::Stored(ScanColumn::Lsn),
                true,
            );
        }
        let earlier = self.context.earlier;
        self.relation(&self.context.state, selection, columns, |_, tablet| {
            let staged = earlier.staged_in(tablet);
            vec![backend::Source::Rows { staged }.into()]
        })
    }

    /// Reads the selected tablets. `pieces` gives those of each partition, by its position.
    pub(super) fn relation(
        &self,
        state: &State,
        selection: &Selection,
        columns: Columns,
        pieces: impl Fn(usize, TabletId) -> Vec<Piece>,
    ) -> Result<Relation> {
        let table = &selection.table;
        let mut read = TableRead::new(&table.name, table, columns);
        for (position, partition) in selection.partitions.iter().enumerate() {
            let mut part = self.partition(state, table, partition, |id| pieces(position, id))?;
            if let Some(wanted) = &selection.tablets {
                part.tablets.retain(|read| wanted.contains(&read.tablet));
            }
            read.add(partition, part);
        }
        Ok(read.into_relation())
    }

    pub(super) fn partition(
        &self,
        state: &State,
        table: &Table,
        partition: &Partition,
        pieces: impl Fn(TabletId) -> Vec<Piece>,
    ) -> Result<PartitionRead> {
        // With no hashed column, equal rows can be in any bucket.
        let is_hashed = !table.definition.hashed.is_empty();
        let mut tablets = Vec::new();
        for (bucket, (id, tablet)) in state.tablets_of(partition).enumerate() {
            let pieces = pieces(id).into_iter();
            for piece in pieces.filter(|piece| may_give_rows(&piece.source, tablet.version)) {
                let backends = &self.context.node.backends;
                tablets.push(Arc::new(TabletRead {
                    tablet: id,
                    version: tablet.version,
                    source: piece.source,
                    initial_rows_at: piece.initial_rows_at,
                    removal: piece.removal.map(|removal| Removal {
                        after_lsn: removal.after_lsn
                            + bucket as i64 * RetiredPartition::LSNS_PER_TABLET,
                        ..removal
                    }),
                    group: piece.group.map(|(number, pairing)| Group {
                        id: (number, if is_hashed { bucket } else { 0 }),
                        pairing,
                    }),
                    replicas: backends.replicas(&self.context.state, tablet)?,
                }));
            }
        }
        let head = state.head(partition).unwrap_or_default();
        let first = pieces(partition.tablets[0]);
        Ok(PartitionRead {
            name: partition.name.clone(),
            description: match &first[..] {
                [] => "nothing".to_owned(),
                pieces => pieces
                    .iter()
                    .map(|piece| describe(piece, head))
                    .join(" and "),
            },
            tablets,
        })
    }
}

fn may_give_rows(source: &backend::Source, version: Tso) -> bool {
    match source {
        backend::Source::Rows { staged } => version != Tso::ZERO || !staged.is_empty(),
        backend::Source::RowsAt(tso) => version.min(*tso) != Tso::ZERO,
        backend::Source::Records(window)
        | backend::Source::Changes(window, _)
        | backend::Source::Deletes(window) => window.after < window.through.min(version),
    }
}

fn describe(piece: &Piece, head: Tso) -> String {
    let range = |window: &freshet_types::Window| {
        format!(
            "in TSO window ({}, {}]",
            window.after,
            window.through.min(head)
        )
    };
    if let Some(removal) = piece.removal {
        return format!("deletes of the rows removed at TSO {}", removal.tso);
    }
    match &piece.source {
        backend::Source::Deletes(window) => format!("deletes {}", range(window)),
        backend::Source::Rows { .. } => format!("rows at TSO {head}"),
        backend::Source::RowsAt(tso) => format!("rows at TSO {tso}"),
        backend::Source::Records(window) => format!("records {}", range(window)),
        backend::Source::Changes(window, mode) => format!("{} {}", mode.name(), range(window)),
    }
}
