//! The ops of recurrent layers.

use opdock_sdk::{Op, Refusal, Tensor};

use super::movement::scatter;
use crate::builder::Builder;
use crate::library::{RawTensor, dense_strides};
use crate::tables::Table;

pub fn ssm_conv(b: &mut Builder, x: &Tensor, w: &Tensor) -> Result<RawTensor, Refusal> {
    let (x, w) = (b.matrix(x)?, b.matrix(w)?);
    b.ssm_conv(x, w)
}

/// Updates the state, and gives the outputs. ggml keeps each head's state transposed, and returns
/// the new one behind the outputs, in the same tensor.
pub fn gated_delta_net(b: &mut Builder, op: Op<&Tensor>) -> Result<RawTensor, Refusal> {
    let Op::GatedDeltaNet { q, k, v, g, beta, state, slots, lengths } = op else {
        return Err(Refusal::NoKernel);
    };
    let untested =
        Refusal::because("this op of ggml's differs between versions, and this one is untested");
    let is_flat = b.adapter.ggml.version.has_flat_delta_state().ok_or(untested)?;
    if q.row_len() != v.row_len() {
        return Err(Refusal::because("ggml needs keys and values of one size"));
    }
    b.reduce_precision_off_cpu();
    let (tokens, heads, size) = (q.shape[0], q.shape[1], q.shape[2]);
    let runs = slots.map_or(1, |slots| slots.len());
    let (run, held) = (tokens / runs, heads * size * size);
    let [vectors, scalars] = [size, 1].map(|len| [runs, run, heads, len]);
    let (q, k, v) = (b.floats(q, vectors)?, b.floats(k, vectors)?, b.floats(v, vectors)?);
    let (mut g, mut beta) = (b.floats(g, scalars)?, b.floats(beta, scalars)?);

    // With no decay and no update, a token leaves the state alone.
    let counted = Table::Counted { slots: slots.cloned(), lengths: lengths.cloned(), tokens };
    let skips = (slots.is_some() || lengths.is_some()) && b.form(&counted).irregular;
    let counted = skips.then(|| b.table(&counted, [runs, run, 1, 1]));
    if let Some(counted) = counted {
        (g, beta) = (b.mul(g, counted)?, b.mul(beta, counted)?);
    }

    let all = b.in_place(state, [1, 1, state.len() / held, held])?;
    let old = match slots {
        None => all,
        Some(slots) => {
            let slots = Table::Slots { ids: slots.clone(), count: state.shape[0] };
            let slots = b.table(&slots, [1, 1, 1, runs]);
            b.get_rows(all, slots)?
        }
    };
    let matrices = [runs, heads, size, size];
    let old = b.reshape(old, matrices);
    let old = b.transpose(old)?;
    let old = b.reshape(old, if is_flat { [1, runs, 1, held] } else { matrices });
    let both = b.gated_delta_net(q, k, v, g, beta, old, 1)?;

    let outputs = b.view(both, vectors, dense_strides(both.dtype(), vectors), 0);
    let behind = size_of::<f32>() * tokens * heads * size;
    let new = b.view(both, matrices, dense_strides(both.dtype(), matrices), behind);
    let new = b.transpose(new)?;
    let new = b.reshape(new, [1, 1, runs, held]);
    match slots {
        None => b.cpy(new, all).map(drop)?,
        Some(slots) => scatter(b, new, slots, state)?,
    }
    counted.map_or(Ok(outputs), |counted| b.mul(outputs, counted))
}
