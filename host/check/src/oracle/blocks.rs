//! The block formats, one value at a time. The comments give each block's fields in order.

use opdock_ops::DType;

use super::floats::{from_f16, power_of_two, to_f16};

const IQ4_LEVELS: [f64; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];
const FP4_LEVELS: [f64; 16] =
    [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// Field `j` of `bits`-wide fields that are dealt out over runs of `run` bytes: a run's lowest
/// bits hold its first `run` fields, the bits above them the next, and so on.
fn field(bytes: &[u8], bits: usize, run: usize, j: usize) -> u8 {
    let (layer, layers) = (j / run, 8 / bits);
    bytes[layer / layers * run + j % run] >> (layer % layers * bits) & ((1 << bits) - 1)
}

/// The 6-bit scale and minimum of one group of a `q4_k` or `q5_k` block.
fn scale_and_minimum(packed: &[u8], group: usize) -> (f64, f64) {
    let six_bits = |which: usize| match group {
        0..4 => packed[4 * which + group] & 63,
        _ => packed[group + 4] >> (4 * which) & 15 | packed[4 * which + group - 4] >> 6 << 4,
    };
    (six_bits(0).into(), six_bits(1).into())
}

/// Appends a block's values, which are f32 numbers.
pub(crate) fn decode(dtype: DType, block: &[u8], out: &mut Vec<f64>) {
    let half = |at: usize| from_f16(u16::from_le_bytes([block[at], block[at + 1]]));
    let at = |start: usize, bits, run, j| f64::from(field(&block[start..], bits, run, j));
    let signed = |at: usize| f64::from(block[at] as i8);
    let value = |j: usize| match dtype {
        // d, 16 bytes of nibbles
        DType::Q4_0 => half(0) * (at(2, 4, 16, j) - 8.0),
        DType::IQ4_NL => half(0) * IQ4_LEVELS[at(2, 4, 16, j) as usize],
        // d, m, nibbles
        DType::Q4_1 => half(0) * at(4, 4, 16, j) + half(2),
        // d, 4 bytes of fifth bits, nibbles
        DType::Q5_0 => half(0) * (at(6, 4, 16, j) + 16.0 * at(2, 1, 1, j) - 16.0),
        // d, m, fifth bits, nibbles
        DType::Q5_1 => half(0) * (at(8, 4, 16, j) + 16.0 * at(4, 1, 1, j)) + half(2),
        // d, 32 signed bytes
        DType::Q8_0 => half(0) * signed(2 + j),
        // 16 bytes of a scale and a minimum each, 64 of bit pairs, d, dmin
        DType::Q2_K => {
            let (scale, minimum) = (at(j / 16, 4, 1, 0), at(j / 16, 4, 1, 1));
            half(80) * scale * at(16, 2, 32, j) - half(82) * minimum
        }
        // 32 bytes of third bits, 64 of bit pairs, 8 of scales' nibbles, 4 of their top bits, d
        DType::Q3_K => {
            let scale = at(96, 4, 8, j / 16) + 16.0 * at(104, 2, 4, j / 16) - 32.0;
            half(108) * scale * (at(32, 2, 32, j) + 4.0 * at(0, 1, 32, j) - 4.0)
        }
        // d, dmin, 12 bytes of scales and minima, (q5_k: 32 of fifth bits), 128 of nibbles
        DType::Q4_K | DType::Q5_K => {
            let (scale, minimum) = scale_and_minimum(&block[4..], j / 32);
            let level = match dtype {
                DType::Q4_K => at(16, 4, 32, j),
                _ => at(48, 4, 32, j) + 16.0 * at(16, 1, 32, j),
            };
            half(0) * scale * level - half(2) * minimum
        }
        // 128 bytes of nibbles, 64 of top bit pairs, 16 signed scales, d
        DType::Q6_K => {
            half(208) * signed(192 + j / 16) * (at(0, 4, 64, j) + 16.0 * at(128, 2, 32, j) - 32.0)
        }
        // d, 2 bytes of scales' top bits, 4 of their nibbles, 128 of nibbles
        DType::IQ4_XS => {
            let scale = at(4, 4, 1, j / 32) + 16.0 * at(2, 2, 1, j / 32) - 32.0;
            half(0) * scale * IQ4_LEVELS[at(8, 4, 16, j) as usize]
        }
        // a biased exponent, nibbles
        DType::MXFP4 => {
            power_of_two(i32::from(block[0]) - 127) * FP4_LEVELS[at(1, 4, 16, j) as usize]
        }
        // d, 16 bytes of signs
        DType::Q1_0 => half(0) * (2.0 * at(2, 1, 1, j) - 1.0),
        _ => panic!("the oracle cannot decode {dtype}"),
    };
    out.extend((0..dtype.block_len()).map(|j| f64::from(value(j) as f32)));
}

/// Encodes one block. The arithmetic is f32, since its roundings decide the bits.
pub(crate) fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    let x: Vec<f32> = values.iter().map(|&x| x as f32).collect();
    let half = |x: f32| to_f16(x.into()).to_le_bytes().to_vec();
    let inverse = |d: f32| if d == 0.0 { 0.0 } else { 1.0 / d };
    let each = |level: &dyn Fn(f32) -> u8| Vec::from_iter(x.iter().map(|&x| level(x)));
    let peak = x.iter().fold(x[0], |peak, &x| if x.abs() > peak.abs() { x } else { peak });
    let top: u8 = if matches!(dtype, DType::Q5_0 | DType::Q5_1) { 31 } else { 15 };
    let packed = |levels: Vec<u8>| {
        let fifth_bits = if top == 31 { bit_of_each(&levels, 4) } else { Vec::new() };
        [fifth_bits, (0..16).map(|j| levels[j] & 15 | levels[j + 16] << 4).collect()].concat()
    };
    match dtype {
        DType::Q4_0 | DType::Q5_0 => {
            let zero = f32::from(top / 2 + 1);
            let d = peak / -zero;
            [half(d), packed(each(&|x| ((x * inverse(d) + (zero + 0.5)) as u8).min(top)))].concat()
        }
        DType::Q4_1 | DType::Q5_1 => {
            let least = x.iter().copied().fold(f32::INFINITY, f32::min);
            let d = (x.iter().copied().fold(least, f32::max) - least) / f32::from(top);
            let levels = each(&|x| (((x - least) * inverse(d) + 0.5) as u8).min(top));
            [half(d), half(least), packed(levels)].concat()
        }
        DType::Q8_0 => {
            let d = peak.abs() / 127.0;
            [half(d), each(&|x| (x * inverse(d)).round() as i8 as u8)].concat()
        }
        DType::Q1_0 => {
            let d = values.iter().map(|x| x.abs()).sum::<f64>() / 128.0;
            [half(d as f32), bit_of_each(&each(&|x| (x >= 0.0).into()), 0)].concat()
        }
        _ => panic!("the oracle cannot encode {dtype}"),
    }
}

/// One bit of each level, eight to a byte, lowest first.
fn bit_of_each(levels: &[u8], bit: u8) -> Vec<u8> {
    levels.chunks(8).map(|eight| (0..8).map(|j| (eight[j] >> bit & 1) << j).sum()).collect()
}
