//! A plugin in this process. Every call through its tables is here.
//!
//! Each unsafe block rests on the same two facts: the caller keeps the rules of [`Backend`], and
//! every pointer that is passed outlives the call.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::path::Path;

use opdock_abi::{self as abi, Allocation, Call, Device, Executable, Sink, Slice, Status, ext};
use opdock_sdk::wire::{Bump, Code, Wire, copy_all, lend_all};
use opdock_sdk::{BufferId, Cancel, DeviceInfo, Error, ErrorKind, Fusion, Node, Options, Packing};
use opdock_sdk::{Precision, ProfileMode, Rates, Result, Step, Subgraph, Tensor, TensorType};
use opdock_sdk::{Timing, Usage};

use super::HostPages;
use super::backend::{Backend, Handle, Manifest, Place, PluginOption};
use super::plausible::{self, MAX_FEW, MAX_MANY, Plausible};
use super::table::{Table, call, entry};

pub struct Local {
    table: Table,
    manifest: Manifest,
    instance: Option<abi::Instance>,
}

impl Local {
    /// Opens the library; else says why it is of no use.
    pub fn open(path: &Path) -> Result<Self, String> {
        let table = Table::open(path)?;
        let own_ops = match table.extension::<ext::OpSchema>() {
            Some(ext::OpSchema { infer: None, .. }) => {
                return Err("the entry `infer` of its op_schema table is null".to_owned());
            }
            extension => extension.map_or(Slice::new(&[]), |extension| extension.ops),
        };
        let abi::Plugin { name, version, options, .. } = *table.0;
        unsafe { table.0.check().and_then(|()| plausible::each(own_ops, "ops")) }
            .map_err(|absurdity| format!("its table has {absurdity}"))?;
        let option = |raw: &abi::OptionInfo| unsafe {
            PluginOption { name: raw.name.text(), help: raw.help.text() }
        };
        let manifest = Manifest {
            name: unsafe { name.text() },
            version: unsafe { version.text() },
            options: unsafe { options.get() }.iter().map(option).collect(),
            own_ops: unsafe { copy_all(own_ops) }
                .map_err(|error| format!("its own ops: {error}"))?,
            can_profile: table
                .extension::<ext::Profile>()
                .is_some_and(|table| table.profile.is_some()),
        };
        Ok(Self { table, manifest, instance: None })
    }

    fn instance(&self) -> Result<abi::Instance> {
        self.instance.ok_or_else(|| Error::internal("it is not loaded"))
    }

    fn packer(&self) -> Option<&'static ext::PackWeights> {
        self.table.extension::<ext::PackWeights>().filter(|table| table.pack.is_some())
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.instance.inspect(|&instance| unsafe { entry!(self.table, unload)(instance) });
    }
}

/// A call that cannot be cancelled.
fn ask(function: impl FnOnce(&Call) -> Status) -> Result<()> {
    call(Cancel::never(), function)
}

/// What a call writes through a pointer, which starts at `out`.
fn written<T>(mut out: T, function: impl FnOnce(&mut T, &Call) -> Status) -> Result<T> {
    ask(|call| function(&mut out, call)).map(|()| out)
}

/// What a call sends to a sink: at most `most` values.
fn sent<W: Wire<Raw: Plausible>>(
    most: u64,
    function: impl FnOnce(Sink<W::Raw>, &Call) -> Status,
) -> Result<Vec<W>> {
    let absurd = |absurdity| Error::internal(format_args!("it sent {absurdity}"));
    let (mut values, mut outcome) = (Vec::new(), Ok(()));
    let mut take = |raw: &W::Raw| {
        if values.len() as u64 == most {
            return Err(absurd(format!("more than {most} answers")));
        }
        unsafe { raw.check() }.map_err(absurd)?;
        values.push(unsafe { W::copy(raw) }?);
        Ok(())
    };
    let mut receive = |raw: &W::Raw| {
        if outcome.is_ok() {
            outcome = take(raw);
        }
    };
    ask(|call| function(Sink::new(&mut receive), call))?;
    outcome.map(|()| values)
}

/// `None` where the plugin declines to answer.
fn optional<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(Error { kind: ErrorKind::Unsupported, .. }) => Ok(None),
        answer => answer.map(Some),
    }
}

fn lacks(extension: &str) -> Error {
    Error::internal(format_args!("it has no {extension} extension"))
}

const NO_ALLOCATION: Allocation =
    Allocation { buffer: BufferId::NONE, host_pointer: std::ptr::null_mut() };

