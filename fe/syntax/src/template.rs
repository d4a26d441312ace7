//! Takes the constants out of a statement, so that statements which differ only in those can share
//! one tree and one plan.

use freshet_types::value::ParameterValue;

use crate::Parameters;
use crate::lexer::{Lexer, Token, TokenKind};

/// A longer statement takes little time to parse beside the rest of its work, and much memory to
/// keep.
const SQL_BYTES_MAX: usize = 2 << 10;
const OPERATORS: &[&str] = &["=", "<>", "!=", "<", "<=", ">", ">=", "+", "-"];
/// After these words, a minus is the sign of the number that follows.
const BEFORE_SIGN: &[&str] = &[
    "WHERE", "AND", "OR", "XOR", "NOT", "BETWEEN", "LIKE", "REGEXP", "RLIKE", "DIV", "MOD", "FROM",
    "WHEN", "THEN", "ELSE", "SELECT", "HAVING", "QUALIFY", "BY", "ON",
];
/// What may follow a constant that is the whole of its operand.
const OPERAND_ENDS: &[&str] = &["", ";", ",", "AND", "OR", "WHERE", "LIMIT"];

/// The text of a SELECT, UPDATE or DELETE with a `?` for some of its constants, and their values.
#[derive(Debug, PartialEq)]
pub struct StatementTemplate {
    pub sql: String,
    pub values: Vec<ParameterValue>,
}

impl StatementTemplate {
    /// Replaces each constant that follows a name and an operator, in the outermost SET or WHERE.
    /// There it is a plain value, and gives no column its name. Returns `None` if there is no such
    /// constant, or if the statement has a parameter anywhere else.
    pub fn of(sql: &str, parameters: &Parameters) -> Option<Self> {
        let mut lexer = Lexer::new(sql);
        let first = lexer.next_token();
        if sql.len() > SQL_BYTES_MAX || !first.is_any(&["SELECT", "UPDATE", "DELETE"]) {
            return None;
        }
        let mut template = Self {
            sql: String::with_capacity(sql.len()),
            values: Vec::new(),
        };
        let (mut copied, mut depth, mut is_in_clause) = (0, 0, false);
        let (mut earlier, mut previous, mut token) = (first, first, lexer.next_token());
        while token.kind != TokenKind::End {
            let next = lexer.next_token();
            let is_operand = is_in_clause
                && depth == 0
                && matches!(earlier.kind, TokenKind::Word | TokenKind::QuotedName)
                && !earlier.is_any(BEFORE_SIGN)
                && previous.is_any(OPERATORS)
                && next.is_any(OPERAND_ENDS);
            // An introducer, as in `_utf8'a'`, would be left without its string.
            let gap = &sql[previous.offset + previous.text.len()..token.offset];
            if is_operand
                && gap.trim_ascii().is_empty()
                && let Some(value) = value_of(&token, parameters)
            {
                template.sql.extend([&sql[copied..token.offset], "?"]);
                template.values.push(value);
                copied = token.offset + token.text.len();
            } else if token.is("?") {
                return None;
            }
            depth += i32::from(token.is("(")) - i32::from(token.is(")"));
            is_in_clause |= depth == 0 && token.is_any(&["SET", "WHERE"]) && !previous.is(".");
            (earlier, previous, token) = (previous, token, next);
        }
        template.sql.push_str(&sql[copied..]);
        (!template.values.is_empty()).then_some(template)
    }
}

fn value_of(token: &Token, parameters: &Parameters) -> Option<ParameterValue> {
    match token.kind {
        TokenKind::Number => Some(ParameterValue::Number(token.value())),
        TokenKind::Text => Some(ParameterValue::Text(token.value())),
        _ => match parameters.at(token.offset)? {
            value @ (ParameterValue::Number(_) | ParameterValue::Text(_)) => Some(value.clone()),
            _ => None,
        },
    }
}
