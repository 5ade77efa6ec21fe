//! The twelve ops, as plain loops. Only `cast` reads other dtypes than f32, or views.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use half::{bf16, f16};
use opdock_sdk::ops::blocks;
use opdock_sdk::{Binary, BufferId, DType, Error, Node, Op, Refusal, Result, Tensor, Unary};

/// A buffer.
#[derive(Clone)]
pub struct Memory(Arc<Mutex<Vec<u8>>>);

impl Memory {
    pub fn zeros(size: usize) -> Self {
        Self(Arc::new(Mutex::new(vec![0; size])))
    }

    pub fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

pub fn select(node: &Node) -> Result<(), Refusal> {
    match node.op()? {
        Op::Cast { dtype: DType::F32, .. } => return Ok(()),
        Op::Cast { dtype, .. } => return Err(Refusal::DType(dtype)),
        Op::Binary { f: Binary::Add | Binary::Mul | Binary::Div | Binary::Maximum, .. }
        | Op::Unary { f: Unary::Exp | Unary::Sqrt | Unary::Sin, .. }
        | Op::MaxRows { .. }
        | Op::MulMat { .. }
        | Op::GetRows { .. }
        | Op::SetRows { .. } => {}
        _ => return Err(Refusal::NoKernel),
    }
    node.tensors().try_for_each(|tensor| match tensor.dtype {
        DType::F32 | DType::I32 if tensor.is_contiguous() => Ok(()),
        DType::F32 | DType::I32 => Err(Refusal::Strides),
        other => Err(Refusal::DType(other)),
    })
}

/// A node and its buffers.
pub struct Step {
    node: Node,
    memories: HashMap<BufferId, Memory>,
}

impl Step {
    pub fn new(node: &Node, find: impl Fn(BufferId) -> Option<Memory>) -> Result<Self> {
        select(node)?;
        let memories =
            node.tensors().filter_map(|tensor| Some((tensor.buffer, find(tensor.buffer)?)));
        Ok(Self { node: node.clone(), memories: memories.collect() })
    }

    pub fn run(&self) -> Result<()> {
        let out = self.node.output();
        let index = |id: f32, count: usize| {
            (0.0..count as f32)
                .contains(&id)
                .then_some(id as usize)
                .ok_or_else(|| Error::bad_index(&self.node))
        };
        let values = match self.node.op()? {
            Op::Cast { x, .. } => self.load(x, x),
            Op::Unary { f, x } => self.load(x, x).into_iter().map(|x| unary(f, x)).collect(),
            Op::Binary { f, a, b } => self
                .load(a, out)
                .into_iter()
                .zip(self.load(b, out))
                .map(|(a, b)| binary(f, a, b))
                .collect(),
            Op::MaxRows { x } => {
                let largest = |row: &[f32]| {
                    row.iter().fold(f32::NEG_INFINITY, |a, &b| binary(Binary::Maximum, a, b))
                };
                self.load(x, x).chunks(x.row_len()).map(largest).collect()
            }
            Op::MulMat { w, x, .. } => mul_mat((w, &self.load(w, w)), (x, &self.load(x, x)), out),
            Op::GetRows { table, ids } => {
                let (all, count, len) =
                    (self.load(table, table), table.shape[table.rank() - 2], table.row_len());
                let row = |(at, id)| {
                    Ok(&all[(at / ids.row_len() * count + index(id, count)?) * len..][..len])
                };
                self.load(ids, ids)
                    .into_iter()
                    .enumerate()
                    .map(row)
                    .collect::<Result<Vec<_>>>()?
                    .concat()
            }
            Op::SetRows { dst, src, ids } => {
                let rows = self.load(src, src);
                for (row, id) in rows
                    .chunks(dst.row_len())
                    .zip(self.load(ids, ids))
                    .filter(|(_, id)| *id != -1.0)
                {
                    self.store(index(id, dst.rows())? * row.len(), row);
                }
                return Ok(());
            }
            _ => return Err(Refusal::NoKernel.into()),
        };
        self.store(0, &values);
        Ok(())
    }

