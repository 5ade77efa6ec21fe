//! The block formats: reading all of them, and writing the simple ones.
//!
//! Both directions give the bits that the `gguf` Python package gives. `bench/compare_blocks.py`
//! checks that; `decode.rs` describes each layout.

mod decode;
mod encode;
#[cfg(test)]
mod tests;

pub use decode::{IQ4_LEVELS, MXFP4_LEVELS, decode, decode_inlined};
pub use encode::{encode, encode_inlined};

use crate::DType;

/// The contract of [`decode`] and [`encode`]: whole blocks, and as many on each side.
#[inline]
fn assert_whole_blocks(dtype: DType, bytes: usize, values: usize) {
    assert!(
        values.is_multiple_of(dtype.block_len()) && dtype.row_bytes(values) == bytes,
        "{bytes} bytes are not {values} values of {dtype}"
    );
}
