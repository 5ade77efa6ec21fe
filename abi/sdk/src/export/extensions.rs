//! The extensions' tables. Each public function gives its table if `name` asks for it.

use std::ffi::c_void;

use opdock_abi::ext::{self, Extension};
use opdock_abi::{self as abi, Call, Sink, Slice, Status};

use super::on_device;
use crate::wire::{Bump, Wire, copy_all};
use crate::{PackWeights, Prepare, Tensor};

fn offer<E: Extension>(name: &[u8], table: &'static E) -> Option<*const c_void> {
    (name == E::NAME.as_bytes()).then_some(std::ptr::from_ref(table).cast())
}

/// The `prepare` extension.
pub fn prepare<D: Prepare>(name: &[u8]) -> Option<*const c_void> {
    offer(name, const { &ext::Prepare { prepare: Some(send_fusions::<D>) } })
}

unsafe extern "C" fn send_fusions<D: Prepare>(
    device: abi::Device,
    nodes: Slice<abi::Node>,
    out: Sink<ext::Fusion>,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let (fusions, arena) = (open.device.prepare(&copy_all(nodes)?)?, Bump::new());
            fusions.iter().for_each(|fusion| out.send(&fusion.lend(&arena)));
            Ok(())
        })
    }
}

/// The `pack_weights` extension.
pub fn pack_weights<D: PackWeights>(name: &[u8]) -> Option<*const c_void> {
    offer(name, const { &ext::PackWeights { choose: Some(choose::<D>), pack: Some(pack::<D>) } })
}

unsafe extern "C" fn choose<D: PackWeights>(
    device: abi::Device,
    constant: *const abi::Tensor,
    consumers: Slice<abi::Node>,
    out: *mut ext::Packing,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let chosen = open.device.choose(&Tensor::copy(&*constant)?, &copy_all(consumers)?);
            out.write(chosen.map_or_else(ext::Packing::default, |packing| ext::Packing {
                layout: packing.layout,
                bytes: packing.bytes as u64,
                row_granule: packing.row_granule as u64,
            }));
            Ok(())
        })
    }
}

unsafe extern "C" fn pack<D: PackWeights>(
    device: abi::Device,
    constant: *const abi::Tensor,
    first_row: u64,
    rows: Slice<u8>,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let constant = Tensor::copy(&*constant)?;
            let buffer = open.buffers.holding(constant.buffer, constant.offset, 0)?;
            open.device.pack(&constant, buffer, first_row as usize, rows.get())
        })
    }
}
