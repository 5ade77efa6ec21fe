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

use opdock_sdk::DType;

use crate::simd::LANES;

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

/// Exchanges two bits of the *position* of every bit in `word`.
fn swap_position_bits(word: u32, (low, high): (usize, usize)) -> u32 {
    const WHERE_SET: [u32; 5] = [0xaaaa_aaaa, 0xcccc_cccc, 0xf0f0_f0f0, 0xff00_ff00, 0xffff_0000];
    let distance = (1 << high) - (1 << low);
    let differing = (word ^ (word >> distance)) & WHERE_SET[low] & !WHERE_SET[high];
    word ^ differing ^ (differing << distance)
}

/// These exchanges rotate a position's five bits right by two: `4t + b` becomes `8b + t`.
const ROTATION: [(usize, usize); 4] = [(0, 1), (0, 2), (1, 3), (2, 4)];

/// Copies whole blocks of one row into lane `lane` of `panel`.
pub fn pack_row(dtype: DType, row: &[u8], lane: usize, panel: &mut [u8]) {
    fn scatter<const WIDTH: usize>(
        from: &[u8],
        lane: usize,
        to: &mut [u8],
        map: impl Fn([u8; WIDTH]) -> [u8; WIDTH],
    ) {
        let vectors = to.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<LANES>().0;
        for (field, vector) in from.as_chunks().0.iter().zip(vectors) {
            vector[lane % LANES] = map(*field);
        }
    }
    let rotate = |word| {
        ROTATION.into_iter().fold(u32::from_le_bytes(word), swap_position_bits).to_le_bytes()
    };
    for_each_run(dtype, row.len(), |run, bytes| {
        let (from, to) = (&row[bytes.clone()], &mut panel[LANES * bytes.start..LANES * bytes.end]);
        match run {
            Fields::Bytes(_) => scatter::<1>(from, lane, to, |field| field),
            Fields::Halves(_) => scatter::<2>(from, lane, to, |field| field),
            Fields::Words(_) => scatter::<4>(from, lane, to, |field| field),
            Fields::BitWords(_) => scatter::<4>(from, lane, to, rotate),
        }
    });
}

/// The inverse of [`pack_row`].
pub fn unpack_row(dtype: DType, panel: &[u8], lane: usize, row: &mut [u8]) {
    fn gather<const WIDTH: usize>(
        from: &[u8],
        lane: usize,
        to: &mut [u8],
        map: impl Fn([u8; WIDTH]) -> [u8; WIDTH],
    ) {
        let vectors = from.as_chunks::<WIDTH>().0.as_chunks::<LANES>().0;
        for (field, vector) in to.as_chunks_mut().0.iter_mut().zip(vectors) {
            *field = map(vector[lane % LANES]);
        }
    }
    let rotate_back = |word| {
        ROTATION.into_iter().rfold(u32::from_le_bytes(word), swap_position_bits).to_le_bytes()
    };
    for_each_run(dtype, row.len(), |run, bytes| {
        let (from, to) = (&panel[LANES * bytes.start..LANES * bytes.end], &mut row[bytes]);
        match run {
            Fields::Bytes(_) => gather::<1>(from, lane, to, |field| field),
            Fields::Halves(_) => gather::<2>(from, lane, to, |field| field),
            Fields::Words(_) => gather::<4>(from, lane, to, |field| field),
            Fields::BitWords(_) => gather::<4>(from, lane, to, rotate_back),
        }
    });
}

/// Visits the runs of fields, and their bytes, in a row of `row_bytes`.
#[inline(always)]
fn for_each_run(
    dtype: DType,
    row_bytes: usize,
    mut visit: impl FnMut(Fields, std::ops::Range<usize>),
) {
    let fields = fields(dtype);
    if let [only] = fields {
        return visit(*only, 0..row_bytes);
    }
    let mut start = 0;
    while start < row_bytes {
        for &run in fields {
            let bytes = match run {
                Fields::Bytes(count) => count,
                Fields::Halves(count) => 2 * count,
                Fields::Words(count) | Fields::BitWords(count) => 4 * count,
            };
            visit(run, start..start + bytes);
            start += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rotation_lines_bits_up_with_bytes() {
        for value in 0..32 {
            let moved = ROTATION.into_iter().fold(1 << value, swap_position_bits);
            assert_eq!(moved, 1 << (8 * (value % 4) + value / 4));
        }
    }

    #[test]
    fn every_row_of_every_dtype_comes_back() {
        for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_int()) {
            let row_bytes = 3 * dtype.block_bytes();
            let rows: Vec<u8> = (0..LANES * row_bytes).map(|i| (i * i / 7 + i) as u8).collect();
            let (mut panel, mut back) = (vec![0; rows.len()], vec![0; rows.len()]);
            for (lane, row) in rows.chunks(row_bytes).enumerate() {
                pack_row(dtype, row, lane, &mut panel);
            }
            for (lane, row) in back.chunks_mut(row_bytes).enumerate() {
                unpack_row(dtype, &panel, lane, row);
            }
            assert_eq!(back, rows, "{dtype}");
        }
    }
}
