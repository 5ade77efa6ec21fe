//! Cases for rotary embeddings and attention.

use opdock_ops::{DType, Op, RopePairs, TensorType};

use super::{Draft, F16_LIMITS, FLOATS, INF, NAN, NOT_FINITE, Suite, cache_dtypes, weight_dtypes};
use crate::case::{Id, Role};
use crate::layout::Layout;
use crate::values::{Values, within};

pub(super) fn add(suite: &mut Suite) {
    FLOATS.into_iter().for_each(|dtype| rope(suite, dtype));
    for k in cache_dtypes() {
        for v in cache_dtypes() {
            let count = match (k, v) {
                (DType::F16, DType::F16) => 300,
                (DType::F32, DType::F32) | (DType::Q8_0, DType::Q8_0 | DType::Q4_0) => 80,
                _ if k == v => 30,
                _ => 5,
            };
            flash_attn(suite, [k, v], count);
        }
    }
    for dtype in weight_dtypes().into_iter().filter(|dtype| !cache_dtypes().contains(dtype)) {
        flash_attn(suite, [dtype, DType::F16], 3);
        flash_attn(suite, [DType::F16, dtype], 3);
    }
    for dtypes in [DType::F16, DType::F32, DType::BF16, DType::Q8_0].map(|dtype| [dtype; 2]) {
        long_caches(suite, dtypes);
        hidden_keys(suite, dtypes);
        extremes(suite, dtypes);
    }
}

/// A `rope` of `x[T,H,D]` with random attributes, at positions below `last`.
pub(super) fn any_rope(case: &mut Draft, x: Id, last: usize) -> Id {
    let (tokens, width) = (case.ty(x).shape[0], case.ty(x).row_len());
    let positions = case.ids(&[tokens], last);
    let dims = (width % 2 == 1 || case.one_in(4)).then(|| 2 * case.size(0..=width / 2));
    let factors = case
        .one_in(3)
        .then(|| case.floats(&[dims.unwrap_or(width) / 2], Values::Uniform(1.0, 8.0)));
    let base = case.pick(&[1e4, 1e5, 5e5, 1e6]);
    let pairs = case.pick(&[RopePairs::Adjacent, RopePairs::Halves]);
    let freq_scale = case.pick(&[1.0, 1.0, 0.25, 0.7]);
    case.op(Op::Rope { x, positions, factors, base, pairs, dims, freq_scale })
}

fn rope(suite: &mut Suite, dtype: DType) {
    suite.add("rope", 150, |case| {
        let any = case.extent(130);
        let width = case.pick(&[64, 80, 128, 256, any, any]);
        let shape = [case.extent_or_empty(70), case.extent_or_empty(9), width];
        let values = case.pick(&[Values::Spiked(NOT_FINITE), Values::Among(F16_LIMITS)]);
        let values = if case.one_in(8) { values } else { within(1.0) };
        let (x, last) =
            (case.input(dtype, &shape, values), case.pick(&[4, 4, 40, 600, 4096, 131_072]));
        any_rope(case, x, last);
    });
    suite.add("rope", 3, |case| {
        let (x, positions) =
            (case.input(dtype, &[3, 2, 64], within(1.0)), case.indices(&[3], Values::Integers(9)));
        let pairs = RopePairs::Halves;
        case.op(Op::Rope {
            x,
            positions,
            factors: None,
            base: 1e4,
            pairs,
            dims: None,
            freq_scale: 1.0,
        });
    });
}

/// The sizes and the dtypes of one attention.
#[derive(Clone, Copy)]
struct Heads {
    dtypes: [DType; 2],
    groups: usize,
    heads: usize,
    tokens: usize,
    keys: usize,
    depth: usize,
    width: usize,
}

impl Heads {
    /// Random sizes, with at most this many queries and keys.
    fn new(case: &mut Draft, dtypes: [DType; 2], tokens: usize, keys: usize) -> Self {
        let odd = case.extent(100);
        let size = case.pick(&[32, 64, 64, 64, 80, 96, 128, 128, 256, odd]);
        let other = if case.one_in(5) { case.extent(200) } else { size };
        let groups = case.size(1..=3);
        Self {
            dtypes,
            groups,
            heads: groups * case.pick(&[1, 1, 2, 3, 4, 8]),
            tokens: case.extent(tokens),
            keys: case.extent(keys),
            depth: size.next_multiple_of(dtypes[0].block_len()),
            width: other.next_multiple_of(dtypes[1].block_len()),
        }
    }

