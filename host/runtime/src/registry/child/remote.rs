//! A plugin in a child process, behind the same calls as one in this process.

use std::borrow::Cow::Borrowed;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use opdock_abi::Allocation;
use opdock_sdk::{BufferId, Cancel, DeviceInfo, DeviceKind, Error, Fusion, Node, Options, Packing};
use opdock_sdk::{Precision, ProfileMode, Rates, Result, Step, Subgraph, Tensor, TensorType};
use opdock_sdk::{Timing, Usage};
use serde::de::DeserializeOwned;

use super::Helper;
use super::process::Process;
use super::protocol::Request;
use crate::lock;
use crate::platform::{SharedMemory, page_size};
use crate::registry::HostPages;
use crate::registry::backend::{Backend, Handle, Manifest, Place};

/// Writes and reads pass through the staging memory in pieces of this size.
const PIECE: usize = 4 << 20;

pub struct Remote {
    manifest: Manifest,
    process: Mutex<Process>,
    sharing: Mutex<Sharing>,
}

/// Which memory both processes have mapped.
#[derive(Default)]
struct Sharing {
    /// For each listed device, whether it is a processor that can import memory.
    listed: Vec<bool>,
    /// The same, for each open device.
    open: HashMap<Handle, bool>,
    buffers: HashMap<(Handle, BufferId), SharedMemory>,
}

impl Remote {
    /// Opens the library in a new child; else says why it is of no use. Unless `is_heard`, what the
    /// child prints is dropped.
    pub fn open(helper: &Helper, library: &Path, is_heard: bool) -> Result<Self, String> {
        let (process, manifest) =
            Process::start(helper, library, is_heard).map_err(|error| error.message)?;
        Ok(Self { manifest, process: process.into(), sharing: Mutex::default() })
    }

    /// Whether the child has crashed or hung.
    pub fn is_gone(&self) -> bool {
        lock(&self.process).end.is_some()
    }

    fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        lock(&self.process).ask(&request, Cancel::never())
    }

    /// A call that frees something. If the child is gone, so is that.
    fn tell(&self, request: Request) {
        let _ = self.ask::<()>(request);
    }

    fn send(&self, data: &[u8], request: Request) -> Result<()> {
        let mut process = lock(&self.process);
        process.staging(data.len())?.copy_from_slice(data);
        process.ask(&request, Cancel::never())
    }

    fn fetch(&self, out: &mut [u8], request: Request) -> Result<()> {
        let mut process = lock(&self.process);
        process.staging(out.len())?;
        process.ask::<()>(&request, Cancel::never())?;
        out.copy_from_slice(process.staging(out.len())?);
        Ok(())
    }

    /// A buffer that the host reaches with no call.
    fn share(&self, device: Handle, size: usize) -> Result<Allocation> {
        let mut memory =
            SharedMemory::new(size.next_multiple_of(page_size())).map_err(Error::out_of_memory)?;
        let buffer = self.ask(Request::Share(device, memory.path()))?;
        if buffer == BufferId::NONE {
            return Err(Error::internal("it made a buffer with the handle 0"));
        }
        memory.withdraw_path();
        let host_pointer = memory.start();
        lock(&self.sharing).buffers.insert((device, buffer), memory);
        Ok(Allocation { buffer, host_pointer })
    }
}

impl Backend for Remote {
    fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    fn load(&mut self, options: &Options) -> Result<()> {
        self.ask(Request::Load(Borrowed(options)))
    }

    fn list_devices(&self) -> Result<Vec<DeviceInfo>> {
        let mut devices: Vec<DeviceInfo> = self.ask(Request::ListDevices)?;
        let shares = |info: &mut DeviceInfo| {
            // The host's own memory is out of the child's reach.
            let imports = info
                .buffers
                .host_import
                .take()
                .is_some_and(|import| import.alignment <= page_size());
            info.buffers.host_visible = imports && info.kind == DeviceKind::Cpu;
            info.buffers.host_visible
        };
        lock(&self.sharing).listed = devices.iter_mut().map(shares).collect();
        Ok(devices)
    }

    fn open(&self, index: u32, options: &Options) -> Result<Handle> {
        let device = self.ask(Request::Open(index, Borrowed(options)))?;
        let mut sharing = lock(&self.sharing);
        let shares = sharing.listed.get(index as usize) == Some(&true);
        sharing.open.insert(device, shares);
        Ok(device)
    }

