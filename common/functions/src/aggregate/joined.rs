//! The aggregates that join a piece of text from each row: GROUP_CONCAT, JSON_ARRAYAGG and
//! JSON_OBJECTAGG.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, LargeBinaryArray, LargeStringArray};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::SingleRowListArrayBuilder;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Accumulator;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::physical_expr::expressions::Literal;
use freshet_common::error;
use freshet_common::value::to_text;
use itertools::Itertools;

use super::{Aggregate, Method};
use crate::external;
use crate::strings::check_size;
use crate::{json, mark_json};

pub(super) fn functions() -> Vec<Aggregate> {
    vec![
        Aggregate::new("group_concat", 1..=usize::MAX, Shape::Text),
        Aggregate::new("json_arrayagg", 1..=1, Shape::Array),
        Aggregate::new("json_objectagg", 2..=2, Shape::Object),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Text,
    Array,
    Object,
}

impl Method for Shape {
    fn result(&self, _: &[FieldRef]) -> Field {
        let field = Field::new("", DataType::Utf8, true);
        if *self == Self::Text {
            field
        } else {
            mark_json(field)
        }
    }

    fn state(&self, _: &StateFieldsArgs) -> Vec<DataType> {
        [DataType::LargeBinary, DataType::LargeUtf8]
            .map(|item| DataType::new_list(item, true))
            .into()
    }

    fn accumulator(&self, call: &AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let mut fields = call.expr_fields.to_vec();
        let mut separator = ",".to_owned();
        if let (Self::Text, [_, .., last]) = (self, call.exprs) {
            let text = last
                .downcast_ref::<Literal>()
                .and_then(|literal| literal.value().try_as_str()?);
            separator = text
                .ok_or_else(|| {
                    external(error!(
                        Invalid,
                        "GROUP_CONCAT's separator must be constant text"
                    ))
                })?
                .to_owned();
            fields.pop();
        }
        Ok(Box::new(Pieces {
            shape: *self,
            fields,
            separator,
            order: call.order_bys.iter().map(|column| column.options).collect(),
            distinct: call.is_distinct,
            rows: VecDeque::new(),
            bytes: 0,
        }))
    }

    fn sliding(&self, call: &AccumulatorArgs) -> Option<Box<dyn Accumulator>> {
        self.accumulator(call).ok()
    }

    fn sorts(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Pieces {
    shape: Shape,
    /// The arguments that make a piece.
    fields: Vec<FieldRef>,
    separator: String,
    order: Vec<SortOptions>,
    distinct: bool,
    /// Each piece after its sort key, in order of arrival.
    rows: VecDeque<(Vec<u8>, String)>,
    bytes: usize,
}

impl Pieces {
    /// A row with no piece is left out.
    fn pieces(&self, columns: &[ArrayRef]) -> freshet_common::Result<Vec<Option<String>>> {
        let elements = |index: usize| json::elements(&columns[index], &self.fields[index]);
        match self.shape {
            Shape::Text => {
                let texts: Vec<_> = columns[..self.fields.len()]
                    .iter()
                    .map(to_text)
                    .try_collect()?;
                let mut parts: Vec<_> = texts.iter().map(|texts| texts.iter()).collect();
                let rows = (0..columns[0].len()).map(|_| {
                    let row: Vec<_> = parts
                        .iter_mut()
                        .map(|parts| parts.next().flatten())
                        .collect();
                    row.into_iter().collect()
                });
                Ok(rows.collect())
            }
            Shape::Array => Ok(elements(0)?
                .iter()
                .map(|element| Some(element.unwrap_or("null").to_owned()))
                .collect()),
            Shape::Object => {
                let member = |(key, element): (_, Option<&str>)| {
                    json::member(key, element.unwrap_or("null")).map(Some)
                };
                to_text(&columns[0])?
                    .iter()
                    .zip(&elements(1)?)
                    .map(member)
                    .collect()
            }
        }
    }

    /// As in MySQL, distinct values with no ORDER BY come out sorted.
    fn sort_keys(&self, columns: &[ArrayRef]) -> Result<Option<arrow::row::Rows>> {
        let (keys, order) = match self.order.len() {
            0 if self.distinct => (&columns[..1], vec![SortOptions::default()]),
            0 => return Ok(None),
            count => (&columns[columns.len() - count..], self.order.clone()),
        };
        let fields = keys
            .iter()
            .zip(order)
            .map(|(key, order)| SortField::new_with_options(key.data_type().clone(), order));
        Ok(Some(
            RowConverter::new(fields.collect())?.convert_columns(keys)?,
        ))
    }

    fn push(&mut self, key: &[u8], piece: String) {
        self.bytes += key.len() + piece.len();
        self.rows.push_back((key.to_vec(), piece));
    }

    fn join(&self) -> freshet_common::Result<String> {
        let mut pieces: Vec<_> = self
            .rows
            .iter()
            .sorted_by_key(|(key, _)| key)
            .map(|(_, piece)| piece.as_str())
            .collect();
        if self.distinct {
            pieces = pieces.into_iter().unique().collect();
        }
        check_size(
            pieces
                .iter()
                .map(|piece| piece.len() + self.separator.len())
                .sum(),
        )?;
        let joined = pieces.join(&self.separator);
        match self.shape {
            Shape::Text => Ok(joined),
            Shape::Array => json::normal(&format!("[{joined}]")),
            Shape::Object => json::normal(&format!("{{{joined}}}")),
        }
    }
}

impl Accumulator for Pieces {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let keys = self.sort_keys(columns)?;
        for (row, piece) in self
            .pieces(columns)
            .map_err(external)?
            .into_iter()
            .enumerate()
        {
            if let Some(piece) = piece {
                self.push(
                    keys.as_ref().map_or(&[], |keys| keys.row(row).data()),
                    piece,
                );
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let count = self
            .pieces(columns)
            .map_err(external)?
            .iter()
            .flatten()
            .count();
        self.bytes -= self
            .rows
            .drain(..count)
            .map(|(key, piece)| key.len() + piece.len())
            .sum::<usize>();
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let keys = LargeBinaryArray::from_iter_values(self.rows.iter().map(|(key, _)| key));
        let pieces = LargeStringArray::from_iter_values(self.rows.iter().map(|(_, piece)| piece));
        let lists: [ArrayRef; 2] = [Arc::new(keys), Arc::new(pieces)];
        Ok(lists
            .map(|items| SingleRowListArrayBuilder::new(items).build_list_scalar())
            .into())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let [keys, pieces] = [0, 1].map(|index| states[index].as_list::<i32>().iter().flatten());
        for (keys, pieces) in keys.zip(pieces) {
            let pieces = pieces.as_string::<i64>().iter().flatten();
            for (key, piece) in keys.as_binary::<i64>().iter().flatten().zip(pieces) {
                self.push(key, piece.to_owned());
            }
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let joined = (!self.rows.is_empty()).then(|| self.join()).transpose();
        Ok(ScalarValue::Utf8(joined.map_err(external)?))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.rows.capacity() * size_of::<(Vec<u8>, String)>() + self.bytes
    }
}
