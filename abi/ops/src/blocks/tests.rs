//! The recorded values are what the `gguf` Python package gives for the same inputs.

use super::*;

const BLOCKS: usize = 2048;

/// The top bytes of a linear congruential generator.
fn noise(len: usize) -> Vec<u8> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(2), next).skip(1).take(len).map(|s| (s >> 24) as u8).collect()
}

fn digest(words: impl Iterator<Item = u32>) -> u64 {
    words.fold(0, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3) + 1)
}

fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    decode(dtype, bytes, &mut values);
    values
}

fn encoded(dtype: DType, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0xa5; dtype.row_bytes(values.len())];
    encode(dtype, values, &mut bytes);
    bytes
}

#[test]
fn random_bytes_decode_as_recorded() {
    // The first block's first and last values, and the digest of all blocks.
    let recorded = [
        (DType::Q4_0, [-171520.0, -64320.0], 0x1415_426b_9da1_9800),
        (DType::Q4_1, [150078.7, 128638.7], 0xaac4_ec42_c366_0d33),
        (DType::Q5_0, [-257280.0, -128640.0], 0x5f2f_68f8_1712_6400),
        (DType::Q5_1, [471678.7, 128638.7], 0xac3b_aade_3d78_c593),
        (DType::Q8_0, [1.02912e06, -2.27264e06], 0xae7_0b53_1fff_5bc0),
        (DType::Q2_K, [-0.923584, 0.59155273], 0xadd7_ea08_e194_cd79),
        (DType::Q3_K, [3.6276855, -0.24417114], 0xa687_cae7_6a83_8340),
        (DType::Q4_K, [3.5376078e06, 5.788809e06], 0x98be_4cc0_8694_637f),
        (DType::Q5_K, [2.2404808e07, 8.490249e06], 0x9105_7b74_2636_e28a),
        (DType::Q6_K, [433.98438, -423.13477], 0xa95c_2c86_bda9_6950),
        (DType::IQ4_NL, [-2.72288e06, -750400.0], 0x40a_42b8_907e_7e00),
        (DType::IQ4_XS, [1.1792e07, -7.35392e06], 0x2d5_9ac9_e384_48bc),
        (DType::MXFP4, [2.032879e-20, 0.0], 0x7d82_e0cb_56f2_0000),
    ];
    for (dtype, ends, expected) in recorded {
        let values = decoded(dtype, &noise(BLOCKS * dtype.block_bytes()));
        assert_eq!([values[0], values[dtype.block_len() - 1]], ends, "{dtype}");
        let bits = values.iter().map(|x| if x.is_nan() { 0x7fc0_0000 } else { x.to_bits() });
        assert_eq!(digest(bits), expected, "{dtype}");
    }
}

#[test]
fn values_from_subnormal_to_large_encode_as_recorded() {
    // Small integers, so that ties are common, times a power of two for each block.
    let value = |(i, byte): (usize, u8)| {
        (f64::from(byte as i8) * 2f64.powi((i / 32 % 160) as i32 - 149)) as f32
    };
    let values: Vec<f32> = noise(BLOCKS * 32).into_iter().enumerate().map(value).collect();
    let recorded = [
        (DType::Q4_0, 0x1934_0f7f_3b1e_eb08),
        (DType::Q4_1, 0x2d43_8a24_32cf_ec47),
        (DType::Q5_0, 0x8a68_b5ec_b167_4bef),
        (DType::Q5_1, 0xbf14_4200_94f0_07a0),
        (DType::Q8_0, 0xa1d6_0006_6f26_1a04),
    ];
    for (dtype, expected) in recorded {
        assert_eq!(digest(encoded(dtype, &values).into_iter().map(u32::from)), expected, "{dtype}");
    }
}

#[test]
fn q1_0_keeps_the_signs_and_the_mean_magnitude() {
    let values = [3.0, -1.0, 0.0, -0.0, -4.0, -2.0, 5.0, -1.0].repeat(16);
    let bytes = encoded(DType::Q1_0, &values);
    assert_eq!(bytes, [&[0x00, 0x40][..], &[0b0100_1101; 16]].concat());
    let expected = [2.0, -2.0, 2.0, 2.0, -2.0, -2.0, 2.0, -2.0].repeat(16);
    assert_eq!(decoded(DType::Q1_0, &bytes), expected);
}

#[test]
fn zeros_stay_zeros_and_a_nan_spoils_only_its_block() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_encodable()) {
        let len = dtype.block_len();
        let mut values = vec![0.0; 2 * len];
        values[5] = f32::NAN;
        let back = decoded(dtype, &encoded(dtype, &values));
        assert!(back[..len].iter().all(|x| x.is_nan()), "{dtype}");
        assert_eq!(back[len..], values[len..], "{dtype}");
    }
}