    fn close(&self, device: Handle) {
        lock(&self.sharing).open.remove(&device);
        self.tell(Request::Close(device));
    }

    fn allocate(&self, device: Handle, size: usize, usage: Usage) -> Result<Allocation> {
        // Weights and state stay in the plugin's own memory, where it can have huge pages.
        let shares = !matches!(usage, Usage::Weights | Usage::State)
            && lock(&self.sharing).open.get(&device) == Some(&true);
        if shares && let Ok(allocation) = self.share(device, size) {
            return Ok(allocation);
        }
        let buffer = self.ask(Request::Allocate(device, size, usage))?;
        Ok(Allocation { buffer, host_pointer: std::ptr::null_mut() })
    }

    fn import(&self, _: Handle, _: &HostPages) -> Result<BufferId> {
        Err(Error::unsupported("it runs in another process"))
    }

    fn free(&self, device: Handle, buffer: BufferId) {
        lock(&self.sharing).buffers.remove(&(device, buffer));
        self.tell(Request::Free(device, buffer));
    }

    fn write(&self, at: Place, data: &[u8]) -> Result<()> {
        data.chunks(PIECE).zip((at.offset..).step_by(PIECE)).try_for_each(|(piece, offset)| {
            self.send(piece, Request::Write(Place { offset, ..at }, piece.len()))
        })
    }

    fn read(&self, at: Place, out: &mut [u8]) -> Result<()> {
        out.chunks_mut(PIECE).zip((at.offset..).step_by(PIECE)).try_for_each(|(piece, offset)| {
            let request = Request::Read(Place { offset, ..at }, piece.len());
            self.fetch(piece, request)
        })
    }

    fn start_read(&self, at: Place, len: usize) -> Result<Option<Handle>> {
        self.ask(Request::StartRead(at, len))
    }

    fn finish_read(&self, device: Handle, ticket: Handle, out: &mut [u8]) -> Result<()> {
        let request = Request::FinishRead(device, ticket, out.len());
        self.fetch(out, request)
    }

    fn pack(&self, device: Handle, constant: &Tensor, first_row: usize, rows: &[u8]) -> Result<()> {
        self.send(rows, Request::Pack(device, Borrowed(constant), first_row, rows.len()))
    }

    fn supports(&self, device: Handle, node: &Node) -> Result<Precision> {
        self.ask(Request::Supports(device, Borrowed(node)))
    }

    fn prepare(&self, device: Handle, nodes: &[Node]) -> Result<Option<Vec<Fusion>>> {
        self.ask(Request::Prepare(device, Borrowed(nodes)))
    }

    fn choose_packing(
        &self,
        device: Handle,
        constant: &Tensor,
        consumers: &[&Node],
    ) -> Result<Option<Packing>> {
        let consumers = consumers.iter().map(|&node| Borrowed(node)).collect();
        self.ask(Request::ChoosePacking(device, Borrowed(constant), consumers))
    }

    fn rates(&self, device: Handle) -> Result<Option<Rates>> {
        self.ask(Request::Rates(device))
    }

    fn seconds(&self, device: Handle, node: &Node) -> Result<Option<f64>> {
        self.ask(Request::Seconds(device, Borrowed(node)))
    }

    fn infer(&self, node: &Node) -> Result<Vec<TensorType>> {
        self.ask(Request::Infer(Borrowed(node)))
    }

    fn decompose(&self, node: &Node) -> Result<Option<Vec<Step>>> {
        self.ask(Request::Decompose(Borrowed(node)))
    }

    fn compile(&self, device: Handle, subgraph: &Subgraph, cancel: Cancel) -> Result<Handle> {
        lock(&self.process).ask(&Request::Compile(device, Borrowed(subgraph)), cancel)
    }

    fn run(&self, device: Handle, executable: Handle, cancel: Cancel) -> Result<()> {
        lock(&self.process).ask(&Request::Run(device, executable), cancel)
    }

    fn wait(&self, device: Handle, executable: Handle) -> Result<()> {
        self.ask(Request::Wait(device, executable))
    }

    fn profile(
        &self,
        device: Handle,
        executable: Handle,
        mode: ProfileMode,
        cancel: Cancel,
    ) -> Result<Vec<Timing>> {
        lock(&self.process).ask(&Request::Profile(device, executable, mode), cancel)
    }

    fn drop_executable(&self, device: Handle, executable: Handle) {
        self.tell(Request::DropExecutable(device, executable));
    }
}
