//! Turns a [`Plugin`] into the C tables. Only [`export!`](crate::export!) uses this.
//!
//! Every function here is `unsafe` for one reason: it trusts the host to keep the ABI's rules, so
//! that pointers are valid for the call, and handles are live and used by one call at a time.

#![allow(clippy::missing_safety_doc)]

mod core;
pub mod extensions;
mod log;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use abi_stable::StableAbi;
pub use abi_stable::type_layout::TypeLayout;
use opdock_abi::{self as abi, Call, Status, Str};

use crate::wire::Code;
use crate::{Buffers, Device, Error, Plugin, Result};

/// Exports a [`Plugin`](crate::Plugin) from a `cdylib`, with the extensions that its device
/// implements: `export!(Mine)`, or with any of
/// `export!(Mine: prepare, pack_weights, cost, host_import, r#async, profile, op_schema)`.
#[macro_export]
macro_rules! export {
    ($plugin:ty $(: $($extension:ident),+)?) => {
        const _: () = {
            use $crate::{abi, export};

            #[allow(unused_variables)]
            unsafe extern "C" fn extension(name: abi::Str) -> *const ::std::ffi::c_void {
                type Device = <$plugin as $crate::Plugin>::Device;
                // SAFETY: the host lends the name for this call.
                let name = unsafe { name.get() };
                $($(if let Some(table) = export::extensions::$extension::<Device>(name) {
                    return table;
                })+)?
                ::std::ptr::null()
            }

            #[unsafe(no_mangle)]
            unsafe extern "C" fn opdock_plugin_entry(host: *const abi::Host) -> *const abi::Plugin {
                static TABLE: ::std::sync::OnceLock<export::Table> = ::std::sync::OnceLock::new();
                // SAFETY: the host's table is valid until the process ends.
                TABLE.get_or_init(|| unsafe { export::Table::new::<$plugin>(host, extension) }).get()
            }

            #[unsafe(no_mangle)]
            extern "C" fn opdock_plugin_layout() -> *const export::TypeLayout {
                export::layout()
            }
        };
    };
}

/// The layout of the ABI that this SDK was compiled with.
pub fn layout() -> &'static TypeLayout {
    abi::Tables::LAYOUT
}

/// A plugin's table, with the list of options that it points at.
pub struct Table(abi::Plugin, #[allow(dead_code)] Vec<abi::OptionInfo>);

// SAFETY: the table is never changed, and points only at its own list and at statics.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl Table {
    /// Builds the table, and connects the library's log to the host's.
    pub unsafe fn new<P: Plugin>(
        host: *const abi::Host,
        extension: unsafe extern "C" fn(Str) -> *const c_void,
    ) -> Self {
        // SAFETY: the host's table is null, or valid until the process ends.
        if let Some(host) = unsafe { host.as_ref() } {
            log::forward(host, P::NAME);
        }
        let options: Vec<_> = (P::OPTIONS.iter())
            .map(|option| abi::OptionInfo {
                name: Str::of(option.name),
                help: Str::of(option.help),
            })
            .collect();
        let table = abi::Plugin {
            abi_version: abi::ABI_VERSION,
            name: Str::of(P::NAME),
            version: Str::of(P::VERSION),
            options: abi::Slice::new(&options),
            load: Some(core::load::<P>),
            unload: Some(core::unload::<P>),
            list_devices: Some(core::list_devices::<P>),
            open_device: Some(core::open_device::<P>),
            close_device: Some(core::close_device::<P::Device>),
            allocate: Some(core::allocate::<P::Device>),
            free: Some(core::free::<P::Device>),
            write: Some(core::write::<P::Device>),
            read: Some(core::read::<P::Device>),
            supports_op: Some(core::supports_op::<P::Device>),
            compile: Some(core::compile::<P::Device>),
            run: Some(core::run::<P::Device>),
            wait: Some(core::wait::<P::Device>),
            drop_executable: Some(core::drop_executable::<P::Device>),
            extension: Some(extension),
        };
        Self(table, options)
    }

    /// The table.
    pub fn get(&self) -> &abi::Plugin {
        &self.0
    }
}

/// What a device handle points at.
struct Open<D: Device> {
    buffers: Buffers<D::Buffer>,
    device: D,
}

fn into_handle<T>(value: T) -> u64 {
    Box::into_raw(Box::new(value)).expose_provenance() as u64
}

fn from_handle<T>(handle: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(handle as usize)
}

/// Runs `body`, and turns a panic into an error.
fn contain(body: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::internal(format_args!("the plugin panicked: {text}")))
    })
}

/// Runs the body of a call that has no way to fail.
fn tidy(body: impl FnOnce()) {
    let outcome = contain(|| {
        body();
        Ok(())
    });
    if let Err(error) = outcome {
        tracing::error!("{error}");
    }
}

/// Runs the body of a fallible call, and reports how it ended.
unsafe fn answer(call: *const Call, body: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = contain(body) else { return Status::OK };
    // SAFETY: the host lends `call` for this call.
    unsafe { (*call).message.send(&Str::of(&error.message)) };
    error.kind.encode()
}

/// [`answer`], for a call on a device.
unsafe fn on_device<D: Device>(
    device: abi::Device,
    call: *const Call,
    body: impl FnOnce(&mut Open<D>) -> Result<()>,
) -> Status {
    // SAFETY: the handle came from `open_device`, and the host never overlaps calls on it.
    unsafe { answer(call, || body(&mut *from_handle(device.0))) }
}
