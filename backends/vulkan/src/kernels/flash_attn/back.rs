//! `flash_attn_back`: one dispatch for the queries, and one for the keys and values.

use opdock_sdk::{DType, Node, Op, Refusal};
use opdock_shaders as shaders;

use crate::dispatch::{Dispatch, Kernel, Selection};
use crate::driver::adapter::Caps;
use crate::driver::quirks::admit_loop;
use crate::kernels::operand::ANY;
use crate::kernels::walk::code_of;

/// A subgroup holds six rows in its registers.
const LONGEST_HEAD: usize = 1024;

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, .. } =
        node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let ([heads, tokens, depth], [groups, keys, width]) =
        [q, v].map(|x| [0, 1, 2].map(|axis| x.shape[axis])).into();
    if depth.max(width) > LONGEST_HEAD {
        return Err(Refusal::because(format!("a head may hold at most {LONGEST_HEAD} values")));
    }
    let team = caps.subgroup_size;
    let quads = depth.max(width).div_ceil(4 * team).next_power_of_two();
    let is_f32 = [grad, q, k, v].iter().all(|x| x.dtype == DType::F32);
    let floats = if is_f32 { DType::F32.code() } else { ANY };
    let each_pair = if is_f32 { 1 } else { 2 * quads + 3 };
    admit_loop((keys * each_pair).max(tokens * (heads / groups.max(1) * each_pair + 2)), caps)?;

    // Each input, with its axes of values, of tokens and of heads; 3 is none.
    let inputs = [
        (Some(grad), [2, 0, 1]),
        (Some(q), [2, 1, 0]),
        (Some(k), [2, 1, 0]),
        (Some(v), [2, 1, 0]),
        (Some(lse), [3, 0, 1]),
        (Some(delta), [3, 0, 1]),
        (mask, [1, 0, 3]),
        (ranges, [1, 0, 3]),
    ];
    let pass = |holds_keys: bool, rows: usize, results: [Option<usize>; 2]| {
        let mut dispatch =
            Dispatch::new(&shaders::FLASH_ATTN_BACK, rows.div_ceil(Dispatch::THREADS / team))
                .constants([team as u32, holds_keys.into(), quads as u32, floats])
                .operations(8 * heads * tokens * keys * (depth + width));
        for (input, axes) in inputs {
            let strides = input.map(|x| x.broadcast_strides(&x.shape)).unwrap_or_default();
            let strides = axes.map(|axis| strides.get(axis).copied().unwrap_or(0));
            dispatch = dispatch.read_optional(input).uints(strides).uint(0);
        }
        let [first, second] = results.map(|index| index.map(|index| &node.outputs[index]));
        dispatch
            .uints(inputs.map(|(input, _)| code_of(input) as usize))
            .write_optional(first)
            .write_optional(second)
            .uints([tokens, heads, keys, groups, depth, width])
            .float(scale)
            .float(softcap)
    };
    Ok(Kernel::from_iter([
        pass(false, tokens * heads, [Some(0), None]),
        pass(true, keys * groups, [Some(1), Some(2)]),
    ]))
}
