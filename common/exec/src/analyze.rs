//! Describes a plan that has run, for EXPLAIN ANALYZE.

use std::fmt::Write;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_distributed::{DistributedMetricsFormat, rewrite_distributed_plan_with_metrics};

use crate::operators::few_groups::FewGroupsExec;
use crate::operators::join::SpillExec;

/// Returns a line for each operator, indented under the one that it feeds. The rows and the time
/// are totals over all of the operator's streams, on whichever nodes they ran. The plan's streams
/// must have been dropped.
pub async fn describe_run(plan: Arc<dyn ExecutionPlan>) -> Result<String> {
    let format = DistributedMetricsFormat::Aggregated;
    let plan = rewrite_distributed_plan_with_metrics(plan, format).await?;
    let mut text = String::new();
    let mut pending = vec![(plan, 0)];
    while let Some((mut node, depth)) = pending.pop() {
        let metrics = node.metrics();
        let probed = node.downcast_ref().and_then(SpillExec::probed);
        // These do the work of the operator below them, so the two share a line.
        if node.name() == SpillExec::NAME || node.name() == FewGroupsExec::NAME {
            node = node.children()[0].clone();
        }
        let line = displayable(node.as_ref()).one_line().to_string();
        let (indent, figures) = (2 * depth, metrics.as_ref().and_then(figures));
        let (line, figures) = (line.trim_end(), figures.unwrap_or_default());
        writeln!(text, "{:indent$}{line}{figures}", "")?;
        let mut inputs = Vec::from_iter(node.children().into_iter().cloned());
        if let Some(probed) = probed {
            inputs[1] = probed;
        }
        pending.extend(inputs.into_iter().rev().map(|input| (input, depth + 1)));
    }
    Ok(text)
}

fn figures(metrics: &MetricsSet) -> Option<String> {
    let milliseconds = metrics.elapsed_compute().unwrap_or(0) as f64 / 1e6;
    let mut figures = format!(
        " (rows={}, time={milliseconds:.3} ms",
        metrics.output_rows()?
    );
    if let Some(bytes @ 1..) = metrics.spilled_bytes() {
        figures += &format!(", spilled={bytes} bytes");
    }
    Some(figures + ")")
}
