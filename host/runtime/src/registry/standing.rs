//! A device's standing: its self-test's verdict, where that is kept, and what it does to the device.

use opdock_sdk::DeviceKind;

use super::cache::Cached;
use super::{Device, Plugin, Registry};
use crate::error::invalid;
use crate::self_test::FIRST_USE;
use crate::{Result, SelfTest, lock};

impl Device {
    /// The verdict in force. It is `None` until a plan first uses the device, for a CPU, and where
    /// [`Builder::self_test`](super::Builder::self_test) is off.
    pub fn self_test(&self) -> Option<SelfTest> {
        lock(&self.0.verdict).clone()
    }

    /// The features that an option can switch off.
    pub(crate) fn tiers(&self) -> Vec<String> {
        let features = self.info().features.iter();
        features
            .filter(|feature| self.0.instance.backend.manifest().takes(feature))
            .cloned()
            .collect()
    }

    /// Tests it, unless it has a verdict. The planner calls this before it puts anything there.
    pub(crate) fn ensure_tested(&self, referee: &Self) {
        if !self.is_testable() || self.self_test().is_some() {
            return;
        }
        // Calibration is all else that makes buffers on an untested device.
        let mut calibration = lock(&self.0.calibration);
        if self.self_test().is_some() {
            return;
        }
        let passed = self.remembered().map_or(0, |unfinished| unfinished.kernels);
        let verdict =
            SelfTest::run(self, referee, passed, Some(FIRST_USE)).unwrap_or_else(|error| {
                tracing::info!("{self} goes untested: {error}");
                SelfTest::default()
            });
        tracing::info!("{self}: the self-test took {:.2} s", verdict.seconds);
        let mut handle = lock(&self.0.handle);
        if verdict.fault.is_some() {
            (*handle, *calibration) = (None, None);
        }
        *lock(&self.0.verdict) = Some(verdict);
    }

    pub(crate) fn remember(&self, verdict: &SelfTest) {
        if let Some(file) = self.verdict_file() {
            file.store(verdict);
        }
    }

    /// A test that ran out of time gives no verdict here, so the next first use goes on with it.
    pub(super) fn recall(&self) {
        if self.is_testable() {
            *lock(&self.0.verdict) = self.remembered().filter(|verdict| verdict.cut_off == 0);
        }
    }

    fn remembered(&self) -> Option<SelfTest> {
        self.verdict_file()?.load()
    }

    fn is_testable(&self) -> bool {
        let is_exempt = self.0.fixed_tiers_off.is_some() || !self.0.instance.self_test;
        !is_exempt && self.info().kind != DeviceKind::Cpu
    }

    fn verdict_file(&self) -> Option<Cached> {
        // An author's builds share one version, and the size tells most of them apart.
        let key = format!("{}; {} bytes", self.description(), self.0.instance.library_bytes);
        Some(Cached::new(self.cache_dir()?, "self-test", &key))
    }
}

impl Registry {
    /// Tests a device afresh, with all its tiers and no deadline. Registries that are built later get this verdict.
    #[doc(hidden)]
    pub fn retest(&self, device: &Device) -> Result<SelfTest> {
        let referee = self.cpu().ok_or_else(|| invalid!("there is no CPU to compare with"))?;
        SelfTest::run(&device.as_it_is(), &referee, 0, None)
    }

    /// The CPU that these devices are held to, if any of them awaits its test.
    pub(crate) fn referee<'a>(
        &self,
        mut devices: impl Iterator<Item = &'a Device>,
    ) -> Option<Device> {
        devices.any(Device::is_testable).then(|| self.cpu())?
    }

    /// A built-in one if there is one. Only the drivers of the plugins before it are started.
    fn cpu(&self) -> Option<Device> {
        let mut plugins: Vec<_> = self.plugins.iter().collect();
        plugins.sort_by_key(|plugin| !plugin.is_built_in());
        let mut devices =
            plugins.into_iter().flat_map(|plugin: &Plugin| plugin.devices().unwrap_or_default());
        devices.find(|device| device.info().kind == DeviceKind::Cpu).cloned()
    }
}
