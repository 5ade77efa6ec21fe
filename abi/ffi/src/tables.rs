//! The entry point, and the two tables that it exchanges.

use std::ffi::{CStr, c_void};

use abi_stable::StableAbi;
use abi_stable::type_layout::TypeLayout;

use crate::*;

/// The version of these tables. A plugin with another is not loaded.
pub const ABI_VERSION: u32 = 1;

/// The name under which a plugin exports its [`Entry`].
pub const ENTRY_SYMBOL: &CStr = c"opdock_plugin_entry";

/// Exchanges the tables. Both stay valid until the process ends. It may be called many times, from
/// any thread, and should do no other work.
pub type Entry = unsafe extern "C" fn(host: *const Host) -> *const Plugin;

/// The name under which a plugin written in Rust also exports its [`LayoutEntry`].
pub const LAYOUT_SYMBOL: &CStr = c"opdock_plugin_layout";

/// Gives `abi_stable`'s description of [`Tables`] as the plugin was compiled with it.
pub type LayoutEntry = unsafe extern "C" fn() -> *const TypeLayout;

/// The root of the layout check: every core type is reachable from here.
#[repr(C)]
#[derive(StableAbi)]
pub struct Tables {
    /// The host's table.
    pub host: Host,
    /// The plugin's table.
    pub plugin: Plugin,
}

codes! {
    /// How much a log message matters.
    Level {
        /// Something failed.
        ERROR = 1,
        /// Something works worse than it could.
        WARN = 2,
        /// A notable event.
        INFO = 3,
        /// Detail for finding faults.
        DEBUG = 4,
        /// Everything.
        TRACE = 5,
    }
}

/// What the host offers. Any thread may call these at any time.
#[repr(C)]
#[derive(StableAbi)]
pub struct Host {
    /// [`ABI_VERSION`].
    pub abi_version: u32,
    /// Non-zero if a message at this level would be kept.
    pub log_enabled: unsafe extern "C" fn(level: Level) -> u32,
    /// Adds a message to the host's log.
    pub log: unsafe extern "C" fn(level: Level, plugin: Str, message: Str),
    /// The host's table of this name, or null.
    pub extension: unsafe extern "C" fn(name: Str) -> *const c_void,
}

/// What a plugin offers. No entry may be null; they are optional so that the host can check.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct Plugin {
    /// [`ABI_VERSION`].
    pub abi_version: u32,
    /// The plugin's identity: lower-case letters, digits, `-` and `_`.
    pub name: Str,
    /// The plugin's own version.
    pub version: Str,
    /// The options that it takes. The host sets two by itself where they are listed: `threads`,
    /// and `cache_dir`, a folder for this plugin alone, which may not exist yet.
    pub options: Slice<OptionInfo>,

    /// Makes an instance. It should be cheap: drivers can wait until `list_devices`.
    pub load: Option<
        unsafe extern "C" fn(
            options: Slice<OptionValue>,
            out: *mut Instance,
            call: *const Call,
        ) -> Status,
    >,
    /// Ends an instance whose devices are all closed.
    pub unload: Option<unsafe extern "C" fn(instance: Instance)>,
    /// Describes each device, in the order of their indices. Where there are none, it fails and
    /// says why.
    pub list_devices: Option<
        unsafe extern "C" fn(
            instance: Instance,
            out: Sink<DeviceInfo>,
            call: *const Call,
        ) -> Status,
    >,
    /// Opens a device, with options that add to the instance's.
    pub open_device: Option<
        unsafe extern "C" fn(
            instance: Instance,
            index: u32,
            options: Slice<OptionValue>,
            out: *mut Device,
            call: *const Call,
        ) -> Status,
    >,
    /// Closes a device whose buffers and executables are all gone.
    pub close_device: Option<unsafe extern "C" fn(device: Device)>,

    /// Makes a buffer of `size` bytes, never 0, that reads as zeros.
    pub allocate: Option<
        unsafe extern "C" fn(
            device: Device,
            size: u64,
            usage: Usage,
            out: *mut Allocation,
            call: *const Call,
        ) -> Status,
    >,
    /// Frees a buffer that no executable uses. A write to it may still be queued.
    pub free: Option<unsafe extern "C" fn(device: Device, buffer: Buffer)>,
    /// Copies bytes into a buffer, at any offset. It may return before they arrive, but is done
    /// with `data`.
    pub write: Option<
        unsafe extern "C" fn(
            device: Device,
            buffer: Buffer,
            offset: u64,
            data: Slice<u8>,
            call: *const Call,
        ) -> Status,
    >,
    /// Copies bytes out of a buffer, after all earlier work.
    pub read: Option<
        unsafe extern "C" fn(
            device: Device,
            buffer: Buffer,
            offset: u64,
            out: *mut u8,
            len: u64,
            call: *const Call,
        ) -> Status,
    >,

    /// `OK` promises that `compile` takes this node, whatever its storages' roles and places.
    /// `UNSUPPORTED` gives the reason.
    pub supports_op: Option<
        unsafe extern "C" fn(
            device: Device,
            node: *const Node,
            out: *mut Precision,
            call: *const Call,
        ) -> Status,
    >,
    /// Makes an executable, bound to the subgraph's buffers. They outlive it.
    pub compile: Option<
        unsafe extern "C" fn(
            device: Device,
            subgraph: *const Subgraph,
            out: *mut Executable,
            call: *const Call,
        ) -> Status,
    >,
    /// Starts an executable, and may return before it ends. The host calls `wait` before it runs
    /// or drops this executable again.
    pub run: Option<
        unsafe extern "C" fn(device: Device, executable: Executable, call: *const Call) -> Status,
    >,
    /// Blocks until the executable's run has ended. If a kernel met an index out of range, it
    /// returns `INVALID_ARGUMENT` and names the node.
    pub wait: Option<
        unsafe extern "C" fn(device: Device, executable: Executable, call: *const Call) -> Status,
    >,
    /// Drops an executable.
    pub drop_executable: Option<unsafe extern "C" fn(device: Device, executable: Executable)>,

    /// The plugin's table of this name, valid until the process ends; or null.
    pub extension: Option<unsafe extern "C" fn(name: Str) -> *const c_void>,
}
