//! Tries a plugin in a child process first, so that a crash or a hang in it costs only that plugin.

use std::path::{Path, PathBuf};

use opdock_sdk::{ErrorKind, Options};

use super::backend::Backend;
use super::cache::Cached;
use super::child::{Helper, Remote};
use crate::platform;

/// Loads the plugin and lists its devices, and says why it must not be loaded here. Whatever fails
/// without harm fails again in this process, which reports it.
pub fn survives(mut child: Remote, options: &Options) -> Result<(), String> {
    match child.load(options).and_then(|()| child.list_devices()) {
        Err(error) if error.kind == ErrorKind::DeviceLost && child.is_gone() => {
            Err(format!("as it looked for devices, {error}"))
        }
        _ => Ok(()),
    }
}

/// The probe of a built-in plugin. That is sound itself, but starts a driver that may not be.
pub struct DriverProbe {
    pub helper: Helper,
    pub library: PathBuf,
}

impl DriverProbe {
    /// Starting a driver twice is slow, so a success is remembered in `cache_dir` until the machine
    /// restarts, or the options or the environment change.
    pub fn run(&self, options: &Options, cache_dir: Option<&Path>) -> Result<(), String> {
        const OF_THE_SHELL: [&str; 4] = ["_", "OLDPWD", "PWD", "SHLVL"];

        let environment =
            std::env::vars_os().filter(|(name, _)| !OF_THE_SHELL.iter().any(|other| name == other));
        let circumstances =
            (platform::boot_id(), &options.0, std::collections::BTreeMap::from_iter(environment));
        let hash = std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, circumstances);
        let file = cache_dir.map(|folder| Cached::new(folder, "probe", ""));
        if file.as_ref().and_then(Cached::load) != Some(hash) {
            match Remote::open(&self.helper, &self.library, false) {
                Ok(child) => {
                    survives(child, options)?;
                    file.into_iter().for_each(|file| file.store(&hash));
                }
                // No driver has started yet, so the fault is the helper's.
                Err(why) => tracing::warn!("a built-in plugin starts without its probe: {why}"),
            }
        }
        Ok(())
    }
}
