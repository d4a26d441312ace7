//! Makes parts of very large expressions opaque to the optimizer, so that planning time stays in
//! proportion to an expression's size.
//!
//! DataFusion works out an expression's type, nullability and name again at each level above it, in
//! each pass. So its time is cubic in the height, and exponential through CASE conditions and
//! COALESCE. It is therefore never shown a tall tree. A subtree that reaches [`HEIGHT_MAX`] is
//! replaced by one *opaque* call, which takes the subtree's columns as arguments and plans its body
//! separately.
//!
//! This happens only when `nodes` puts an expression into a plan node, so that GROUP BY can still
//! recognise its parts before then. Ordinary expressions are far below these limits, and are left
//! as they are.

mod function;
mod rewrites;
mod shared_operands;

use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator};

pub use function::{derive_from_opaque, is_opaque};
pub use rewrites::limit_rewrite_growth;
pub use shared_operands::{evaluating_once, is_large, needs_sharing};

use function::make_opaque;

const HEIGHT_MAX: usize = 20;
/// The height that is counted for a level that doubles DataFusion's work.
const DOUBLING_COST: usize = 4;

/// Returns an expression with the same value and a limited height. `schema` has the columns that it
/// reads.
pub fn limit_height(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(with_height(expr, schema)?.0)
}

#[recursive::recursive]
fn with_height(mut expr: Expr, schema: &DFSchema) -> Result<(Expr, usize)> {
    if let Some((operands, body)) = shared_operands::split(&mut expr) {
        let (body, _) = with_height(body, schema)?;
        let call = make_opaque(body, operands, schema)?;
        return with_height(call, schema);
    }
    let costs = HeightCosts::of(&expr);
    let (mut index, mut height) = (0, 0);
    let expr = expr.map_children(|child| {
        let cost = costs.of_child(index);
        index += 1;
        let (mut child, mut below) = with_height(child, schema)?;
        if cost > 0 && below >= HEIGHT_MAX {
            (child, below) = (make_opaque(child, Vec::new(), schema)?, 1);
        }
        height = height.max(cost + below);
        Ok(Transformed::yes(child))
    })?;
    Ok((expr.data, height))
}

/// What a node adds to the height of each child.
#[derive(Clone, Copy)]
enum HeightCosts {
    Even(usize),
    /// The children of a CASE alternate between conditions and results, and the ELSE is last.
    Case {
        branches: usize,
    },
}

impl HeightCosts {
    fn of(expr: &Expr) -> Self {
        match expr {
            // AND and OR cost little, and must stay visible: join keys and partition bounds are
            // found through them.
            Expr::BinaryExpr(sides) if matches!(sides.op, Operator::And | Operator::Or) => {
                Self::Even(0)
            }
            // The child may be an aggregate or a window call, which cannot go into an opaque
            // function.
            Expr::Alias(_) | Expr::GroupingSet(_) => Self::Even(0),
            Expr::Case(case) => Self::Case {
                branches: case.when_then_expr.len(),
            },
            _ if is_coalesce(expr) => Self::Even(DOUBLING_COST),
            _ => Self::Even(1),
        }
    }

    fn of_child(self, child: usize) -> usize {
        match self {
            Self::Even(cost) => cost,
            Self::Case { branches } if child.is_multiple_of(2) && child < 2 * branches => {
                DOUBLING_COST
            }
            Self::Case { .. } => 1,
        }
    }
}

/// DataFusion expands COALESCE into a CASE that holds each argument but the last twice.
fn is_coalesce(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == "coalesce")
}
