//! Limits on the size of a query. They are checked on the tokens, before a tree is built, because
//! even dropping a tree that is too tall would overflow the stack.

use freshet_env::memory;
use freshet_env::settings::ClientLimits;
use freshet_types::{Error, Result, error};

use crate::lexer::{Token, TokenKind};

pub(super) const TOKENS_MAX: usize = 2_000_000;
/// The most operators above any one value in the finished tree. It allows a chain of 10,000 terms
/// at the deepest nesting.
pub(super) const HEIGHT_MAX: usize = 10_000 + ClientLimits::NESTING_CEILING;
/// The limit on the height as estimated from tokens. The estimate is too high, since the terms of a
/// chain have operators of their own.
const ESTIMATED_HEIGHT_MAX: usize = 8 * HEIGHT_MAX;

/// The memory that the trees of parsing and planning take for each token.
const HEAP_BYTES_PER_TOKEN: usize = 1 << 10;

/// These two are upper bounds, for a build without optimisation.
const STACK_BYTES_PER_NESTING: usize = 192 << 10;
const STACK_BYTES_PER_DROPPED_LEVEL: usize = 256;

#[rustfmt::skip]
const OPERATOR_WORDS: &[&str] = &[
    "AND", "BETWEEN", "BINARY", "CASE", "DIV", "IN", "INTERVAL", "IS", "LIKE", "MOD", "NOT", "OR",
    "REGEXP", "RLIKE", "XOR",
];

/// Estimates the height of the tree for the tokens within one pair of parentheses.
#[derive(Default)]
struct HeightEstimate {
    set_operators: usize,
    /// The number of operators in the current item of a list.
    operators: usize,
    tallest_child: usize,
    tallest_item: usize,
}

impl HeightEstimate {
    fn end_item(&mut self) {
        self.tallest_item = self.tallest_item.max(self.operators + self.tallest_child);
        (self.operators, self.tallest_child) = (0, 0);
    }

    fn height(mut self) -> usize {
        self.end_item();
        1 + self.set_operators + self.tallest_item
    }
}

/// Returns a stack size that is enough to parse these tokens and to drop their tree, or fails if
/// they exceed a limit.
pub(super) fn stack_bytes(tokens: &[Token], nesting_max: usize) -> Result<usize> {
    let mut outer = Vec::new();
    let mut level = HeightEstimate::default();
    let close = |inner: HeightEstimate, mut parent: HeightEstimate| {
        parent.tallest_child = parent.tallest_child.max(inner.height());
        parent
    };
    for token in tokens {
        match (token.kind, token.text) {
            (_, "(") if outer.len() == nesting_max => return Err(too_deep(nesting_max)),
            (_, "(") => outer.push(std::mem::take(&mut level)),
            (_, ")") => {
                level = close(
                    level,
                    outer.pop().expect("a part closes only what it opens"),
                )
            }
            (_, ",") => level.end_item(),
            (_, ".") => {}
            (TokenKind::Symbol, _) => level.operators += 1,
            (TokenKind::Word, _) if token.is_any(OPERATOR_WORDS) => level.operators += 1,
            (TokenKind::Word, _) if token.is_any(&["UNION", "EXCEPT", "INTERSECT"]) => {
                level.set_operators += 1;
            }
            _ => {}
        }
    }
    let height = outer.into_iter().rev().fold(level, close).height();
    if height > ESTIMATED_HEIGHT_MAX {
        return Err(chain_too_long());
    }
    // A qualified name adds up to three levels that the height leaves out. Past the cap, the height
    // comes from chains, which are parsed in a loop.
    let nesting = (height + 3).min(4 * nesting_max + 3);
    Ok(nesting * STACK_BYTES_PER_NESTING + height * STACK_BYTES_PER_DROPPED_LEVEL)
}

pub(super) fn check_memory(tokens: &[Token]) -> Result<()> {
    match tokens.len() * HEAP_BYTES_PER_TOKEN {
        ..=memory::UNCHECKED_BYTES_MAX => Ok(()),
        bytes => memory::check(0, bytes),
    }
}

pub(super) fn too_deep(nesting_max: usize) -> Error {
    error!(
        LimitExceeded,
        "The statement is nested too deeply: 'nesting_max' is {nesting_max} levels"
    )
}

pub(super) fn chain_too_long() -> Error {
    error!(
        LimitExceeded,
        "A chain of operators is too long; the limit is 10000 terms"
    )
}
