//! `flash_attn`: the host's side of shaders/cuda/flash_attn/.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor};

use super::walk::has_aligned_runs;
use crate::driver::adapter::Caps;
use crate::launch::{Kernel, Launch, Memory, Params, Selection, Span};
use crate::pack;

/// A lane weighs each.
const MOST_SPLITS: usize = 32;

/// The dtypes of K and V, where they are a pair that is worth a kernel of its own.
fn with_dtypes(launch: Launch, k: &Tensor, v: &Tensor) -> (Launch, bool) {
    match k.dtype == v.dtype
        && (k.dtype.is_float() || [DType::Q8_0, DType::Q4_0].contains(&k.dtype))
    {
        true => (launch.dtype("K_DTYPE", k.dtype).dtype("V_DTYPE", v.dtype), true),
        false => (launch.constant("K_DTYPE", "p.k.dtype").constant("V_DTYPE", "p.v.dtype"), false),
    }
}

/// tensor.cu, if it suits these tensors. `adjusts` is whether there is a mask or a soft cap.
fn on_tensor_cores(
    kernel: &mut Kernel,
    [q, k, v]: [&Tensor; 3],
    adjusts: bool,
    caps: &Caps,
) -> Option<Launch> {
    let len = k.row_len().max(v.row_len()).next_power_of_two().max(64);
    let rounds = |cache: &Tensor| {
        cache.dtype == DType::F16 || cache.dtype.is_block() && cache.dtype != DType::MXFP4
    };
    let brain = [k.dtype, v.dtype] == [DType::BF16; 2] && pack::suits(DType::BF16, caps);
    let suits = brain || rounds(k) && rounds(v);
    if len > 256 || !suits || q.dtype != DType::F32 || !has_aligned_runs(q) {
        return None;
    }
    let (groups, keys) = (k.shape[0], k.shape[1]);
    let queries = q.shape[0] / groups * q.shape[1];
    let few = 2 * groups * queries.div_ceil(64) < caps.cores;
    let (rows, tile_keys) = (if few { 16 } else { 64 }, if len == 256 && !few { 32 } else { 64 });
    let (stage_bytes, sums_bytes) = (2 * tile_keys * (2 * len + 16), 4 * (len + 8));
    let stages = match few && 3 * stage_bytes <= caps.half_shared_bytes() {
        true => 3,
        false => (caps.shared_bytes / stage_bytes).clamp(1, 2),
    };
    let shared = (stages * stage_bytes).max(64 * sums_bytes);
    if shared > caps.shared_bytes {
        return None;
    }
    // Fewer keys than this do not pay for merging their split.
    let least_share = 192;
    let blocks = groups * queries.div_ceil(rows);
    let splits = if few {
        (caps.cores / blocks).min(keys.div_ceil(least_share)).clamp(1, MOST_SPLITS)
    } else {
        1
    };
    let partials = (splits > 1).then(|| kernel.scratch(blocks * rows * splits * sums_bytes));
    let counters = (splits > 1).then_some(Span { memory: Memory::Counters, bytes: 0..4 * blocks });
    let (launch, is_special) = with_dtypes(Launch::new("flash_attn/tensor", blocks, 128), k, v);
    let copies = is_special && has_aligned_runs(k) && has_aligned_runs(v);
    Some(
        launch
            .times(splits)
            .shared(shared)
            .constant("BOUNDS", 128)
            .constant("LEN", len)
            .constant("AS_BF16", brain)
            .constant("FEW", few)
            .constant("KEYS", format_args!("{tile_keys}u"))
            .constant("STAGES", stages)
            .constant("COPIES", copies)
            .constant("ADJUSTS", adjusts || !is_special)
            .constant("DECODING_LOOP", if is_special { "UNROLL" } else { "_Pragma(\"unroll 1\")" })
            .write_optional("partials", partials)
            .write_optional("counters", counters)
            .uint("least_share", least_share),
    )
}

fn plain([q, k, v]: [&Tensor; 3], caps: &Caps) -> Launch {
    /// The values of a result that each lane holds.
    const OWN: usize = 4;
    let queries = q.shape[0] * q.shape[1];
    let warps = (32 * caps.cores / queries).min(k.shape[1].div_ceil(4)).clamp(1, 32);
    let (launch, _) = with_dtypes(Launch::new("flash_attn/plain", queries, 32 * warps), k, v);
    launch.times(v.row_len().div_ceil(32 * OWN).max(1)).needs_cache().constant("OWN", OWN)
}

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, precise, .. } = node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let (heads, tokens, keys) = (q.shape[0], q.shape[1], k.shape[1]);
    let mut kernel = Kernel::default();
    let launch = (caps.tensor_cores && !precise)
        .then(|| on_tensor_cores(&mut kernel, [q, k, v], mask.is_some() || softcap != 0.0, caps))
        .flatten()
        .unwrap_or_else(|| plain([q, k, v], caps));
    kernel.push(
        launch
            .uint("tokens", tokens)
            .uint("heads", heads)
            .uint("ratio", heads / k.shape[0])
            .uint("keys", keys)
            .uint("k_len", k.row_len())
            .uint("v_len", v.row_len())
            .float("scale", scale)
            .float("softcap", softcap)
            .write("out", node.output())
            .write_optional("lse", node.outputs.get(1))
            .view("q", q)
            .view("k", k)
            .view("v", v)
            .view("ranges", ranges)
            .view("mask", mask)
            .view("sinks", sinks)
            // Ranges usually leave most of a long cache unread.
            .operations(heads * tokens * (k.row_len() + v.row_len()) * keys / 8),
    );
    Ok(kernel)
}
