//! What the plugin works out on the host and hands to ggml: literals, and everything that comes from
//! indices. ggml aborts at a bad index, or reads out of bounds, and has no ranges and no id that
//! skips a row. So an index is read back, checked and rewritten before the ops that use it start.

use std::ops::Range;

use half::f16;
use opdock_sdk::{DType, Tensor, TensorType};

/// Attention reads keys in runs of this many, as llama.cpp does. A graph then serves many tokens, and
/// backends take their fast paths.
const KEY_RUN: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub enum Table {
    /// Values that never change.
    Literal(DType, Vec<u8>),
    /// As i32, each within the bounds.
    Ids { ids: Tensor, bounds: Range<i64> },
    /// Each token's experts, as i32. Irregular where a token names one twice.
    Experts { ids: Tensor, count: usize },
    /// The ids that are not −1, as i64. Irregular where some are.
    Targets { ids: Tensor, count: usize },
    /// The i32 positions of the ids that are not −1.
    Sources { ids: Tensor },
    /// As i32, with −1 made 0.
    Slots { ids: Tensor, count: usize },
    /// f16 `[rows, the form's keys]`: 0 in a query's range and −∞ outside. Irregular where a query
    /// sees no key.
    Mask { ranges: Tensor, keys: usize, rows: usize },
    /// i32 for each query: its own index if it sees a key, else the number of queries.
    Sighted { ranges: Tensor },
    /// f32 for each token of equal runs: 1 if it counts, else 0. Irregular where one does not.
    Counted { slots: Option<Tensor>, lengths: Option<Tensor>, tokens: usize },
    /// A weight that the host did not pack, and that the backend must be given as a whole.
    Weight(Tensor),
}

/// What a table's values mean for the graph that reads it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Form {
    /// The keys that a mask covers, or the positions in use of `Targets` and `Sources`.
    pub span: Range<usize>,
    /// Whether the node needs its longer way.
    pub irregular: bool,
}

impl Table {
    /// The host's tensors that it is made from.
    pub fn sources(&self) -> impl Iterator<Item = &Tensor> {
        let (first, second) = match self {
            Self::Literal(..) => (None, None),
            Self::Ids { ids, .. }
            | Self::Experts { ids, .. }
            | Self::Targets { ids, .. }
            | Self::Sources { ids }
            | Self::Slots { ids, .. } => (Some(ids), None),
            Self::Mask { ranges, .. } | Self::Sighted { ranges } => (Some(ranges), None),
            Self::Counted { slots, lengths, .. } => (slots.as_ref(), lengths.as_ref()),
            Self::Weight(weight) => (Some(weight), None),
        };
        first.into_iter().chain(second)
    }

    pub fn shapes_the_graph(&self) -> bool {
        matches!(
            self,
            Self::Experts { .. } | Self::Targets { .. } | Self::Mask { .. } | Self::Counted { .. }
        )
    }

    /// The form in which it is largest.
    pub fn widest(&self, irregular: bool) -> Form {
        let len = match self {
            Self::Targets { ids, .. } | Self::Sources { ids } => ids.len(),
            Self::Mask { keys, .. } => *keys,
            _ => 0,
        };
        Form { span: 0..len, irregular: irregular && self.shapes_the_graph() }
    }

    pub fn ty(&self, form: &Form) -> TensorType {
        let row = |dtype, len: usize| TensorType::new(dtype, [len]);
        match self {
            Self::Literal(dtype, bytes) => row(*dtype, bytes.len() / dtype.block_bytes()),
            Self::Ids { ids, .. } | Self::Experts { ids, .. } | Self::Slots { ids, .. } => {
                row(DType::I32, ids.len())
            }
            Self::Targets { .. } => row(DType::I64, form.span.len()),
            Self::Sources { .. } => row(DType::I32, form.span.len()),
            Self::Mask { rows, .. } => TensorType::new(DType::F16, [*rows, form.span.len()]),
            Self::Sighted { ranges } => row(DType::I32, ranges.rows()),
            Self::Counted { tokens, .. } => row(DType::F32, *tokens),
            Self::Weight(weight) => weight.ty.clone(),
        }
    }

