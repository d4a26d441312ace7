//! Keeps some RANGE frames away from DataFusion's streaming window operator, which gets them wrong.
//!
//! That operator takes a frame that ends at `n PRECEDING` to be complete as soon as the current row
//! arrives. But the frame of a NULL key holds all the rows with a NULL key, including later ones.
//! The same goes for equal keys when `n` is 0.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::error::Result;
use datafusion::logical_expr::{WindowFrameBound, WindowFrameUnits};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowExpr};

use super::PhysicalNode;

pub fn wait_for_peers(node: PhysicalNode) -> Result<Transformed<PhysicalNode>> {
    let ends_early = |call: &Arc<dyn WindowExpr>| {
        let frame = call.get_window_frame();
        frame.units == WindowFrameUnits::Range
            && matches!(frame.end_bound, WindowFrameBound::Preceding(_))
    };
    Ok(match node.downcast_ref::<BoundedWindowAggExec>() {
        Some(window) if window.window_expr().iter().any(ends_early) => {
            let (calls, input) = (window.window_expr().to_vec(), window.input().clone());
            let is_partitioned = !window.partition_keys().is_empty();
            Transformed::yes(Arc::new(WindowAggExec::try_new(
                calls,
                input,
                is_partitioned,
            )?))
        }
        _ => Transformed::no(node),
    })
}
