//! `flash_attn_back`: the host's side of shaders/vulkan/flash_attn_back/.
//!
//! Two dispatches stage the queries and the keys as records. Then one pass gives dq, and another,
//! beside it, dk and dv.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor};
use opdock_shaders::{self as shaders, Shader};

use super::operand::{Operand, dtype_code, stride};
use crate::dispatch::{Dispatch, Kernel, Selection, Span};
use crate::driver::adapter::Caps;
use crate::driver::quirks::admit_loop;

/// The threads of a subgroup hold four rows in their registers.
const LONGEST_HEAD: usize = 1024;
/// With matrices, they hold four for each of a matrix's rows.
const LONGEST_MATRIX_HEAD: usize = 128;

/// A shader, and the sizes that records.glsl and pass.glsl name.
struct Tier {
    shader: &'static Shader,
    /// Of the matrices, if it has any. Its records then hold f16.
    side: Option<usize>,
    threads: usize,
    runs: usize,
    rows: usize,
    others: usize,
}

fn record_bytes(runs: usize) -> usize {
    16 * (2 * runs + 3)
}

impl Tier {
    fn plain(len: usize, caps: &Caps) -> Self {
        /// A thread keeps this many values of a row, unless a subgroup has too few threads.
        const OWN: usize = 16;
        const TILE_BYTES: usize = 16_000;
        let len = len.max(2 * OWN).next_power_of_two();
        let (threads, runs) = (Dispatch::THREADS, len / 4);
        let rows = threads / (len / OWN).min(caps.subgroup_size);
        let others = 1 << (TILE_BYTES / record_bytes(runs)).ilog2();
        Self { shader: &shaders::FLASH_ATTN_BACK_PLAIN, side: None, threads, runs, rows, others }
    }

    fn of_matrices(len: usize, caps: &Caps) -> Option<Self> {
        const SUBGROUPS: usize = 4;
        let [side, columns, depth] = caps.coopmat?;
        let (threads, rows, lanes) =
            (SUBGROUPS * caps.subgroup_size, SUBGROUPS * side, caps.subgroup_size / side);
        let runs = len.max(1).next_multiple_of(32) / 8;
        // Longer rows leave fewer registers for a tile's factors.
        let others = (if len <= 64 { 32 } else { 16 }).max(8 * lanes);
        let shared_bytes = others * record_bytes(runs) + rows * (8 * others + 40) + 16;
        let shader = &shaders::FLASH_ATTN_BACK_COOPMAT;
        let suits = len <= LONGEST_MATRIX_HEAD
            && [columns, depth] == [side; 2]
            && (1..=side / 4).contains(&lanes)
            && threads <= caps.max_threads
            && shared_bytes <= caps.shared_bytes;
        suits.then_some(Self { shader, side: Some(side), threads, runs, rows, others })
    }

    /// The constants of records.glsl.
    fn record_constants(&self) -> [u32; 2] {
        [self.side.is_some().into(), self.runs as u32]
    }
}

/// An input of stage.comp, with the axes of its tokens and of its heads, counted from the last.
type Input<'a> = (Option<&'a Tensor>, [usize; 2]);

/// The queries or the keys.
struct Records {
    span: Span,
    /// In one key head.
    count: usize,
    padded: usize,
}

/// The extents that both kinds of record are staged by.
struct Staging<'a> {
    tier: &'a Tier,
    key_heads: usize,
    keys: usize,
    lens: [usize; 2],
    /// The threads for each record.
    lanes: usize,
}

impl Staging<'_> {
    /// Appends stage.comp for `ratio` records of each token and key head.
    fn push(
        &self,
        kernel: &mut Kernel,
        inputs: [Input; 5],
        tokens: usize,
        ratio: usize,
    ) -> Result<Records, Refusal> {
        let Self { tier, key_heads, keys, lens, lanes } = *self;
        let (count, at_once) = (tokens * ratio, Dispatch::THREADS / lanes);
        let padded = count.next_multiple_of(tier.rows.max(tier.others).max(at_once));
        u32::try_from(key_heads * padded).map_err(|_| Refusal::because("too many rows"))?;
        let span = kernel.scratch(key_heads * padded * record_bytes(tier.runs));
        let mut dispatch =
            Dispatch::new(&shaders::FLASH_ATTN_BACK_STAGE, key_heads * padded / at_once)
                .constants(tier.record_constants())
                .constants([lanes as u32]);
        for (input, [token, head]) in inputs {
            let mut fields = [0; 4];
            if let Some(x) = input {
                let form = match x.dtype.is_float() {
                    true => Operand::new(x)?.form(),
                    false => x.dtype.code() as usize,
                };
                fields = [stride(x, 0), stride(x, token), stride(x, head), form];
            }
            dispatch = dispatch.read_optional(input).uints(fields);
        }
        kernel.push(dispatch.write(&span).uints(lens).uints([tokens, ratio, padded, keys]));
        Ok(Records { span, count, padded })
    }
}

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttnBack { grad, q, k, v, lse, delta, mask, ranges, scale, softcap, precise } =
        node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let ([heads, tokens, depth], [key_heads, keys, width]) =
        [q, v].map(|x| [0, 1, 2].map(|axis| x.shape[axis])).into();
    let (len, lens) = (depth.max(width), [depth, width]);
    if len > LONGEST_HEAD {
        return Err(Refusal::because(format!("a head may hold at most {LONGEST_HEAD} values")));
    }
    let may_round = !precise && k.dtype != DType::F32 && v.dtype != DType::F32;
    let tier = Tier::of_matrices(len, caps).filter(|_| may_round);
    let tier = tier.unwrap_or_else(|| Tier::plain(len, caps));
    let (ratio, tokens) = if heads == 0 { (1, 0) } else { (heads / key_heads, tokens) };
    let most = keys.max(tokens * ratio);
    admit_loop(most + 3 * most.div_ceil(tier.others), caps)?;

    let mut kernel = Kernel::default();
    let staging = Staging { tier: &tier, key_heads, keys, lens, lanes: caps.subgroup_size.min(8) };
    let of_queries = [
        (Some(q), [1, 2]),
        (Some(grad), [2, 1]),
        (Some(lse), [1, 0]),
        (Some(delta), [1, 0]),
        (ranges, [1, 2]),
    ];
    let of_keys = [Some(k), Some(v), None, None, None].map(|input| (input, [1, 2]));
    let queries = staging.push(&mut kernel, of_queries, tokens, ratio)?;
    let cache = staging.push(&mut kernel, of_keys, keys, 1)?;

    let (dq, dk_and_dv) = node.outputs.split_at(1);
    for (holds_keys, held, others, results) in
        [(true, &cache, &queries, dk_and_dv), (false, &queries, &cache, dq)]
    {
        kernel.push(
            Dispatch::new(tier.shader, key_heads * held.count.div_ceil(tier.rows))
                .threads(tier.threads)
                .constants(tier.record_constants())
                .constants([holds_keys.into(), tier.rows as u32, tier.others as u32])
                .constants([dtype_code(mask), (softcap != 0.0).into()])
                .constants(tier.side.map(|side| side as u32))
                .read(&held.span)
                .read(&others.span)
                .read_optional(mask)
                .write(&results[0])
                .write_optional(results.get(1))
                .uints(lens)
                .uints([held.count, held.padded, others.count, others.padded, key_heads, ratio])
                .uints([1, 0].map(|back| mask.map_or(0, |mask| stride(mask, back))))
                .float(scale)
                .float(softcap)
                .operations(8 * heads * tokens * keys * len),
        );
    }
    Ok(kernel)
}