impl Backend for Local {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn load(&mut self, options: &Options) -> Result<()> {
        let (load, arena) = (entry!(self.table, load), Bump::new());
        let loaded =
            written(abi::Instance(0), |out, call| unsafe { load(options.lend(&arena), out, call) });
        self.instance = Some(loaded?);
        Ok(())
    }

    fn list_devices(&self) -> Result<Vec<DeviceInfo>> {
        let instance = self.instance()?;
        sent(MAX_FEW, |out, call| unsafe { entry!(self.table, list_devices)(instance, out, call) })
    }

    fn open(&self, index: u32, options: &Options) -> Result<Handle> {
        let (open, instance, arena) =
            (entry!(self.table, open_device), self.instance()?, Bump::new());
        Ok(written(Device(0), |out, call| unsafe {
            open(instance, index, options.lend(&arena), out, call)
        })?
        .0)
    }

    fn close(&self, device: Handle) {
        unsafe { entry!(self.table, close_device)(Device(device)) }
    }

    fn allocate(&self, device: Handle, size: usize, usage: Usage) -> Result<Allocation> {
        written(NO_ALLOCATION, |out, call| unsafe {
            entry!(self.table, allocate)(Device(device), size as u64, usage.encode(), out, call)
        })
    }

    fn import(&self, device: Handle, pages: &HostPages) -> Result<BufferId> {
        let import = self.table.extension::<ext::HostImport>().and_then(|table| table.import);
        let import = import.ok_or_else(|| lacks("host_import"))?;
        let memory = ext::HostMemory {
            address: std::ptr::with_exposed_provenance_mut(pages.address),
            size: pages.size as u64,
            read_only: pages.is_file.into(),
            is_file_mapping: pages.is_file.into(),
        };
        Ok(written(NO_ALLOCATION, |out, call| unsafe {
            import(Device(device), &memory, out, call)
        })?
        .buffer)
    }

    fn free(&self, device: Handle, buffer: BufferId) {
        unsafe { entry!(self.table, free)(Device(device), buffer) }
    }

    fn write(&self, Place { device, buffer, offset }: Place, data: &[u8]) -> Result<()> {
        let write = entry!(self.table, write);
        ask(|call| unsafe { write(Device(device), buffer, offset as u64, Slice::new(data), call) })
    }

    fn read(&self, Place { device, buffer, offset }: Place, out: &mut [u8]) -> Result<()> {
        let (read, len) = (entry!(self.table, read), out.len() as u64);
        ask(|call| unsafe {
            read(Device(device), buffer, offset as u64, out.as_mut_ptr(), len, call)
        })
    }

    fn start_read(
        &self,
        Place { device, buffer, offset }: Place,
        len: usize,
    ) -> Result<Option<Handle>> {
        let Some(&ext::Async { start_read: Some(start), finish_read: Some(_) }) =
            self.table.extension()
        else {
            return Ok(None);
        };
        let ticket = written(ext::Ticket(0), |out, call| unsafe {
            start(Device(device), buffer, offset as u64, len as u64, out, call)
        });
        Ok(Some(ticket?.0))
    }

    fn finish_read(&self, device: Handle, ticket: Handle, out: &mut [u8]) -> Result<()> {
        let finish = self.table.extension::<ext::Async>().and_then(|table| table.finish_read);
        let (finish, len) = (finish.ok_or_else(|| lacks("async"))?, out.len() as u64);
        ask(|call| unsafe {
            finish(Device(device), ext::Ticket(ticket), out.as_mut_ptr(), len, call)
        })
    }

    fn pack(&self, device: Handle, constant: &Tensor, first_row: usize, rows: &[u8]) -> Result<()> {
        let pack =
            self.packer().and_then(|table| table.pack).ok_or_else(|| lacks("pack_weights"))?;
        let arena = Bump::new();
        let constant = constant.lend(&arena);
        ask(|call| unsafe {
            pack(Device(device), &constant, first_row as u64, Slice::new(rows), call)
        })
    }

    fn supports(&self, device: Handle, node: &Node) -> Result<Precision> {
        let (supports, arena) = (entry!(self.table, supports_op), Bump::new());
        let precision = written(abi::Precision::FULL, |out, call| unsafe {
            supports(Device(device), &node.lend(&arena), out, call)
        });
        precision.map(Precision::decode)
    }

