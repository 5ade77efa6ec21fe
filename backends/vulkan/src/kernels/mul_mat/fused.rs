//! Folds the nodes around products into them.
//!
//! ```text
//!                        ┌─ product ─ add or add_id
//! rms_norm ─ mul ─┐      ├─ product ─ rope ─ set_rows     (either, or both)
//!                 ├─ x ──┼─ product ─┐
//!             GLU ┘      └─ product ─┴─ GLU
//! ```
//!
//! [`candidates`] proposes groups, the largest first. [`select`] refuses what the kernel for their
//! shapes cannot do.

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Binary, DType, Matcher, Node, Op, Refusal, Tensor};

use super::problem::MAX_SPLIT_LEN;
use super::{Addend, Epilogue, Glu, Product, Prologue, Rotation};
use crate::dispatch::{Selection, require};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{Access, Operand, stride};
use crate::kernels::rows::{self, Norm};

const PRODUCTS: [&str; 3] = ["mul_mat", "mul_mat_id", "out_prod"];
const GLUS: [&str; 3] = ["swiglu", "geglu", "reglu"];

/// Groups that begin with the node `start`.
pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let op = |node: usize| matcher.nodes()[node].op.as_str();
    let head = match matcher.chain(start, ["rms_norm", "mul"]) {
        Some(norm) => norm.to_vec(),
        None if GLUS.contains(&op(start)) => vec![start],
        None if PRODUCTS.contains(&op(start)) => Vec::new(),
        None => return Vec::new(),
    };
    let readers = head
        .last()
        .map_or_else(|| matcher.siblings(start, 1), |&last| matcher.readers(last, 0).to_vec());
    let products: Vec<_> = readers
        .into_iter()
        .filter(|&node| PRODUCTS.contains(&op(node)) && !matcher.is_fused(node))
        .collect();
    let Some(&first) = products.first() else { return Vec::new() };

    let group = |products: &[usize], tails: &[&str]| {
        let next = |&node: &usize| tails.iter().find_map(|op| matcher.next(node, op));
        let chains = products.iter().flat_map(|&product| {
            let tail = next(&product);
            let store = tail
                .filter(|&tail| op(tail) == "rope")
                .and_then(|rope| matcher.next(rope, "set_rows"));
            [Some(product), tail, store].into_iter().flatten()
        });
        let mut group: Vec<_> = head.iter().copied().chain(chains).collect();
        group.sort_unstable();
        group.dedup();
        group
    };
    // Kernels take all of these, or those up to the GLUs, or only the additions.
    let tails = ["add", "add_id", "swiglu", "geglu", "reglu", "rope", "set_rows"];
    let mut groups = Vec::new();
    for products in [&products[..], &[first]] {
        groups.extend([7, 5, 2, 0].map(|kinds| group(products, &tails[..kinds])));
    }
    groups.dedup();
    groups
}

/// Whether the shaders can read it as dense rows, eight values at a time.
fn is_dense(tensor: &Tensor) -> bool {
    tensor.is_contiguous()
        && Operand::new(tensor).is_ok_and(|operand| operand.access == Access::Vectors)
}

/// The prologue that `nodes` begin with, the tensor that it reads, and the nodes that it covers.
fn prologue<'a>(nodes: &[&'a Node]) -> Result<(Prologue<'a>, Option<&'a Tensor>, usize), Refusal> {
    let is_whole =
        |x: &Tensor, result: &Tensor| is_dense(x) && x.dtype == DType::F32 && x.ty == result.ty;
    match (nodes[0].op()?, nodes.get(1).map(|node| node.op()).transpose()?) {
        (Op::RmsNorm { x, eps }, Some(Op::Binary { f: Binary::Mul, a, b })) => {
            let normed = nodes[0].output();
            let (input, gain) = if a.storage == normed.storage { (a, b) } else { (b, a) };
            require(input == normed && is_whole(x, nodes[1].output()))?;
            require(is_dense(gain) && (gain.len(), gain.row_len()) == (x.row_len(), x.row_len()))?;
            Ok((Prologue::Norm { gain, eps }, Some(x), 2))
        }
        (Op::Binary { f, a, b }, _) => {
            require(is_whole(a, nodes[0].output()) && is_whole(b, nodes[0].output()))?;
            Ok((Prologue::Glu { f: Glu::of(f).ok_or(Refusal::NoKernel)?, up: b }, Some(a), 1))
        }
        _ => Ok((Prologue::None, None, 0)),
    }
}

/// The index of the product whose result `input` is, whole and in order.
fn producer(products: &[Product], input: &Tensor) -> Result<usize, Refusal> {
    products.iter().position(|product| input.is_reshape_of(product.out)).ok_or(Refusal::NoKernel)
}

