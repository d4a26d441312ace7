//! Our dialect for sqlparser. It gives operators MySQL's precedence, and limits how deeply
//! sqlparser may nest and how much it may backtrack.

use std::any::TypeId;
use std::cell::Cell;

use sqlparser::ast::{
    CastKind, DataType, DateTimeField, Expr, Ident, Interval, ObjectName, UnaryOperator,
};
use sqlparser::dialect::{Dialect, MySqlDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::offset_of;
use super::translate::{DIV, MOD};
use crate::parser::is_reserved;

/// How tightly an operator binds, loosest first.
#[derive(Clone, Copy)]
enum OperatorPrecedence {
    None,
    Or,
    Xor,
    And,
    Not,
    Comparison,
    /// IN, BETWEEN and LIKE.
    Predicate,
    BitOr,
    BitAnd,
    Shift,
    Sum,
    Product,
    BitXor,
    Prefix,
    /// `.` and `->`.
    Access,
}

/// The dialect counts what sqlparser does, so each parse needs a new one.
#[derive(Debug)]
pub(super) struct FreshetDialect {
    /// The number of open constructs that nest without parentheses, such as NOT and CASE.
    nesting: Cell<usize>,
    nesting_max: usize,
    last_index: Cell<usize>,
    /// How many more tokens sqlparser may read again by backtracking, or `None` once it has read
    /// too many. Some nested forms would double the rereading at each level.
    rereads_left: Cell<Option<usize>>,
    furthest_offset: Cell<usize>,
}

impl FreshetDialect {
    pub fn new(token_count: usize, nesting_max: usize) -> Self {
        Self {
            nesting: Cell::new(0),
            nesting_max,
            last_index: Cell::new(0),
            rereads_left: Cell::new(Some(4 * token_count + 100_000)),
            furthest_offset: Cell::new(0),
        }
    }

    /// Returns the offset of the furthest token that an expression reached.
    pub fn furthest_offset(&self) -> usize {
        self.furthest_offset.get()
    }

    /// Records sqlparser's progress and backtracking. Once the limit is passed, every call fails
    /// with `RecursionLimitExceeded`, the one error after which sqlparser tries no other reading.
    fn track(&self, parser: &Parser) -> Result<(), ParserError> {
        let offset = offset_of(parser.peek_token_ref().span);
        self.furthest_offset.update(|furthest| furthest.max(offset));
        let reread = self
            .last_index
            .replace(parser.index())
            .saturating_sub(parser.index());
        self.rereads_left.update(|left| left?.checked_sub(reread));
        self.rereads_left
            .get()
            .map(drop)
            .ok_or(ParserError::RecursionLimitExceeded)
    }

    /// Consumes the token that opens a construct, then applies the rule for the rest.
    fn nest(
        &self,
        parser: &mut Parser,
        rule: impl FnOnce(&mut Parser) -> Result<Expr, ParserError>,
    ) -> Result<Expr, ParserError> {
        let outer = self.nesting.get();
        if outer == self.nesting_max {
            return Err(ParserError::RecursionLimitExceeded);
        }
        parser.advance_token();
        self.nesting.set(outer + 1);
        let parsed = rule(parser);
        self.nesting.set(outer);
        parsed
    }

    fn unary(&self, parser: &mut Parser, op: UnaryOperator) -> Result<Expr, ParserError> {
        self.nest(parser, |parser| {
            Ok(Expr::UnaryOp {
                op,
                expr: operand(parser)?,
            })
        })
    }
}

fn operand(parser: &mut Parser) -> Result<Box<Expr>, ParserError> {
    parser
        .parse_subexpr(OperatorPrecedence::Prefix as u8)
        .map(Box::new)
}

/// Parses what follows INTERVAL. sqlparser knows no unit such as DAY_SECOND, so any word is
/// accepted here, and the function that gets it checks it.
fn interval(parser: &mut Parser) -> Result<Expr, ParserError> {
    let value = Box::new(parser.parse_expr()?);
    let unit = parser.next_token();
    match &unit.token {
        Token::Word(word) if word.quote_style.is_none() && !at_reserved_word(&unit.token) => {
            Ok(Expr::Interval(Interval {
                value,
                leading_field: Some(DateTimeField::Custom(Ident::new(&word.value))),
                leading_precision: None,
                last_field: None,
                fractional_seconds_precision: None,
            }))
        }
        _ => parser.expected("a unit of time", unit),
    }
}

fn keyword_of(token: &Token) -> Keyword {
    match token {
        Token::Word(word) => word.keyword,
        _ => Keyword::NoKeyword,
    }
}

fn is_predicate(keyword: Keyword) -> bool {
    use Keyword::{BETWEEN, IN, LIKE, REGEXP, RLIKE};
    matches!(keyword, IN | BETWEEN | LIKE | REGEXP | RLIKE)
}

fn at_reserved_word(token: &Token) -> bool {
    matches!(token, Token::Word(word) if word.keyword != Keyword::NoKeyword && is_reserved(&word.value))
}

impl Dialect for FreshetDialect {
    fn dialect(&self) -> TypeId {
        TypeId::of::<MySqlDialect>()
    }

    fn is_identifier_start(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_start(character)
    }

    fn is_identifier_part(&self, character: char) -> bool {
        MySqlDialect {}.is_identifier_part(character)
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        if let Err(error) = self.track(parser) {
            return Some(Err(error));
        }
        let [token, next] = parser.peek_tokens_ref();
        let is_call = next.token == Token::LParen;
        Some(match (&token.token, keyword_of(&token.token)) {
            (Token::Minus, _) => self.unary(parser, UnaryOperator::Minus),
            (Token::Plus, _) => self.unary(parser, UnaryOperator::Plus),
            (Token::Tilde, _) => self.unary(parser, UnaryOperator::BitwiseNot),
            (Token::ExclamationMark, _) => self.unary(parser, UnaryOperator::Not),
            (Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_), _) => {
                parser.parse_value().map(Expr::Value)
            }
            (Token::CustomBinaryOperator(name), _) if name == MOD && is_call => self
                .nest(parser, |parser| {
                    parser.parse_function(ObjectName::from(vec![Ident::new(MOD)]))
                }),
            (_, Keyword::NOT) => self.nest(parser, |parser| parser.parse_not()),
            (_, Keyword::CASE) => self.nest(parser, |parser| parser.parse_case_expr()),
            (_, Keyword::INTERVAL) => self.nest(parser, interval),
            (_, Keyword::BINARY) => self.nest(parser, |parser| {
                Ok(Expr::Cast {
                    kind: CastKind::Cast,
                    expr: operand(parser)?,
                    data_type: DataType::Binary(None),
                    array: false,
                    format: None,
                })
            }),
            (_, Keyword::NULL | Keyword::TRUE | Keyword::FALSE | Keyword::EXISTS) => return None,
            (_, Keyword::LEFT | Keyword::RIGHT) if is_call => return None,
            (word, _) if at_reserved_word(word) => parser.expected_ref("an expression", token),
            _ => return None,
        })
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        let [token, next] = parser.peek_tokens_ref();
        let precedence = match &token.token {
            Token::Word(word) => match word.keyword {
                Keyword::OR => OperatorPrecedence::Or,
                Keyword::XOR => OperatorPrecedence::Xor,
                Keyword::AND => OperatorPrecedence::And,
                Keyword::IS => OperatorPrecedence::Comparison,
                Keyword::NOT if is_predicate(keyword_of(&next.token)) => {
                    OperatorPrecedence::Predicate
                }
                keyword if is_predicate(keyword) => OperatorPrecedence::Predicate,
                _ => OperatorPrecedence::None,
            },
            Token::CustomBinaryOperator(name) if name == DIV || name == MOD => {
                OperatorPrecedence::Product
            }
            Token::CustomBinaryOperator(_)
            | Token::Eq
            | Token::Neq
            | Token::Lt
            | Token::LtEq
            | Token::Gt
            | Token::GtEq
            | Token::Spaceship => OperatorPrecedence::Comparison,
            Token::Pipe => OperatorPrecedence::BitOr,
            Token::Ampersand => OperatorPrecedence::BitAnd,
            Token::ShiftLeft | Token::ShiftRight => OperatorPrecedence::Shift,
            Token::Plus | Token::Minus => OperatorPrecedence::Sum,
            Token::Mul | Token::Div | Token::Mod => OperatorPrecedence::Product,
            Token::Caret => OperatorPrecedence::BitXor,
            Token::Arrow | Token::LongArrow => OperatorPrecedence::Access,
            _ => OperatorPrecedence::None,
        };
        Some(self.track(parser).map(|()| precedence as u8))
    }

    /// sqlparser asks this only for the operands of constructs that it parses itself.
    fn prec_value(&self, precedence: Precedence) -> u8 {
        (match precedence {
            Precedence::UnaryNot => OperatorPrecedence::Not,
            Precedence::Between | Precedence::Like => OperatorPrecedence::Predicate,
            _ => OperatorPrecedence::Access,
        }) as u8
    }

    /// Keeps sqlparser from reading a malformed construct again as a call.
    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        use Keyword::{CAST, CONVERT, EXISTS, EXTRACT, TRIM, TRY_CAST};
        matches!(keyword, CAST | TRY_CAST | CONVERT | EXISTS | EXTRACT | TRIM)
    }

    fn is_column_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        *keyword != Keyword::QUALIFY && !at_reserved_word(&parser.get_current_token().token)
    }

    fn is_table_alias(&self, keyword: &Keyword, parser: &mut Parser) -> bool {
        !matches!(keyword, Keyword::FULL | Keyword::SEMI | Keyword::ANTI)
            && self.is_column_alias(keyword, parser)
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    fn supports_bitwise_shift_operators(&self) -> bool {
        true
    }

    fn supports_cross_join_constraint(&self) -> bool {
        true
    }

    fn supports_data_type_signed_suffix(&self) -> bool {
        true
    }

    fn supports_group_by_expr(&self) -> bool {
        true
    }

    fn supports_group_by_with_modifier(&self) -> bool {
        true
    }

    fn supports_limit_comma(&self) -> bool {
        true
    }

    fn supports_parens_around_table_factor(&self) -> bool {
        true
    }

    fn supports_string_literal_concatenation(&self) -> bool {
        true
    }
}
