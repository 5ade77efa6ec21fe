//! Folds the nodes around products into them.
//!
//! ```text
//!                        ┌─ product ─ add or add_id
//! rms_norm ─ mul ─┐      ├─ product ─ rope ─ set_rows     (either, or both)
//!                 └─ x ──┼─ product ─ opt_step_sgd
//!                        ├─ product ─┐
//!                        └─ product ─┴─ GLU
//! ```
//!
//! [`candidates`] proposes groups, the largest first. [`select`] refuses what the kernel for their
//! shapes cannot do.

use opdock_sdk::ops::RopePairs;
use opdock_sdk::{Binary, DType, Matcher, Node, Op, Refusal, Tensor};

use super::{Descent, Epilogue, Glu, Norm, Product};
use crate::driver::adapter::Caps;
use crate::kernels::rope::Rotation;
use crate::kernels::rows::{self, Gained};
use crate::kernels::stride;
use crate::launch::{Selection, View, require};

const PRODUCTS: [&str; 3] = ["mul_mat", "mul_mat_id", "out_prod"];

/// Groups that begin with the node `start`.
pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let op = |node: usize| matcher.nodes()[node].op.as_str();
    let head = match matcher.chain(start, ["rms_norm", "mul"]) {
        Some(norm) => norm.to_vec(),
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
        let follow = |&node: &usize| {
            // After the first, a tail counts only on the way to a rotation or a cache.
            let is_late = |next: &&str| ["rope", "set_rows"].contains(next);
            let mut allowed =
                tails.iter().copied().filter(|next| products.contains(&node) || is_late(next));
            allowed.find_map(|next| matcher.next(node, next)).filter(|_| op(node) != "set_rows")
        };
        let chains =
            products.iter().flat_map(|&product| std::iter::successors(Some(product), follow));
        let mut group: Vec<_> = head.iter().copied().chain(chains).collect();
        group.sort_unstable();
        group.dedup();
        group
    };
    // Kernels take all of these, or stop short of the rotations, or of the GLUs too.
    let tails = ["add", "add_id", "swiglu", "geglu", "reglu", "set_rows", "rope"];
    let descent = matcher.chain(start, ["out_prod", "opt_step_sgd"]);
    let mut groups = Vec::from_iter(descent.map(Vec::from));
    for products in [&products[..], &[first]] {
        groups.extend([7, 6, 5, 2, 0].map(|kinds| group(products, &tails[..kinds])));
    }
    groups.dedup();
    groups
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
            // The group's products may run side by side, so none can read another's result.
            require(group.iter().all(|other| other.output().storage != tensor.storage))?;
            let product = &mut products[index];
            let m = product.m();
            require(is_bare(product) && out.len() == product.out.len() && out.row_len() == m)?;
            require(
                tensor.dtype == DType::F32 && tensor.row_len() == m && tensor.has_contiguous_rows(),
            )?;
            let pitch = match tensor.len() {
                len if len == out.len() && tensor.is_contiguous() => 4 * m,
                len if len == m => 0,
                len if len == out.len() && tensor.rank() == 2 => stride(tensor, 1),
                _ => return Err(Refusal::Strides),
            };
            product.epilogue.addend = View::from(tensor).with_strides(&[pitch, 0, 4]);
            index
        }
        Op::AddId { x, bias, ids } => {
            let index = producer(products, x)?;
            let product = &mut products[index];
            require(is_bare(product) && x == product.out && product.ids == Some(ids))?;
            require(
                bias.dtype == DType::F32
                    && bias.has_contiguous_rows()
                    && bias.shape[0] == product.w.shape[0],
            )?;
            product.epilogue.addend = View::from(bias).with_strides(&[0, stride(bias, 1), 4]);
            index
        }
        Op::Binary { f, a, b } => {
            let up = products.remove(producer(products, b)?);
            let index = producer(products, a)?;
            let gate = &mut products[index];
            require(is_bare(gate) && is_bare(&up) && a.shape == b.shape)?;
            require(
                (&gate.w.ty, gate.w.layout, &gate.x, gate.ids, gate.precise)
                    == (&up.w.ty, up.w.layout, &up.x, up.ids, up.precise),
            )?;
            gate.epilogue.glu = Some((Glu::of(f).ok_or(Refusal::NoKernel)?, up.w));
            index
        }
        Op::Rope { .. } => {
            let (rotation, x, pairs) = Rotation::of(node)?;
            let index = producer(products, x)?;
            let product = &mut products[index];
            require(pairs == RopePairs::Adjacent && x.row_len().is_multiple_of(2))?;
            require(
                x.shape[0] == product.result_rows() && product.epilogue.rope.positions.is_none(),
            )?;
            require(product.epilogue.scatter.is_none())?;
            product.epilogue.rope = rotation;
            index
        }
        Op::SetRows { dst, src, ids } => {
            let index = producer(products, src)?;
            let product = &mut products[index];
            let Epilogue { scatter: None, .. } = product.epilogue else {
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
        Op::OptStepSgd { grad, rate, factor, weight_decay, .. } => {
            let index = producer(products, grad)?;
            let uses = group.iter().flat_map(|node| node.tensors());
            require(uses.filter(|tensor| tensor.storage == out.storage).count() == 2)?;
            require(is_bare(&products[index]) && out.is_contiguous())?;
            products[index].epilogue.descent = Some(Descent { rate, factor, weight_decay });
            index
        }
        _ => return Err(Refusal::NoKernel),
    };
    require(out.dtype == DType::F32 || products[index].epilogue.scatter.is_some())?;
    products[index].out = out;
    Ok(())
}

