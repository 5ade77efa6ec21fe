//! Sums of products, which backward passes are full of: `mul` or `sqr`, then `sum`, `sum_rows` or
//! `repeat_back`. The products are never stored.

use opdock_sdk::{Binary, DType, Matcher, Node, Op, Refusal, Tensor, TensorType, Unary};

use super::columns::{Columns, Reduction};
use super::rows::Job;
use crate::dispatch::{Kernel, Selection, require};
use crate::driver::adapter::Caps;

pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let chains = |first| ["sum", "sum_rows", "repeat_back"].map(|then| [first, then]);
    let all = ["mul", "sqr"].into_iter().flat_map(chains);
    all.filter_map(|ops| matcher.chain(start, ops)).map(Vec::from).collect()
}

pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    let (products, out) = (nodes[0].output(), nodes[1].output());
    let factors = match nodes[0].op()? {
        Op::Binary { f: Binary::Mul, a, b } => [a, b],
        Op::Unary { f: Unary::Sqr, x } => [x, x],
        _ => return Err(Refusal::NoKernel),
    };
    let is_whole = |x: &&Tensor| x.dtype == DType::F32 && x.ty == products.ty && x.is_contiguous();
    require(factors.iter().all(is_whole))?;
    let row_sums = |shape: &[usize]| {
        let ty = TensorType::new(DType::F32, shape);
        let [a, b] =
            factors.map(|x| Tensor { ty: ty.clone(), strides: ty.dense_strides(), ..x.clone() });
        Job { other: Some(&b), ..Job::sums(&ty, (&a).into(), out) }.after(Kernel::default(), caps)
    };
    match nodes[1].op()? {
        Op::Sum { x } if x.is_reshape_of(products) => row_sums(&[x.len()]),
        Op::SumRows { x } if x.is_reshape_of(products) => row_sums(&x.shape),
        Op::RepeatBack { grad, .. } if grad.is_reshape_of(products) => {
            let [pass] = &grad.tile_sums(&out.shape)[..] else { return Err(Refusal::NoKernel) };
            let matrices =
                factors.map(|x| Columns::of_transposed(&pass.ty, &pass.strides, x.into()));
            let [Some(a), Some(b)] = matrices else { return Err(Refusal::NoKernel) };
            let mut kernel = Kernel::default();
            a.reduce(&mut kernel, Reduction::Dot(&b.span), &out.into(), caps);
            Ok(kernel)
        }
        _ => Err(Refusal::NoKernel),
    }
}