    /// Appends its bytes to `out`, given those that each source spans. `None` is a bad index.
    pub fn fill(&self, spans: &[Vec<u8>], out: &mut Vec<u8>) -> Option<Form> {
        let mut sources = self.sources().zip(spans);
        let mut next = |bounds: Range<i64>| {
            let (tensor, span) = sources.next().expect("each source was read");
            Some(integers(tensor, span)).filter(|ids| ids.iter().all(|id| bounds.contains(id)))
        };
        let mut form = Form::default();
        match self {
            Self::Literal(_, bytes) => out.extend(bytes),
            Self::Weight(_) => out.extend(&spans[0]),
            Self::Ids { bounds, .. } => put_i32(out, next(bounds.clone())?),
            Self::Experts { ids: tensor, count } => {
                let ids = next(0..*count as i64)?;
                let repeats = |ids: &[i64]| (1..ids.len()).any(|at| ids[..at].contains(&ids[at]));
                form.irregular = ids.chunks(tensor.row_len()).any(repeats);
                put_i32(out, ids);
            }
            Self::Targets { ids: tensor, count } => {
                let mut ids = next(-1..*count as i64)?;
                ids.retain(|&id| id >= 0);
                form = Form { span: 0..ids.len(), irregular: ids.len() < tensor.len() };
                out.extend(ids.into_iter().flat_map(i64::to_le_bytes));
            }
            Self::Sources { .. } => {
                let ids = next(-1..i64::MAX)?;
                form.span = 0..ids.iter().filter(|&&id| id >= 0).count();
                put_i32(out, (0..).zip(ids).filter(|&(_, id)| id >= 0).map(|(at, _)| at));
            }
            Self::Slots { count, .. } => {
                put_i32(out, next(-1..*count as i64)?.into_iter().map(|id| id.max(0)));
            }
            Self::Mask { keys, rows, .. } => {
                form = mask(&next(0..*keys as i64 + 1)?, *keys, *rows, out)
            }
            Self::Sighted { ranges } => {
                let (bounds, queries) = (next(0..i64::MAX)?, ranges.rows() as i64);
                let pick =
                    |(at, range): (i64, &[i64])| if range[0] < range[1] { at } else { queries };
                put_i32(out, (0..).zip(bounds.chunks(2)).map(pick));
            }
            Self::Counted { slots, lengths, tokens } => {
                let runs = slots.as_ref().map_or(1, |slots| slots.len());
                let run = (tokens / runs) as i64;
                let slots = if slots.is_some() { next(-1..i64::MAX)? } else { vec![0] };
                let lengths = if lengths.is_some() { next(0..run + 1)? } else { vec![run; runs] };
                let lengths =
                    slots.iter().zip(lengths).map(|(&slot, len)| if slot < 0 { 0 } else { len });
                form.irregular = lengths.clone().any(|len| len < run);
                let flags = lengths.flat_map(|len| (0..run).map(move |token| token < len));
                out.extend(flags.flat_map(|flag| f32::from(flag).to_le_bytes()));
            }
        }
        Some(form)
    }
}

/// The values of a strided tensor, from the bytes that it spans.
fn integers(tensor: &Tensor, span: &[u8]) -> Vec<i64> {
    let value = |mut index: usize| {
        let mut offset = 0;
        for (extent, stride) in tensor.shape.iter().zip(tensor.strides.iter()).rev() {
            (offset, index) = (offset + index % extent * stride, index / extent);
        }
        match tensor.dtype {
            DType::I64 => bytemuck::pod_read_unaligned(&span[offset..][..8]),
            _ => bytemuck::pod_read_unaligned::<i32>(&span[offset..][..4]).into(),
        }
    };
    (0..tensor.len()).map(value).collect()
}

fn put_i32(out: &mut Vec<u8>, values: impl IntoIterator<Item = i64>) {
    out.extend(values.into_iter().flat_map(|value| (value as i32).to_le_bytes()));
}

/// `bounds` holds each query's first key and the one after its last.
fn mask(bounds: &[i64], keys: usize, rows: usize, out: &mut Vec<u8>) -> Form {
    let ranges = bounds.chunks(2).map(|range| range[0] as usize..range[1] as usize);
    let seen = ranges.clone().filter(|range| !range.is_empty());
    let seen = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..1);
    let span = seen.start / KEY_RUN * KEY_RUN..seen.end.next_multiple_of(KEY_RUN).min(keys);
    let mut row = vec![f16::NEG_INFINITY; span.len()];
    for range in ranges.clone().chain(std::iter::repeat(0..0)).take(rows) {
        let shown =
            if range.is_empty() { 0..0 } else { range.start - span.start..range.end - span.start };
        row[shown.clone()].fill(f16::ZERO);
        out.extend_from_slice(bytemuck::cast_slice(&row));
        row[shown].fill(f16::NEG_INFINITY);
    }
    Form { span, irregular: ranges.into_iter().any(|range| range.is_empty()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn i32s(shape: &[usize]) -> Tensor {
        Tensor::dense(TensorType::new(DType::I32, shape), 0)
    }

    fn fill(table: Table, values: &[i32]) -> Option<(Form, Vec<u8>)> {
        let mut out = Vec::new();
        let form = table.fill(&[bytemuck::cast_slice(values).to_vec()], &mut out)?;
        assert_eq!(out.len(), table.ty(&form).bytes());
        Some((form, out))
    }

    #[test]
    fn a_mask_covers_only_the_runs_of_keys_in_sight() {
        let table = || Table::Mask { ranges: i32s(&[2, 2]), keys: 1000, rows: 2 };
        let (form, bytes) = fill(table(), &[300, 302, 7, 7]).unwrap();
        assert_eq!(form, Form { span: 256..512, irregular: true });
        let shown = (0..512).filter(|key| bytes[2 * key..][..2] == [0, 0]);
        assert_eq!(Vec::from_iter(shown), [44, 45]);
        let (form, _) = fill(table(), &[0, 1, 900, 1000]).unwrap();
        assert_eq!(form, Form { span: 0..1000, irregular: false });
        assert_eq!(fill(table(), &[0, 1, 900, 1001]), None);
    }

    #[test]
    fn skipped_rows_leave_the_targets() {
        let table = || Table::Targets { ids: i32s(&[3]), count: 5 };
        let (form, bytes) = fill(table(), &[4, -1, 0]).unwrap();
        assert_eq!(form, Form { span: 0..2, irregular: true });
        assert_eq!(bytes, bytemuck::cast_slice::<i64, u8>(&[4, 0]));
        assert_eq!(fill(table(), &[4, -2, 0]), None);
        assert_eq!(fill(table(), &[5, -1, 0]), None);
    }
}
