//! The packed layout: panels of sixteen rows, interleaved field by field.
//!
//! A block is a sequence of fields of one, two or four bytes. A panel stores, for each block and
//! each of its fields, that field of all sixteen rows:
//!
//! ```text
//! q4_0 row    | d | qs 0..4 | qs 4..8 | qs 8..12 | qs 12..16 | d | …
//! panel       | d × 16 rows | qs 0..4 × 16 rows | qs 4..8 × 16 rows | …
//! ```
//!
//! So a field at byte `o` of its row lies at `16·o` of its panel, one load gives it with a row in
//! each lane, and a packed matrix is as large as a plain one, but for its last panel's padding.

use bytemuck::bytes_of;
use opdock_sdk::DType;

use crate::simd::{Floats, Ints, LANES, Simd, prefetch, transpose};

/// A run of like fields in a block.
#[derive(Clone, Copy)]
enum Fields {
    Bytes(usize),
    Halves(usize),
    Words(usize),
    /// Words with one bit for each of 32 values. Packing moves value `4t + b`'s to bit `8b + t`,
    /// so that a shift by `t` lines four values' bits up with their bytes.
    BitWords(usize),
}

impl Fields {
    /// Bytes in one field.
    #[inline(always)]
    fn width(self) -> usize {
        match self {
            Self::Bytes(_) => 1,
            Self::Halves(_) => 2,
            Self::Words(_) | Self::BitWords(_) => 4,
        }
    }
}

fn fields(dtype: DType) -> &'static [Fields] {
    use Fields::{BitWords, Bytes, Halves, Words};
    match dtype {
        DType::F32 => &[Words(1)],
        DType::F16 | DType::BF16 => &[Halves(1)],
        DType::Q4_0 | DType::IQ4_NL => &[Halves(1), Words(4)],
        DType::Q4_1 => &[Halves(2), Words(4)],
        DType::Q5_0 => &[Halves(1), BitWords(1), Words(4)],
        DType::Q5_1 => &[Halves(2), BitWords(1), Words(4)],
        DType::Q8_0 => &[Halves(1), Words(8)],
        DType::Q2_K => &[Words(20), Halves(2)],
        DType::Q3_K => &[Words(27), Halves(1)],
        DType::Q4_K => &[Halves(2), Words(35)],
        DType::Q5_K => &[Halves(2), Words(43)],
        DType::Q6_K => &[Words(52), Halves(1)],
        DType::IQ4_XS => &[Halves(2), Words(33)],
        DType::MXFP4 => &[Bytes(1), Words(4)],
        DType::Q1_0 => &[Halves(1), BitWords(4)],
        _ => &[],
    }
}

/// Whether `dtype` has a packed layout.
pub fn is_packable(dtype: DType) -> bool {
    !fields(dtype).is_empty()
}

/// These exchanges, each of two bits of a *position*, rotate its five bits right by two: `4t + b`
/// becomes `8b + t`.
const ROTATION: [(usize, usize); 4] = [(0, 1), (0, 2), (1, 3), (2, 4)];

/// Exchanges two bits of the position of every bit in each lane.
#[inline(always)]
fn exchange<S: Simd>(s: S, words: S::I, (low, high): (usize, usize)) -> S::I {
    const WHERE_SET: [u32; 5] = [0xaaaa_aaaa, 0xcccc_cccc, 0xf0f0_f0f0, 0xff00_ff00, 0xffff_0000];
    let distance = (1 << high) - (1 << low);
    let differing =
        (words ^ (words >> distance)) & s.splat_int((WHERE_SET[low] & !WHERE_SET[high]) as i32);
    words ^ differing ^ (differing << distance)
}

