//! Samples a segment's rows, so that scans can be estimated.

use freshet_api::backend::ValueCounts;
use freshet_types::ColumnId;
use xxhash_rust::xxh3::xxh3_64;

use super::KeyColumns;

pub const SAMPLE_ROWS: u32 = 512;
/// A compressed segment is sampled in runs of this many rows, since each run costs a page.
const COMPRESSED_RUN_ROWS: u32 = 32;

/// Returns the sampled rows in order. A small segment is sampled whole. A large one is cut into
/// equal strata, and each is sampled at a pseudorandom place so that no period in the data biases
/// the result.
pub fn sampled_rows(row_count: u32, is_compressed: bool) -> Vec<u32> {
    if row_count <= SAMPLE_ROWS {
        return (0..row_count).collect();
    }
    let run_rows = if is_compressed {
        COMPRESSED_RUN_ROWS
    } else {
        1
    };
    let strata = SAMPLE_ROWS / run_rows;
    let start_of = |stratum| (u64::from(stratum) * u64::from(row_count) / u64::from(strata)) as u32;
    let runs = (0..strata).flat_map(|stratum| {
        let slack = start_of(stratum + 1) - start_of(stratum) - run_rows;
        let start = start_of(stratum) + xxh3_64(&stratum.to_le_bytes()) as u32 % (slack + 1);
        start..start + run_rows
    });
    runs.collect()
}

/// Estimates how often the values of a sorted column repeat. A value with `n` rows is `n` times as
/// likely to be sampled, so each sampled row counts as `1 / n` of a value.
pub fn count_values(column: ColumnId, sorted: &KeyColumns, rows: u32) -> ValueCounts {
    let sample = sampled_rows(rows, false);
    let (mut distinct, mut singletons) = (0.0, 0.0);
    for &row in &sample {
        let is_equal = |other| sorted.compare(other, sorted, row).is_eq();
        let later = KeyColumns::seek(0..rows - row, |step| is_equal(row + step));
        let earlier = KeyColumns::seek(0..row, |step| is_equal(row - 1 - step));
        distinct += 1.0 / f64::from(earlier + later);
        singletons += f64::from(earlier + later == 1);
    }
    let scaled = |count: f64| (count * f64::from(rows) / sample.len() as f64).round() as u32;
    ValueCounts {
        column,
        rows,
        distinct: scaled(distinct),
        singletons: scaled(singletons),
    }
}
