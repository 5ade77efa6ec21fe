//! The two cooperative-matrix tiers of `flash_attn`. Both read K and V as vectors of f16.

use opdock_sdk::DType;
use opdock_shaders::{self as shaders, Shader};

use super::{
    Attention, Grid, Heads, MANY_QUERIES, MARK_KEYS, MAX_SPLIT_KEYS, SHORT_CACHE, WideBlocks,
};
use crate::dispatch::{Dispatch, Kernel};
use crate::driver::adapter::Caps;
use crate::kernels::operand::{F16_VECTORS, Operand, stride};

const LONGEST_HEAD: usize = 256;
const SUBGROUPS: usize = 4;
const FEW_TOKENS: usize = 16;

/// A shader, and the sizes that block.glsl and coopmat.comp name.
pub(super) struct Tier {
    shader: &'static Shader,
    threads: usize,
    pub rows: usize,
    keys: usize,
    lens: [usize; 2],
    side: usize,
}

/// The lengths as whole matrices. Two that differ have few choices, and so need few pipelines.
fn padded(lens: [usize; 2], granule: usize) -> [usize; 2] {
    match lens[0] == lens[1] && lens[0].is_multiple_of(16) {
        true => lens.map(|len| len.next_multiple_of(granule)),
        false => lens.map(|len| len.next_power_of_two().max(LONGEST_HEAD / 2)),
    }
}

/// The bytes in a row of halves.comp.
fn halves_pitch(len: usize) -> usize {
    2 * len.next_multiple_of(8)
}

impl Tier {
    /// The best one that the device has, if it suits these tensors.
    pub fn of(attention: &Attention, caps: &Caps) -> Option<Self> {
        let Attention { cache, queries, keys, .. } = *attention;
        let lens = attention.lens();
        let may_round = cache.iter().all(|operand| operand.tensor.dtype != DType::F32);
        let has_short_heads = lens.iter().all(|len| (1..=LONGEST_HEAD).contains(len));
        if queries < MANY_QUERIES || keys == 0 || !may_round || !has_short_heads {
            return None;
        }
        // Tensor addressing counts in 32 bits.
        let pitches = cache.iter().map(Operand::pitch).chain(lens.map(halves_pitch));
        let tier = if caps.coopmat2 && pitches.max()? * keys < 1 << 32 {
            let (shader, threads) = (&shaders::FLASH_ATTN_COOPMAT2, Dispatch::THREADS);
            Self { shader, threads, rows: 64, keys: MARK_KEYS, lens: padded(lens, 32), side: 32 }
        } else {
            Self::of_subgroups(lens, caps)?
        };
        // A block takes all its keys alone, so a few blocks over a long cache do better split.
        // So do a few tokens with ranges: they are of as many sequences, and share no keys.
        let is_decoding = attention.ranges.is_some() && queries <= FEW_TOKENS * attention.ratio;
        let is_better_split =
            (keys > SHORT_CACHE || is_decoding) && attention.blocks(tier.rows) * 8 < caps.cores;
        (!is_better_split && (keys <= MAX_SPLIT_KEYS || !caps.software)).then_some(tier)
    }

    fn of_subgroups(lens: [usize; 2], caps: &Caps) -> Option<Self> {
        let [side, columns, depth] = caps.coopmat?;
        let (threads, rows, lens) =
            (SUBGROUPS * caps.subgroup_size, SUBGROUPS * side, padded(lens, side));
        let lanes = caps.subgroup_size / side;
        if [columns, depth] != [side; 2]
            || !(1..=side / 4).contains(&lanes)
            || threads > caps.max_threads
        {
            return None;
        }
        let fits = |keys: &usize| {
            let staged = 2 * keys * (lens[0] + lens[1] + 16) + rows * (6 * keys + 64);
            staged <= caps.shared_bytes && *keys >= 8 * lanes
        };
        let keys = [MARK_KEYS, MARK_KEYS / 2].into_iter().find(fits)?;
        Some(Self { shader: &shaders::FLASH_ATTN_COOPMAT, threads, rows, keys, lens, side })
    }

    pub fn push(&self, kernel: &mut Kernel, attention: &Attention, wide: &WideBlocks) {
        let grid = Grid {
            shader: self.shader,
            cache: attention.cache.map(|operand| as_halves(kernel, attention, operand)),
            cache_constants: [F16_VECTORS; 2],
            is_bare: attention.is_bare(),
            rows: self.rows,
            splits: 1,
            partials: None,
            wide,
        };
        let sizes = [self.keys, self.lens[0], self.lens[1], self.side].map(|size| size as u32);
        kernel.push(attention.dispatch(grid).threads(self.threads).constants(sizes));
    }
}

/// K or V as vectors of f16: itself, or the copy that an appended halves.comp makes.
fn as_halves(kernel: &mut Kernel, attention: &Attention, operand: Operand) -> Heads {
    const KEYS_AT_ONCE: usize = 32;
    if operand.constants() == F16_VECTORS {
        return operand.into();
    }
    let Attention { key_heads, keys, ranges, .. } = *attention;
    let len = operand.tensor.row_len();
    let row_pitch = halves_pitch(len);
    let span = kernel.scratch(key_heads * keys * row_pitch);
    let range_fields =
        ranges.map(|ranges| [stride(ranges, 1), stride(ranges, 0), ranges.dtype.code() as usize]);
    kernel.push(
        Dispatch::new(&shaders::FLASH_ATTN_HALVES, key_heads * keys.div_ceil(KEYS_AT_ONCE))
            .constants(operand.constants())
            .constants([KEYS_AT_ONCE as u32])
            .read(operand.tensor)
            .size(operand.matrix_pitch(2))
            .read_optional(ranges)
            .write(&span)
            .uints([
                operand.pitch(),
                operand.step(),
                keys,
                len,
                attention.queries / attention.ratio,
            ])
            .uints(range_fields.unwrap_or_default()),
    );
    Heads { span, head_pitch: keys * row_pitch, row_pitch, step: 2, form: 0 }
}
