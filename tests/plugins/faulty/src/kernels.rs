//! The ops, in plain f32, and the faults in computing them.

use opdock_sdk::{Binary, Buffers, DType, Error, Node, Op, Refusal, Result, Unary};

use crate::Fault;
use crate::memory::{Bound, Buffer};

#[derive(Clone, Copy)]
pub enum Kernel {
    Sqr,
    Mul,
    RmsNorm { eps: f32 },
    TopK { k: usize },
    GetRows,
    MulMat,
    OutProd,
}

pub fn select(node: &Node) -> Result<Kernel, Refusal> {
    let is_known = |dtype: &DType| dtype.is_float() || matches!(dtype, DType::I32 | DType::Q8_0);
    if let Some(dtype) = node.tensors().map(|tensor| tensor.dtype).find(|dtype| !is_known(dtype)) {
        return Err(Refusal::DType(dtype));
    }
    Ok(match node.op()? {
        Op::Unary { f: Unary::Sqr, .. } => Kernel::Sqr,
        Op::Binary { f: Binary::Mul, .. } => Kernel::Mul,
        Op::RmsNorm { eps, .. } => Kernel::RmsNorm { eps },
        Op::TopK { k, .. } => Kernel::TopK { k },
        Op::GetRows { table, .. } if table.rank() == 2 && table.dtype == DType::F32 => {
            Kernel::GetRows
        }
        Op::MulMat { .. } => Kernel::MulMat,
        Op::OutProd { .. } => Kernel::OutProd,
        _ => return Err(Refusal::NoKernel),
    })
}

/// A node, ready to run.
pub struct Step {
    kernel: Kernel,
    name: String,
    inputs: Vec<Bound>,
    pub output: Bound,
    fault: Option<Fault>,
    /// What the run before computed.
    earlier: Option<Vec<f32>>,
}

impl Step {
    pub fn new(
        kernel: Kernel,
        node: &Node,
        buffers: &Buffers<Buffer>,
        fault: Option<Fault>,
    ) -> Self {
        let bind = |tensor| Bound::new(tensor, buffers, fault);
        let (inputs, output) =
            (node.inputs.iter().flatten().map(bind).collect(), bind(node.output()));
        Self { kernel, name: node.to_string(), inputs, output, fault, earlier: None }
    }

    pub fn run(&mut self) -> Result<()> {
        let mut values = self.compute()?;
        match (self.fault, self.output.tensor.rank()) {
            (Some(Fault::Crash), 2) => std::process::abort(),
            (Some(Fault::Hang), 2) => loop {
                std::thread::park();
            },
            (Some(Fault::StaleInput), _) => {
                values = self.earlier.replace(values.clone()).unwrap_or(values)
            }
            _ => {}
        }
        self.output.store(&values);
        Ok(())
    }

    fn compute(&self) -> Result<Vec<f32>> {
        let (x, shape) = (&self.inputs[0], &self.output.tensor.shape);
        let (values, len) = (x.load(), x.tensor.row_len());
        Ok(match self.kernel {
            Kernel::Sqr => values.iter().map(|x| x * x).collect(),
            Kernel::Mul => x
                .load_as(shape)
                .iter()
                .zip(self.inputs[1].load_as(shape))
                .map(|(a, b)| a * b)
                .collect(),
            Kernel::RmsNorm { eps } => {
                values.chunks(len).flat_map(|row| rms_norm(row, eps)).collect()
            }
            Kernel::TopK { k } => {
                values.chunks(len).flat_map(|row| self.ranking(row).take(k)).collect()
            }
            Kernel::GetRows => {
                let rows: Vec<_> = values.chunks(len).collect();
                let row = |id: f32| match rows.get(id as usize).filter(|_| id >= 0.0) {
                    None if self.fault != Some(Fault::UncheckedIndex) => {
                        Err(Error::bad_index(&self.name))
                    }
                    row => Ok(*row.unwrap_or(&rows[0])),
                };
                self.inputs[1].load().into_iter().map(row).collect::<Result<Vec<_>>>()?.concat()
            }
            Kernel::MulMat | Kernel::OutProd => self.product(&values, &self.inputs[1].load()),
        })
    }

    /// The row's indices, from that of its largest value down.
    fn ranking(&self, row: &[f32]) -> impl Iterator<Item = f32> + use<> {
        let mut order: Vec<_> = (0..row.len()).collect();
        if self.fault == Some(Fault::TopKTies) {
            order.reverse();
        }
        // Adding zero makes −0 into +0.
        let key = |i: usize| if row[i].is_nan() { f32::NAN } else { row[i] + 0.0 };
        order.sort_by(|&a, &b| key(b).total_cmp(&key(a)));
        order.into_iter().map(|index| index as f32)
    }

    fn product(&self, a: &[f32], b: &[f32]) -> Vec<f32> {
        let (first, out) = (&self.inputs[0].tensor, &self.output.tensor);
        let (rows, columns) = (out.shape[out.rank() - 2], out.row_len());
        let is_outer = matches!(self.kernel, Kernel::OutProd);
        let depth = first.shape[first.rank() - if is_outer { 2 } else { 1 }];
        let terms = depth - usize::from(self.fault == Some(Fault::DroppedTerm) && depth >= 4096);
        let at = |line: usize, lines: usize, k: usize| {
            if is_outer { k * lines + line } else { line * depth + k }
        };
        let value = |position: usize| {
            let (batch, n, m) =
                (position / columns / rows, position / columns % rows, position % columns);
            let (a, b) =
                (&a[self.first_batch(batch) * columns * depth..], &b[batch * rows * depth..]);
            let sum: f32 = (0..terms).map(|k| a[at(m, columns, k)] * b[at(n, rows, k)]).sum();
            let overflows = self.fault == Some(Fault::F16Accumulator) && first.dtype == DType::F16;
            if overflows && sum.abs() > 65504.0 { sum * f32::INFINITY } else { sum }
        };
        (0..out.len()).map(value).collect()
    }

    /// The first input's matrix that the output's matrix `batch` reads.
    fn first_batch(&self, mut batch: usize) -> usize {
        let [own, all] =
            [&self.inputs[0], &self.output].map(|x| x.tensor.shape.iter().rev().skip(2));
        let (mut matrix, mut stride) = (0, 1);
        for (own, all) in own.zip(all) {
            let index = batch % all;
            matrix += stride
                * if self.fault == Some(Fault::ModuloBroadcast) {
                    index % own
                } else {
                    index / (all / own)
                };
            (batch, stride) = (batch / all, stride * own);
        }
        matrix
    }
}

fn rms_norm(row: &[f32], eps: f32) -> impl Iterator<Item = f32> {
    let size = (row.iter().map(|x| x * x).sum::<f32>() / row.len() as f32 + eps).sqrt();
    row.iter().map(move |x| x / size)
}
