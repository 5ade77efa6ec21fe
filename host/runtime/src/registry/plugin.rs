//! One loaded plugin, and the list of its devices.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use opdock_abi::{self as abi, Sink};
use opdock_sdk::wire::{Bump, Wire};
use opdock_sdk::{Cancel, DeviceInfo, Options};

use super::search::Candidate;
use super::table::{Table, call, entry};
use super::{Device, OwnOp, is_name};

/// An option that a plugin takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PluginOption {
    /// Without the plugin's name.
    pub name: String,
    /// The values, the default and the effect.
    pub help: String,
}

/// What a plugin's table says about it.
pub(super) struct Manifest {
    pub table: Table,
    pub name: String,
    pub version: String,
    pub options: Vec<PluginOption>,
    pub own_ops: Vec<OwnOp>,
}

impl Manifest {
    pub fn read(table: Table) -> Result<Self, String> {
        // SAFETY: the table's strings and lists stay valid until the process ends.
        let (name, version, options) = unsafe {
            let option = |raw: &abi::OptionInfo| PluginOption {
                name: raw.name.text(),
                help: raw.help.text(),
            };
            let options = table.0.options.get().iter().map(option).collect();
            (table.0.name.text(), table.0.version.text(), options)
        };
        if !is_name(&name) {
            return Err(format!("its name, {name:?}, is not lower-case letters, digits, - and _"));
        }
        Ok(Self { table, name, version, options, own_ops: OwnOp::all_of(table)? })
    }

    pub fn takes(&self, option: &str) -> bool {
        self.options.iter().any(|known| known.name == option)
    }
}

/// A plugin's instance. Each of its devices keeps it alive.
pub(super) struct Instance {
    pub manifest: Manifest,
    pub handle: abi::Instance,
    pub options: Options,
    /// The plugin's own folder in the cache.
    pub cache_dir: Option<PathBuf>,
    /// Whether its devices are tested before their first use.
    pub self_test: bool,
    pub library_bytes: u64,
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and every device has been closed.
        unsafe { entry!(self.manifest.table, unload)(self.handle) }
    }
}

/// A loaded plugin.
pub struct Plugin {
    instance: Arc<Instance>,
    path: PathBuf,
    is_built_in: bool,
    devices: OnceLock<Result<Vec<Device>, String>>,
}

impl Plugin {
    pub(super) fn load(
        manifest: Manifest,
        Candidate { path, file }: &Candidate,
        options: Options,
        cache_dir: Option<PathBuf>,
        self_test: bool,
    ) -> opdock_sdk::Result<Self> {
        let (mut handle, arena) = (abi::Instance::default(), Bump::new());
        let load = entry!(manifest.table, load);
        // SAFETY: every pointer outlives the call.
        call(Cancel::never(), |call| unsafe { load(options.lend(&arena), &mut handle, call) })?;
        let library_bytes = file.metadata().map_or(0, |file| file.len());
        Ok(Self {
            instance: Arc::new(Instance {
                manifest,
                handle,
                options,
                cache_dir,
                self_test,
                library_bytes,
            }),
            is_built_in: path != file,
            path: path.clone(),
            devices: OnceLock::new(),
        })
    }

    /// Its identity, and the first part of its devices' ids.
    pub fn name(&self) -> &str {
        &self.instance.manifest.name
    }

    /// Its own version.
    pub fn version(&self) -> &str {
        &self.instance.manifest.version
    }

    /// Where it was found; `builtin:NAME` for one inside the program.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn is_built_in(&self) -> bool {
        self.is_built_in
    }

    /// The options that it takes.
    pub fn options(&self) -> &[PluginOption] {
        &self.instance.manifest.options
    }

    /// The ops that it adds to the standard ones.
    pub fn own_ops(&self) -> &[OwnOp] {
        &self.instance.manifest.own_ops
    }

    /// Its devices, or why it has none. The first call starts its driver.
    pub fn devices(&self) -> Result<&[Device], &str> {
        self.devices.get_or_init(|| self.list()).as_deref().map_err(String::as_str)
    }

    fn list(&self) -> Result<Vec<Device>, String> {
        let mut found = Vec::new();
        // SAFETY: the plugin lends the description for the duration of `put`.
        let mut receive = |raw: &abi::DeviceInfo| found.extend(unsafe { DeviceInfo::copy(raw) });
        let (list, handle) =
            (entry!(self.instance.manifest.table, list_devices), self.instance.handle);
        // SAFETY: the handle is live, and the sink outlives the call.
        call(Cancel::never(), |call| unsafe { list(handle, Sink::new(&mut receive), call) })
            .map_err(|error| error.message)?;
        if found.is_empty() {
            return Err("it found no devices".to_owned());
        }
        (0..)
            .zip(found)
            .map(|(index, info)| Device::new(self.instance.clone(), index, info))
            .collect()
    }
}
