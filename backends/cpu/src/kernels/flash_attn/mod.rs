//! `flash_attn`: a running softmax over blocks of keys, in f32, reading only the keys in range.
//!
//! With many queries for each key head they fill the lanes (`tiled`). With few, as in decoding,
//! the lanes run along a key, and the threads split the keys among them (`split`).

pub mod back;
mod split;
mod tiled;

use std::ops::Range;

use half::f16;
use opdock_sdk::{DType, Node, Op, Refusal};

use crate::pool::BadIndex;
use crate::program::Program;
use crate::simd::math::tanh;
use crate::simd::{LANES, Simd, prefetch};
use crate::view::View;

/// Up to this many tokens are taken one by one. They would leave lanes and threads idle, and
/// often belong to different sequences, which share no keys.
const FEW_TOKENS: usize = 16;
/// The running maximum before any key. It is finite, so that subtracting it from −∞ gives −∞.
const NO_MAXIMUM: f32 = f32::MIN;

/// Adds the steps of a `flash_attn` node.
pub fn select(node: &Node, program: &mut Program) -> Result<(), Refusal> {
    let Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, .. } = node.op()? else {
        return Err(Refusal::NoKernel);
    };
    let view = |tensor| program.view(tensor);
    let attention = Attention {
        heads_per_group: q.shape[0] / k.shape[0],
        groups: k.shape[0],
        tokens: q.shape[1],
        q: view(q),
        k: Cache::new(view(k)),
        v: Cache::new(view(v)),
        mask: mask.map(view),
        ranges: ranges.map(view),
        sinks: sinks.map(view),
        scale,
        softcap,
        out: view(node.output()),
        lse: node.outputs.get(1).map(view),
    };
    if attention.tokens <= FEW_TOKENS {
        split::push(attention, program);
    } else {
        program.push(tiled::Tiled(attention));
    }
    Ok(())
}

/// The keys, of `count`, in a token's range.
fn key_range(ranges: Option<&View>, token: usize, count: usize) -> Result<Range<usize>, BadIndex> {
    let Some(ranges) = ranges else { return Ok(0..count) };
    let bound = |which| {
        ranges.row(token).index(which, count + 1).map_err(|bad| BadIndex { extent: count, ..bad })
    };
    Ok(bound(0)?..bound(1)?)
}

/// A node's operands.
#[derive(Clone)]
struct Attention {
    groups: usize,
    heads_per_group: usize,
    tokens: usize,
    q: View,
    k: Cache,
    v: Cache,
    mask: Option<View>,
    ranges: Option<View>,
    sinks: Option<View>,
    scale: f32,
    softcap: f32,
    out: View,
    lse: Option<View>,
}

impl Attention {
    /// The keys in a token's range.
    fn keys(&self, token: usize) -> Result<Range<usize>, BadIndex> {
        key_range(self.ranges.as_ref(), token, self.k.view.shape[1])
    }

    /// The scores for these products of queries and keys, before the mask.
    #[inline(always)]
    fn scores<S: Simd>(&self, s: S, products: S::F) -> S::F {
        if self.softcap == 0.0 {
            return products * s.splat(self.scale);
        }
        s.splat(self.softcap) * tanh(s, products * s.splat(self.scale / self.softcap))
    }

    /// Ends a query's softmax, given its largest score and the sum of its weights relative to
    /// that. Writes the log-sum-exp, and gives the factor for the weighted values.
    fn normalise(&self, token: usize, head: usize, maximum: f32, sum: f32) -> f32 {
        let (mut maximum, mut sum, mut shrink) = (maximum, sum, 1.0);
        if let Some(sinks) = &self.sinks {
            let sink = sinks.row(0).float(head);
            shrink = (maximum - maximum.max(sink)).exp();
            maximum = maximum.max(sink);
            sum = sum * shrink + (sink - maximum).exp();
        }
        if let Some(lse) = &self.lse {
            // SAFETY: a query belongs to one task.
            let lse = unsafe { lse.row(token).part(head, 1).as_mut_slice() };
            lse.expect("one value is dense")[0] = maximum + sum.ln();
        }
        if sum == 0.0 { 0.0 } else { shrink / sum }
    }

    /// A query's row of the result.
    ///
    /// # Safety
    /// The query is the calling task's, which holds no other slice of the row.
    unsafe fn out_row<'a>(&self, token: usize, head: usize) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.out.row_at([token, head]).as_mut_slice() }.expect("results are dense")
    }
}

/// The keys or the values, `[G,S,width]`.
#[derive(Clone)]
struct Cache {
    view: View,
    width: usize,
    /// Whether a row is whole vectors of adjacent `f16`, as in a model's cache.
    is_direct: bool,
}

impl Cache {
    fn new(view: View) -> Self {
        let width = view.row_len();
        let is_direct =
            view.dtype == DType::F16 && view.has_dense_rows() && width.is_multiple_of(LANES);
        Self { view, width, is_direct }
    }

    /// Vectors in a row.
    fn vectors(&self) -> usize {
        self.width.div_ceil(LANES)
    }

    /// Bytes from one key's row to the next key's.
    fn stride(&self) -> usize {
        self.view.strides()[1]
    }

    /// Converts the rows of `keys` into `out`, each padded with zeros to whole vectors.
    fn convert<S: Simd>(&self, s: S, group: usize, keys: Range<usize>, out: &mut [f32]) {
        let (pitch, stride, ahead) = (self.vectors() * LANES, self.stride(), keys.len());
        let rows = out.chunks_exact_mut(pitch.max(1));
        if !self.is_direct {
            for (key, out) in keys.zip(rows) {
                self.view.row_at([group, key]).read(s, 0, &mut out[..self.width]);
                out[self.width..].fill(0.0);
            }
            return;
        }
        assert!(keys.end <= self.view.shape[1]);
        let first = self.view.row_at([group, keys.start]).as_ptr();
        s.vectorize(
            #[inline(always)]
            || {
                for (index, out) in rows.take(keys.len()).enumerate() {
                    let row = first.wrapping_add(index * stride).cast::<f16>();
                    for (vector, out) in out.chunks_exact_mut(LANES).enumerate() {
                        let values = row.wrapping_add(vector * LANES);
                        prefetch(values.wrapping_byte_add(ahead * stride).cast());
                        // SAFETY: the key is in bounds, and its row is whole vectors of `f16`.
                        s.store(unsafe { s.read(values) }, out);
                    }
                }
            },
        );
    }
}
