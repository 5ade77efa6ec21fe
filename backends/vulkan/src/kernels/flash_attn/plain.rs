//! The plain tier of `flash_attn`, which is also every tier's decode step.

use opdock_sdk::{DType, Refusal};
use opdock_shaders as shaders;

use super::{Attention, Grid, Heads, MAX_SPLIT_KEYS, SHORT_CACHE, WideBlocks};
use crate::dispatch::{Dispatch, Kernel};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{ANY_FORM, Access};

/// Fewer keys than this do not pay for merging their split.
const MIN_SPLIT_KEYS: usize = 128;
/// The most queries that share each key that is read.
const MOST_ROWS: usize = 4;

/// The sizes that plain.comp draws.
struct Tiling {
    threads: usize,
    lanes: usize,
    /// Of K and of V.
    runs: usize,
    rows: usize,
    unroll: usize,
}

/// Whether K and V have one of the usual pairs of dtypes, which get pipelines for each shape.
fn is_tuned(attention: &Attention) -> bool {
    matches!(
        attention.cache.map(|operand| (operand.tensor.dtype, operand.access)),
        [(DType::F16, Access::Vectors), (DType::F16, Access::Vectors)]
            | [(DType::Q8_0, _), (DType::Q8_0 | DType::Q4_0, _)]
    )
}

impl Tiling {
    /// One that depends on little but the size of a head.
    fn generic(widest: usize, least_lanes: usize, caps: &Caps) -> Self {
        let lanes = widest.next_power_of_two().max(least_lanes).min(caps.subgroup_size);
        let runs = widest.div_ceil(lanes).next_power_of_two();
        let threads = if caps.software { caps.subgroup_size } else { Dispatch::THREADS };
        Self { threads, lanes, runs, rows: MOST_ROWS.div_ceil(runs), unroll: 1 }
    }

    fn tuned(attention: &Attention, widest: usize, caps: &Caps) -> Self {
        let mut tiling = Self::generic(widest, 8, caps);
        tiling.rows = tiling.rows.min(attention.queries.next_power_of_two());
        if caps.software {
            return tiling;
        }
        // Over a short cache, latency matters more than reading each key once.
        if attention.keys <= SHORT_CACHE && attention.blocks(1) <= 2 * caps.cores {
            tiling.rows = 1;
        }
        if attention.blocks(tiling.rows) < caps.cores {
            tiling.threads = caps.max_threads.min(256);
        }
        Self { unroll: if tiling.runs == 1 { 2 } else { 1 }, ..tiling }
    }

    fn shared_bytes(&self, caps: &Caps) -> usize {
        self.threads / caps.subgroup_size * self.rows * (32 * self.runs * self.lanes + 8) + 16
    }
}

/// Appends plain.comp, for all queries or only for the suspects.
pub(super) fn push(
    kernel: &mut Kernel,
    attention: &Attention,
    wide: &WideBlocks,
    caps: &Caps,
) -> Result<(), Refusal> {
    let [k_len, v_len] = attention.lens();
    let widest = k_len.max(v_len).div_ceil(8).max(1);
    let is_tuned = is_tuned(attention) && wide.suspects.is_none();
    let mut tiling = match &wide.suspects {
        // Nearly all of these workgroups end at once.
        Some(_) => Tiling { threads: caps.subgroup_size, ..Tiling::generic(widest, 32, caps) },
        None if is_tuned => Tiling::tuned(attention, widest, caps),
        None => Tiling::generic(widest, 16, caps),
    };
    while tiling.shared_bytes(caps) > caps.shared_bytes && tiling.threads > caps.subgroup_size {
        tiling.threads /= 2;
    }
    while tiling.shared_bytes(caps) > caps.shared_bytes && tiling.rows > 1 {
        tiling.rows /= 2;
    }
    if tiling.shared_bytes(caps) > caps.shared_bytes || widest > 256 {
        return Err(Refusal::because("a head has more than 2048 values"));
    }

    let Tiling { threads, lanes, runs, rows, unroll } = tiling;
    let (blocks, keys) = (attention.blocks(rows), attention.keys);
    let split_keys = (threads / lanes * unroll).max(MIN_SPLIT_KEYS);
    let to_fill = (2 * caps.cores / blocks).min(keys / split_keys);
    let for_loops = if caps.software { keys.div_ceil(MAX_SPLIT_KEYS) } else { 1 };
    let splits = if wide.suspects.is_some() { 1 } else { to_fill.max(for_loops).max(1) };
    let partial_bytes = 16 * rows * (2 * runs * lanes + 1);
    let partials = (splits > 1).then(|| kernel.scratch(blocks * splits * partial_bytes));

    let [k, v] = attention.cache;
    let is_known = is_tuned || k.access == Access::Vectors && k.constants() == v.constants();
    let is_bare = is_tuned && attention.is_bare();
    let may_split = splits > 1 || !is_bare && wide.suspects.is_none();
    let grid = Grid {
        shader: &shaders::FLASH_ATTN_PLAIN,
        cache: attention.cache.map(Heads::from),
        cache_constants: if is_known { [k.constants(), v.constants()] } else { [ANY_FORM; 2] },
        is_bare,
        rows,
        splits,
        partials,
        wide,
    };
    let sizes = [lanes, runs, unroll, split_keys].map(|size| size as u32);
    kernel.push(
        attention.dispatch(grid).threads(threads).constants(sizes).constants([may_split.into()]),
    );
    Ok(())
}
