//! The diagram of how changes flow: from tables to their streams, on to the jobs that read them,
//! and into the tables that those write. It has only what its reader may see.

use std::collections::HashMap;

use freshet_meta::{Job, Object, Stream};
use freshet_syntax::{Name, Statement};
use freshet_types::{Result, StreamId, TableId};
use itertools::Itertools;

use super::layout::{self, Cell};
use super::page::{Condition, JobRow, StreamRow};
use crate::context::Context;
use crate::names::Names;
use crate::{jobs, read};

pub const BOX_WIDTH: usize = 132;
pub const BOX_HEIGHT: usize = 42;
const COLUMN_GAP: usize = 36;
const ROW_GAP: usize = 16;

pub struct Diagram {
    pub width: usize,
    pub height: usize,
    pub boxes: Vec<(Vertex, Point)>,
    /// SVG paths.
    pub arrows: Vec<String>,
}

pub struct Vertex {
    pub kind: &'static str,
    pub name: String,
    pub database: String,
    pub tone: &'static str,
}

/// A box's top left corner.
#[derive(Clone, Copy)]
pub struct Point {
    pub x: usize,
    pub y: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Table(TableId),
    Stream(StreamId),
    Job(&'a str),
}

struct Graph<'a> {
    context: &'a Context<'a>,
    numbers: HashMap<Key<'a>, usize>,
    vertices: Vec<Vertex>,
    successors: Vec<Vec<usize>>,
}

impl Diagram {
    pub fn new(context: &Context<'_>, streams: &[StreamRow], jobs: &[JobRow]) -> Result<Self> {
        let mut graph = Graph {
            context,
            numbers: HashMap::new(),
            vertices: Vec::new(),
            successors: Vec::new(),
        };
        // In an order that does not change with their backlogs, so that the boxes hold still.
        for row in streams.iter().sorted_by_key(|row| row.stream.id) {
            graph.add_stream(row.stream, row.database, &row.condition)?;
        }
        for row in jobs.iter().sorted_by_key(|row| &row.job.name) {
            graph.add_job(row.job, row.database, &row.condition)?;
        }
        Ok(graph.draw())
    }
}

impl<'a> Graph<'a> {
    fn add_stream(&mut self, stream: &Stream, database: &str, condition: &Condition) -> Result<()> {
        let table = self.table(stream.table)?;
        let number = self.add(
            Key::Stream(stream.id),
            database,
            &stream.name,
            condition.tone,
        );
        self.connect(table, Some(number));
        Ok(())
    }

    fn add_job(
        &mut self,
        job: &'a Job,
        database: Option<&str>,
        condition: &Condition,
    ) -> Result<()> {
        let key = Key::Job(&job.name);
        let number = Some(self.add(key, database.unwrap_or_default(), &job.name, condition.tone));
        let nesting_max = self.context.environment.nesting_max;
        // It parsed when it was created, but perhaps under a higher limit.
        let body = freshet_syntax::parse_job_body(&job.body, nesting_max).unwrap_or_default();
        let mut targets = Vec::new();
        for name in body.iter().filter_map(target) {
            targets.push(self.named(name, database)?);
            self.connect(number, targets[targets.len() - 1]);
        }
        for name in jobs::trigger_names(job).chain(body.iter().flat_map(read::sources)) {
            let source = self.named(&name, database)?;
            if !targets.contains(&source) {
                self.connect(source, number);
            }
        }
        Ok(())
    }

    /// `None` for a view, and for what is gone or hidden.
    fn named(&mut self, name: &Name, default_database: Option<&str>) -> Result<Option<usize>> {
        let names = Names {
            state: &self.context.state,
            default_database,
        };
        match names.object(name) {
            Ok(Object::Table(id)) => self.table(*id),
            Ok(Object::Stream(id)) => Ok(self.numbers.get(&Key::Stream(*id)).copied()),
            Ok(Object::View(_)) | Err(_) => Ok(None),
        }
    }

    fn table(&mut self, id: TableId) -> Result<Option<usize>> {
        let Context { state, rights, .. } = self.context;
        let Ok(table) = state.table(id) else {
            return Ok(None);
        };
        let database = state.database_name(table.database)?;
        let is_seen = rights.sees(database, &table.name);
        Ok(is_seen.then(|| self.add(Key::Table(id), database, &table.name, "")))
    }

    fn add(&mut self, key: Key<'a>, database: &str, name: &str, tone: &'static str) -> usize {
        *self.numbers.entry(key).or_insert_with(|| {
            self.successors.push(Vec::new());
            self.vertices.push(Vertex {
                kind: match key {
                    Key::Table(_) => "table",
                    Key::Stream(_) => "stream",
                    Key::Job(_) => "job",
                },
                name: name.to_owned(),
                database: database.to_owned(),
                tone,
            });
            self.vertices.len() - 1
        })
    }

    fn connect(&mut self, from: Option<usize>, to: Option<usize>) {
        if let (Some(from), Some(to)) = (from, to) {
            self.successors[from].push(to);
        }
    }

    fn draw(self) -> Diagram {
        let corner = |cell: Cell| Point {
            x: cell.column * (BOX_WIDTH + COLUMN_GAP),
            y: cell.row * (BOX_HEIGHT + ROW_GAP),
        };
        let corners = layout::place(&self.successors).into_iter().map(corner);
        let corners = corners.collect_vec();
        let edges = (self.successors.iter().enumerate())
            .flat_map(|(from, all)| all.iter().unique().map(move |to| (from, *to)));
        let arrows = edges.map(|(from, to)| arrow(corners[from], corners[to]));
        Diagram {
            width: corners.iter().map(|it| it.x).max().unwrap_or(0) + BOX_WIDTH,
            height: corners.iter().map(|it| it.y).max().unwrap_or(0) + BOX_HEIGHT + ROW_GAP,
            arrows: arrows.collect(),
            boxes: self.vertices.into_iter().zip(corners).collect(),
        }
    }
}

fn target(statement: &Statement) -> Option<&Name> {
    match statement {
        Statement::Insert(insert) => Some(&insert.table),
        Statement::Update(update) => Some(&update.target.table),
        Statement::Delete(delete) => Some(&delete.target.table),
        Statement::Merge(merge) => Some(&merge.target.table),
        _ => None,
    }
}

fn arrow(from: Point, to: Point) -> String {
    if to.x <= from.x {
        // Back along the gap below the row.
        let (x1, x2) = (from.x + BOX_WIDTH / 2, to.x + BOX_WIDTH / 2);
        let (y1, lane) = (from.y + BOX_HEIGHT, from.y + BOX_HEIGHT + ROW_GAP * 3 / 4);
        let y2 = if to.y > from.y {
            to.y
        } else {
            to.y + BOX_HEIGHT
        };
        return format!("M{x1},{y1} V{lane} H{x2} V{y2}");
    }
    let (x1, y1) = (from.x + BOX_WIDTH, from.y + BOX_HEIGHT / 2);
    let (x2, y2) = (to.x, to.y + BOX_HEIGHT / 2);
    // It runs along the lower of the two rows, which is the one that branches off or joins.
    let start = if y2 > y1 { x1 } else { x2 - COLUMN_GAP };
    let (middle, end) = (start + COLUMN_GAP * 2 / 5, start + COLUMN_GAP * 4 / 5);
    format!("M{x1},{y1} H{start} C{middle},{y1} {middle},{y2} {end},{y2} H{x2}")
}
