//! Stream Load: a write whose rows come from a file, committed under a label.

use std::net::SocketAddr;
use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use chrono::Utc;
use freshet_common::backend::WriteKind;
use freshet_common::schema::Column;
use freshet_common::write::Shape;
use freshet_common::{Result, TimeZone, WriteId};
use freshet_load::{Load, LoadRequest, Loader};
use freshet_meta::{Label, Table};
use freshet_syntax::Name;

use super::writer::{CatalogPlacement, Writer, finish};
use crate::names::Names;
use crate::node::{Node, authenticate};
use crate::transaction::Transaction;

pub struct Loads(pub Arc<Node>);

#[async_trait]
impl Loader for Loads {
    fn authenticate(&self, user: &str, password: &str, peer: SocketAddr) -> Result<()> {
        authenticate(user, !password.is_empty(), peer)
    }

    async fn begin(&self, request: LoadRequest) -> Result<Box<dyn Load>> {
        let node = self.0.clone();
        let snapshot = node.snapshot().await?;
        let state = snapshot.state.clone();
        let name = Name {
            database: Some(request.database),
            name: request.table,
        };
        let table = Names {
            state: &state,
            default_database: None,
        }
        .table(&name, None)?;
        state.check_label(table.database, &request.label)?;
        Ok(Box::new(TableLoad {
            shape: Shape::new(
                table.target(),
                None,
                false,
                TimeZone::system().local(Utc::now()),
            )?,
            writer: CatalogPlacement::new(&node, &snapshot, &state, table).open(
                None,
                WriteKind::Rows,
                request.timeout,
                0,
            )?,
            table: table.clone(),
            label: request.label,
            node,
        }))
    }
}

struct TableLoad {
    node: Arc<Node>,
    table: Arc<Table>,
    label: String,
    shape: Shape,
    writer: Writer,
}

#[async_trait]
impl Load for TableLoad {
    fn id(&self) -> WriteId {
        self.writer.id()
    }

    fn columns(&self) -> Vec<Column> {
        self.table.schema().visible().cloned().collect()
    }

    async fn write(&mut self, columns: Vec<ArrayRef>) -> Result<()> {
        self.writer
            .write(self.shape.fill(&columns, columns[0].len())?)
            .await
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        let mut transaction = Transaction::default();
        transaction.labels.push(Label {
            database: self.table.database,
            name: self.label,
            write: self.writer.id(),
            keep: self.node.settings.label_keep,
        });
        finish(self.writer, &mut transaction, None).await?;
        transaction.commit(&self.node).await
    }
}
