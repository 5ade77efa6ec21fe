//! Chooses the kernel for a node. This is also the answer to `supports_op`.

use opdock_sdk::{Node, Op, Refusal};

use crate::dispatch::Selection;
use crate::driver::adapter::Caps;
use crate::kernels::rows::{Norm, Reduction};
use crate::kernels::*;

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let op = node.op()?;
    let reads_packed = matches!(
        op,
        Op::MulMat { .. } | Op::MulMatId { .. } | Op::OutProd { .. } | Op::GetRows { .. }
    );
    if !reads_packed && node.tensors().any(|tensor| tensor.layout != 0) {
        return Err(Refusal::because("only products and get_rows read packed weights"));
    }
    let out = node.output();
    let selection: Selection = match op {
        Op::Unary { f, x } => elementwise::unary(f, x, out, caps),
        Op::Binary { f, a, b } => elementwise::binary(f, a, b, out),
        Op::AddId { x, bias, ids } => elementwise::add_id(x, bias, ids, out),
        Op::Cast { x, .. } => convert::cast(x, out),
        Op::GetRows { table, ids } if table.layout == 0 => convert::get_rows(table, ids, out),
        Op::SetRows { src, ids, .. } => convert::set_rows(src, ids, out),
        Op::Cont { x } => movement::cont(x, out),
        Op::Concat { a, b, axis } => movement::concat(a, b, axis, out),
        Op::Repeat { x, .. } => movement::repeat(x, out),
        Op::Pad { x, before, .. } => movement::pad(x, &before, out),
        Op::Fill { value, .. } => movement::fill(value, out),
        Op::Arange { start, step, .. } => movement::arange(start, step, out),
        Op::SumRows { x } => rows::reduce(Reduction::Sum, x, out, caps),
        Op::MaxRows { x } => rows::reduce(Reduction::Max, x, out, caps),
        Op::Mean { x } => rows::reduce(Reduction::Mean, x, out, caps),
        Op::Argmax { x } => rows::reduce(Reduction::Argmax, x, out, caps),
        Op::Sum { x } => rows::sum(x, out, caps),
        Op::Cumsum { x } => rows::cumsum(x, out, caps),
        Op::Norm { x, eps } => rows::norm(Norm::Centred, x, eps, None, out, caps),
        Op::RmsNorm { x, eps } => rows::norm(Norm::Rms, x, eps, None, out, caps),
        Op::L2Norm { x, eps } => rows::norm(Norm::L2, x, eps, None, out, caps),
        Op::GroupNorm { x, groups, eps } => rows::group_norm(x, groups, eps, out, caps),
        Op::SoftMax { x, mask, scale } => rows::soft_max(x, mask, scale, out, caps),
        Op::Argsort { x, descending } => sort::top_k(x, descending, out, caps),
        Op::TopK { x, .. } => sort::top_k(x, true, out, caps),
        Op::MulMat { .. } | Op::MulMatId { .. } | Op::OutProd { .. } => mul_mat::select(node, caps),
        Op::GetRows { table, ids } => mul_mat::packed_rows(table, ids, out),
        Op::Conv2d { w, x, stride, padding, dilation, .. } => {
            mul_mat::conv_2d(w, x, [stride, padding, dilation], out, caps)
        }
        Op::FlashAttn { .. } => flash_attn::select(node, caps),
        Op::Rope { .. } | Op::RopeBack { .. } => rope::select(&[node], caps),
        Op::GatedDeltaNet { q, k, v, g, beta, slots, lengths, .. } => {
            let results = [out, &node.outputs[1]];
            recurrent::gated_delta_net([q, k, v, g, beta], [slots, lengths], results, caps)
        }
        Op::SsmConv { x, w } => recurrent::ssm_conv(x, w, out, caps),
        Op::Im2col { x, kernel, stride, padding, dilation } => {
            images::im2col(x, [kernel, stride, padding, dilation], out)
        }
        Op::Im2colBack { columns, kernel, stride, padding, dilation, .. } => {
            images::im2col_back(columns, [kernel, stride, padding, dilation], out, caps)
        }
        Op::Pool2d { x, mode, kernel, stride, padding } => {
            images::pool_2d(x, mode, [kernel, stride, padding, [1, 1]], out, caps)
        }
        Op::Upscale { x, mode, .. } => images::upscale(x, mode, out),
        Op::RmsNormBack { .. } | Op::SoftMaxBack { .. } => rows::back(node, caps),
        Op::FlashAttnBack { .. } => flash_attn_back::select(node, caps),
        Op::Pool2dBack { grad, x, mode, kernel, stride, padding } => {
            images::pool_2d_back([grad, x], mode, [kernel, stride, padding, [1, 1]], out, caps)
        }
        Op::GetRowsBack { grad, ids, .. } => training::get_rows_back(grad, ids, out, caps),
        Op::RepeatBack { grad, .. } => training::repeat_back(grad, out, caps),
        Op::CrossEntropyLoss { logits, labels } => {
            training::cross_entropy(None, logits, labels, out, caps)
        }
        Op::CrossEntropyLossBack { grad, logits, labels } => {
            training::cross_entropy(Some(grad), logits, labels, out, caps)
        }
        Op::OptStepSgd { .. } | Op::OptStepAdamw { .. } => training::update(node),
        _ => Err(Refusal::NoKernel),
    };
    selection?.checked()
}
