//! A device: what it is, and the lock under which it is called.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use opdock_sdk::{DeviceInfo, DeviceKind, ErrorKind, HostImport, Options};

use super::backend::{Backend, Handle};
use super::plugin::Instance;
use crate::platform;
use crate::{Calibration, Error, Result, SelfTest, lock};

/// The largest alignment that a device may ask for.
const MAX_ALIGNMENT: usize = 1 << 21;
/// No heap or buffer counts as larger, so that sums of their sizes stay far from overflowing.
const MAX_BYTES: usize = 1 << 48;

/// A device of some plugin. Clones are the same device, which is opened on first use.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// `None` until it is opened. The lock keeps calls on the handle from overlapping. It is closed
    /// before the instance goes, and otherwise only while no buffer or executable is left.
    pub handle: Mutex<Option<opdock_sdk::Result<Open>>>,
    pub instance: Arc<Instance>,
    index: u32,
    id: String,
    info: DeviceInfo,
    pub calibration: Mutex<Option<Arc<Calibration>>>,
    pub verdict: Mutex<Option<SelfTest>>,
    /// Set on a second opening of a device, which no verdict touches.
    pub fixed_tiers_off: Option<Vec<String>>,
    as_it_is: OnceLock<Device>,
    /// The last failure of `supports_op`, as opposed to a refusal.
    pub unanswered: Mutex<Option<Error>>,
}

/// An open device.
pub(super) struct Open {
    backend: Arc<dyn Backend>,
    handle: Handle,
    /// Why it no longer works. Only freeing and closing remain then.
    lost: Option<opdock_sdk::Error>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.backend.close(self.handle);
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.instance, &other.0.instance) && self.0.index == other.0.index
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
        let id = format!("{}:{index}", instance.backend.manifest().name);
        let (alignment, max_size) = (info.buffers.alignment, info.buffers.max_size);
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT.min(max_size) {
            return Err(format!(
                "{id} claims an alignment of {alignment} for buffers of up to {max_size} bytes"
            ));
        }
        info.buffers.max_size = max_size.min(MAX_BYTES);
        for heap in &mut info.heaps {
            heap.size = heap.size.min(MAX_BYTES);
            heap.free = heap.free.min(heap.size);
        }
        let device = Self::unopened(instance, index, info, None);
        device.recall();
        Ok(device)
    }

    fn unopened(
        instance: Arc<Instance>,
        index: u32,
        info: DeviceInfo,
        fixed_tiers_off: Option<Vec<String>>,
    ) -> Self {
        let id = format!("{}:{index}", instance.backend.manifest().name);
        let (handle, calibration, verdict, as_it_is, unanswered) = Default::default();
        Self(Arc::new(Shared {
            handle,
            instance,
            index,
            id,
            info,
            calibration,
            verdict,
            fixed_tiers_off,
            as_it_is,
            unanswered,
        }))
    }

    pub(super) fn own_ops(&self) -> &[super::OwnOp] {
        &self.0.instance.own_ops
    }

    /// The same hardware, opened again with these tiers off. It shares no memory with this one.
    pub(crate) fn without(&self, tiers: &[String]) -> Self {
        let Shared { instance, index, info, .. } = &*self.0;
        Self::unopened(instance.clone(), *index, info.clone(), Some(tiers.to_vec()))
    }

    /// The device with all its tiers, whatever its self-test says or would say.
    pub(crate) fn as_it_is(&self) -> Self {
        self.0.as_it_is.get_or_init(|| self.without(&[])).clone()
    }

    /// `plugin:index`, such as `cpu:0`.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// Its plugin's name.
    pub fn plugin(&self) -> &str {
        &self.0.instance.backend.manifest().name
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
        let faulted = self.self_test().filter(|verdict| verdict.fault.is_some());
        let standing = faulted.map(|verdict| format!("; faulted, {:?}", verdict.tiers_off));
        self.description() + &standing.unwrap_or_default()
    }

    /// The hardware, the driver, the plugin's version and its options.
    pub(super) fn description(&self) -> String {
        let (Instance { backend, options, is_isolated, .. }, info) =
            (&*self.0.instance, self.info());
        let (version, place) =
            (&backend.manifest().version, if *is_isolated { "; isolated" } else { "" });
        format!(
            "{self} {version}; {}; {}; {:?}; {:?}{place}",
            info.name, info.driver, info.features, options.0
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

    /// The most that its plugin may ask for as one packed constant, scratch or padding.
    pub(crate) fn largest_request(&self) -> usize {
        self.info().buffers.max_size.min(MAX_BYTES >> 8)
    }

    /// An error that blames this device's plugin.
    pub(crate) fn fault(&self, message: impl fmt::Display) -> Error {
        Error::from_plugin(self.id(), opdock_sdk::Error::internal(message))
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.instance.backend
    }

    /// Makes a fallible call with the handle open and locked.
    pub(super) fn call<T>(
        &self,
        function: impl FnOnce(&dyn Backend, Handle) -> opdock_sdk::Result<T>,
    ) -> Result<T> {
        self.try_call(function).map_err(|error| Error::from_plugin(self.id(), error))
    }

    /// Makes a call that ends or frees something, on a handle that is therefore open. It is made on a
    /// lost device too.
    pub(super) fn tidy(&self, function: impl FnOnce(&dyn Backend, Handle)) {
        if let Some(Ok(open)) = &*lock(&self.0.handle) {
            function(self.backend(), open.handle);
        }
    }

    pub(super) fn try_call<T>(
        &self,
        function: impl FnOnce(&dyn Backend, Handle) -> opdock_sdk::Result<T>,
    ) -> opdock_sdk::Result<T> {
        let mut opened = lock(&self.0.handle);
        let open =
            opened.get_or_insert_with(|| self.open()).as_mut().map_err(|error| error.clone())?;
        if let Some(lost) = &open.lost {
            return Err(lost.clone());
        }
        function(self.backend(), open.handle).inspect_err(|error| {
            if error.kind == ErrorKind::DeviceLost {
                open.lost = Some(error.clone());
            }
        })
    }

    /// Whether it has stopped working or did not open, so that plans do without it.
    pub fn is_lost(&self) -> bool {
        matches!(*lock(&self.0.handle), Some(Err(_) | Ok(Open { lost: Some(_), .. })))
    }

    fn open(&self) -> opdock_sdk::Result<Open> {
        let lost = |why: String| opdock_sdk::Error::new(ErrorKind::DeviceLost, why);
        let verdict = self.self_test().unwrap_or_default();
        if verdict.fault.is_some() {
            tracing::warn!("{self}: its self-test {verdict}");
        }
        if !verdict.is_usable() {
            return Err(lost("it failed its self-test; --no-self-test uses it anyway".to_owned()));
        }
        let tiers_off = self.0.fixed_tiers_off.as_ref().unwrap_or(&verdict.tiers_off);
        let options = Options(tiers_off.iter().map(|tier| (tier.clone(), "off".into())).collect());
        let backend = self.0.instance.backend.clone();
        let opened = backend.open(self.0.index, &options);
        opened.map(|handle| Open { backend, handle, lost: None }).map_err(|error| {
            tracing::warn!("{self} does not open: {error}");
            lost(format!("it does not open: {error}"))
        })
    }
}