    /// q, K and V, laid out token by token as in a model half the time.
    fn operands(&self, case: &mut Draft, [q, k, v]: [Values; 3]) -> [Id; 3] {
        let q_dtype = if case.one_in(4) { case.float() } else { DType::F32 };
        let by_token = case.rng.bool();
        let mut operand = |dtype, shape: [usize; 3], values| match by_token {
            true => {
                let layout = Layout::Strided { margins: vec![0; 3], order: vec![1, 0, 2] };
                case.leaf(Role::Input, TensorType::new(dtype, shape), values, layout)
            }
            false => case.input(dtype, &shape, values),
        };
        [
            operand(q_dtype, [self.heads, self.tokens, self.depth], q),
            operand(self.dtypes[0], [self.groups, self.keys, self.depth], k),
            operand(self.dtypes[1], [self.groups, self.keys, self.width], v),
        ]
    }

    /// For each query, the first key that it sees and the one after its last: causal, a window,
    /// two sequences, or anything, which may be empty or backwards.
    fn spans(&self, case: &mut Draft) -> Vec<[usize; 2]> {
        let (kind, window) = (case.size(0..=4), case.extent(self.keys));
        let filled = if case.rng.bool() { self.keys } else { case.size(0..=self.keys) };
        let span = |t: usize| {
            let end = (filled + t + 1).saturating_sub(self.tokens);
            match kind {
                0 | 1 => [0, end],
                2 => [end.saturating_sub(window), end],
                3 if 2 * t < self.tokens => [0, filled / 2],
                3 => [filled / 2, filled],
                _ => [case.size(0..=self.keys / 2), case.size(0..=self.keys)],
            }
        };
        (0..self.tokens).map(span).collect()
    }

    fn ranges(&self, case: &mut Draft, spans: &[[usize; 2]]) -> Id {
        case.indices(&[self.tokens, 2], Values::indices(spans.concat()))
    }

    /// A mask that shows each query its span.
    fn mask(&self, case: &mut Draft, spans: &[[usize; 2]]) -> Id {
        let row = |&[start, end]: &[usize; 2]| {
            (0..self.keys).map(move |key| if (start..end).contains(&key) { 0.0 } else { -INF })
        };
        case.floats(&[self.tokens, self.keys], Values::List(spans.iter().flat_map(row).collect()))
    }

    fn attend(&self, case: &mut Draft, [q, k, v]: [Id; 3], mask: Option<Id>, ranges: Option<Id>) {
        let sinks = case.one_in(4).then(|| case.floats(&[self.heads], within(3.0)));
        let softcap = if case.one_in(5) { case.pick(&[1.5, 30.0]) } else { 0.0 };
        let (scale, lse, precise) =
            ((self.depth as f32).powf(-0.5), case.one_in(4), case.one_in(8));
        case.op(Op::FlashAttn { q, k, v, mask, ranges, sinks, scale, softcap, lse, precise });
    }

    /// Attends with any mask and any ranges.
    fn attend_anyhow(&self, case: &mut Draft, values: [Values; 3]) {
        let operands = self.operands(case, values);
        let [masked, ranged] = [self.spans(case), self.spans(case)];
        let shape = [self.tokens, self.keys];
        let mask = match case.size(0..=7) {
            0 => Some(self.mask(case, &masked)),
            1 => Some(case.floats(&shape, within(2.0))),
            2 => Some(case.floats(&shape, Values::Among(&[0.0, -1.0, -INF]))),
            _ => None,
        };
        let ranges = (!case.one_in(3)).then(|| self.ranges(case, &ranged));
        self.attend(case, operands, mask, ranges);
    }
}

/// These make scores with a spread of about 1.
fn ordinary() -> [Values; 3] {
    [within(3.0), within(1.0), within(1.0)]
}

