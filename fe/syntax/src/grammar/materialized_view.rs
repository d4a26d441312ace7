//! Parses the statements about materialized views.

use freshet_types::{RefreshMethod, Result};

use crate::parser::Parser;
use crate::{
    AlterViewAction, CreateMaterializedView, PartitionByClause, PartitionMethod, RefreshClause,
    RefreshOnClause, Statement, ViewPartitioning, ViewStorageClauses,
};

/// A phrase comes before any that it starts with.
const METHODS: &[(&str, RefreshMethod)] = &[
    ("AUTO", RefreshMethod::Auto),
    ("INCREMENTAL FALLBACK", RefreshMethod::IncrementalFallback),
    ("INCREMENTAL", RefreshMethod::Incremental),
    ("COMPLETE", RefreshMethod::Complete),
];
const PAUSE_PHRASES: &[(&str, bool)] = &[
    ("PAUSE MATERIALIZED VIEW JOB ON", true),
    ("RESUME MATERIALIZED VIEW JOB ON", false),
];

impl Parser<'_> {
    pub(super) fn materialized_view_statement(&mut self) -> Result<Option<Statement>> {
        Ok(Some(if self.eat("CREATE MATERIALIZED VIEW") {
            Statement::CreateMaterializedView(Box::new(self.create_materialized_view()?))
        } else if self.eat("ALTER MATERIALIZED VIEW") {
            Statement::AlterMaterializedView {
                name: self.name()?,
                action: self.alter_view_action()?,
            }
        } else if let Some(is_paused) = self.eat_choice(PAUSE_PHRASES) {
            Statement::AlterMaterializedView {
                name: self.name()?,
                action: AlterViewAction::SetPaused(is_paused),
            }
        } else if self.eat("DROP MATERIALIZED VIEW") {
            let (if_exists, name) = (self.eat("IF EXISTS"), self.name()?);
            self.refuse_more_options("DROP MATERIALIZED VIEW")?;
            Statement::DropMaterializedView { name, if_exists }
        } else {
            return self.refresh_statement();
        }))
    }

    pub(super) fn refresh_statement(&mut self) -> Result<Option<Statement>> {
        self.if_after("REFRESH MATERIALIZED VIEW", |parser| {
            let (name, method) = (parser.name()?, parser.eat_choice(METHODS));
            parser.refuse_more_options("REFRESH MATERIALIZED VIEW")?;
            Ok(Statement::RefreshMaterializedView {
                name,
                method: method.unwrap_or(RefreshMethod::Auto),
            })
        })
    }

    fn create_materialized_view(&mut self) -> Result<CreateMaterializedView> {
        let (if_not_exists, name) = (self.eat("IF NOT EXISTS"), self.name()?);
        let mut columns = Vec::new();
        if self.at("(") && !self.ahead().at_query() {
            columns =
                self.tuple(|parser| Ok((parser.identifier()?, parser.optional_comment()?)))?;
        }
        let is_deferred = !self.eat("BUILD IMMEDIATE") && self.eat("BUILD DEFERRED");
        let refresh = self.if_after("REFRESH", Self::refresh_clause)?;
        let (mut storage, mut comment, mut properties) = Default::default();
        loop {
            if Option::is_none(&comment) && self.eat("COMMENT") {
                comment = Some(self.string()?);
            } else if Option::is_none(&properties) && self.eat("PROPERTIES") {
                properties = Some(self.properties()?);
            } else if !self.view_storage_clause(&mut storage)? {
                break;
            }
        }
        if !self.at_query() {
            self.expect("AS")?;
        }
        let (query, text) = self.stored_query()?;
        Ok(CreateMaterializedView {
            name,
            if_not_exists,
            columns,
            is_deferred,
            refresh,
            storage,
            comment: comment.unwrap_or_default(),
            properties: properties.unwrap_or_default(),
            query,
            text,
        })
    }

    /// Returns false if no such clause is next.
    fn view_storage_clause(&mut self, storage: &mut ViewStorageClauses) -> Result<bool> {
        let start = self.token;
        if storage.key.is_empty() && self.eat_any(&["KEY", "DUPLICATE KEY", "UNIQUE KEY"]) {
            storage.key = self.identifiers()?;
        } else if storage.partitioning.is_none() && self.token.is_any(&["PARTITION", "AUTO"]) {
            storage.partitioning = Some(self.view_partitioning()?);
        } else if storage.distribution.is_none() && self.eat("DISTRIBUTED BY") {
            storage.distribution = Some(self.distribution()?);
        } else {
            return Ok(false);
        }
        storage.text = [&storage.text, self.text_from(start)]
            .join(" ")
            .trim_start()
            .to_owned();
        Ok(true)
    }

    fn view_partitioning(&mut self) -> Result<ViewPartitioning> {
        if !self.at("PARTITION BY (") {
            return self.partitioning().map(ViewPartitioning::Clause);
        }
        self.expect("PARTITION BY")?;
        self.parenthesized(|parser| {
            if !parser.at("date_trunc (") {
                return parser.identifier().map(ViewPartitioning::Column);
            }
            let (column, unit) = parser.date_trunc()?;
            Ok(ViewPartitioning::Clause(PartitionByClause {
                method: PartitionMethod::AutoRange(unit),
                columns: vec![column],
                partitions: Vec::new(),
            }))
        })
    }

    fn refresh_clause(&mut self) -> Result<RefreshClause> {
        let method = self.eat_choice(METHODS);
        let trigger = self.if_after("ON", |parser| {
            if parser.eat("COMMIT") {
                return Ok(RefreshOnClause::Commit);
            } else if parser.eat("MANUAL") {
                return Ok(RefreshOnClause::Manual);
            } else if !parser.eat("SCHEDULE") {
                return Err(parser.expected("COMMIT, MANUAL or SCHEDULE"));
            }
            let start = parser.token;
            parser.expect("EVERY")?;
            let times = parser.recurring_schedule()?;
            let text = parser.text_from(start).to_owned();
            Ok(RefreshOnClause::Schedule(times, text))
        })?;
        Ok(RefreshClause { method, trigger })
    }

    fn alter_view_action(&mut self) -> Result<AlterViewAction> {
        if self.eat("RENAME") {
            if !self.ahead().at_end() {
                self.eat("TO");
            }
            self.identifier().map(AlterViewAction::Rename)
        } else if self.eat("SET") {
            self.properties().map(AlterViewAction::SetProperties)
        } else if !self.eat("REFRESH") {
            Err(self.unknown_form("ALTER MATERIALIZED VIEW ..."))
        } else if self.at_end() {
            Err(self.expected("a method, or ON"))
        } else {
            self.refresh_clause().map(AlterViewAction::Refresh)
        }
    }
}
