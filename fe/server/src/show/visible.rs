//! The databases and objects that a session is shown. Every listing of them starts here.

use std::sync::Arc;

use freshet_meta::{Job, Object, Stream, Table};
use freshet_types::Result;
use itertools::Itertools;

use crate::context::Context;
use crate::names::{SYSTEM_DATABASE, is_system_database};

/// In order of name, with `information_schema` among them.
pub fn databases<'a>(context: &'a Context<'_>) -> Vec<&'a str> {
    let names = context.state.databases().map(|(name, _)| name);
    let names = names.filter(|name| context.rights.sees_database(name));
    names.chain([SYSTEM_DATABASE]).sorted().collect()
}

/// In order of name. The tables of `information_schema` are not objects.
pub fn objects<'a>(context: &'a Context<'_>, database: &str) -> Result<Vec<(&'a str, &'a Object)>> {
    if is_system_database(database) {
        return Ok(Vec::new());
    }
    let state = &context.state;
    let objects = state.objects(state.database(database)?);
    let seen = objects.filter(|(name, _)| context.rights.sees(database, name));
    Ok(seen.collect())
}

/// Each object of each database, after the names of both.
pub fn all_objects<'a>(context: &'a Context<'_>) -> Result<Vec<(&'a str, &'a str, &'a Object)>> {
    let mut all = Vec::new();
    for database in databases(context) {
        let objects = objects(context, database)?.into_iter();
        all.extend(objects.map(|(name, object)| (database, name, object)));
    }
    Ok(all)
}

/// Each table, after the name of its database.
pub fn tables<'a>(context: &'a Context<'_>) -> Result<Vec<(&'a str, &'a Arc<Table>)>> {
    let mut tables = Vec::new();
    for (database, _, object) in all_objects(context)? {
        if let Object::Table(id) = object {
            tables.push((database, context.state.table(*id)?));
        }
    }
    Ok(tables)
}

/// Each stream, after the name of its database, with the oldest first.
pub fn streams<'a>(context: &'a Context<'_>) -> Result<Vec<(&'a str, &'a Arc<Stream>)>> {
    let mut streams = Vec::new();
    for (database, _, object) in all_objects(context)? {
        if let Object::Stream(id) = object {
            streams.push((database, context.state.stream(*id)?));
        }
    }
    streams.sort_by_key(|(_, stream)| stream.id);
    Ok(streams)
}

/// In order of name.
pub fn jobs<'a>(context: &'a Context<'_>) -> impl Iterator<Item = &'a Arc<Job>> {
    let jobs = context.state.jobs();
    jobs.filter(|job| context.rights.require_job(&context.state, job).is_ok())
}
