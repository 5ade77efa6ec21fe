//! The entries of the core table. Each unsafe block rests on the ABI's rules: see the parent module.

use std::sync::atomic::AtomicU32;

use opdock_abi::{self as abi, Call, Sink, Slice, Status};

use super::{Open, answer, from_handle, into_handle, on_device, tidy};
use crate::wire::{Bump, Code, Wire};
use crate::{Buffers, Cancel, Device, Error, Node, Options, Plugin, Result, Subgraph, Usage};

unsafe fn options_of<P: Plugin>(raw: Slice<abi::OptionValue>) -> Result<Options> {
    // SAFETY: the options are lent for the call.
    let options = unsafe { Options::copy(&raw)? };
    match options.0.keys().find(|name| P::OPTIONS.iter().all(|known| known.name != *name)) {
        Some(name) => Err(Error::invalid(format_args!("there is no option {name:?}"))),
        None => Ok(options),
    }
}

unsafe fn cancel<'a>(call: *const Call) -> Cancel<'a> {
    // SAFETY: the flag is lent for the call, and both sides access it atomically.
    Cancel(unsafe { AtomicU32::from_ptr((*call).cancelled.cast_mut()) })
}

pub unsafe extern "C" fn load<P: Plugin>(
    options: Slice<abi::OptionValue>,
    out: *mut abi::Instance,
    call: *const Call,
) -> Status {
    // SAFETY: the pointers are lent for the call.
    unsafe {
        answer(call, || {
            out.write(abi::Instance(into_handle(P::load(&options_of::<P>(options)?)?)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn unload<P: Plugin>(instance: abi::Instance) {
    // SAFETY: the handle came from `load`, and this is its last use.
    tidy(|| drop(unsafe { Box::from_raw(from_handle::<P>(instance.0)) }));
}

pub unsafe extern "C" fn list_devices<P: Plugin>(
    instance: abi::Instance,
    out: Sink<abi::DeviceInfo>,
    call: *const Call,
) -> Status {
    // SAFETY: the handle came from `load`; each descriptor outlives its `send`.
    unsafe {
        answer(call, || {
            let devices = (*from_handle::<P>(instance.0)).devices()?;
            devices.iter().for_each(|device| out.send(&device.lend(&Bump::new())));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn open_device<P: Plugin>(
    instance: abi::Instance,
    index: u32,
    options: Slice<abi::OptionValue>,
    out: *mut abi::Device,
    call: *const Call,
) -> Status {
    // SAFETY: the handle came from `load`; the pointers are lent for the call.
    unsafe {
        answer(call, || {
            let plugin = &*from_handle::<P>(instance.0);
            let device = plugin.open(index as usize, &options_of::<P>(options)?)?;
            out.write(abi::Device(into_handle(Open { buffers: Buffers::default(), device })));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn close_device<D: Device>(device: abi::Device) {
    // SAFETY: the handle came from `open_device`, and this is its last use.
    tidy(|| drop(unsafe { Box::from_raw(from_handle::<Open<D>>(device.0)) }));
}

pub unsafe extern "C" fn allocate<D: Device>(
    device: abi::Device,
    size: u64,
    usage: abi::Usage,
    out: *mut abi::Allocation,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let buffer = open.device.allocate(size as usize, Usage::decode(usage))?;
            let host_pointer = open.device.host_pointer(&buffer);
            out.write(abi::Allocation {
                buffer: open.buffers.insert(buffer, size as usize),
                host_pointer: host_pointer.map_or(std::ptr::null_mut(), |pointer| pointer.as_ptr()),
            });
            Ok(())
        })
    }
}

pub unsafe extern "C" fn free<D: Device>(device: abi::Device, buffer: abi::Buffer) {
    // SAFETY: the handle is live, and no other call is using it.
    let open = unsafe { &mut *from_handle::<Open<D>>(device.0) };
    if let Some(buffer) = open.buffers.remove(buffer) {
        tidy(|| open.device.free(buffer));
    }
}

pub unsafe extern "C" fn write<D: Device>(
    device: abi::Device,
    buffer: abi::Buffer,
    offset: u64,
    data: Slice<u8>,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let (offset, data) = (offset as usize, data.get());
            open.device.write(open.buffers.holding(buffer, offset, data.len())?, offset, data)
        })
    }
}

pub unsafe extern "C" fn read<D: Device>(
    device: abi::Device,
    buffer: abi::Buffer,
    offset: u64,
    out: *mut u8,
    len: u64,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; `out` is `len` initialised bytes, lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let (offset, out) =
                (offset as usize, std::slice::from_raw_parts_mut(out, len as usize));
            open.device.read(open.buffers.holding(buffer, offset, out.len())?, offset, out)
        })
    }
}

pub unsafe extern "C" fn supports_op<D: Device>(
    device: abi::Device,
    node: *const abi::Node,
    out: *mut abi::Precision,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let kernel = open.device.select(&Node::copy(&*node)?)?;
            out.write(open.device.precision(&kernel).encode());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn compile<D: Device>(
    device: abi::Device,
    subgraph: *const abi::Subgraph,
    out: *mut abi::Executable,
    call: *const Call,
) -> Status {
    // SAFETY: the handle is live; the pointers are lent for the call.
    unsafe {
        on_device::<D>(device, call, |open| {
            let subgraph = Subgraph::copy(&*subgraph)?;
            let executable = open.device.compile(&subgraph, &open.buffers, cancel(call))?;
            out.write(abi::Executable(into_handle(executable)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn run<D: Device>(
    device: abi::Device,
    executable: abi::Executable,
    call: *const Call,
) -> Status {
    // SAFETY: both handles are live, and the executable came from this device's `compile`.
    unsafe {
        on_device::<D>(device, call, |open| {
            open.device.run(&mut *from_handle(executable.0), cancel(call))
        })
    }
}

pub unsafe extern "C" fn wait<D: Device>(
    device: abi::Device,
    executable: abi::Executable,
    call: *const Call,
) -> Status {
    // SAFETY: both handles are live, and the executable came from this device's `compile`.
    unsafe {
        on_device::<D>(device, call, |open| open.device.wait(&mut *from_handle(executable.0)))
    }
}

pub unsafe extern "C" fn drop_executable<D: Device>(
    device: abi::Device,
    executable: abi::Executable,
) {
    // SAFETY: both handles are live, and this is the executable's last use.
    tidy(|| unsafe {
        let open = &mut *from_handle::<Open<D>>(device.0);
        open.device.release(*Box::from_raw(from_handle(executable.0)));
    });
}
