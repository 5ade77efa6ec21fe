//! A device: what it is, and the questions that the planner asks it.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use opdock_abi::{self as abi, Call, Sink, Status, ext};
use opdock_ops::{Attrs, Op, TensorType};
use opdock_sdk::wire::{Bump, Code, Wire, lend_all};
use opdock_sdk::{
    Cancel, DeviceInfo, ErrorKind, Fusion, Node, Options, Packing, Precision, Tensor,
};

use super::plugin::Instance;
use super::table::{Table, call, entry};
use crate::{Error, Result, lock};

/// The largest alignment that a device may ask for.
const MAX_ALIGNMENT: usize = 1 << 21;

/// A device's answer about one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Support {
    /// It takes the node.
    Yes(Precision),
    /// It does not, for this reason.
    No(String),
}

/// A device of some plugin. Clones are the same device, which is opened on first use.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    instance: Arc<Instance>,
    index: u32,
    id: String,
    info: DeviceInfo,
    /// The lock keeps calls on the handle from overlapping.
    handle: OnceLock<opdock_sdk::Result<Mutex<abi::Device>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(Ok(handle)) = self.handle.get() {
            // SAFETY: the handle is live; buffers and executables keep `self` alive, so none is left.
            unsafe { entry!(self.instance.manifest.table, close_device)(*lock(handle)) }
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.id())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.id())
    }
}

impl Device {
    pub(super) fn new(
        instance: Arc<Instance>,
        index: u32,
        mut info: DeviceInfo,
    ) -> Result<Self, String> {
        let id = format!("{}:{index}", instance.manifest.name);
        let (alignment, max_size) = (info.buffers.alignment, info.buffers.max_size);
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT.min(max_size) {
            return Err(format!(
                "{id} claims an alignment of {alignment} for buffers of up to {max_size} bytes"
            ));
        }
        info.buffers.max_size = max_size.min(1 << 56);
        Ok(Self(Arc::new(Shared { instance, index, id, info, handle: OnceLock::new() })))
    }

    /// `plugin:index`, such as `cpu:0`.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Its plugin's name.
    pub fn plugin(&self) -> &str {
        &self.0.instance.manifest.name
    }

    /// What it is, and what its buffers can do.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Asks about one node with dense inputs. It is an error if the node itself is not valid.
    pub fn supports(
        &self,
        op: &str,
        inputs: &[Option<TensorType>],
        attrs: &Attrs,
    ) -> Result<Support> {
        inputs.iter().flatten().try_for_each(TensorType::validate)?;
        let parsed = Op::parse(op, inputs.iter().map(Option::as_ref), attrs)?;
        let (schema, results) = (parsed.schema(), parsed.infer()?);
        if schema.is_view() {
            return Ok(Support::Yes(Precision::Full));
        }
        let dense = |(ty, storage): (Option<&&TensorType>, u32)| {
            Some(Tensor::dense((*ty?).clone(), storage))
        };
        let inputs: Vec<_> = parsed.inputs().into_iter().zip(0..).map(dense).collect();
        let storages = inputs.len() as u32..;
        let mut outputs: Vec<_> =
            results.into_iter().zip(storages).map(|(ty, id)| Tensor::dense(ty, id)).collect();
        for update in schema.updates {
            outputs[update.result].storage = update.input as u32;
        }
        if outputs.iter().all(|output| output.is_empty()) {
            return Ok(Support::Yes(Precision::Full));
        }
        let (op, attrs) = (op.to_owned(), parsed.attrs());
        Ok(self.ask(&Node { name: op.clone(), op, inputs, outputs, attrs }))
    }

