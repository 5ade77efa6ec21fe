//! Passes every call on to another plugin, but for one that it spoils. It counts the calls, and what
//! they leave allocated.
//!
//! Every function is unsafe as the ABI's are, and trusts its caller and its victim to keep the rules.

#![allow(clippy::missing_safety_doc, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU64, Ordering::Relaxed};

use opdock_abi::ext::{self, Extension};
use opdock_abi::*;

/// What a test in the same process shares with an instance, by its address in the option `tally`.
#[derive(Default)]
#[repr(C)]
pub struct Tally {
    /// The calls that could have been spoilt.
    pub calls: AtomicU64,
    /// Instances, devices, buffers and executables that are not yet given back.
    pub live: AtomicI64,
}

struct Plot {
    victim: &'static Plugin,
    instance: Instance,
    tally: &'static Tally,
    /// The calls that count: those of this function, or all if it is empty.
    function: String,
    at: u64,
    how: String,
}

struct Open {
    plot: &'static Plot,
    device: Device,
}

impl Plot {
    /// Counts a call; and if it is the one, gives its status or ends the process.
    unsafe fn strikes(&self, function: &str, call: *const Call) -> Option<Status> {
        let counts = self.function.is_empty() || self.function == function;
        if !counts || self.tally.calls.fetch_add(1, Relaxed) != self.at {
            return None;
        }
        (*call).message.send(&Str::of(&format!("sabotage in {function}")));
        match &*self.how {
            "segfault" => std::ptr::without_provenance_mut::<u8>(8).write_volatile(1),
            "hang" => std::thread::sleep(std::time::Duration::MAX),
            "wait-for-cancel" => {
                while (*call).cancelled.read_volatile() == 0 {
                    std::thread::yield_now();
                }
                return Some(Status::CANCELLED);
            }
            _ => {}
        }
        Some(Status(self.how.parse().unwrap_or(Status::INTERNAL.0)))
    }

    fn count(&self, change: i64, status: Status) -> Status {
        self.tally.live.fetch_add(if status == Status::OK { change } else { 0 }, Relaxed);
        status
    }

    unsafe fn extension<E: Extension>(&self) -> &'static E {
        &*self.victim.extension.unwrap()(Str::of(E::NAME)).cast()
    }
}

/// A fallible call on a device, found in the victim by `$table`, which changes what is live by `$change`.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) in |$plot:ident| $table:expr, $change:literal;)*) => {$(
        unsafe extern "C" fn $name(device: Device, $($argument: $type,)* call: *const Call) -> Status {
            let Open { plot: $plot, device } = *(device.0 as *const Open);
            let pass_on = || $table.$name.unwrap()(device, $($argument,)* call);
            $plot.count($change, $plot.strikes(stringify!($name), call).unwrap_or_else(pass_on))
        }
    )*};
}

forward! {
    allocate(size: u64, usage: Usage, out: *mut Allocation) in |plot| plot.victim, 1;
    write(buffer: Buffer, offset: u64, data: Slice<u8>) in |plot| plot.victim, 0;
    read(buffer: Buffer, offset: u64, out: *mut u8, len: u64) in |plot| plot.victim, 0;
    supports_op(node: *const Node, out: *mut Precision) in |plot| plot.victim, 0;
    compile(subgraph: *const Subgraph, out: *mut Executable) in |plot| plot.victim, 1;
    run(executable: Executable) in |plot| plot.victim, 0;
    wait(executable: Executable) in |plot| plot.victim, 0;
    prepare(nodes: Slice<Node>, out: Sink<ext::Fusion>) in |plot| plot.extension::<ext::Prepare>(), 0;
    choose(constant: *const Tensor, consumers: Slice<Node>, out: *mut ext::Packing)
        in |plot| plot.extension::<ext::PackWeights>(), 0;
    pack(constant: *const Tensor, first_row: u64, rows: Slice<u8>)
        in |plot| plot.extension::<ext::PackWeights>(), 0;
    import(memory: *const ext::HostMemory, out: *mut Allocation)
        in |plot| plot.extension::<ext::HostImport>(), 1;
}

static HOST: AtomicPtr<Host> = AtomicPtr::new(std::ptr::null_mut());

