//! A device: what it is, and the lock under which it is called.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use opdock_abi::{self as abi, Call, Status};
use opdock_sdk::wire::{Bump, Wire};
use opdock_sdk::{Cancel, DeviceInfo, DeviceKind, ErrorKind, HostImport, Options};

use super::platform;
use super::plugin::Instance;
use super::table::{Table, call, entry};
use crate::{Calibration, Error, Result, lock};

/// The largest alignment that a device may ask for.
const MAX_ALIGNMENT: usize = 1 << 21;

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
    calibration: Mutex<Option<Arc<Calibration>>>,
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
        Ok(Self(Arc::new(Shared {
            instance,
            index,
            id,
            info,
            handle: OnceLock::new(),
            calibration: Mutex::default(),
        })))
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

    /// How fast it is. The first call may measure that, which takes under two seconds.
    pub fn calibration(&self) -> Arc<Calibration> {
        lock(&self.0.calibration)
            .get_or_insert_with(|| Arc::new(Calibration::obtain(self, false)))
            .clone()
    }

    /// Measures it again, and replaces the cached figures.
    pub fn recalibrate(&self) -> Arc<Calibration> {
        lock(&self.0.calibration).insert(Arc::new(Calibration::obtain(self, true))).clone()
    }

    /// Everything that the device's speed and behaviour depend on.
    pub(crate) fn fingerprint(&self) -> String {
        let (Instance { manifest, options, .. }, info) = (&*self.0.instance, self.info());
        format!(
            "{self} {}; {}; {}; {:?}; {:?}",
            manifest.version, info.name, info.driver, info.features, options.0
        )
    }

    pub(crate) fn cache_dir(&self) -> Option<&Path> {
        self.0.instance.cache_dir.as_deref()
    }

    /// The terms on which it imports, where its memory is the host's RAM anyway. A card would read
    /// imported memory across its bus in every run, so a copy serves it better.
    pub(crate) fn useful_import(&self) -> Option<HostImport> {
        let info = self.info();
        let is_near =
            info.kind != DeviceKind::DiscreteGpu && info.heaps.iter().any(|heap| heap.is_host_ram);
        let is_sane = |import: &HostImport| {
            import.alignment.is_power_of_two() && import.alignment <= platform::page_size()
        };
        info.buffers.host_import.filter(|import| is_near && is_sane(import))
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

    pub(super) fn try_call(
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