/// Packs up to sixteen rows of whole blocks. Missing rows are empty, and become zeros.
///
/// It transposes the rows' words without regard to fields, and then cuts each field out of them.
pub fn pack_panel<S: Simd>(s: S, dtype: DType, rows: &[&[u8]; LANES], panel: &mut [u8]) {
    /// Words of each row that are transposed at a time. They hold the largest block.
    const WORDS: usize = 8 * LANES;
    let piece_bytes = 4 * WORDS / dtype.block_bytes() * dtype.block_bytes();
    s.vectorize(
        #[inline(always)]
        || {
            let mut words = [s.splat_int(0); WORDS + 1];
            for (piece, panel) in panel.chunks_mut(LANES * piece_bytes).enumerate() {
                let bytes = panel.len() / LANES;
                for (index, words) in words[..WORDS]
                    .chunks_exact_mut(LANES)
                    .enumerate()
                    .take(bytes.div_ceil(4 * LANES))
                {
                    let mut square = [s.zero(); LANES];
                    for (vector, row) in square.iter_mut().zip(rows) {
                        let rest =
                            row.get(piece * piece_bytes + index * 4 * LANES..).unwrap_or(&[]);
                        prefetch(rest.as_ptr().wrapping_add(2 * piece_bytes));
                        *vector = match rest.first_chunk() {
                            Some(whole) => s.load_words(whole),
                            None => s.load_words(&padded(rest)),
                        }
                        .as_floats();
                    }
                    for (word, vector) in words.iter_mut().zip(&transpose(square)) {
                        *word = vector.to_bits();
                    }
                }
                for_each_field(
                    dtype,
                    bytes,
                    #[inline(always)]
                    |kind, at| {
                        let (mut field, shift) = (words[at / 4], 8 * (at % 4) as u32);
                        if shift > 0 {
                            field = (field >> shift) | (words[at / 4 + 1] << (32 - shift));
                        }
                        if let Fields::BitWords(_) = kind {
                            for bits in ROTATION {
                                field = exchange(s, field, bits);
                            }
                        }
                        let out = &mut panel[LANES * at..];
                        match kind.width() {
                            1 => out[..LANES]
                                .copy_from_slice(bytes_of(&(field << 24).shr_signed(24).to_i8())),
                            2 => out[..2 * LANES]
                                .copy_from_slice(bytes_of(&((field << 16) >> 16).to_u16())),
                            _ => out[..4 * LANES]
                                .copy_from_slice(bytes_of(&field.as_floats().to_array())),
                        }
                    },
                );
            }
        },
    );
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; 4 * LANES] {
    let mut whole = [0; 4 * LANES];
    whole[..bytes.len()].copy_from_slice(bytes);
    whole
}

/// Copies the row in lane `lane` of `panel` back out.
pub fn unpack_row(dtype: DType, panel: &[u8], lane: usize, row: &mut [u8]) {
    for_each_field(dtype, row.len(), |kind, at| {
        let (field, out) = (&panel[LANES * at + lane * kind.width()..], &mut row[at..]);
        match kind {
            Fields::Bytes(_) => out[0] = field[0],
            Fields::Halves(_) => out[..2].copy_from_slice(&field[..2]),
            Fields::Words(_) => out[..4].copy_from_slice(&field[..4]),
            Fields::BitWords(_) => {
                let bit = |value: usize| u32::from(field[value % 4] >> (value / 4) & 1) << value;
                out[..4].copy_from_slice(&(0..32).map(bit).sum::<u32>().to_le_bytes());
            }
        }
    });
}

/// Visits each field, with its offset, in a row of `row_bytes`.
#[inline(always)]
fn for_each_field(dtype: DType, row_bytes: usize, mut visit: impl FnMut(Fields, usize)) {
    let (runs, mut at) = (fields(dtype), 0);
    while at < row_bytes {
        for &run in runs {
            let (Fields::Bytes(count)
            | Fields::Halves(count)
            | Fields::Words(count)
            | Fields::BitWords(count)) = run;
            for _ in 0..count {
                visit(run, at);
                at += run.width();
            }
        }
    }
}
