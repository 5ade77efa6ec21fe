//! `gated_delta_net` and `ssm_conv`.

use opdock_sdk::{DType, Refusal, Tensor};
use opdock_shaders as shaders;

use super::operand::ANY;
use super::walk::{Operand, Walk};
use crate::dispatch::{Dispatch, Selection};
use crate::driver::adapter::Caps;
use crate::driver::quirks::admit_loop;

/// The most quads of a column that one lane holds.
const MOST_QUADS: usize = 32;
/// A dispatch takes this many tokens of each run, which bounds the time of a workgroup.
const TOKENS_AT_ONCE: usize = 2048;

/// `inputs` are q, k, v, g and beta. The state is updated where it lies.
pub fn gated_delta_net(
    inputs: [&Tensor; 5],
    [slots, lengths]: [Option<&Tensor>; 2],
    [out, state]: [&Tensor; 2],
    caps: &Caps,
) -> Selection {
    let [q, k, v, ..] = inputs;
    let (tokens, heads, width, v_width) = (q.shape[0], q.shape[1], q.shape[2], v.shape[2]);
    let (runs, slot_count) = slots.map_or((1, 1), |slots| (slots.len(), state.shape[0]));
    let run_len = tokens / runs;

    // Four quads a lane balance its arithmetic against the shuffles that sum a column.
    let shards = width.div_ceil(16).next_power_of_two().max(8).min(caps.subgroup_size);
    let quads = width.div_ceil(4 * shards).next_power_of_two();
    if quads > MOST_QUADS {
        return Err(Refusal::because(format!("D may be at most {}", 4 * shards * MOST_QUADS)));
    }
    let aligned = [q, k].iter().all(|&t| Operand::from(t).has_aligned_quads(t.dtype, width));
    let groups = runs * heads * v_width.div_ceil(Dispatch::THREADS / shards);
    let are_f32 = inputs[2..].iter().all(|input| input.dtype == DType::F32);
    let others = if are_f32 { DType::F32.code() } else { ANY };

    let mut dispatch = Dispatch::new(&shaders::RECURRENT_GATED_DELTA_NET, groups)
        .constants([shards as u32, quads as u32, aligned.into()])
        .constants([q.dtype.code(), k.dtype.code(), others])
        .operations(8 * runs * run_len.min(TOKENS_AT_ONCE) * heads * width * v_width);
    for input in inputs {
        let stride = input.strides.get(2).copied().unwrap_or(0);
        dispatch = dispatch
            .read(input)
            .sizes([input.strides[0], input.strides[1]])
            .uints([stride, input.dtype.code() as usize]);
    }
    for indices in [slots, lengths] {
        let fields = indices.map_or([0; 2], |t| [t.strides[0], t.dtype.code() as usize]);
        dispatch = dispatch.read_optional(indices).uints(fields);
    }
    let dispatch = dispatch.write(state).write(out).size(slot_count);
    let dispatch = dispatch.uints([run_len, heads, width, v_width]);
    let from_token = |first: usize| {
        let end = run_len.min(first + TOKENS_AT_ONCE);
        dispatch.clone().uints([first, end]).float((width as f64).powf(-0.5) as f32)
    };
    Ok((0..run_len.max(1)).step_by(TOKENS_AT_ONCE).map(from_token).collect())
}

pub fn ssm_conv(x: &Tensor, w: &Tensor, out: &Tensor, caps: &Caps) -> Selection {
    let operands = [
        Operand::new(x, [x.strides[1], x.strides[0]]),
        Operand::new(w, [0, w.strides[0]]),
        out.into(),
    ];
    let taps = w.row_len();
    admit_loop(taps.div_ceil(4) + 1, caps)?;
    let dispatches = Walk::new(&out.shape, operands).boxes().into_iter().map(|part| {
        part.dispatch(&shaders::RECURRENT_SSM_CONV)
            .constants([x.dtype.code(), w.dtype.code()])
            .operations(2 * out.len() * taps)
            .uints([taps, x.strides[1], w.strides[1]])
    });
    Ok(dispatches.collect())
}
