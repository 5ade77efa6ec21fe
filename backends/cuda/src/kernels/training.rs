//! The gradients that are sums, the loss, and the optimisers.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor, TensorType};

use super::movement::fill;
use super::rows::{Operand, sums};
use super::walk::{Walk, has_aligned_runs};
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
            .needs_cache()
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
    let classes = logits.row_len();
    let threads = classes.div_ceil(16).next_power_of_two().clamp(32, 1024);
    let launch = Launch::new("cross_entropy", rows, threads)
        .needs_cache()
        .dtype("X", logits.dtype)
        .constant("VECTORS", has_aligned_runs(logits))
        .constant("GIVES_GRADIENT", grad.is_some())
        .view("logits", logits)
        .read("targets", targets)
        .uint("classes", classes);
    if grad.is_some() {
        kernel.push(launch.write("out", out));
        return Ok(kernel);
    }
    let ty = TensorType::new(DType::F32, [rows]);
    let losses = kernel.scratch(ty.bytes());
    kernel.push(launch.write("out", &losses));
    kernel.push(sums(&ty, Operand::dense(losses, &ty), out, caps));
    Ok(kernel)
}

/// `opt_step_sgd` or `opt_step_adamw`.
pub fn update(node: &Node) -> Selection {
    /// The parameters of a thread.
    const EACH: usize = 4;
    let launch = Launch::over("update", node.output().len().div_ceil(EACH))
        .needs_cache()
        .constant("EACH", EACH)
        .constant("ADAMW", node.outputs.len() > 1);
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
        .dtype("GRAD", grad.dtype)
        .view("grad", grad)
        .view("rate", rate)
        .view("factor", factor)
        .write("param", node.output())
        .float("weight_decay", weight_decay)
        .array("moments", 2, (1..).zip(betas).map(moment).collect())
        .nested("walk", Walk::new(&grad.shape, [&grad.strides]).fields())
        .into())
}
