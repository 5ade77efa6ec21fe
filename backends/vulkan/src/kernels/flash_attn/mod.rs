//! `flash_attn`: the host's side of shaders/vulkan/flash_attn/.
//!
//! Many queries go to a tier of `matrices` where the device has one, and then `plain` computes
//! again the few blocks that f16 spoiled. All else is `plain`'s alone.

mod matrices;
mod plain;

use opdock_sdk::{Node, Op, Refusal, Tensor};
use opdock_shaders::{self as shaders, Shader};

use super::operand::{F32_VECTORS, Operand, stride};
use crate::dispatch::{Dispatch, Kernel, Selection, Span};
use crate::driver::adapter::Caps;

/// Lavapipe ends a thread's loops after 65,535 rounds in all, and a key takes dozens.
const MAX_SPLIT_KEYS: usize = 1 << 9;
/// A cache this short can be read once for each query head.
const SHORT_CACHE: usize = 1024;
/// Fewer queries for a key head leave a matrix mostly empty, and do not pay for a prepass.
const MANY_QUERIES: usize = 32;
/// The keys that share a word of marks.
const MARK_KEYS: usize = 32;

/// q, K or V, as `Heads` in queries.glsl.
#[derive(Clone)]
struct Heads {
    span: Span,
    head_pitch: usize,
    row_pitch: usize,
    step: usize,
    form: usize,
}

impl From<Operand<'_>> for Heads {
    fn from(operand: Operand) -> Self {
        Self {
            span: operand.tensor.into(),
            head_pitch: operand.matrix_pitch(2),
            row_pitch: operand.pitch(),
            step: operand.step(),
            form: operand.form(),
        }
    }
}

struct Attention<'a> {
    q: Operand<'a>,
    /// K and V.
    cache: [Operand<'a>; 2],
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

/// What the dispatches know about each wide block of queries.
#[derive(Clone)]
struct WideBlocks {
    rows: usize,
    /// What marks.comp found in the mask.
    marks: Option<Span>,
    /// Which ones a matrix tier left for the plain one.
    suspects: Option<Span>,
}

/// How one dispatch reads the operands, and shares out the work.
struct Grid<'a> {
    shader: &'static Shader,
    cache: [Heads; 2],
    cache_constants: [[u32; 2]; 2],
    is_bare: bool,
    /// The queries in a block.
    rows: usize,
    splits: usize,
    partials: Option<Span>,
    wide: &'a WideBlocks,
}

impl Attention<'_> {
    fn blocks(&self, rows: usize) -> usize {
        self.key_heads * self.queries.div_ceil(rows)
    }

    /// The lengths of a key and of a value.
    fn lens(&self) -> [usize; 2] {
        self.cache.map(|operand| operand.tensor.row_len())
    }

    /// `BARE` in queries.glsl.
    fn is_bare(&self) -> bool {
        self.q.constants() == F32_VECTORS && self.mask.is_none() && self.softcap == 0.0
    }

    /// Appends the parameters that queries.glsl starts with.
    fn with_inputs(&self, mut dispatch: Dispatch, [k, v]: [Heads; 2]) -> Dispatch {
        for Heads { span, head_pitch, row_pitch, step, form } in [self.q.into(), k, v] {
            dispatch = dispatch.read(span).size(head_pitch).uints([row_pitch, step, form, 0]);
        }
        for table in [self.mask, self.ranges, self.sinks] {
            let fields = |t: &Tensor| [stride(t, 1), stride(t, 0), t.dtype.code() as usize, 0];
            dispatch = dispatch.read_optional(table).uints(table.map_or([0; 4], fields));
        }
        dispatch
    }

    /// Appends those that it ends with.
    fn with_sizes(&self, dispatch: Dispatch, splits: usize, wide_rows: usize) -> Dispatch {
        dispatch
            .uints([self.queries / self.ratio, self.key_heads, self.ratio, self.keys])
            .uints(self.lens())
            .uints([splits, wide_rows])
            .float(self.scale)
            .float(self.softcap)
    }

    /// A dispatch with the constants and parameters of queries.glsl.
    fn dispatch(&self, grid: Grid) -> Dispatch {
        let Grid { shader, cache, cache_constants, is_bare, rows, splits, partials, wide } = grid;
        let dispatch = Dispatch::new(shader, self.blocks(rows) * splits)
            .constants(cache_constants.concat())
            .constants([rows as u32, is_bare.into()]);
        let dispatch = self
            .with_inputs(dispatch, cache)
            .write(&self.results[0])
            .write_optional(self.results.get(1))
            .write_optional(wide.suspects.as_ref())
            .read_optional(wide.marks.as_ref())
            .write_optional(partials)
            .counters(if splits > 1 { self.blocks(rows) } else { 0 });
        // Ranges usually leave most of a long cache unread.
        let keys = self.keys / if self.ranges.is_some() { 4 } else { 1 };
        let each_key = 2 * self.blocks(1) * self.lens().iter().sum::<usize>();
        self.with_sizes(dispatch, splits, wide.rows).operations(each_key * keys)
    }

    /// Appends marks.comp, if there is a mask that many queries read.
    fn push_marks(&self, kernel: &mut Kernel, wide_rows: usize) -> Option<Span> {
        self.mask.filter(|_| self.queries >= MANY_QUERIES)?;
        let blocks = self.queries.div_ceil(wide_rows);
        let marks = kernel.scratch(4 * blocks * self.keys.div_ceil(MARK_KEYS));
        let groups = blocks * self.keys.div_ceil(Dispatch::THREADS);
        let dispatch = Dispatch::new(&shaders::FLASH_ATTN_MARKS, groups);
        let dispatch = self.with_inputs(dispatch, self.cache.map(Heads::from));
        let dispatch = dispatch.sizes([0; 3]).write(&marks).sizes([0; 2]);
        kernel.push(self.with_sizes(dispatch, 1, wide_rows));
        Some(marks)
    }
}

pub fn select(node: &Node, caps: &Caps) -> Selection {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, precise, .. } = node.op()?
    else {
        return Err(Refusal::NoKernel);
    };
    let (key_heads, keys) = (k.shape[0], k.shape[1]);
    let ratio = q.shape[0] / key_heads;
    let attention = Attention {
        q: Operand::new(q)?,
        cache: [Operand::new(k)?, Operand::new(v)?],
        mask,
        ranges,
        sinks,
        scale,
        softcap,
        results: &node.outputs,
        key_heads,
        ratio,
        queries: ratio * q.shape[1],
        keys,
    };
    let mut kernel = Kernel::default();
    let tier = matrices::Tier::of(&attention, caps).filter(|_| !precise);
    let rows = tier.as_ref().map_or(MANY_QUERIES, |tier| tier.rows);
    let wide = WideBlocks {
        rows,
        marks: attention.push_marks(&mut kernel, rows),
        suspects: tier.as_ref().map(|_| kernel.scratch(4 * attention.blocks(rows))),
    };
    if let Some(tier) = tier {
        tier.push(&mut kernel, &attention, &wide);
    }
    plain::push(&mut kernel, &attention, &wide, caps)?;
    Ok(kernel)
}