    /// The tensor's values as f32, broadcast to the shape of `like`.
    fn load(&self, tensor: &Tensor, like: &Tensor) -> Vec<f32> {
        let mut values = vec![0.0; like.len()];
        let Some(memory) = self.memories.get(&tensor.buffer) else { return values };
        let (bytes, strides, dtype) =
            (memory.bytes(), tensor.broadcast_strides(&like.shape), tensor.dtype);
        let step = strides.last().copied().unwrap_or(0);
        for (row, values) in values.chunks_mut(like.row_len().max(1)).enumerate() {
            let outer = like.outer_shape().iter().zip(&strides).rev();
            let (_, start) = outer.fold((row, tensor.offset), |(rest, at), (extent, stride)| {
                (rest / extent, at + rest % extent * stride)
            });
            for (column, value) in values.chunks_mut(dtype.block_len()).enumerate() {
                let raw = &bytes[start + column * step..][..dtype.block_bytes()];
                match (dtype, raw) {
                    (DType::F32, &[a, b, c, d]) => value[0] = f32::from_le_bytes([a, b, c, d]),
                    (DType::F16, &[a, b]) => value[0] = f16::from_le_bytes([a, b]).into(),
                    (DType::BF16, &[a, b]) => value[0] = bf16::from_le_bytes([a, b]).into(),
                    (DType::I32, &[a, b, c, d]) => {
                        value[0] = i32::from_le_bytes([a, b, c, d]) as f32
                    }
                    (DType::I64, &[a, b, c, d, e, f, g, h]) => {
                        value[0] = i64::from_le_bytes([a, b, c, d, e, f, g, h]) as f32
                    }
                    _ => blocks::decode(dtype, raw, value),
                }
            }
        }
        values
    }

    /// Writes into the output, from its value at `first` on.
    fn store(&self, first: usize, values: &[f32]) {
        let out = self.node.output();
        let mut bytes = self.memories[&out.buffer].bytes();
        let slots = bytes[out.offset + 4 * first..].chunks_exact_mut(4);
        slots.zip(values).for_each(|(slot, value)| slot.copy_from_slice(&value.to_le_bytes()));
    }
}

fn unary(f: Unary, x: f32) -> f32 {
    match f {
        Unary::Exp => x.exp(),
        Unary::Sqrt => x.sqrt(),
        _ => x.sin(),
    }
}

fn binary(f: Binary, a: f32, b: f32) -> f32 {
    match f {
        Binary::Add => a + b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        _ if a.is_nan() || a > b => a,
        _ => b,
    }
}

fn mul_mat(
    (w, weights): (&Tensor, &[f32]),
    (x, rows): (&Tensor, &[f32]),
    out: &Tensor,
) -> Vec<f32> {
    let (k, m, n) = (w.row_len(), out.row_len(), x.shape[x.rank() - 2]);
    // Batch i of x reads batch i / r of w, on each axis.
    let batch_of_w = |batch: usize| {
        let axes = out.shape.iter().rev().zip(w.shape.iter().rev()).skip(2);
        let step = |(rest, index, scale), (&whole, &part)| {
            (rest / whole, index + rest % whole / (whole / part) * scale, scale * part)
        };
        axes.fold((batch, 0usize, 1usize), step).1
    };
    let mut results = vec![0.0; out.len()];
    for (batch, results) in results.chunks_mut(n * m).enumerate() {
        let (weights, rows) = (&weights[batch_of_w(batch) * m * k..], &rows[batch * n * k..]);
        for (column, row) in (0..m).flat_map(|column| (0..n).map(move |row| (column, row))) {
            results[row * m + column] = dot(&weights[column * k..][..k], &rows[row * k..][..k]);
        }
    }
    results
}

/// Sixteen sums side by side, which the compiler vectorises.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let sums = a.iter().zip(b).fold([0.0; 16], |sums: [f32; 16], (a, b)| {
        std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])
    });
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
