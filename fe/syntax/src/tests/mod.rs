mod definitions;
mod jobs;
mod limits;
mod parameters;
mod queries;
mod statements;
mod templates;

use freshet_types::ErrorKind;

use freshet_env::settings::ClientLimits;

use crate::{Parameters, QualifiedName, Statement};

fn parse(sql: &str) -> freshet_types::Result<Statement> {
    crate::parse(sql, Parameters::NONE, ClientLimits::default().nesting_max)
}

#[track_caller]
fn parsed(sql: &str) -> Statement {
    parse(sql).unwrap_or_else(|error| panic!("{sql:.200}: {error}"))
}

/// Asserts that `sql` fails with an error of the given kind, and returns its message.
#[track_caller]
fn refused(sql: &str, kind: ErrorKind) -> String {
    let Err(error) = parse(sql) else {
        panic!("{sql:.200} was accepted")
    };
    assert_eq!(error.kind, kind, "{sql:.200}: {error}");
    error.message
}

fn name(path: &str) -> QualifiedName {
    QualifiedName::from_path(strings(path.split('.'))).unwrap()
}

fn strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    texts.into_iter().map(str::to_owned).collect()
}
