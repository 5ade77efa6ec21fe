//! Chooses each node's kernel. `supports_op`, `prepare` and `compile` all come through here.

use opdock_sdk::{Node, Op, Refusal};

use crate::kernels::flash_attn;
use crate::kernels::images::{Slide, im2col, pool, pool_back, upscale};
use crate::kernels::mul_mat::{self, Matrix, Products, Window, packed};
use crate::kernels::recurrent::{gated_delta_net, ssm_conv};
use crate::kernels::rope::{self, Rotation};
use crate::kernels::rows::back::{self, Forward};
use crate::kernels::rows::norm::{self, Norm};
use crate::kernels::rows::{order, soft_max, sums};
use crate::kernels::training::sums::{get_rows_back, repeat_back};
use crate::kernels::training::{cross_entropy, optimisers};
use crate::kernels::{elementwise, movement};
use crate::program::Program;

/// Adds the node's steps to `program`, or says why there are none.
pub fn select(node: &Node, program: &mut Program) -> Result<(), Refusal> {
    let out = node.output();
    if !packed::reads_packed(node, |input| input.layout != 0) {
        return Err(Refusal::because("no kernel for packed weights"));
    }
    match node.op()? {
        Op::GetRows { table, ids } if table.layout != 0 => {
            packed::get_rows(table, ids, out, program)
        }
        Op::MulMat { w, x, precise } => {
            Products::single(Matrix { w, precise }, x, None, out).select(program)
        }
        Op::MulMatId { w, x, ids, precise } => {
            Products::single(Matrix { w, precise }, x, Some(ids), out).select(program)
        }
        Op::OutProd { a, b, .. } => mul_mat::out_prod(a, b, out, program),
        Op::Conv2d { w, x, stride, padding, dilation, .. } => {
            mul_mat::conv_2d(w, x, Window { stride, padding, dilation }, out, program)
        }
        Op::FlashAttn { .. } => flash_attn::select(node, program),

        Op::Unary { f, x } => elementwise::unary(f, x, out, program),
        Op::Binary { f, a, b } => elementwise::binary(f, [a, b], out, program),
        Op::AddId { x, bias, ids } => elementwise::add_id([x, bias, ids], out, program),

        Op::Cast { x, .. } | Op::Cont { x } => movement::cast(x, out, program),
        Op::Concat { a, b, axis } => movement::concat([a, b], axis, out, program),
        Op::Repeat { x, .. } => movement::repeat(x, out, program),
        Op::Pad { x, before, .. } => movement::pad(x, &before, out, program),
        Op::Fill { value, .. } => movement::fill(value, out, program),
        Op::Arange { start, step, .. } => movement::arange(start, step, out, program),
        Op::GetRows { table, ids } => movement::get_rows([table, ids], out, program),
        Op::SetRows { src, ids, .. } => movement::set_rows([src, ids], out, program),

        Op::SumRows { x } => sums::sum_rows(x, out, program),
        Op::Mean { x } => sums::mean(x, out, program),
        Op::Sum { x } => sums::sum(x, out, program),
        Op::Cumsum { x } => sums::cumsum(x, out, program),
        Op::MaxRows { x } | Op::Argmax { x } => order::largest(x, out, program),
        Op::Argsort { x, descending } => order::sort(x, descending, out, program),
        Op::TopK { x, .. } => order::sort(x, true, out, program),
        Op::Norm { x, eps } => norm::select(Norm::Standard, x, eps, out, program),
        Op::RmsNorm { x, eps } => norm::select(Norm::Rms, x, eps, out, program),
        Op::L2Norm { x, eps } => norm::select(Norm::L2, x, eps, out, program),
        Op::GroupNorm { x, groups, eps } => norm::group_norm(x, groups, eps, out, program),
        Op::SoftMax { x, mask, scale } => soft_max::select(x, mask, scale, out, program),

        Op::Rope { .. } | Op::RopeBack { .. } => {
            let (x, rotation) = Rotation::of(node).ok_or(Refusal::NoKernel)?;
            rope::select(x, rotation, out, program)
        }
        Op::GatedDeltaNet { q, k, v, g, beta, slots, lengths, .. } => {
            gated_delta_net::select([q, k, v, g, beta], [slots, lengths], &node.outputs, program)
        }
        Op::SsmConv { x, w } => ssm_conv::select([x, w], out, program),

        Op::Im2col { x, kernel, stride, padding, dilation } => {
            im2col::select(x, Slide::both(kernel, stride, padding, dilation), out, program)
        }
        Op::Im2colBack { columns, kernel, stride, padding, dilation, .. } => im2col::select_back(
            columns,
            Slide::both(kernel, stride, padding, dilation),
            out,
            program,
        ),
        Op::Pool2d { x, mode, kernel, stride, padding } => {
            pool::select(x, mode, Slide::both(kernel, stride, padding, [1, 1]), out, program)
        }
        Op::Upscale { x, mode, .. } => upscale::select(x, mode, out, program),

        Op::RmsNormBack { grad, x, eps } => {
            back::select(Forward::RmsNorm { eps }, [grad, x], out, program)
        }
        Op::SoftMaxBack { grad, y, scale } => {
            back::select(Forward::SoftMax { scale }, [grad, y], out, program)
        }
        Op::GetRowsBack { grad, ids, .. } => get_rows_back([grad, ids], out, program),
        Op::RepeatBack { grad, .. } => repeat_back(grad, out, program),
        Op::Pool2dBack { grad, x, mode, kernel, stride, padding } => {
            let slides = Slide::both(kernel, stride, padding, [1, 1]);
            pool_back::select([grad, x], mode, slides, out, program)
        }
        Op::FlashAttnBack { .. } => flash_attn::back::select(node, program),
        Op::CrossEntropyLoss { logits, labels } => {
            cross_entropy::loss([logits, labels], out, program)
        }
        Op::CrossEntropyLossBack { grad, logits, labels } => {
            cross_entropy::back([grad, logits, labels], out, program)
        }
        Op::OptStepSgd { .. } | Op::OptStepAdamw { .. } => optimisers::select(node, program),
        _ => Err(Refusal::NoKernel),
    }
}
