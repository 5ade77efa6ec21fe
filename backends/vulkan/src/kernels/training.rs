//! The gradients that are sums, the loss, and the optimisers.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor, TensorType};
use opdock_shaders as shaders;

use super::columns::{Columns, Reduction};
use super::movement::fill;
use super::rows::{Job, one_per_row};
use super::walk::{Operand, Walk, code_of};
use crate::dispatch::{Dispatch, Kernel, Selection, Span};
use crate::driver::adapter::Caps;
use crate::driver::quirks::admit_loop;

pub fn repeat_back(grad: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let (mut kernel, mut source) = (Kernel::default(), Span::from(grad));
    let mut passes = grad.tile_sums(&out.shape).into_iter().peekable();
    while let Some(pass) = passes.next() {
        let sums = passes.peek().map_or(out.into(), |next| kernel.scratch(next.ty.bytes()));
        if let Some(matrix) = Columns::of_transposed(&pass.ty, &pass.strides, source.clone()) {
            matrix.reduce(&mut kernel, Reduction::Sum, &sums, caps);
        } else {
            let x = Operand::new(source, pass.strides);
            kernel = Job::sums(&pass.ty, x, &sums).after(kernel, caps)?;
        }
        source = sums;
    }
    Ok(kernel)
}

pub fn get_rows_back(grad: &Tensor, ids: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let (count, columns, team) = (ids.row_len(), grad.row_len(), caps.subgroup_size);
    admit_loop(count + 2 * count.div_ceil(team), caps)?;
    let (mut kernel, batch) = (fill(0.0, out)?, ids.outer_shape());
    let parts = count * columns.div_ceil(4 * team);
    for part in Walk::over_rows(batch, parts, [grad, ids, out].map(Operand::from)).boxes() {
        kernel.push(
            part.dispatch_teams(&shaders::TRAINING_GET_ROWS_BACK, team)
                .constants([team as u32, grad.dtype.code(), ids.dtype.code()])
                .uints([count, columns, grad.strides[batch.len() + 1]])
                .size(out.shape[batch.len()]),
        );
    }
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
    let (mut kernel, rows, threads) = (Kernel::default(), labels.len(), caps.max_threads);
    admit_loop(2 * rows.div_ceil(threads), caps)?;
    let targets = kernel.scratch(8 * rows);
    kernel.push(
        Dispatch::new(&shaders::TRAINING_LABELS, 1)
            .threads(threads)
            .constants([threads as u32, labels.dtype.code()])
            .read(labels)
            .size(labels.strides[0])
            .read_optional(grad)
            .write(&targets)
            .uints([rows, logits.row_len()]),
    );
    let over_rows = |y| Job {
        kind: grad.is_some().into(),
        attr: 1.0,
        notes: Some(Operand::new(&targets, [8, 0])),
        ..Job::new(&shaders::TRAINING_CROSS_ENTROPY, logits, y)
    };
    if grad.is_some() {
        return over_rows(out.into()).after(kernel, caps);
    }
    let (losses, ty) = (kernel.scratch(4 * rows), TensorType::new(DType::F32, [rows]));
    let kernel = over_rows(one_per_row(&losses, &logits.shape)).after(kernel, caps)?;
    Job::sums(&ty, Operand::new(losses, [4]), out).after(kernel, caps)
}

/// `opt_step_sgd` or `opt_step_adamw`.
pub fn update(node: &Node) -> Selection {
    let (grad, rate, factor, decay, step, betas, eps) = match node.op()? {
        Op::OptStepSgd { grad, rate, factor, weight_decay, .. } => {
            (grad, rate, factor, weight_decay, None, [0.0; 2], 0.0)
        }
        Op::OptStepAdamw { grad, rate, factor, weight_decay, step, beta1, beta2, eps, .. } => {
            (grad, rate, factor, weight_decay, Some(step), [beta1, beta2], eps)
        }
        _ => return Err(Refusal::NoKernel),
    };
    let param = node.output();
    let numbers = [betas, betas.map(|beta| 1.0 - beta), betas.map(f64::ln)];
    let walks = Walk::new(&param.shape, [grad.into(), param.into()])
        .by_widths(4, [grad.dtype.block_bytes(), 4]);
    let parts = walks
        .into_iter()
        .flat_map(|(walk, width)| walk.boxes().into_iter().map(move |part| (part, width)));
    let dispatches = parts.map(|(part, width)| {
        let dispatch = part
            .dispatch(&shaders::TRAINING_UPDATE)
            .constants([grad.dtype.code(), code_of(step), width as u32])
            .float(decay)
            .read(rate)
            .read_optional(factor)
            .write(param)
            .write_optional(node.outputs.get(1))
            .write_optional(node.outputs.get(2))
            .read_optional(step);
        let numbers = numbers.as_flattened().iter().map(|&number| number as f32);
        numbers.chain([eps]).fold(dispatch, Dispatch::float)
    });
    Ok(dispatches.collect())
}
