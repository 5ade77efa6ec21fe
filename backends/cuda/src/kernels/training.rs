//! The gradients that are sums, the loss, and the optimisers.

use opdock_sdk::{DType, Matcher, Node, Op, Refusal, Tensor, TensorType};

use super::movement::fill;
use super::rows::{Operand, sums};
use super::walk::{Walk, has_aligned_runs};
use super::{matrix_view, row_view};
use crate::driver::adapter::Caps;
use crate::launch::{Fields, Kernel, Launch, Params, Selection, Span, require};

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

/// Appends labels.cu, and gives what it writes.
fn targets(kernel: &mut Kernel, labels: &Tensor, grad: Option<&Tensor>, classes: usize) -> Span {
    let targets = kernel.scratch(8 * labels.len());
    kernel.push(
        Launch::new("labels", 1, 1024)
            .view("labels", labels)
            .view("grad", grad)
            .write("targets", &targets)
            .uint("rows", labels.len())
            .uint("classes", classes),
    );
    targets
}

/// The `loss`, or from the loss's gradient that of the logits, or both.
pub fn cross_entropy(
    [logits, labels]: [&Tensor; 2],
    loss: Option<&Tensor>,
    gradients: Option<[&Tensor; 2]>,
    caps: &Caps,
) -> Selection {
    let (mut kernel, classes) = (Kernel::default(), logits.row_len());
    let ty = TensorType::new(DType::F32, [labels.len()]);
    let losses = loss.map(|_| kernel.scratch(ty.bytes()));
    let loss_targets = loss.map(|_| targets(&mut kernel, labels, None, classes));
    let grad_targets = gradients.map(|[grad, _]| targets(&mut kernel, labels, Some(grad), classes));
    let threads = classes.div_ceil(16).next_power_of_two().clamp(32, 1024);
    kernel.push(
        Launch::new("cross_entropy", labels.len(), threads)
            .needs_cache()
            .dtype("X", logits.dtype)
            .constant("VECTORS", has_aligned_runs(logits))
            .constant("GIVES_LOSS", loss.is_some())
            .constant("GIVES_GRADIENT", gradients.is_some())
            .view("logits", logits)
            .read_optional("loss_targets", loss_targets)
            .read_optional("grad_targets", grad_targets)
            .write_optional("losses", losses.as_ref())
            .write_optional("out", gradients.map(|[_, out]| out))
            .uint("classes", classes),
    );
    let total = losses.zip(loss).map(|(each, all)| sums(&ty, Operand::dense(each, &ty), all, caps));
    kernel.launches.extend(total);
    Ok(kernel)
}

/// A loss, with the gradient of its logits.
pub fn loss_candidates(matcher: &Matcher, start: usize) -> Vec<Vec<usize>> {
    let Ok(Op::CrossEntropyLoss { logits, .. }) = matcher.nodes()[start].op() else {
        return Vec::new();
    };
    let is_back = |&&node: &&usize| {
        node > start && matcher.chain(node, ["cross_entropy_loss_back"]).is_some()
    };
    matcher.users(logits).iter().filter(is_back).map(|&back| vec![start, back]).collect()
}

pub fn loss_with_gradient(nodes: &[&Node], caps: &Caps) -> Selection {
    let (Op::CrossEntropyLoss { logits, labels }, Op::CrossEntropyLossBack { grad, .. }) =
        (nodes[0].op()?, nodes[1].op()?)
    else {
        return Err(Refusal::NoKernel);
    };
    require(nodes[0].inputs == nodes[1].inputs[1..])?;
    cross_entropy([logits, labels], Some(nodes[0].output()), Some([grad, nodes[1].output()]), caps)
}

/// `opt_step_sgd` or `opt_step_adamw`.
pub fn update(node: &Node) -> Selection {
    /// The parameters of a thread.
    const EACH: usize = 4;
    let launch = Launch::over("update", node.output().len().div_ceil(EACH))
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
