//! Builds every accumulator that DataFusion needs from one small [`MergeableState`]: for many
//! groups at once, for one group, for DISTINCT and for a sliding window frame.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, FixedSizeBinaryArray, PrimitiveArray};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};

use crate::external;

/// A fixed-size summary of some values. The default is the summary of no values.
pub trait MergeableState: Copy + Default + Debug + Send + Sync + 'static {
    type Input: ArrowPrimitiveType;

    fn read(values: &ArrayRef) -> freshet_types::Result<PrimitiveArray<Self::Input>>;
    fn of(value: <Self::Input as ArrowPrimitiveType>::Native) -> Self;
    fn merge(self, other: Self) -> Self;
    fn to_words(self) -> StateWords;
    fn from_words(words: StateWords) -> Self;
}

pub type StateWords = [u64; 4];
pub const STATE_TYPE: DataType = DataType::FixedSizeBinary(size_of::<StateWords>() as i32);

/// Turns the final states into the aggregate's results.
pub type Finalizer<F> = Box<dyn Fn(&[F]) -> freshet_types::Result<ArrayRef> + Send + Sync>;

fn encode(states: impl Iterator<Item = StateWords>) -> Vec<u8> {
    states
        .flatten()
        .map(u64::to_le_bytes)
        .collect::<Vec<_>>()
        .into_flattened()
}

fn decode(bytes: &[u8]) -> impl Iterator<Item = StateWords> {
    let (states, _) = bytes.as_chunks::<8>().0.as_chunks::<4>();
    states.iter().map(|state| state.map(u64::from_le_bytes))
}

fn state_array<F: MergeableState>(states: impl Iterator<Item = F>) -> ArrayRef {
    let bytes = Buffer::from_vec(encode(states.map(F::to_words)));
    Arc::new(FixedSizeBinaryArray::new(
        size_of::<StateWords>() as i32,
        bytes,
        None,
    ))
}

fn states_in<F: MergeableState>(array: &ArrayRef) -> impl Iterator<Item = F> {
    array.as_fixed_size_binary().iter().map(|state| {
        state
            .and_then(|state| decode(state).next())
            .map_or_else(F::default, F::from_words)
    })
}

/// Returns the first argument, with NULL in the rows that the filter rejects.
fn input<F: MergeableState>(
    values: &[ArrayRef],
    filter: Option<&BooleanArray>,
) -> Result<PrimitiveArray<F::Input>> {
    let values = F::read(&values[0]).map_err(external)?;
    let Some(filter) = filter else {
        return Ok(values);
    };
    let passed = NullBuffer::union(Some(&filter.values().clone().into()), filter.nulls());
    Ok(PrimitiveArray::new(
        values.values().clone(),
        NullBuffer::union(values.nulls(), passed.as_ref()),
    ))
}

fn each_row<F: MergeableState>(values: &PrimitiveArray<F::Input>) -> impl Iterator<Item = F> {
    values
        .iter()
        .map(|value| value.map_or_else(F::default, F::of))
}

pub struct GroupedAccumulator<F> {
    states: Vec<F>,
    finish: Finalizer<F>,
}

impl<F> GroupedAccumulator<F> {
    pub fn new(finish: Finalizer<F>) -> Self {
        Self {
            states: Vec::new(),
            finish,
        }
    }
}

impl<F: MergeableState> GroupsAccumulator for GroupedAccumulator<F> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        count: usize,
    ) -> Result<()> {
        self.states.resize(count, F::default());
        let values = input::<F>(values, filter)?;
        let mut add =
            |group: usize, value| self.states[group] = self.states[group].merge(F::of(value));
        match values.nulls() {
            None => groups
                .iter()
                .zip(values.values())
                .for_each(|(group, value)| add(*group, *value)),
            Some(nulls) => nulls
                .valid_indices()
                .for_each(|row| add(groups[row], values.value(row))),
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], count: usize) -> Result<()> {
        self.states.resize(count, F::default());
        for (group, state) in groups.iter().zip(states_in(&states[0])) {
            self.states[*group] = self.states[*group].merge(state);
        }
        Ok(())
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        (self.finish)(&emit.take_needed(&mut self.states)).map_err(external)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![state_array(
            emit.take_needed(&mut self.states).into_iter(),
        )])
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        Ok(vec![state_array(each_row::<F>(&input::<F>(
            values, filter,
        )?))])
    }

    fn size(&self) -> usize {
        self.states.capacity() * size_of::<F>()
    }
}

