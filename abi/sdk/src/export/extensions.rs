//! The extensions' tables. Each public function gives its table if `name` asks for it.

use std::ffi::c_void;
use std::sync::OnceLock;

use opdock_abi::ext::{self, Extension};
use opdock_abi::{self as abi, Call, Sink, Slice, Status};

use super::{answer, from_handle, into_handle, on_device};
use crate::wire::{Bump, Code, Wire, copy_all, lend_all};
use crate::{
    Async, Cost, Error, HostMemory, Import, Node, OwnOps, PackWeights, Prepare, Profile,
    ProfileMode, Tensor,
};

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

/// The `cost` extension.
pub fn cost<D: Cost>(name: &[u8]) -> Option<*const c_void> {
    offer(name, const { &ext::Cost { rates: Some(rates::<D>), seconds: Some(seconds::<D>) } })
}

fn no_estimate() -> Error {
    Error::unsupported("no estimate")
}

unsafe extern "C" fn rates<D: Cost>(
    device: abi::Device,
    out: *mut ext::Rates,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            out.write(open.device.rates().ok_or_else(no_estimate)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn seconds<D: Cost>(
    device: abi::Device,
    node: *const abi::Node,
    out: *mut f64,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            out.write(open.device.seconds(&Node::copy(&*node)?).ok_or_else(no_estimate)?);
            Ok(())
        })
    }
}

/// The `host_import` extension.
pub fn host_import<D: Import>(name: &[u8]) -> Option<*const c_void> {
    offer(name, const { &ext::HostImport { import: Some(import::<D>) } })
}

unsafe extern "C" fn import<D: Import>(
    device: abi::Device,
    memory: *const ext::HostMemory,
    out: *mut abi::Allocation,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call, and the host keeps the memory
    // mapped while the buffer is used.
    unsafe {
        on_device::<D>(device, call, |open| {
            let raw = &*memory;
            let memory = HostMemory {
                address: std::ptr::NonNull::new(raw.address)
                    .ok_or_else(|| Error::invalid("a null address"))?,
                size: raw.size as usize,
                read_only: raw.read_only != 0,
                is_file_mapping: raw.is_file_mapping != 0,
            };
            let buffer = open.device.import(memory)?;
            out.write(abi::Allocation {
                buffer: open.buffers.insert(buffer, memory.size),
                host_pointer: raw.address,
            });
            Ok(())
        })
    }
}

/// The `async` extension.
pub fn r#async<D: Async>(name: &[u8]) -> Option<*const c_void> {
    offer(
        name,
        const { &ext::Async { start_read: Some(start_read::<D>), finish_read: Some(finish_read::<D>) } },
    )
}

unsafe extern "C" fn start_read<D: Async>(
    device: abi::Device,
    buffer: abi::Buffer,
    offset: u64,
    len: u64,
    out: *mut ext::Ticket,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let (offset, len) = (offset as usize, len as usize);
            let ticket =
                open.device.start_read(open.buffers.holding(buffer, offset, len)?, offset, len)?;
            out.write(ext::Ticket(into_handle(ticket)));
            Ok(())
        })
    }
}

unsafe extern "C" fn finish_read<D: Async>(
    device: abi::Device,
    ticket: ext::Ticket,
    out: *mut u8,
    len: u64,
    call: *const Call,
) -> Status {
    // SAFETY: both handles are live, and this is the ticket's last use; `out` is `len` initialised
    // bytes, lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let out = std::slice::from_raw_parts_mut(out, len as usize);
            open.device.finish_read(*Box::from_raw(from_handle(ticket.0)), out)
        })
    }
}

/// The `profile` extension.
pub fn profile<D: Profile>(name: &[u8]) -> Option<*const c_void> {
    offer(name, const { &ext::Profile { profile: Some(send_timings::<D>) } })
}

unsafe extern "C" fn send_timings<D: Profile>(
    device: abi::Device,
    executable: abi::Executable,
    mode: abi::ProfileMode,
    out: Sink<ext::Timing>,
    call: *const Call,
) -> Status {
    // SAFETY: both handles are live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            for timing in
                open.device.profile(&mut *from_handle(executable.0), ProfileMode::decode(mode))?
            {
                out.send(&ext::Timing {
                    first_group: timing.groups.start as u32,
                    groups: timing.groups.len() as u32,
                    start: timing.start,
                    seconds: timing.seconds,
                });
            }
            Ok(())
        })
    }
}

/// The `op_schema` extension.
pub fn op_schema<D: OwnOps>(name: &[u8]) -> Option<*const c_void> {
    struct Declared(ext::OpSchema);
    // SAFETY: the table is never changed, and what it points at is never freed.
    unsafe impl Send for Declared {}
    // SAFETY: as above.
    unsafe impl Sync for Declared {}
    // A library exports one plugin, so one table serves.
    static TABLE: OnceLock<Declared> = OnceLock::new();

    let declare = || {
        let ops = std::panic::catch_unwind(D::ops).unwrap_or_default().leak();
        let ops = lend_all(ops, Box::leak(Box::default()));
        Declared(ext::OpSchema { ops, infer: Some(infer::<D>), decompose: Some(decompose::<D>) })
    };
    offer(name, &TABLE.get_or_init(declare).0)
}

unsafe extern "C" fn infer<D: OwnOps>(
    node: *const abi::Node,
    out: Sink<ext::TensorType>,
    call: *const Call,
) -> Status {
    // SAFETY: the pointers are lent for the call.
    unsafe {
        answer(call, || {
            D::infer(&Node::copy(&*node)?)?.iter().for_each(|ty| out.send(&ty.lend(&Bump::new())));
            Ok(())
        })
    }
}

unsafe extern "C" fn decompose<D: OwnOps>(
    node: *const abi::Node,
    out: Sink<ext::Step>,
    call: *const Call,
) -> Status {
    // SAFETY: the pointers are lent for the call.
    unsafe {
        answer(call, || {
            let steps = D::decompose(&Node::copy(&*node)?);
            let steps = steps.ok_or_else(|| Error::unsupported("it has no decomposition"))?;
            steps.iter().for_each(|step| out.send(&step.lend(&Bump::new())));
            Ok(())
        })
    }
}
