//! Tensor maps, by which Hopper's copy engine brings boxes of a matrix into shared memory.

use cudarc::driver::sys::{self, CUtensorMap, CUtensorMapDataType};
use opdock_sdk::{DType, Result};

use super::{call, output};

/// The size of a tensor map. It lies at a multiple of this in a kernel's argument.
pub const MAP_BYTES: usize = 128;

/// A matrix of f32 or of 16-bit floats, in boxes whose rows are 128 swizzled bytes. What lies outside
/// the matrix reads as zeros.
#[derive(Clone, Copy)]
pub struct Boxes {
    pub dtype: DType,
    /// Its columns, and its rows.
    pub extents: [usize; 2],
    pub pitch: usize,
    /// In a box.
    pub rows: usize,
}

impl Boxes {
    /// The tensor map of such a matrix at `address`.
    pub fn map(&self, address: u64) -> Result<impl Iterator<Item = u8> + use<>> {
        let dtype = match self.dtype {
            DType::F32 => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        };
        let (extents, pitch) = (self.extents.map(|extent| extent as u64), self.pitch as u64);
        let (sides, steps) = ([128 / self.dtype.block_bytes() as u32, self.rows as u32], [1; 2]);
        // SAFETY: each list has as many values as a rank of two asks for. The address is not read.
        let map = output(CUtensorMap { opaque: [0; 16] }, |map| unsafe {
            call!(cuTensorMapEncodeTiled(
                map,
                dtype,
                2,
                address as *mut _,
                extents.as_ptr(),
                &pitch,
                sides.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        })?;
        Ok(map.opaque.into_iter().flat_map(u64::to_le_bytes))
    }
}