fn flash_attn(suite: &mut Suite, dtypes: [DType; 2], count: usize) {
    suite.add("flash_attn", count, |case| {
        let mut heads = Heads::new(case, dtypes, 140, 300);
        // A few large problems have many queries and many keys; the rest keep the suite quick.
        if case.one_in(12) {
            (heads.groups, heads.heads) = (1, case.size(1..=2));
            (heads.tokens, heads.keys) = (case.size(60..=140), case.size(100..=300));
        } else if heads.tokens * heads.keys * heads.heads > 20_000 {
            heads.tokens = case.extent(8);
        }
        match case.size(0..=60) {
            0 => heads.tokens = 0,
            1 => heads.keys = 0,
            _ => {}
        }
        heads.attend_anyhow(case, ordinary());
    });
}

/// A few queries against so many keys that a device splits them up.
fn long_caches(suite: &mut Suite, dtypes: [DType; 2]) {
    suite.add("flash_attn", 10, |case| {
        let (keys, groups) = (case.size(500..=4200), case.size(1..=2));
        let heads = Heads { keys, groups, heads: 4 * groups, ..Heads::new(case, dtypes, 4, 1) };
        heads.attend_anyhow(case, ordinary());
    });
    suite.add("flash_attn", 1, |case| {
        let heads =
            Heads { dtypes, groups: 1, heads: 2, tokens: 1, keys: 33_000, depth: 32, width: 32 };
        let operands = heads.operands(case, ordinary());
        heads.attend(case, operands, None, None);
    });
}

/// Keys and values that are NaN or infinite, where a mask or a range hides them.
fn hidden_keys(suite: &mut Suite, dtypes: [DType; 2]) {
    suite.add("flash_attn", 36, |case| {
        let heads = Heads { keys: case.size(2..=150), ..Heads::new(case, dtypes, 40, 1) };
        let mut spans = heads.spans(case);
        let cut = case.size(1..=heads.keys - 1);
        let (rows, value) = if case.one_in(3) {
            // Hidden from some queries only; the others give NaN.
            (vec![cut], NAN)
        } else {
            let first = case.size(0..=cut / 2);
            spans.iter_mut().flatten().for_each(|key| *key = (*key).clamp(first, cut));
            ((0..first).chain(cut..heads.keys).collect(), case.pick(NOT_FINITE))
        };
        let spoiled = Values::Spoiled(rows, value);
        let k = if case.rng.bool() { spoiled.clone() } else { within(1.0) };
        let operands = heads.operands(case, [within(3.0), k, spoiled]);
        let (mask, ranges) = match case.rng.bool() {
            true => (Some(heads.mask(case, &spans)), None),
            false => (None, Some(heads.ranges(case, &spans))),
        };
        heads.attend(case, operands, mask, ranges);
    });
}

fn extremes(suite: &mut Suite, dtypes: [DType; 2]) {
    // Equal weights on values whose sum is far past f16's range.
    suite.add("flash_attn", 6, |case| {
        let heads = Heads { keys: case.size(100..=600), ..Heads::new(case, dtypes, 40, 1) };
        let operands =
            heads.operands(case, [within(0.01), within(1.0), Values::Among(&[6e4, 5e4])]);
        heads.attend(case, operands, None, None);
    });
    // Values that f16 cannot hold, with enough queries for matrix units.
    for bound in [1e-9, 1e9].into_iter().filter(|_| dtypes[1] == DType::BF16) {
        suite.add("flash_attn", 2, |case| {
            let heads = Heads { tokens: 33, ..Heads::new(case, dtypes, 1, 60) };
            heads.attend_anyhow(case, [within(3.0), within(1.0), within(bound)]);
        });
    }
    // Scores far past the range of `exp`, above zero or below.
    suite.add("flash_attn", if dtypes[0] == DType::F32 { 12 } else { 0 }, |case| {
        let (heads, q) = (Heads::new(case, dtypes, 20, 100), case.pick(&[40.0, -42.0]));
        let [q, k] = [(q, q + 2.0), (0.5, 1.0)].map(|(low, high)| Values::Uniform(low, high));
        heads.attend_anyhow(case, [q, k, within(1.0)]);
    });
    suite.add("flash_attn", 8, |case| {
        let heads = Heads::new(case, dtypes, 40, 100);
        let operands = heads.operands(case, ordinary());
        let valid = [0.0, heads.keys as f64].repeat(heads.tokens);
        let ranges = case.bad_ids(&[heads.tokens, 2], valid, heads.keys + 1);
        heads.attend(case, operands, None, Some(ranges));
    });
}
