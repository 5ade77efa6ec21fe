//! MXFP4 as safetensors hold it: the codes in `NAME_blocks`, and the exponents in `NAME_scales`.

use std::collections::BTreeMap;

use super::{StoredTensor, Tensors};

/// The bytes of one block's codes.
const CODES: usize = 16;

/// Makes one tensor, `NAME`, of each pair of these byte tensors.
pub(super) fn pair_up(mut halves: BTreeMap<String, StoredTensor>) -> Result<Tensors, String> {
    let mut tensors = Tensors::new();
    while let Some((name, codes)) = halves.pop_first() {
        let unpaired =
            || format!("tensor {name:.80} is not one of an MXFP4 pair of blocks and scales");
        let stem = name.strip_suffix("_blocks").ok_or_else(unpaired)?;
        let scales = halves.remove(&format!("{stem}_scales")).ok_or_else(unpaired)?;
        let shape = match &scales.shape[..] {
            [outer @ .., rows, blocks] if codes.shape == [&scales.shape[..], &[CODES]].concat() => {
                [outer, &[*rows, blocks.saturating_mul(2 * CODES)]].concat()
            }
            _ => return Err(unpaired()),
        };
        let scales = Some(Box::new(scales));
        tensors.insert(stem.to_owned(), StoredTensor { shape, scales, ..codes });
    }
    Ok(tensors)
}

/// Writes every `step`th row from `first` as GGUF's blocks: an exponent, then 16 bytes, of which
/// byte `j` holds the values `j` and `j + 16`. In safetensors it holds `2j` and `2j + 1`.
pub(crate) fn write_rows(
    codes: &StoredTensor,
    scales: &StoredTensor,
    first: usize,
    step: usize,
    out: &mut [u8],
) {
    let blocks = scales.shape[scales.shape.len() - 1];
    let rows = codes.bytes().chunks(blocks * CODES).zip(scales.bytes().chunks(blocks));
    let stored = rows
        .skip(first)
        .step_by(step)
        .flat_map(|(codes, exponents)| codes.chunks(CODES).zip(exponents));
    for (block, (codes, &exponent)) in out.chunks_exact_mut(1 + CODES).zip(stored) {
        let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 15;
        block[0] = exponent;
        for (index, byte) in block[1..].iter_mut().enumerate() {
            *byte = code(index) | (code(index + CODES) << 4);
        }
    }
}
