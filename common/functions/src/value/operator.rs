//! The arithmetic and bit operators, and their names in plans. `scalar::arithmetic` evaluates them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArithmeticOperator {
    Add,
    Subtract,
    Multiply,
    Divide,
    IntegerDivide,
    Modulo,
    BitAnd,
    BitOr,
    BitXor,
    ShiftLeft,
    ShiftRight,
}

use ArithmeticOperator::*;

pub const NUMERIC: [ArithmeticOperator; 6] =
    [Add, Subtract, Multiply, Divide, IntegerDivide, Modulo];

impl ArithmeticOperator {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Add => "add",
            Subtract => "subtract",
            Multiply => "multiply",
            Divide => "divide",
            IntegerDivide => "int_divide",
            Modulo => "mod",
            BitAnd => "bitand",
            BitOr => "bitor",
            BitXor => "bitxor",
            ShiftLeft => "bit_shift_left",
            ShiftRight => "bit_shift_right",
        }
    }

    pub(crate) fn divides(self) -> bool {
        matches!(self, Divide | IntegerDivide | Modulo)
    }
}

/// Tells whether each operand of a chain is a divisor, given the names of the chain's operators.
pub(crate) fn divisors_in_chain(names: &str) -> impl Iterator<Item = bool> {
    let divides = |name| NUMERIC.iter().any(|it| it.name() == name && it.divides());
    [false].into_iter().chain(names.split(' ').map(divides))
}
