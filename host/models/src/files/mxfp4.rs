//! MXFP4 as safetensors hold it: the codes in `NAME_blocks`, and the exponents in `NAME_scales`.

use std::collections::BTreeMap;

use opdock::{Array, DType, TensorType};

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

/// Every `step`th row from `first`, as GGUF's blocks: an exponent, then 16 bytes, of which byte `j`
/// holds the values `j` and `j + 16`. In safetensors it holds `2j` and `2j + 1`.
pub(crate) fn rows(
    tensor: &StoredTensor,
    first: usize,
    step: usize,
) -> Option<opdock::Result<Array>> {
    let scales = tensor.scales.as_ref()?;
    let blocks = scales.shape.last()?.max(&1);
    let rows = tensor.bytes().chunks(blocks * CODES).zip(scales.bytes().chunks(*blocks));
    let mut bytes = Vec::with_capacity(tensor.size() / step);
    for (codes, exponents) in rows.skip(first).step_by(step) {
        for (codes, &exponent) in codes.chunks(CODES).zip(exponents) {
            let code = |index: usize| (codes[index / 2] >> (index % 2 * 4)) & 15;
            bytes.push(exponent);
            bytes.extend((0..CODES).map(|index| code(index) | (code(index + CODES) << 4)));
        }
    }
    let mut shape = tensor.shape.clone();
    shape[tensor.shape.len() - 2] /= step;
    Some(Array::from_bytes(TensorType::new(DType::MXFP4, shape), bytes))
}
