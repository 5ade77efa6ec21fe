//! `flash_attn`: the host's side of shaders/vulkan/flash_attn/.

use opdock_sdk::{DType, Node, Op, Refusal, Tensor};
use opdock_shaders::{self as shaders, Shader};

use super::operand::{Access, Operand, dtype_code, stride};
use crate::dispatch::{Dispatch, Kernel, Selection, Span};
use crate::driver::adapter::Caps;

/// Lavapipe ends a thread's loops after 65,535 rounds in all.
const MAX_SPLIT_KEYS: usize = 1 << 13;
/// Fewer keys than this do not pay for merging their split.
const MIN_SPLIT_KEYS: usize = 128;
/// A cache this short can be read once for each query head.
const SHORT_CACHE: usize = 1024;
/// Fewer queries for a key head leave a matrix mostly empty.
const MATRIX_QUERIES: usize = 32;

struct Attention<'a> {
    q: Operand<'a>,
    k: Operand<'a>,
    v: Operand<'a>,
    mask: Option<&'a Tensor>,
    ranges: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    scale: f32,
    softcap: f32,
    results: &'a [Tensor],
    key_heads: usize,
    /// The query heads for each key head.
    ratio: usize,
    /// For each key head, `ratio` times the tokens.
    queries: usize,
    keys: usize,
}

/// The words in which a matrix tier marks the blocks that the plain one must compute again.
#[derive(Clone)]
struct Suspects {
    words: Span,
    rows: usize,
}

/// How one dispatch shares out the work.
struct Grid {
    shader: &'static Shader,
    /// The queries in a block.
    rows: usize,
    splits: usize,
    partials: Option<Span>,
    suspects: Option<Suspects>,
}