/// Folds `node` into the product whose result it reads.
fn fold<'a>(
    products: &mut Vec<Product<'a>>,
    node: &'a Node,
    group: &[&Node],
) -> Result<(), Refusal> {
    let out = node.output();
    let is_bare = |product: &Product| product.out == product.node.output();
    let index = match node.op()? {
        Op::Binary { f: Binary::Add, a, b } => {
            let (index, tensor) = producer(products, a)
                .map(|index| (index, b))
                .or_else(|_| producer(products, b).map(|index| (index, a)))?;
            let product = &mut products[index];
            let m = product.m();
            require(is_bare(product) && out.len() == product.out.len() && out.row_len() == m)?;
            require(
                tensor.dtype == DType::F32 && tensor.row_len() == m && tensor.has_contiguous_rows(),
            )?;
            let pitch = match tensor.len() {
                len if len == out.len() && tensor.is_contiguous() => m,
                len if len == m => 0,
                len if len == out.len() && tensor.rank() == 2 => stride(tensor, 1) / 4,
                _ => return Err(Refusal::Strides),
            };
            product.epilogue.addend = Some(Addend { tensor, pitch, per_expert: false });
            index
        }
        Op::AddId { x, bias, ids } => {
            let index = producer(products, x)?;
            let product = &mut products[index];
            require(
                is_bare(product)
                    && x == product.out
                    && product.ids == Some(ids)
                    && product.k() <= MAX_SPLIT_LEN,
            )?;
            require(
                bias.dtype == DType::F32
                    && bias.has_contiguous_rows()
                    && bias.shape[0] == product.w.shape[0],
            )?;
            product.epilogue.addend =
                Some(Addend { tensor: bias, pitch: stride(bias, 1) / 4, per_expert: true });
            index
        }
        Op::Binary { f, a, b } => {
            let up = products.remove(producer(products, b)?);
            let index = producer(products, a)?;
            let gate = &mut products[index];
            require(is_bare(gate) && is_bare(&up) && a.shape == b.shape)?;
            require(
                (&gate.w.ty, &gate.w.strides, &gate.x, gate.ids, gate.precise)
                    == (&up.w.ty, &up.w.strides, &up.x, up.ids, up.precise),
            )?;
            gate.epilogue.glu = Some((Glu::of(f).ok_or(Refusal::NoKernel)?, up.w));
            index
        }
        Op::Rope { x, positions, factors, base, pairs: RopePairs::Adjacent, dims, freq_scale } => {
            let index = producer(products, x)?;
            let (product, head_len) = (&mut products[index], x.row_len());
            require(
                is_bare(product)
                    && x.shape[0] == product.result_rows()
                    && head_len.is_multiple_of(2),
            )?;
            require(
                positions.is_contiguous()
                    && factors.is_none_or(|f| f.dtype == DType::F32 && f.is_contiguous()),
            )?;
            let dims = dims.unwrap_or(head_len);
            product.epilogue.rope =
                Some(Rotation { positions, factors, head_len, dims, base, freq_scale });
            index
        }
        Op::SetRows { dst, src, ids } => {
            let index = producer(products, src)?;
            let product = &mut products[index];
            let Epilogue { addend: None, glu: None, scatter: None, .. } = product.epilogue else {
                return Err(Refusal::NoKernel);
            };
            let uses = group
                .iter()
                .flat_map(|node| node.tensors())
                .filter(|tensor| tensor.storage == dst.storage);
            require(
                uses.count() == 2
                    && dst.dtype.is_float()
                    && dst.is_contiguous()
                    && src.row_len() == product.m(),
            )?;
            product.epilogue.scatter = Some((node, ids));
            index
        }
        _ => return Err(Refusal::NoKernel),
    };
    require(out.dtype == DType::F32 || products[index].epilogue.scatter.is_some())?;
    products[index].out = out;
    Ok(())
}

/// The kernel of a group from [`candidates`]. It does not write the prologue's result.
pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    let (prologue, source, covered) = prologue(nodes)?;
    let mut products = Vec::new();
    for &node in &nodes[covered..] {
        let Some(mut product) = Product::of(node) else {
            fold(&mut products, node, nodes)?;
            continue;
        };
        if let Some(source) = source {
            let result = nodes[covered - 1].output();
            require(product.x.is_reshape_of(result) && product.x.row_len() == result.row_len())?;
            product.x = Tensor { ty: product.x.ty, strides: product.x.strides, ..source.clone() };
        }
        products.push(product);
    }
    super::products(prologue, &products, caps)
}

/// As [`select`], where other nodes need the result of the norm too. It is written alongside, so
/// that these products need not wait for it.
pub fn select_with_norm(nodes: &[&Node], caps: &Caps) -> Selection {
    let (Prologue::Norm { gain, eps }, Some(x), _) = prologue(nodes)? else {
        return Err(Refusal::NoKernel);
    };
    let (mut kernel, norm) =
        (select(nodes, caps)?, rows::norm(Norm::Rms, x, eps, Some(gain), nodes[1].output(), caps)?);
    require(norm.scratch_bytes == 0)?;
    kernel.dispatches.extend(norm.dispatches);
    Ok(kernel)
}
