//! Rules for attention, and for the recurrent ops that stand in for it.

use super::*;

type Optional<'a> = Option<&'a TensorType>;

pub(crate) fn rope(
    x: &TensorType,
    positions: &TensorType,
    factors: Optional,
    base: f32,
    dims: Option<usize>,
) -> Results {
    let [tokens, _, width] = Input("x", x).float()?.extents("[T,H,D]")?;
    Input("positions", positions).int()?.shaped("[T]", &[tokens])?;
    let dims = dims.unwrap_or(width);
    ensure!(
        tiles(2, dims) && dims <= width,
        "dims is {dims}, but must be even and at most D = {width}"
    );
    ensure!(base > 0.0 && base.is_finite(), "base is {base}, but must be positive and finite");
    if let Some(factors) = factors {
        Input("factors", factors).float()?.shaped("[dims/2]", &[dims / 2])?;
    }
    Ok(vec![x.clone()])
}

pub(crate) fn flash_attn(
    [q, k, v]: [&TensorType; 3],
    mask: Optional,
    ranges: Optional,
    sinks: Optional,
    lse: bool,
) -> Results {
    let [heads, tokens, width] = Input("q", q).float()?.extents("[H,T,D]")?;
    let [groups, keys, _] = Input("k", k).float_or_block()?.extents("[G,S,D]")?;
    let [_, _, v_width] = Input("v", v).float_or_block()?.extents("[G,S,Dv]")?;
    Input("k", k).shaped("[G,S,D]", &[groups, keys, width])?;
    Input("v", v).shaped("[G,S,Dv]", &[groups, keys, v_width])?;
    ensure!(tiles(groups, heads), "q has {heads} heads, which is no multiple of k's {groups}");
    if let Some(mask) = mask {
        Input("mask", mask).float()?.shaped("[T,S]", &[tokens, keys])?;
    }
    if let Some(ranges) = ranges {
        Input("ranges", ranges).int()?.shaped("[T,2]", &[tokens, 2])?;
    }
    if let Some(sinks) = sinks {
        Input("sinks", sinks).float()?.shaped("[H]", &[heads])?;
    }
    let mut results = one(DType::F32, [tokens, heads, v_width])?;
    results.extend(lse.then(|| TensorType::new(DType::F32, [tokens, heads])));
    Ok(results)
}

pub(crate) fn gated_delta_net(
    [q, k, v, g, beta, state]: [&TensorType; 6],
    slots: Optional,
    lengths: Optional,
) -> Results {
    let [tokens, heads, width] = Input("q", q).float()?.extents("[T,H,D]")?;
    let v_width = v.row_len();
    Input("k", k).float()?.shaped("[T,H,D]", &q.shape)?;
    Input("v", v).float()?.shaped("[T,H,Dv]", &[tokens, heads, v_width])?;
    Input("g", g).float()?.shaped("[T,H]", &[tokens, heads])?;
    Input("beta", beta).float()?.shaped("[T,H]", &[tokens, heads])?;
    let memory = Input("state", state).f32()?;
    let runs = if let Some(slots) = slots {
        let [runs] = Input("slots", slots).int()?.extents("[B]")?;
        let [count, _, _, _] = memory.extents("[N,H,D,Dv]")?;
        memory.shaped("[N,H,D,Dv]", &[count, heads, width, v_width])?;
        ensure!(runs > 0 && tiles(runs, tokens), "{tokens} tokens are not {runs} equal runs");
        runs
    } else {
        memory.shaped("[H,D,Dv]", &[heads, width, v_width])?;
        1
    };
    if let Some(lengths) = lengths {
        Input("lengths", lengths).int()?.shaped("[B]", &[runs])?;
    }
    Ok(vec![TensorType::new(DType::F32, [tokens, heads, v_width]), state.clone()])
}

pub(crate) fn ssm_conv(x: &TensorType, w: &TensorType) -> Results {
    let (x, w) = (Input("x", x).float()?, Input("w", w).float()?);
    let ([channels, length], [_, taps]) = (x.extents("[C,T+W-1]")?, w.extents("[C,W]")?);
    w.shaped("[C,W]", &[channels, taps])?;
    ensure!((1..=length + 1).contains(&taps), "{x} but {w}; W must be from 1 to {}", length + 1);
    one(DType::F32, [length + 1 - taps, channels])
}