/// The norm that `nodes` begin with, if they do, and their products.
fn parse<'a>(nodes: &[&'a Node]) -> Result<(Option<Norm<'a>>, Vec<Product<'a>>), Refusal> {
    let (norm, rest) = match *nodes {
        [norm, mul, ref rest @ ..] if norm.op == "rms_norm" => {
            (Some((Gained::of([norm, mul])?, mul.output())), rest)
        }
        _ => (None, nodes),
    };
    let mut products = Vec::new();
    for &node in rest {
        let Some(mut product) = Product::of(node) else {
            fold(&mut products, node, nodes)?;
            continue;
        };
        if let Some((Gained { x, gain, .. }, result)) = norm {
            let len = x.row_len();
            require(x.is_contiguous() && gain.is_contiguous())?;
            require([gain.len(), gain.row_len(), product.x.row_len()] == [len; 3])?;
            require(product.x.is_reshape_of(result) && !product.outer)?;
            product.x = Tensor { ty: product.x.ty, strides: product.x.strides, ..x.clone() };
        }
        products.push(product);
    }
    require(
        products
            .iter()
            .all(|product| (&product.x, product.ids) == (&products[0].x, products[0].ids)),
    )?;
    Ok((norm.map(|(Gained { gain, eps, .. }, _)| Norm { gain, eps, result: None }), products))
}

/// The kernel of a group from [`candidates`]. It does not write the norm's result.
pub fn select(nodes: &[&Node], caps: &Caps) -> Selection {
    let (norm, products) = parse(nodes)?;
    super::products(norm, &products, caps)
}

/// As [`select`], where other nodes need the result of the norm too. It is written alongside, so
/// that these products need not wait for it.
pub fn select_with_norm(nodes: &[&Node], caps: &Caps) -> Selection {
    let (Some(norm), products) = parse(nodes)? else { return Err(Refusal::NoKernel) };
    super::products(Some(Norm { result: Some(nodes[1].output()), ..norm }), &products, caps)
        .or_else(|_| {
            let mut kernel = super::products(Some(norm), &products, caps)?;
            kernel.launches.extend(rows::gained(nodes, false, caps)?.launches);
            Ok(kernel)
        })
}
