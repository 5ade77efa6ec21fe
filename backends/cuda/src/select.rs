//! Chooses the kernel for a node. This is also the answer to `supports_op`.

use opdock_sdk::{Node, Op, Refusal};

use crate::driver::adapter::Caps;
use crate::kernels::*;
use crate::launch::Selection;

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let op = node.op()?;
    let takes_packed = matches!(
        op,
        Op::MulMat { .. } | Op::MulMatId { .. } | Op::OutProd { .. } | Op::GetRows { .. }
    );
    if node.tensors().skip(takes_packed.into()).any(|tensor| tensor.layout != 0) {
        return Err(Refusal::because("only products and get_rows read packed weights"));
    }
    let (name, out) = (node.op.as_str(), node.output());
    let dense_sums = || formula::select(&[node], 1, caps);
    let selection: Selection = match op {
        Op::Unary { x, .. } => elementwise::map(node, x, None),
        Op::Binary { a, b, .. } => elementwise::map(node, a, Some(b)),
        Op::AddId { x, bias, ids } => elementwise::add_id(x, bias, ids, out),
        Op::Cast { x, .. } => convert::cast(x, out),
        Op::GetRows { table, ids } if table.layout == 0 => convert::get_rows(table, ids, out),
        Op::GetRows { table, ids } => mul_mat::packed_rows(table, ids, out),
        Op::SetRows { src, ids, .. } => convert::set_rows(src, ids, out),
        Op::Cont { x } => movement::cont(x, out),
        Op::Concat { a, b, axis } => movement::concat(a, b, axis, out),
        Op::Repeat { x, .. } => movement::repeat(x, out),
        Op::Pad { x, before, .. } => movement::pad(x, &before, out),
        Op::Fill { value, .. } => movement::fill(value, out),
        Op::Arange { start, step, .. } => movement::arange(start, step, out),
        Op::SumRows { x } => dense_sums().or_else(|_| Ok(rows::reduce(name, x, out, caps).into())),
        Op::MaxRows { x } | Op::Mean { x } | Op::Argmax { x } => {
            Ok(rows::reduce(name, x, out, caps).into())
        }
        Op::Sum { x } => dense_sums().or_else(|_| rows::sum(x, out, caps)),
        Op::Cumsum { x } => Ok(rows::map(name, x, None, 0.0, out, caps).into()),
        Op::Norm { x, eps } | Op::RmsNorm { x, eps } | Op::L2Norm { x, eps } => {
            Ok(rows::map(name, x, None, eps, out, caps).into())
        }
        Op::SoftMax { x, mask, scale } => Ok(rows::map(name, x, mask, scale, out, caps).into()),
        Op::GroupNorm { x, groups, eps } => rows::group_norm(x, groups, eps, out, caps),
        Op::Argsort { x, descending } => sort::top_k(x, descending, out),
        Op::TopK { x, .. } => sort::top_k(x, true, out),
        Op::MulMat { .. } | Op::MulMatId { .. } | Op::OutProd { .. } => mul_mat::select(node, caps),
        Op::Conv2d { w, x, stride, padding, dilation, .. } => {
            mul_mat::conv_2d(w, x, [[w.shape[2], w.shape[3]], stride, padding, dilation], out, caps)
        }
        Op::FlashAttn { .. } => flash_attn::select(node, caps),
        Op::Rope { .. } | Op::RopeBack { .. } => rope::select(&[node], caps),
        Op::GatedDeltaNet { q, k, v, g, beta, slots, lengths, .. } => recurrent::gated_delta_net(
            [q, k, v, g, beta],
            [slots, lengths],
            [out, &node.outputs[1]],
        ),
        Op::SsmConv { x, w } => recurrent::ssm_conv(x, w, out),
        Op::Im2col { x, kernel, stride, padding, dilation }
        | Op::Im2colBack { columns: x, kernel, stride, padding, dilation, .. } => {
            images::over_windows(name, x, [kernel, stride, padding, dilation], out)
        }
        Op::Pool2d { x, mode, kernel, stride, padding } => {
            images::pool_2d(x, mode, [kernel, stride, padding, [1, 1]], out)
        }
        Op::Upscale { x, mode, .. } => images::upscale(x, mode, out),
        Op::RmsNormBack { grad, x: other, eps: attr }
        | Op::SoftMaxBack { grad, y: other, scale: attr } => {
            Ok(rows::map(name, grad, Some(other), attr, out, caps).into())
        }
        Op::FlashAttnBack { .. } => flash_attn_back::select(node, caps),
        Op::Pool2dBack { grad, x, mode, kernel, stride, padding } => {
            images::pool_2d_back([grad, x], mode, [kernel, stride, padding, [1, 1]], out)
        }
        Op::GetRowsBack { grad, ids, .. } => training::get_rows_back(grad, ids, out),
        Op::RepeatBack { grad, .. } => {
            dense_sums().or_else(|_| training::repeat_back(grad, out, caps))
        }
        Op::CrossEntropyLoss { logits, labels } => {
            training::cross_entropy([logits, labels], Some(out), None, caps)
        }
        Op::CrossEntropyLossBack { grad, logits, labels } => {
            training::cross_entropy([logits, labels], None, Some([grad, out]), caps)
        }
        Op::OptStepSgd { .. } | Op::OptStepAdamw { .. } => training::update(node),
        _ => Err(Refusal::NoKernel),
    };
    selection?.checked()
}
