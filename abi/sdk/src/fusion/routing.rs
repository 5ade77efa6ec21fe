//! The choice of experts, as one pattern.

use super::{Matcher, require};
use crate::{DType, Node, Op, Refusal, Tensor, Unary};

/// What turns logits into scores, or the chosen scores into shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum RoutingStep {
    /// They stay as they are.
    Nothing,
    /// Over the row.
    SoftMax,
    /// Only for scores.
    Sigmoid,
    /// Only for shares: by the row's total.
    Division,
}

/// A group of nodes that chooses experts for each token, and gives each its share:
///
/// ```text
/// [soft_max | sigmoid] [add] top_k get_rows [soft_max | sum_rows [clamp] div] [scale]
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Routing<'a> {
    /// Dense f32, with a row for each token.
    pub logits: &'a Tensor,
    /// From logits to scores.
    pub scoring: RoutingStep,
    /// One dense f32 row. It counts for the choice alone: `get_rows` reads the scores without it.
    pub bias: Option<&'a Tensor>,
    /// The first result.
    pub ids: &'a Tensor,
    /// From the chosen scores to shares.
    pub sharing: RoutingStep,
    /// The least that a [division](RoutingStep::Division) divides by.
    pub least_total: f32,
    /// What the shares are multiplied by at the end.
    pub factor: f32,
    /// The second result.
    pub shares: &'a Tensor,
}

impl<'a> Routing<'a> {
    /// The groups that begin at `start` and may be one, the longest first.
    pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
        let is = |node: usize, op: &str| !matcher.is_fused(node) && matcher.nodes()[node].op == op;
        if !["soft_max", "sigmoid", "add", "top_k"].iter().any(|op| is(start, op)) {
            return Vec::new();
        }
        // Each node reads the one before it.
        let mut group = vec![start];
        for op in ["add", "top_k", "get_rows", "soft_max", "sum_rows", "clamp", "div", "scale"] {
            let readers = matcher.readers(group[group.len() - 1], 0);
            group.extend(readers.iter().find(|&&reader| is(reader, op)));
        }
        let shortest = group.iter().position(|&node| is(node, "get_rows")).unwrap_or(group.len());
        (shortest..group.len()).rev().map(|last| group[..=last].to_vec()).collect()
    }

    /// Reads a group, which must be the pattern and nothing more.
    pub fn of(nodes: &'a [&'a Node]) -> Result<Self, Refusal> {
        let mut nodes = Unread(nodes);
        let Choice { scoring, logits, bias, ids, chosen_scores } = choice(&mut nodes)?;
        let (sharing, least_total, mut shares) = sharing(&mut nodes, chosen_scores, ids.row_len())?;
        let mut factor = 1.0;
        if let Some(node) = nodes.take("scale") {
            let Op::Unary { f: Unary::Scale { scale, bias: 0.0 }, x } = node.op()? else {
                return Err(Refusal::NoKernel);
            };
            require(x.is_reshape_of(shares))?;
            (shares, factor) = (node.output(), scale);
        }
        require(nodes.0.is_empty())?;
        Ok(Self { logits, scoring, bias, ids, sharing, least_total, factor, shares })
    }
}

/// The nodes of a group that have not been read yet.
struct Unread<'a>(&'a [&'a Node]);

impl<'a> Unread<'a> {
    fn take(&mut self, op: &str) -> Option<&'a Node> {
        let (&first, rest) = self.0.split_first().filter(|(first, _)| first.op == op)?;
        self.0 = rest;
        Some(first)
    }

    fn expect(&mut self, op: &str) -> Result<&'a Node, Refusal> {
        self.take(op).ok_or(Refusal::NoKernel)
    }
}

fn input(node: &Node, index: usize) -> Result<&Tensor, Refusal> {
    node.inputs[index].as_ref().ok_or(Refusal::NoKernel)
}

/// Requires `view` to be the values of `source`, in rows of `len`.
fn in_rows(view: &Tensor, source: &Tensor, len: usize) -> Result<(), Refusal> {
    require(view.is_reshape_of(source) && view.row_len() == len)
}

/// The input of a `soft_max` that has no mask and no scale.
fn plain_soft_max(node: &Node) -> Result<&Tensor, Refusal> {
    match node.op()? {
        Op::SoftMax { x, mask: None, scale: 1.0 } => Ok(x),
        _ => Err(Refusal::NoKernel),
    }
}

/// What comes before `get_rows`, and that node's result.
struct Choice<'a> {
    scoring: RoutingStep,
    logits: &'a Tensor,
    bias: Option<&'a Tensor>,
    ids: &'a Tensor,
    chosen_scores: &'a Tensor,
}

fn choice<'a>(nodes: &mut Unread<'a>) -> Result<Choice<'a>, Refusal> {
    let scored = match (nodes.take("soft_max"), nodes.take("sigmoid")) {
        (Some(node), None) => Some((RoutingStep::SoftMax, plain_soft_max(node)?, node.output())),
        (None, Some(node)) => Some((RoutingStep::Sigmoid, input(node, 0)?, node.output())),
        (None, None) => None,
        _ => return Err(Refusal::NoKernel),
    };
    let (add, top_k, get_rows) =
        (nodes.take("add"), nodes.expect("top_k")?, nodes.expect("get_rows")?);
    let first = input(add.unwrap_or(top_k), 0)?;
    let (scoring, logits, scores) = scored.unwrap_or((RoutingStep::Nothing, first, first));
    let (experts, ids, table) = (logits.row_len(), top_k.output(), input(get_rows, 0)?);

    let bias = add.map(|add| add.other_input(scores)).transpose()?;
    let is_dense_f32 = |tensor: &Tensor| tensor.dtype == DType::F32 && tensor.is_contiguous();
    require(is_dense_f32(logits) && bias.is_none_or(is_dense_f32))?;
    require(bias.is_none_or(|bias| bias.len() == experts && bias.row_len() == experts))?;
    in_rows(input(top_k, 0)?, add.map_or(scores, Node::output), experts)?;
    in_rows(table, scores, 1)?;
    in_rows(input(get_rows, 1)?, ids, ids.row_len())?;
    require(table.shape[table.rank() - 2] == experts)?;
    Ok(Choice { scoring, logits, bias, ids, chosen_scores: get_rows.output() })
}

/// How the chosen scores become shares, the least that they are divided by, and the result.
fn sharing<'a>(
    nodes: &mut Unread<'a>,
    scores: &'a Tensor,
    used: usize,
) -> Result<(RoutingStep, f32, &'a Tensor), Refusal> {
    if let Some(node) = nodes.take("soft_max") {
        in_rows(plain_soft_max(node)?, scores, used)?;
        return Ok((RoutingStep::SoftMax, 0.0, node.output()));
    }
    let Some(sum) = nodes.take("sum_rows") else { return Ok((RoutingStep::Nothing, 0.0, scores)) };
    in_rows(input(sum, 0)?, scores, used)?;
    let (mut total, mut least) = (sum.output(), f32::NEG_INFINITY);
    if let Some(clamp) = nodes.take("clamp") {
        let Op::Unary { f: Unary::Clamp { min, max: f32::INFINITY }, x } = clamp.op()? else {
            return Err(Refusal::NoKernel);
        };
        require(x.is_reshape_of(total))?;
        (total, least) = (clamp.output(), min);
    }
    let div = nodes.expect("div")?;
    let (dividend, divisor) = (input(div, 0)?, input(div, 1)?);
    in_rows(dividend, scores, used)?;
    in_rows(divisor, total, 1)?;
    require(dividend.outer_shape() == divisor.outer_shape())?;
    Ok((RoutingStep::Division, least, div.output()))
}
