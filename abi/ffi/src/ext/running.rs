//! The extensions that move data and measure runs: `host_import`, `async` and `profile`.

use abi_stable::StableAbi;

use super::Extension;
use crate::*;

/// Lets a device use the host's memory in place, on the terms in its [`BufferInfo`].
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct HostImport {
    /// Makes a buffer of the memory, which stays mapped whenever a call touches the buffer or a run
    /// uses it. Ranges of two imports may overlap. After any error the host copies instead.
    pub import: Option<
        unsafe extern "C" fn(
            device: Device,
            memory: *const HostMemory,
            out: *mut Allocation,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for HostImport {
    const NAME: &'static str = "host_import";
}

/// A range of the host's address space.
#[repr(C)]
#[derive(StableAbi)]
pub struct HostMemory {
    /// A multiple of [`BufferInfo::import_alignment`].
    pub address: *mut u8,
    /// Also a multiple of it.
    pub size: u64,
    /// Non-zero if the pages may be read-only. The host then never writes to the buffer.
    pub read_only: u32,
    /// Non-zero if it is a mapped file.
    pub is_file_mapping: u32,
}

/// Adds reads that do not block. `write` and `run` may already return early, so with this nothing
/// on a device's queue need hold up the host, and a ticket is the event that another device waits
/// for, through the host.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct Async {
    /// Queues a read after all earlier work. Later work does not change its result.
    pub start_read: Option<
        unsafe extern "C" fn(
            device: Device,
            buffer: Buffer,
            offset: u64,
            len: u64,
            out: *mut Ticket,
            call: *const Call,
        ) -> Status,
    >,
    /// Blocks until that read is done, but not for later work, and gives its `len` bytes. It is
    /// called once for each ticket, before the buffer is freed, and ends the ticket even if it fails.
    pub finish_read: Option<
        unsafe extern "C" fn(
            device: Device,
            ticket: Ticket,
            out: *mut u8,
            len: u64,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for Async {
    const NAME: &'static str = "async";
}

/// A read in progress.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(pub u64);

/// Gives times that are measured on the device.
#[repr(C)]
#[derive(StableAbi)]
#[allow(clippy::type_complexity)]
pub struct Profile {
    /// Does what `run` and `wait` do, and sends the timings in order. In `SERIAL` mode each covers
    /// one group.
    pub profile: Option<
        unsafe extern "C" fn(
            device: Device,
            executable: Executable,
            mode: ProfileMode,
            out: Sink<Timing>,
            call: *const Call,
        ) -> Status,
    >,
}

impl Extension for Profile {
    const NAME: &'static str = "profile";
}

/// The time of consecutive groups that ran with no barrier between them. A group with a barrier
/// inside it may be in several timings.
#[repr(C)]
#[derive(StableAbi)]
pub struct Timing {
    /// An index into [`Subgraph::groups`].
    pub first_group: u32,
    /// How many.
    pub groups: u32,
    /// Seconds from the start of the run.
    pub start: f64,
    /// How long they took.
    pub seconds: f64,
}
