//! Neighbouring elementwise ops on dense f32 tensors, and the sums of the last, as one pass over
//! memory: the host's side of shaders/cuda/formula.cu. Backward passes are full of these.

use std::fmt::Write;

use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor};

use super::elementwise::function_of;
use super::walk::WIDEST;
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Kernel, Launch, Memory, Params, Selection, Span, require};

const MOST_NODES: usize = 8;
const THREADS: usize = 256;
/// The values that a thread loads at once.
const RUN: usize = 4;
/// Shorter tensors are not worth a kernel of their own.
const LEAST_LEN: usize = 4096;

/// The codes of formula.cu.
#[derive(Clone, Copy, PartialEq)]
enum Sums {
    None,
    All,
    Rows,
    Columns,
}

/// What a node sums, and how.
fn sums_of(node: &Node) -> Option<(Sums, &Tensor)> {
    match node.op().ok()? {
        Op::Sum { x } => Some((Sums::All, x)),
        Op::SumRows { x } => Some((Sums::Rows, x)),
        Op::RepeatBack { grad, .. } => {
            is_row_of(node.output(), grad).then_some((Sums::Columns, grad))
        }
        _ => None,
    }
}

fn is_row_of(row: &Tensor, matrix: &Tensor) -> bool {
    [row.len(), row.row_len()] == [matrix.row_len(); 2]
}

/// Runs of nodes from `start` on, the longest first.
pub fn candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let nodes = matcher.nodes();
    let joins = |&index: &usize| !matcher.is_fused(index) && function_of(&nodes[index - 1]).is_ok();
    let lasts = Vec::from_iter((start + 1..nodes.len().min(start + MOST_NODES)).take_while(joins));
    lasts.into_iter().rev().map(|last| (start..=last).collect()).collect()
}

/// The tensors that a formula reads and computes, in the order of formula.cu's `v`.
struct Values<'a> {
    inputs: Vec<&'a Tensor>,
    computed: Vec<&'a Tensor>,
}

