//! The gradients that are sums, that of attention, the loss, and the optimisers.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor, TensorType};

use super::movement::fill;
use super::rows::{Operand, over_rows, sums};
use super::walk::Walk;
use super::{matrix_view, row_view};
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Kernel, Launch, Params, Selection, Span};

pub fn repeat_back(grad: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let passes = grad.tile_sums(&out.shape);
    let mut kernel = Kernel::default();
    let between = passes[1..].iter().map(|pass| kernel.scratch(pass.ty.bytes()));
    let spans = Vec::from_iter([Span::from(grad)].into_iter().chain(between).chain([out.into()]));
    for (pass, ends) in passes.into_iter().zip(spans.windows(2)) {
        let x = Operand::new(&ends[0], pass.ty.dtype, pass.strides);
        kernel.push(sums(&pass.ty, x, &ends[1], caps));
    }
    Ok(kernel)
}

pub fn get_rows_back(grad: &Tensor, ids: &Tensor, out: &Tensor) -> Selection {
    let (mut kernel, batch, columns) = (fill(0.0, out)?, ids.outer_shape(), grad.row_len());
    kernel.push(
        Launch::over("get_rows_back", 32 * ids.len() * columns.div_ceil(128))
            .view("grad", matrix_view(grad))
            .view("ids", row_view(ids))
            .write("table", out)
            .uint("count", ids.row_len())
            .uint("columns", columns)
            .size("table_rows", out.shape[batch.len()])
            .nested("walk", Walk::new(batch, [grad, ids, out].map(|x| &x.strides[..])).fields()),
    );
    Ok(kernel)
}

pub fn flash_attn_back(node: &Node) -> Selection {
    /// A warp holds six rows in its registers.
    const LONGEST_HEAD: usize = 1024;
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, .. } =
        node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let longest = q.row_len().max(v.row_len());
    if longest > LONGEST_HEAD {
        return Err(Refusal::because(format!("a head may hold at most {LONGEST_HEAD} values")));
    }
    let pass = |first: &Tensor, dv: Option<&Tensor>| {
        Launch::over("flash_attn/back", 32 * first.shape[0] * first.shape[1])
            .needs_cache()
            .constant("HOLDS_KEYS", dv.is_some())
            .constant("EACH", longest.div_ceil(32).next_power_of_two())
            .view("grad", grad)
            .view("q", q)
            .view("k", k)
            .view("v", v)
            .view("lse", lse)
            .view("delta", delta)
            .view("mask", mask)
            .view("ranges", ranges)
            .write("dq_or_dk", first)
            .write_optional("dv", dv)
            .uint("heads", q.shape[0])
            .uint("tokens", q.shape[1])
            .uint("depth", q.shape[2])
            .uint("groups", v.shape[0])
            .uint("keys", v.shape[1])
            .uint("width", v.shape[2])
            .float("scale", scale)
            .float("softcap", softcap)
    };
    let mut kernel = Kernel::from_iter([
        pass(&node.outputs[0], None),
        pass(&node.outputs[1], Some(&node.outputs[2])),
    ]);
    kernel.launches.iter_mut().for_each(|launch| launch.operations = 16 * q.len() * v.shape[1]);
    Ok(kernel)
}

/// The loss or, from the loss's `grad`, the gradient of the logits.
pub fn cross_entropy(
    grad: Option<&Tensor>,
    logits: &Tensor,
    labels: &Tensor,
    out: &Tensor,
    caps: &Caps,
) -> Selection {
    let (mut kernel, rows) = (Kernel::default(), labels.len());
    let targets = kernel.scratch(8 * rows);
    kernel.push(
        Launch::new("labels", 1, 1024)
            .view("labels", labels)
            .view("grad", grad)
            .write("targets", &targets)
            .uint("rows", rows)
            .uint("classes", logits.row_len()),
    );
    let x = Operand::broadcast(logits, &logits.shape);
    let operands = [Some(x), Some(Operand::new(targets, DType::I32, vec![8, 0]))];
    if grad.is_some() {
        kernel.push(over_rows("cross_entropy_back", logits, operands, 0.0, (out, out), caps));
        return Ok(kernel);
    }
    let ty = TensorType::new(DType::F32, [rows]);
    let losses = kernel.scratch(ty.bytes());
    kernel.push(over_rows("cross_entropy", logits, operands, 0.0, (&losses, &ty), caps));
    kernel.push(sums(&ty, Operand::dense(losses, &ty), out, caps));
    Ok(kernel)
}

/// `opt_step_sgd` or `opt_step_adamw`.
pub fn update(node: &Node) -> Selection {
    let launch = Launch::over("update", node.output().len());
    let (launch, grad, rate, factor, weight_decay, betas) = match node.op()? {
        Op::OptStepSgd { grad, rate, factor, weight_decay, .. } => (
            launch.view("step", None).float("eps", 0.0),
            grad,
            rate,
            factor,
            weight_decay,
            [0.0; 2],
        ),
        Op::OptStepAdamw { grad, rate, factor, weight_decay, step, beta1, beta2, eps, .. } => {
            let launch = launch.view("step", step).float("eps", eps);
            (launch, grad, rate, factor, weight_decay, [beta1, beta2])
        }
        _ => return Err(Refusal::NoKernel),
    };
    let moment = |(result, beta): (usize, f64)| {
        Fields::default()
            .write_optional("values", node.outputs.get(result))
            .float("old", beta as f32)
            .float("fresh", (1.0 - beta) as f32)
            .float("logarithm", beta.ln() as f32)
    };
    Ok(launch
        .view("grad", grad)
        .view("rate", rate)
        .view("factor", factor)
        .write("param", node.output())
        .float("weight_decay", weight_decay)
        .array("moments", 2, (1..).zip(betas).map(moment).collect())
        .nested("walk", Walk::new(&grad.shape, [&grad.strides]).fields())
        .into())
}
