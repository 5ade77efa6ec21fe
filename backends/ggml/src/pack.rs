//! Weights that a backend pads or rearranges. To the host they are packed: larger than their
//! values, and opaque.

use opdock_sdk::{Node, PackWeights, Packing, Result, Tensor};

use crate::device::GgmlDevice;

/// The one layout: whatever the backend made of the whole tensor.
const OWN: u32 = 1;

impl PackWeights for GgmlDevice {
    fn choose(&self, constant: &Tensor, _: &[Node]) -> Option<Packing> {
        let bytes = self.adapter.own_size(constant)?;
        Some(Packing { layout: OWN, bytes, row_granule: constant.rows() })
    }

    fn pack(
        &mut self,
        constant: &Tensor,
        buffer: &Self::Buffer,
        _: usize,
        rows: &[u8],
    ) -> Result<()> {
        self.backend.finish();
        buffer.write_weight(constant.offset, constant, rows)
    }
}