impl<'a> Values<'a> {
    fn of(steps: &[&'a Node], summed: Option<&'a Tensor>) -> Self {
        let computed = Vec::from_iter(steps.iter().map(|node| node.output()));
        let mut inputs = Vec::new();
        for input in steps.iter().flat_map(|node| node.inputs.iter().flatten()).chain(summed) {
            if computed.iter().all(|it| it.storage != input.storage) && !inputs.contains(&input) {
                inputs.push(input);
            }
        }
        Self { inputs, computed }
    }

    fn len(&self) -> usize {
        self.inputs.len() + self.computed.len()
    }

    fn index(&self, tensor: &Tensor) -> Result<usize, Refusal> {
        let computed = self.computed.iter().position(|value| tensor.is_reshape_of(value));
        let input = || self.inputs.iter().position(|&input| input == tensor);
        computed.map(|index| self.inputs.len() + index).or_else(input).ok_or(Refusal::NoKernel)
    }
}

/// The launch for a matrix, with where its sums go.
fn over_matrix(
    kernel: &mut Kernel,
    matrix: &Tensor,
    sums: Sums,
    inputs: usize,
    caps: &Caps,
) -> Result<Launch, Refusal> {
    let (rows, row_runs, runs) = (matrix.rows(), matrix.row_len() / RUN, matrix.len() / RUN);
    let batch = if inputs > 2 { 2 } else { 4 };
    let lanes = row_runs.div_ceil(batch).next_power_of_two().min(32);
    let (pieces, strips, enough) =
        (runs.div_ceil(batch * THREADS), row_runs.div_ceil(8), 4 * caps.cores);
    // The grid, and the counters and the floats of its partial sums.
    let ([blocks, shares], counters, partials) = match sums {
        Sums::None => ([pieces, 1], 0, 0),
        Sums::All => ([pieces.min(enough), 1], 1, enough),
        Sums::Rows => ([(rows * lanes).div_ceil(THREADS), 1], 0, 0),
        Sums::Columns => {
            let shares = enough.div_ceil(strips).min(rows.div_ceil(32 * batch));
            ([strips, shares], strips, 32 * strips * shares)
        }
    };
    // A few long rows, or a few rows of many columns, would leave most threads idle.
    require(sums != Sums::Rows || row_runs <= 256 || blocks >= caps.cores)?;
    require(sums != Sums::Columns || rows >= 32)?;
    require(runs < 1 << 30)?;
    // Scratch is shared with other kernels, and would keep the sums of many tensors from overlapping.
    let own = |bytes| Span { memory: Memory::Counters, bytes };
    let partials = match sums {
        Sums::None | Sums::Rows => None,
        Sums::All => Some(own(4..4 + 4 * partials)),
        Sums::Columns => Some(kernel.scratch(4 * partials)),
    };
    let counters = (counters > 0).then(|| own(0..4 * counters));
    Ok(Launch::new("formula", blocks, THREADS)
        .times(shares)
        .needs_cache()
        .constant("BOUNDS", THREADS)
        .constant("BATCH", batch)
        .constant("ENDING", sums as usize)
        .write_optional("counters", counters)
        .write_optional("partials", partials)
        .uint("rows", rows)
        .uint("row_runs", row_runs)
        .uint("runs", runs)
        .uint("lanes", lanes))
}

/// The kernel of a group from [`candidates`], or of a sum alone. `needed` has a bit for each node
/// whose result must be written.
pub fn select(nodes: &[&Node], needed: u32, caps: &Caps) -> Selection {
    let last = nodes[nodes.len() - 1];
    let (sums, summed) = sums_of(last).unzip();
    require(sums.is_some() || function_of(last).is_ok())?;
    let steps = &nodes[..nodes.len() - usize::from(sums.is_some())];
    let (values, matrix) = (Values::of(steps, summed), summed.unwrap_or(last.output()));
    let is_dense = |tensor: &&Tensor| {
        tensor.dtype == DType::F32 && tensor.is_contiguous() && tensor.offset.is_multiple_of(WIDEST)
    };
    require(matrix.len() >= LEAST_LEN && matrix.row_len().is_multiple_of(RUN))?;
    require(values.inputs.iter().chain(&values.computed).all(is_dense))?;
    require(summed.map_or(Ok(values.len() - 1), |x| values.index(x))? == values.len() - 1)?;

    let (mut formula, mut results, mut single_rows) = (String::new(), Vec::new(), 0);
    let mut all_attrs = Vec::new();
    for (index, node) in steps.iter().enumerate() {
        let (out, attrs) = (node.output(), function_of(node)?);
        require(out.len() == matrix.len())?;
        let mut operands = Vec::new();
        for input in node.inputs.iter().flatten() {
            let operand = values.index(input)?;
            if input.len() != out.len() {
                require(is_row_of(input, out) && is_row_of(input, matrix))?;
                single_rows |= 1 << operand;
            }
            operands.push(operand);
        }
        let (value, x, y) =
            (values.inputs.len() + index, operands[0], operands[operands.len() - 1]);
        let attr = |which| format!("p.attrs[{index}].{which}");
        let _ = write!(
            formula,
            "v[{value}] = op_{}(F32, v[{x}], v[{y}], {}, {}); ",
            node.op,
            attr("first"),
            attr("second")
        );
        all_attrs.push(Fields::default().float("first", attrs[0]).float("second", attrs[1]));
        if needed >> index & 1 == 1 {
            let _ = write!(formula, "put({}, v[{value}]); ", results.len());
            results.push(Fields::default().write("start", out));
        }
    }
    let (mut kernel, result_count) = (Kernel::default(), results.len());
    // C has no empty arrays.
    results.push(Fields::default().write_optional("start", None::<Span>));
    all_attrs.push(Fields::default().float("first", 0.0).float("second", 0.0));
    let inputs = Vec::from_iter(values.inputs.iter().map(|&x| Fields::default().read("start", x)));
    let launch = over_matrix(&mut kernel, matrix, sums.unwrap_or(Sums::None), inputs.len(), caps)?
        .constant("FORMULA", formula)
        .constant("INPUTS", inputs.len())
        .constant("VALUES", values.len())
        .constant("RESULTS", result_count)
        .constant("SINGLE_ROWS", single_rows)
        .array("inputs", inputs.len(), inputs)
        .array("results", results.len(), results)
        .array("attrs", all_attrs.len(), all_attrs)
        .write_optional("sums", sums.map(|_| last.output()));
    kernel.push(launch);
    Ok(kernel)
}
