//! How much a node has to do, whichever device does it.

use opdock_ops::{DType, Op};
use opdock_sdk::{Node, Tensor};

/// The ranges that attention will get are not known in advance. This share of the keys is assumed.
const VISIBLE_SHARE: f64 = 0.25;

/// The memory traffic and the arithmetic of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub bytes: f64,
    /// Only products count.
    pub flops: f64,
    /// For a product, the dtype of its first factor.
    pub product: Option<DType>,
}

impl Work {
    pub fn of(node: &Node) -> Self {
        let size = |tensor: &Tensor| tensor.bytes() as f64;
        let all: f64 = node.tensors().map(size).sum();
        let results = node.output().len() as f64;
        // All the traffic, where only a share of one tensor is touched.
        let partly = |tensor: &Tensor, share: f64| all - size(tensor) * (1.0 - share.min(1.0));
        let share = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
        let moving = |bytes| Self { bytes, ..Self::default() };
        let product = |bytes, first: &Tensor, terms: f64| Self {
            bytes,
            flops: 2.0 * terms,
            product: Some(first.dtype),
        };
        match node.op() {
            Ok(Op::MulMat { w, .. }) => product(all, w, results * w.row_len() as f64),
            Ok(Op::OutProd { a, .. }) => product(all, a, results * a.shape[a.rank() - 2] as f64),
            Ok(Op::Conv2d { w, .. }) => product(all, w, results * share(w.len(), w.shape[0])),
            Ok(Op::MulMatId { w, ids, .. }) => {
                let unchosen = (1.0 - share(1, w.shape[0])).powf(ids.len() as f64);
                product(partly(w, 1.0 - unchosen), w, results * w.row_len() as f64)
            }
            Ok(
                Op::FlashAttn { q, k, v, ranges, .. } | Op::FlashAttnBack { q, k, v, ranges, .. },
            ) => {
                // The gradient takes seven products where attention takes two.
                let passes = if node.op == "flash_attn" { 1.0 } else { 3.5 };
                let (tokens, keys) = (q.shape[1], k.shape[1]);
                let visible = ranges.map_or(1.0, |_| share(tokens, keys).clamp(VISIBLE_SHARE, 1.0));
                let terms =
                    q.rows() as f64 * keys as f64 * visible * (k.row_len() + v.row_len()) as f64;
                product(all - (size(k) + size(v)) * (1.0 - visible), k, passes * terms)
            }
            Ok(Op::GatedDeltaNet { q, .. }) => product(all, q, 3.0 * results * q.row_len() as f64),
            Ok(Op::GetRows { table, ids }) => moving(partly(table, share(ids.len(), table.rows()))),
            Ok(Op::SetRows { dst, ids, .. }) => {
                moving(partly(dst, share(ids.len(), dst.rows())) - size(dst))
            }
            Ok(Op::Argsort { x, .. }) => moving(all * (x.row_len().max(2) as f64).log2()),
            _ => moving(all),
        }
    }
}