unsafe extern "C" fn load(
    options: Slice<OptionValue>,
    out: *mut Instance,
    call: *const Call,
) -> Status {
    let options: HashMap<_, _> =
        options.get().iter().map(|x| (x.name.text(), x.value.text())).collect();
    let text = |name: &str| options.get(name).cloned().unwrap_or_default();
    let library = std::mem::ManuallyDrop::new(libloading::Library::new(text("victim")).unwrap());
    let entry = library.get::<Entry>(ENTRY_SYMBOL.to_bytes_with_nul()).unwrap();
    let mut plot = Plot {
        victim: &*entry(HOST.load(Relaxed)),
        instance: Instance(0),
        tally: text("tally")
            .parse()
            .map_or_else(|_| &*Box::leak(Box::default()), |at: usize| &*(at as *const Tally)),
        function: text("function"),
        at: text("at").parse().unwrap_or(u64::MAX),
        how: text("how"),
    };
    let one_thread = [OptionValue { name: Str::of("threads"), value: Str::of("1") }];
    let status = match plot.strikes("load", call) {
        Some(status) => status,
        None => plot.victim.load.unwrap()(Slice::new(&one_thread), &mut plot.instance, call),
    };
    if plot.count(1, status) == Status::OK {
        out.write(Instance(Box::into_raw(Box::new(plot)) as u64));
    }
    status
}

unsafe extern "C" fn unload(instance: Instance) {
    let plot = Box::from_raw(instance.0 as *mut Plot);
    plot.victim.unload.unwrap()(plot.instance);
    plot.count(-1, Status::OK);
}

unsafe extern "C" fn list_devices(
    instance: Instance,
    out: Sink<DeviceInfo>,
    call: *const Call,
) -> Status {
    let plot = &*(instance.0 as *const Plot);
    let pass_on = || plot.victim.list_devices.unwrap()(plot.instance, out, call);
    plot.strikes("list_devices", call).unwrap_or_else(pass_on)
}

unsafe extern "C" fn open_device(
    instance: Instance,
    index: u32,
    options: Slice<OptionValue>,
    out: *mut Device,
    call: *const Call,
) -> Status {
    let (plot, mut device) = (&*(instance.0 as *const Plot), Device(0));
    let pass_on =
        || plot.victim.open_device.unwrap()(plot.instance, index, options, &mut device, call);
    let status = plot.strikes("open_device", call).unwrap_or_else(pass_on);
    if plot.count(1, status) == Status::OK {
        out.write(Device(Box::into_raw(Box::new(Open { plot, device })) as u64));
    }
    status
}

unsafe extern "C" fn close_device(device: Device) {
    let Open { plot, device } = *Box::from_raw(device.0 as *mut Open);
    plot.victim.close_device.unwrap()(device);
    plot.count(-1, Status::OK);
}

unsafe extern "C" fn free(device: Device, buffer: Buffer) {
    let Open { plot, device } = *(device.0 as *const Open);
    plot.victim.free.unwrap()(device, buffer);
    plot.count(-1, Status::OK);
}

unsafe extern "C" fn drop_executable(device: Device, executable: Executable) {
    let Open { plot, device } = *(device.0 as *const Open);
    plot.victim.drop_executable.unwrap()(device, executable);
    plot.count(-1, Status::OK);
}

/// The victim must have these three, as the CPU plugin does.
unsafe extern "C" fn extension(name: Str) -> *const c_void {
    fn table<E>(table: &'static E) -> *const c_void {
        std::ptr::from_ref(table).cast()
    }
    match &*name.text() {
        ext::Prepare::NAME => table(&ext::Prepare { prepare: Some(prepare) }),
        ext::PackWeights::NAME => {
            table(&ext::PackWeights { choose: Some(choose), pack: Some(pack) })
        }
        ext::HostImport::NAME => table(&ext::HostImport { import: Some(import) }),
        _ => std::ptr::null(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_plugin_entry(host: *mut Host) -> &'static Plugin {
    const fn option(name: &'static str, help: &'static str) -> OptionInfo {
        OptionInfo { name: Str::of(name), help: Str::of(help) }
    }
    const OPTIONS: &[OptionInfo] = &[
        option("victim", "the library that does the work"),
        option("function", "the only function whose calls count"),
        option("at", "the number of the call to spoil, from 0"),
        option("how", "a status code, segfault, hang or wait-for-cancel"),
        option("tally", "the address of a Tally"),
    ];
    HOST.store(host, Relaxed);
    &const {
        Plugin {
            abi_version: ABI_VERSION,
            name: Str::of("saboteur"),
            version: Str::of("1"),
            options: Slice::new(OPTIONS),
            load: Some(load),
            unload: Some(unload),
            list_devices: Some(list_devices),
            open_device: Some(open_device),
            close_device: Some(close_device),
            allocate: Some(allocate),
            free: Some(free),
            write: Some(write),
            read: Some(read),
            supports_op: Some(supports_op),
            compile: Some(compile),
            run: Some(run),
            wait: Some(wait),
            drop_executable: Some(drop_executable),
            extension: Some(extension),
        }
    }
}
