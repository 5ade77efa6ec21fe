//! Finds the groups of nodes that go head by head, and reads such a group back.
//!
//! A chain is `[rms_norm → mul] → [rope] → [set_rows]`. A group is one chain, or neighbouring
//! chains that are independent and share their rotation and their ids.

use opdock_sdk::{DType, Fusion, Matcher, Node, Op, Refusal, Tensor};

use super::gained_norm;
use crate::kernels::rope::{self, Chain, Rotation};
use crate::program::Program;

/// Enough for a layer's queries, keys and values. All of a group's results are live at once.
const MAX_CHAINS: usize = 4;

/// Fuses the largest valid group that begins at `start`, if there is one.
pub fn fuse(matcher: &mut Matcher, start: usize) {
    if matcher.is_fused(start) {
        return;
    }
    let nodes = matcher.nodes();
    let (mut group, mut chain_ends) = (Vec::new(), Vec::new());
    for next in start..nodes.len() {
        if matcher.is_fused(next) || group.contains(&next) {
            continue;
        }
        let mut longer = [&group[..], &chain_from(matcher, next)].concat();
        while longer.len() > group.len() && elided(matcher, &longer).is_none() {
            longer.pop();
        }
        if longer.len() == group.len() {
            break;
        }
        group = longer;
        chain_ends.push(group.len());
        if chain_ends.len() == MAX_CHAINS {
            break;
        }
    }
    for group in chain_ends.into_iter().rev().filter(|&end| end > 1).map(|end| &group[..end]) {
        let elided = elided(matcher, group).unwrap_or_default();
        let ops: Vec<_> = group.iter().map(|&node| nodes[node].op.as_str()).collect();
        if matcher.fuse(Fusion::new(group, 0).with_label(ops.join("+")).with_elided(elided)) {
            return;
        }
    }
}

/// Adds the step of a group that [`fuse`] made.
pub fn select(group: &[&Node], program: &mut Program) -> Result<(), Refusal> {
    let (chains, rotation) = read(group).ok_or(Refusal::NoKernel)?;
    rope::chains(&chains, rotation, program)
}

/// The storages that a valid group never writes. No other node may need them.
fn elided(matcher: &Matcher, group: &[usize]) -> Option<Vec<u32>> {
    let members = Vec::from_iter(group.iter().map(|&node| &matcher.nodes()[node]));
    let (chains, _) = read(&members)?;
    let results = members.iter().map(|node| node.output());
    let unwritten = results.filter(|&result| chains.iter().all(|chain| chain.out != result));
    unwritten.map(|result| matcher.is_internal(result, group).then_some(result.storage)).collect()
}

/// `first` and its line of sole readers, as far as their ops could continue a chain.
fn chain_from(matcher: &Matcher, first: usize) -> Vec<usize> {
    let (mut chain, first_op) = (vec![first], &matcher.nodes()[first].op);
    let ops = ["rms_norm", "mul", "rope", "set_rows"].into_iter();
    for op in ops.skip_while(|op| op != first_op).skip(1) {
        chain.extend(matcher.next(chain[chain.len() - 1], op));
    }
    chain
}

/// The chains that a group amounts to, and their rotation, if it has the pattern.
fn read<'a>(group: &[&'a Node]) -> Option<(Vec<Chain<&'a Tensor>>, Option<Rotation<'a>>)> {
    let (mut chains, mut rotation, mut rest) = (Vec::new(), None, group);
    while !rest.is_empty() {
        chains.push(read_chain(&mut rest, &mut rotation)?);
    }
    let is_outside =
        |tensor: &Tensor| group.iter().all(|node| node.output().storage != tensor.storage);
    let gains = chains.iter().filter_map(|chain| chain.norm.map(|(_, gain)| gain));
    let factors = rotation.and_then(|rotation| rotation.factors);
    let is_independent =
        chains.iter().map(|chain| chain.x).chain(gains).chain(factors).all(is_outside);

    let tokens = rotation.map(|rotation| rotation.positions.len());
    let shares_tokens = |chain: &Chain<&Tensor>| match tokens {
        Some(tokens) => !chain.x.is_empty() && chain.x.rows().is_multiple_of(tokens),
        None => !chain.x.is_empty() && chains.len() == 1,
    };
    // A bad index is blamed on the first `set_rows`, so it has to be bad for all of them.
    let stores = Vec::from_iter(chains.iter().filter(|chain| chain.ids.is_some()));
    let agrees = |(index, store): (usize, &&Chain<&Tensor>)| {
        (store.ids, store.out.shape[0]) == (stores[0].ids, stores[0].out.shape[0])
            && stores[..index].iter().all(|earlier| earlier.out.storage != store.out.storage)
    };
    (is_independent && chains.iter().all(shares_tokens) && stores.iter().enumerate().all(agrees))
        .then_some((chains, rotation))
}

/// Takes one chain off the front of `rest`. Its `rope` sets `rotation`, or must agree with it.
fn read_chain<'a>(
    rest: &mut &[&'a Node],
    rotation: &mut Option<Rotation<'a>>,
) -> Option<Chain<&'a Tensor>> {
    let plain = |x, out| Chain { x, norm: None, rotates: false, ids: None, out };
    // Values that stay in registers must be ones that no store would have rounded.
    let continues = |chain: &Chain<&Tensor>, input: &Tensor| {
        input.dtype == DType::F32 && input.is_reshape_of(chain.out)
    };
    let mut chain = None;
    if let [norm, mul, after @ ..] = *rest
        && let Some((x, eps, gain)) = gained_norm(norm, mul)
    {
        (chain, *rest) = (Some(Chain { norm: Some((eps, gain)), ..plain(x, mul.output()) }), after);
    }
    if let [node, after @ ..] = *rest
        && let Some((x, own)) = Rotation::of(node)
        && chain.is_none_or(|chain| continues(&chain, x) && x.row_len() == chain.x.row_len())
    {
        (*rotation.get_or_insert(own) == own).then_some(())?;
        let out = node.output();
        (chain, *rest) =
            (Some(Chain { rotates: true, out, ..chain.unwrap_or(plain(x, out)) }), after);
    }
    if let [node, after @ ..] = *rest
        && let Ok(Op::SetRows { src, ids, .. }) = node.op()
        && let (out, width) = (node.output(), chain.map_or(src, |chain| chain.x).row_len())
        && chain.is_none_or(|chain| continues(&chain, src))
        && out.row_len().is_multiple_of(width)
        && width.is_multiple_of(out.dtype.block_len())
    {
        (chain, *rest) =
            (Some(Chain { ids: Some(ids), out, ..chain.unwrap_or(plain(src, out)) }), after);
    }
    chain
}