    fn prepare(&self, device: Handle, nodes: &[Node]) -> Result<Option<Vec<Fusion>>> {
        let Some(&ext::Prepare { prepare: Some(prepare) }) = self.table.extension() else {
            return Ok(None);
        };
        let arena = Bump::new();
        sent(MAX_FEW.max(nodes.len() as u64), |out, call| unsafe {
            prepare(Device(device), lend_all(nodes, &arena), out, call)
        })
        .map(Some)
    }

    fn choose_packing(
        &self,
        device: Handle,
        constant: &Tensor,
        consumers: &[&Node],
    ) -> Result<Option<Packing>> {
        let Some(choose) = self.packer().and_then(|table| table.choose) else { return Ok(None) };
        let arena = Bump::new();
        let consumers = arena.alloc_slice_fill_iter(consumers.iter().map(|node| node.lend(&arena)));
        let ext::Packing { layout, bytes, row_granule } =
            written(Default::default(), |out, call| unsafe {
                choose(Device(device), &constant.lend(&arena), Slice::new(consumers), out, call)
            })?;
        let (bytes, row_granule) = (bytes as usize, row_granule as usize);
        Ok((layout != 0).then_some(Packing { layout, bytes, row_granule }))
    }

    fn rates(&self, device: Handle) -> Result<Option<Rates>> {
        let Some(&ext::Cost { rates: Some(rates), .. }) = self.table.extension() else {
            return Ok(None);
        };
        optional(written(Rates::default(), |out, call| unsafe { rates(Device(device), out, call) }))
    }

    fn seconds(&self, device: Handle, node: &Node) -> Result<Option<f64>> {
        let Some(&ext::Cost { seconds: Some(seconds), .. }) = self.table.extension() else {
            return Ok(None);
        };
        let arena = Bump::new();
        optional(written(0.0, |out, call| unsafe {
            seconds(Device(device), &node.lend(&arena), out, call)
        }))
    }

    fn infer(&self, node: &Node) -> Result<Vec<TensorType>> {
        let infer = self.table.extension::<ext::OpSchema>().and_then(|table| table.infer);
        let (infer, arena) = (infer.ok_or_else(|| lacks("op_schema"))?, Bump::new());
        sent(MAX_FEW, |out, call| unsafe { infer(&node.lend(&arena), out, call) })
    }

    fn decompose(&self, node: &Node) -> Result<Option<Vec<Step>>> {
        let Some(&ext::OpSchema { decompose: Some(decompose), .. }) = self.table.extension() else {
            return Ok(None);
        };
        let arena = Bump::new();
        optional(sent(MAX_FEW, |out, call| unsafe { decompose(&node.lend(&arena), out, call) }))
    }

    fn compile(&self, device: Handle, subgraph: &Subgraph, cancel: Cancel) -> Result<Handle> {
        let (compile, mut out, arena) = (entry!(self.table, compile), Executable(0), Bump::new());
        call(cancel, |call| unsafe {
            compile(Device(device), &subgraph.lend(&arena), &mut out, call)
        })?;
        Ok(out.0)
    }

    fn run(&self, device: Handle, executable: Handle, cancel: Cancel) -> Result<()> {
        call(cancel, |call| unsafe {
            entry!(self.table, run)(Device(device), Executable(executable), call)
        })
    }

    fn wait(&self, device: Handle, executable: Handle) -> Result<()> {
        ask(|call| unsafe {
            entry!(self.table, wait)(Device(device), Executable(executable), call)
        })
    }

    fn profile(
        &self,
        device: Handle,
        executable: Handle,
        mode: ProfileMode,
        cancel: Cancel,
    ) -> Result<Vec<Timing>> {
        let profile = self.table.extension::<ext::Profile>().and_then(|table| table.profile);
        let (profile, mut timings) = (profile.ok_or_else(|| lacks("profile"))?, Vec::new());
        let mut receive = |&ext::Timing { first_group, groups, start, seconds }: &ext::Timing| {
            let first = first_group as usize;
            if (timings.len() as u64) < MAX_MANY {
                timings.push(Timing { groups: first..first + groups as usize, start, seconds });
            }
        };
        call(cancel, |call| unsafe {
            profile(
                Device(device),
                Executable(executable),
                mode.encode(),
                Sink::new(&mut receive),
                call,
            )
        })?;
        Ok(timings)
    }

    fn drop_executable(&self, device: Handle, executable: Handle) {
        unsafe { entry!(self.table, drop_executable)(Device(device), Executable(executable)) }
    }
}