    /// `supports_op`. A device that fails to answer has refused.
    pub(crate) fn ask(&self, node: &Node) -> Support {
        let (mut precision, arena) = (abi::Precision::FULL, Bump::new());
        let answer = self.try_call(Cancel::never(), |table, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { entry!(table, supports_op)(device, &node.lend(&arena), &mut precision, call) }
        });
        match answer {
            Ok(()) => Support::Yes(Precision::decode(precision)),
            Err(error) => Support::No(error.message),
        }
    }

    /// The `prepare` extension, unchecked; without it, each node is a group.
    pub(crate) fn prepare(&self, nodes: &[Node]) -> Result<Vec<Fusion>> {
        let Some(prepare) =
            self.table().extension::<ext::Prepare>().and_then(|table| table.prepare)
        else {
            return Ok((0..nodes.len()).map(|node| Fusion::new([node], 0)).collect());
        };
        let (mut fusions, arena) = (Vec::new(), Bump::new());
        // SAFETY: the plugin lends the fusion for the duration of `put`.
        let mut receive = |raw: &ext::Fusion| fusions.extend(unsafe { Fusion::copy(raw) });
        self.call(Cancel::never(), |_, device, call| {
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { prepare(device, lend_all(nodes, &arena), Sink::new(&mut receive), call) }
        })?;
        Ok(fusions)
    }

    /// The `pack_weights` extension's choice for a constant.
    pub(crate) fn choose_packing(
        &self,
        constant: &Tensor,
        consumers: &[Node],
    ) -> Result<Option<Packing>> {
        let Some(&ext::PackWeights { choose: Some(choose), pack: Some(_) }) =
            self.table().extension()
        else {
            return Ok(None);
        };
        let (mut chosen, arena) = (ext::Packing::default(), Bump::new());
        self.call(Cancel::never(), |_, device, call| {
            let (constant, consumers) = (constant.lend(&arena), lend_all(consumers, &arena));
            // SAFETY: the handle is live and locked, and every pointer outlives the call.
            unsafe { choose(device, &constant, consumers, &mut chosen, call) }
        })?;
        let (bytes, row_granule) = (chosen.bytes as usize, chosen.row_granule.max(1) as usize);
        let usable = chosen.layout != 0 && (1..=self.info().buffers.max_size).contains(&bytes);
        Ok(usable.then_some(Packing { layout: chosen.layout, bytes, row_granule }))
    }

    /// An error that blames this device's plugin.
    pub(crate) fn fault(&self, message: impl fmt::Display) -> Error {
        Error::from_plugin(self.id(), opdock_sdk::Error::internal(message))
    }

    pub(super) fn table(&self) -> Table {
        self.0.instance.manifest.table
    }

    /// Makes a fallible call with the handle open and locked.
    pub(super) fn call(
        &self,
        cancel: Cancel,
        function: impl FnOnce(Table, abi::Device, &Call) -> Status,
    ) -> Result<()> {
        self.try_call(cancel, function).map_err(|error| Error::from_plugin(self.id(), error))
    }

    /// Makes a call that frees something, on a handle that is therefore open.
    pub(super) fn tidy(&self, function: impl FnOnce(Table, abi::Device)) {
        if let Some(Ok(handle)) = self.0.handle.get() {
            let handle = lock(handle);
            function(self.table(), *handle);
        }
    }

    fn try_call(
        &self,
        cancel: Cancel,
        function: impl FnOnce(Table, abi::Device, &Call) -> Status,
    ) -> opdock_sdk::Result<()> {
        let handle =
            lock(self.0.handle.get_or_init(|| self.open()).as_ref().map_err(Clone::clone)?);
        call(cancel, |call| function(self.table(), *handle, call))
    }

    fn open(&self) -> opdock_sdk::Result<Mutex<abi::Device>> {
        let (mut handle, arena, options) =
            (abi::Device::default(), Bump::new(), Options::default());
        let (open, instance) = (entry!(self.table(), open_device), self.0.instance.handle);
        // SAFETY: the instance is live, and every pointer outlives the call.
        let opened = call(Cancel::never(), |call| unsafe {
            open(instance, self.0.index, options.lend(&arena), &mut handle, call)
        });
        opened.map(|()| Mutex::new(handle)).map_err(|error| {
            tracing::warn!("{self} does not open: {error}");
            opdock_sdk::Error::new(ErrorKind::DeviceLost, format_args!("it does not open: {error}"))
        })
    }
}