impl Attention<'_> {
    fn blocks(&self, rows: usize) -> usize {
        self.key_heads * self.queries.div_ceil(rows)
    }

    /// A dispatch with the constants and parameters of queries.glsl.
    fn dispatch(&self, grid: Grid) -> Dispatch {
        let Self { q, k, v, mask, ranges, sinks, .. } = *self;
        let Grid { shader, rows, splits, partials, suspects } = grid;
        let mut dispatch = Dispatch::new(shader, self.blocks(rows) * splits);
        for operand in [q, k, v] {
            dispatch = dispatch
                .constants(operand.constants())
                .read(operand.tensor)
                .size(operand.matrix_pitch(2))
                .uints([operand.pitch(), operand.step()]);
        }
        let strides = |tensor: Option<&Tensor>| {
            [1, 0].map(|back| tensor.map_or(0, |tensor| stride(tensor, back)))
        };
        let (heads, tokens) = (q.tensor.shape[0], q.tensor.shape[1]);
        let (qk_len, v_len) = (k.tensor.row_len(), v.tensor.row_len());
        dispatch
            .constants([dtype_code(mask), dtype_code(ranges), rows as u32, dtype_code(sinks)])
            .constants([self.ratio as u32, (self.softcap != 0.0).into()])
            .read_optional(mask)
            .read_optional(ranges)
            .read_optional(sinks)
            .write(&self.results[0])
            .write_optional(self.results.get(1))
            .write_optional(suspects.as_ref().map(|suspects| &suspects.words))
            .write_optional(partials)
            .counters(if splits > 1 { self.blocks(rows) } else { 0 })
            .uints(strides(mask))
            .uints(strides(ranges))
            .uint(strides(sinks)[1])
            .uints([
                tokens,
                heads,
                self.keys,
                qk_len,
                v_len,
                splits,
                suspects.map_or(0, |suspects| suspects.rows),
            ])
            .float(self.scale)
            .float(self.softcap)
            // Ranges usually leave most of a long cache unread.
            .operations(
                2 * heads * tokens * (qk_len + v_len) * self.keys
                    / if ranges.is_some() { 4 } else { 1 },
            )
    }

    /// Appends a matrix tier's dispatch, if the device has one that suits these tensors.
    fn push_matrices(&self, kernel: &mut Kernel, caps: &Caps) -> Option<Suspects> {
        let (cache, [side, columns, depth]) = ([self.k, self.v], caps.coopmat?);
        let rounds = |operand: &Operand| {
            operand.tensor.dtype == DType::F16 || operand.tensor.dtype.is_block()
        };
        let lens = cache.map(|operand| operand.tensor.row_len());
        if self.queries < MATRIX_QUERIES
            || self.keys == 0
            || !cache.iter().all(rounds)
            || lens.iter().any(|len| !(1..=256).contains(len))
        {
            return None;
        }
        // Tensor addressing counts in 32 bits.
        let loads_whole = |operand: &Operand| {
            operand.access == Access::Vectors && operand.tensor.byte_range().len() < 1 << 32
        };
        let (shader, threads, rows, keys, granule) =
            if caps.coopmat2 && cache.iter().all(loads_whole) {
                (&shaders::FLASH_ATTN_COOPMAT2, Dispatch::THREADS, 64, 32, 32)
            } else {
                let (subgroups, keys) = (4, 32);
                let staged = 2 * keys * (lens[0] + lens[1] + 2 * (side + 8))
                    + subgroups * side * (6 * keys + 64);
                let fits = [columns, depth] == [side; 2]
                    && (side..=4 * side).contains(&caps.subgroup_size)
                    && staged <= caps.shared_bytes;
                let threads = subgroups * caps.subgroup_size;
                (fits && threads <= caps.max_threads).then_some((
                    &shaders::FLASH_ATTN_COOPMAT,
                    threads,
                    subgroups * side,
                    keys,
                    side,
                ))?
            };
        // A block takes all its keys alone, so a few blocks over a long cache do better split.
        let blocks = self.blocks(rows);
        if self.keys > MAX_SPLIT_KEYS && caps.software
            || self.keys > SHORT_CACHE && blocks * 8 < caps.cores
        {
            return None;
        }
        let suspects = Suspects { words: kernel.scratch(4 * blocks), rows };
        let grid =
            Grid { shader, rows, splits: 1, partials: None, suspects: Some(suspects.clone()) };
        let [qk_len, v_len] = lens.map(|len| len.next_multiple_of(granule));
        kernel.push(
            self.dispatch(grid)
                .threads(threads)
                .constants([keys, qk_len, v_len, side].map(|size| size as u32)),
        );
        Some(suspects)
    }

    /// Appends plain.comp, for all queries or only for the suspects.
    fn push_plain(
        &self,
        kernel: &mut Kernel,
        suspects: Option<Suspects>,
        caps: &Caps,
    ) -> Result<(), Refusal> {
        let runs = [self.k, self.v].map(|operand| operand.tensor.row_len().div_ceil(8).max(1));
        let widest = runs[0].max(runs[1]);
        let lanes = widest.next_power_of_two().min(caps.subgroup_size);
        let [k_runs, v_runs] = runs.map(|runs| runs.div_ceil(lanes));
        // Four rows share each key that is read. Over a short cache, latency matters more.
        let is_brief = !caps.software && self.keys <= SHORT_CACHE && self.blocks(1) <= caps.cores;
        let most_rows =
            if is_brief { 1 } else { 4 / k_runs.max(v_runs).next_power_of_two().min(4) };
        let rows = if suspects.is_some() { most_rows } else { most_rows.min(self.queries) };
        let unroll = if caps.software || suspects.is_some() || widest > lanes { 1 } else { 2 };

        let blocks = self.blocks(rows);
        let shared =
            |threads: usize| threads / caps.subgroup_size * rows * (32 * v_runs * lanes + 8) + 16;
        let mut threads = match (caps.software, blocks >= caps.cores) {
            _ if suspects.is_some() => caps.subgroup_size,
            (true, _) => caps.subgroup_size,
            (false, true) => Dispatch::THREADS,
            (false, false) => caps.max_threads.min(256),
        };
        while shared(threads) > caps.shared_bytes && threads > caps.subgroup_size {
            threads /= 2;
        }
        if shared(threads) > caps.shared_bytes || widest > 256 {
            return Err(Refusal::because("a head has more than 2048 values"));
        }

        let split_keys = (threads / lanes * unroll).max(MIN_SPLIT_KEYS);
        let to_fill = (2 * caps.cores / blocks).min(self.keys / split_keys);
        let for_loops = if caps.software { self.keys.div_ceil(MAX_SPLIT_KEYS) } else { 1 };
        let splits = to_fill.max(for_loops).max(1);
        let partial_bytes = 16 * rows * (2 * v_runs * lanes + 1);
        let partials = (splits > 1).then(|| kernel.scratch(blocks * splits * partial_bytes));
        kernel.push(
            self.dispatch(Grid {
                shader: &shaders::FLASH_ATTN_PLAIN,
                rows,
                splits,
                partials,
                suspects,
            })
            .threads(threads)
            .constants([lanes, k_runs, v_runs, unroll, split_keys].map(|size| size as u32))
            .constants([(splits > 1).into()]),
        );
        Ok(())
    }
}

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, precise, .. } = node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let (key_heads, keys) = (k.shape[0], k.shape[1]);
    let ratio = q.shape[0] / key_heads;
    let (queries, results) = (ratio * q.shape[1], &node.outputs[..]);
    let (q, k, v) = (Operand::new(q)?, Operand::new(k)?, Operand::new(v)?);
    let attention = Attention {
        q,
        k,
        v,
        mask,
        ranges,
        sinks,
        scale,
        softcap,
        results,
        key_heads,
        ratio,
        queries,
        keys,
    };
    let mut kernel = Kernel::default();
    let suspects = if precise { None } else { attention.push_matrices(&mut kernel, caps) };
    attention.push_plain(&mut kernel, suspects, caps)?;
    Ok(kernel)
}
