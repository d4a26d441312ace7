//! Finds the tables that a write may read, even if its text does not parse. The engine uses this to
//! tell whether a failed statement would have consumed a stream.

use crate::QualifiedName;
use crate::parser::Parser;

const WRITE_VERBS: &[&str] = &["INSERT", "UPDATE", "DELETE", "MERGE", "REPLACE"];
const BEFORE_A_TABLE: &[&str] = &["FROM", "JOIN", "USING", "UPDATE", ","];

/// Lists the names that stand where a table could be read, in each statement of the text that looks
/// like a write or a `SELECT ... FOR UPDATE`. Reads through `@snapshot()` are left out. Some of the
/// names may be columns.
pub fn names_read_by_write(sql: &str) -> Vec<QualifiedName> {
    let mut parser = Parser::new(sql);
    let mut names = read_by_write(&mut parser);
    while parser.eat(";") {
        names.extend(read_by_write(&mut parser));
    }
    names
}

fn read_by_write(parser: &mut Parser) -> Vec<QualifiedName> {
    let may_write = parser.token.is_any(WRITE_VERBS) || parser.token.is_any(&["WITH", "SELECT"]);
    let (mut names, mut has_verb) = (Vec::new(), false);
    while !parser.at_end() {
        let token = parser.advance();
        has_verb |= token.is_any(WRITE_VERBS) && !parser.at("(");
        if may_write
            && token.is_any(BEFORE_A_TABLE)
            && let Some(name) = parser.bare_name()
            && !parser.at("@snapshot")
        {
            names.push(name);
        }
    }
    if has_verb { names } else { Vec::new() }
}

impl Parser<'_> {
    /// Like [`Parser::name`], but builds no syntax error, since locating one costs a pass over the
    /// text.
    fn bare_name(&mut self) -> Option<QualifiedName> {
        let mut path = Vec::new();
        while self.at_identifier() {
            path.push(self.advance().value());
            if !self.eat(".") {
                return QualifiedName::from_path(path).ok();
            }
        }
        None
    }
}