/// The accumulator of one group or window frame.
pub struct SingleAccumulator<F> {
    rows: AccumulatedRows<F>,
    finish: Finalizer<F>,
}

#[derive(Debug)]
pub enum AccumulatedRows<F> {
    All(F),
    /// Holds the state of each distinct value.
    Distinct(HashSet<StateWords>),
    Sliding(SlidingFrame<F>),
}

impl<F> SingleAccumulator<F> {
    pub fn new(rows: AccumulatedRows<F>, finish: Finalizer<F>) -> Self {
        Self { rows, finish }
    }
}

impl<F: MergeableState> SingleAccumulator<F> {
    fn summary(&self) -> F {
        match &self.rows {
            AccumulatedRows::All(summary) => *summary,
            AccumulatedRows::Distinct(seen) => seen
                .iter()
                .copied()
                .map(F::from_words)
                .fold(F::default(), F::merge),
            AccumulatedRows::Sliding(queue) => queue.summary(),
        }
    }
}

impl<F: MergeableState> Accumulator for SingleAccumulator<F> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let values = input::<F>(values, None)?;
        match &mut self.rows {
            AccumulatedRows::All(summary) if values.null_count() == 0 => {
                *summary = values
                    .values()
                    .iter()
                    .copied()
                    .map(F::of)
                    .fold(*summary, F::merge)
            }
            AccumulatedRows::All(summary) => {
                *summary = values.iter().flatten().map(F::of).fold(*summary, F::merge)
            }
            AccumulatedRows::Distinct(seen) => {
                seen.extend(values.iter().flatten().map(|value| F::of(value).to_words()))
            }
            AccumulatedRows::Sliding(queue) => each_row(&values).for_each(|row| queue.push(row)),
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        let AccumulatedRows::Sliding(queue) = &mut self.rows else {
            panic!("only a sliding frame loses rows")
        };
        (0..values[0].len()).for_each(|_| queue.pop());
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        matches!(self.rows, AccumulatedRows::Sliding(_))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![match &self.rows {
            AccumulatedRows::Distinct(seen) => {
                ScalarValue::LargeBinary(Some(encode(seen.iter().copied())))
            }
            _ => ScalarValue::try_from_array(&state_array([self.summary()].into_iter()), 0)?,
        }])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        match &mut self.rows {
            AccumulatedRows::All(summary) => {
                *summary = states_in(&states[0]).fold(*summary, F::merge)
            }
            AccumulatedRows::Distinct(seen) => seen.extend(
                states[0]
                    .as_binary::<i64>()
                    .iter()
                    .flatten()
                    .flat_map(decode),
            ),
            AccumulatedRows::Sliding(_) => panic!("frames are never merged"),
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&(self.finish)(&[self.summary()]).map_err(external)?, 0)
    }

    fn size(&self) -> usize {
        let held = match &self.rows {
            AccumulatedRows::All(_) => 0,
            AccumulatedRows::Distinct(seen) => seen.capacity(),
            AccumulatedRows::Sliding(queue) => queue.older.capacity() + queue.newer.capacity(),
        };
        size_of::<Self>() + held * size_of::<StateWords>()
    }
}

impl<F: Debug> Debug for SingleAccumulator<F> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.rows.fmt(formatter)
    }
}

/// The rows of a sliding window frame, as a queue made of two stacks. Nothing is ever subtracted,
/// so a row that has left the frame leaves no rounding error behind, and each row is merged only a
/// few times.
#[derive(Debug, Default)]
pub struct SlidingFrame<F> {
    /// The oldest row is last. Each entry summarises its row and the entries before it.
    older: Vec<F>,
    newer: Vec<F>,
    newer_summary: F,
}

impl<F: MergeableState> SlidingFrame<F> {
    fn push(&mut self, row: F) {
        self.newer.push(row);
        self.newer_summary = self.newer_summary.merge(row);
    }

    fn pop(&mut self) {
        if self.older.is_empty() {
            self.newer_summary = F::default();
            self.older
                .extend(self.newer.drain(..).rev().scan(F::default(), |later, row| {
                    *later = row.merge(*later);
                    Some(*later)
                }));
        }
        self.older.pop();
    }

    fn summary(&self) -> F {
        self.older
            .last()
            .copied()
            .unwrap_or_default()
            .merge(self.newer_summary)
    }
}
