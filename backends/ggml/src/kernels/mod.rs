//! Each of our ops in ggml's. Arithmetic is always on dense f32, which every backend has, and a
//! result is converted as it is stored.

mod elementwise;
mod flash_attn;
mod images;
mod movement;
mod mul_mat;
mod recurrent;
mod rope;
mod rows;
mod training;

use opdock_sdk::{Node, Op, Refusal};

use crate::builder::Builder;

pub fn build(b: &mut Builder, node: &Node) -> Result<(), Refusal> {
    let out = node.output();
    let result = match node.op()? {
        Op::Unary { f, x } => elementwise::unary(b, f, x)?,
        Op::Binary { f, a: left, b: right } => elementwise::binary(b, f, [left, right], out)?,

        Op::Cast { x, .. } | Op::Cont { x } => return movement::cast(b, x, out),
        Op::Concat { a: first, b: second, axis } => {
            return movement::concat(b, [first, second], axis, out);
        }
        Op::Repeat { x, .. } => return movement::repeat(b, x, out),
        Op::Pad { x, before, .. } => return movement::pad(b, x, &before, out),
        Op::Fill { value, .. } => return movement::fill(b, value, out),
        Op::Arange { start, step, .. } => movement::arange(b, start, step, out.len())?,
        Op::GetRows { table, ids } => movement::get_rows(b, table, ids)?,
        Op::SetRows { src, ids, .. } => return movement::set_rows(b, src, ids, out),

        Op::SumRows { x } => rows::sum(b, x, x.row_len())?,
        Op::Sum { x } => rows::sum(b, x, x.len())?,
        Op::Mean { x } => rows::mean(b, x)?,
        Op::Cumsum { x } => rows::cumsum(b, x)?,
        Op::Argmax { x } | Op::TopK { x, k: 1 } => rows::argmax(b, x)?,
        Op::Argsort { x, descending } => rows::sort(b, x, descending, x.row_len())?,
        Op::TopK { x, k } => rows::sort(b, x, true, k)?,
        Op::Norm { x, eps } => rows::norm(b, Builder::norm, x, x.row_len(), eps)?,
        Op::RmsNorm { x, eps } => rows::norm(b, Builder::rms_norm, x, x.row_len(), eps)?,
        Op::L2Norm { x, eps } => rows::norm(b, Builder::l2_norm, x, x.row_len(), eps)?,
        Op::GroupNorm { x, groups, eps } => {
            rows::norm(b, Builder::norm, x, x.len() / x.shape[0] / groups, eps)?
        }
        Op::SoftMax { x, mask, scale } => rows::soft_max(b, x, mask, scale)?,

        Op::MulMat { w, x, precise } => mul_mat::mul_mat(b, w, x, precise)?,
        Op::OutProd { a: left, b: right, .. } => mul_mat::out_prod(b, left, right)?,
        Op::MulMatId { w, x, ids, precise } => mul_mat::mul_mat_id(b, w, x, ids, precise)?,
        Op::AddId { x, bias, ids } => mul_mat::add_id(b, x, bias, ids)?,

        op @ (Op::Rope { .. } | Op::RopeBack { .. }) => rope::rope(b, op)?,
        op @ Op::FlashAttn { .. } => flash_attn::flash_attn(b, op)?,
        op @ Op::GatedDeltaNet { .. } => recurrent::gated_delta_net(b, op)?,
        Op::SsmConv { x, w } => recurrent::ssm_conv(b, x, w)?,

        Op::Im2col { x, kernel, stride, padding, dilation } => {
            images::im2col(b, x, [kernel, stride, padding, dilation])?
        }
        Op::Conv2d { w, x, stride, padding, dilation, .. } => {
            images::conv_2d(b, w, x, [stride, padding, dilation])?
        }
        Op::Pool2d { x, mode, kernel, stride, padding } => {
            images::pool_2d(b, x, mode, [kernel, stride, padding])?
        }
        Op::Upscale { x, size, mode } => images::upscale(b, x, size, mode)?,

        Op::RmsNormBack { grad, x, eps } => training::rms_norm_back(b, grad, x, eps)?,
        Op::SoftMaxBack { grad, y, scale } => training::soft_max_back(b, grad, y, scale)?,
        Op::GetRowsBack { grad, ids, rows } => training::get_rows_back(b, grad, ids, rows)?,
        Op::RepeatBack { grad, .. } => training::repeat_back(b, grad, out)?,
        _ => return Err(Refusal::NoKernel),
    };
    b.store(result, out)
}
