//! One loaded plugin, and the list of its devices.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use opdock_sdk::Options;

use super::backend::{Backend, PluginOption};
use super::probe::DriverProbe;
use super::search::Candidate;
use super::{Device, OwnOp};

/// A plugin's instance. Each of its devices keeps it alive.
pub(super) struct Instance {
    pub backend: Arc<dyn Backend>,
    pub own_ops: Vec<OwnOp>,
    pub options: Options,
    /// The plugin's own folder in the cache.
    pub cache_dir: Option<PathBuf>,
    /// Whether its devices are tested before their first use.
    pub self_test: bool,
    pub library_bytes: u64,
    pub is_isolated: bool,
}

/// A loaded plugin.
pub struct Plugin {
    instance: Arc<Instance>,
    path: PathBuf,
    is_built_in: bool,
    /// What must pass before its driver is started here.
    probe: Option<DriverProbe>,
    devices: OnceLock<Result<Vec<Device>, String>>,
}

impl Plugin {
    pub(super) fn new(
        instance: Instance,
        candidate: &Candidate,
        probe: Option<DriverProbe>,
    ) -> Self {
        let (path, is_built_in) = (candidate.path.clone(), candidate.is_built_in());
        Self { instance: Arc::new(instance), path, is_built_in, probe, devices: OnceLock::new() }
    }

    /// Its identity, and the first part of its devices' ids.
    pub fn name(&self) -> &str {
        &self.instance.backend.manifest().name
    }

    /// Its own version.
    pub fn version(&self) -> &str {
        &self.instance.backend.manifest().version
    }

    /// Where it was found; `builtin:NAME` for one inside the program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    /// Whether it runs in a [child process](super::Builder::isolate).
    pub fn is_isolated(&self) -> bool {
        self.instance.is_isolated
    }

    /// The options that it takes.
    pub fn options(&self) -> &[PluginOption] {
        &self.instance.backend.manifest().options
    }

    /// The ops that it adds to the standard ones.
    pub fn own_ops(&self) -> &[OwnOp] {
        &self.instance.own_ops
    }

    /// Its devices, or why it has none. The first call starts its driver.
    pub fn devices(&self) -> Result<&[Device], &str> {
        self.devices.get_or_init(|| self.list()).as_deref().map_err(String::as_str)
    }

    fn list(&self) -> Result<Vec<Device>, String> {
        let Instance { backend, options, cache_dir, .. } = &*self.instance;
        self.probe.iter().try_for_each(|probe| probe.run(options, cache_dir.as_deref()))?;
        let found = backend.list_devices().map_err(|error| error.message)?;
        if found.is_empty() {
            return Err("it found no devices".to_owned());
        }
        (0..)
            .zip(found)
            .map(|(index, info)| Device::new(self.instance.clone(), index, info))
            .collect()
    }
}
