//! Configures a registry, and loads its plugins.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use opdock_sdk::{ErrorKind, Options};

use super::backend::{Backend, Manifest};
use super::child::{Helper, Remote};
use super::local::Local;
use super::plugin::Instance;
use super::probe::{self, DriverProbe};
use super::search::{self, Candidate};
use super::{OwnOp, Plugin, Registry, Skipped, is_name};
use crate::error::invalid;
use crate::{Error, Result};

/// Says where a [`Registry`] looks for plugins, and what it tells them.
///
/// Of two plugins with one name, the first found wins. The order is: paths given to
/// [`plugin`](Self::plugin); `OPDOCK_PLUGIN_PATH`; `opdock/plugins` in the user's data folder;
/// `plugins` beside the executable; the built-in plugins.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    paths: Vec<PathBuf>,
    search: bool,
    built_in: bool,
    options: Vec<(String, String)>,
    threads: Option<usize>,
    cache_dir: Option<PathBuf>,
    probe: Option<Helper>,
    isolated: Vec<(String, Helper)>,
    self_test: bool,
}

impl Builder {
    pub(super) fn new() -> Self {
        Self {
            paths: Vec::new(),
            search: true,
            built_in: true,
            options: Vec::new(),
            threads: None,
            probe: None,
            isolated: Vec::new(),
            self_test: true,
            cache_dir: dirs::cache_dir().map(|cache| cache.join("opdock")),
        }
    }

    /// Loads this library, or every library in this folder, too.
    pub fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.paths.push(path.into());
        self
    }

    /// Whether to look in `OPDOCK_PLUGIN_PATH` and the standard folders. It does by default.
    pub fn search(mut self, search: bool) -> Self {
        self.search = search;
        self
    }

    /// Whether to load the plugins that the `builtin` feature ships. It does by default.
    pub fn built_in(mut self, built_in: bool) -> Self {
        self.built_in = built_in;
        self
    }

    /// Sets a plugin's option, named as `plugin.option`.
    pub fn option(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.push((name.into(), value.into()));
        self
    }

    /// Sets the option `threads` of every plugin that has it.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Where to keep what is slow to work out, or `None` to keep nothing. The default is `opdock`
    /// in the user's cache folder.
    pub fn cache_dir(mut self, folder: Option<PathBuf>) -> Self {
        self.cache_dir = folder;
        self
    }

    /// Whether a few of a device's kernels are compared with the CPU's before its first use, and
    /// the [verdict](crate::SelfTest) heeded. They are by default.
    pub fn self_test(mut self, self_test: bool) -> Self {
        self.self_test = self_test;
        self
    }

    /// Has each plugin list its devices in a child process first, and skips one that crashes or hangs
    /// there.
    pub fn probe(mut self, helper: Helper) -> Self {
        self.probe = Some(helper);
        self
    }

    /// Runs the plugin of this name in a child process. If it crashes or hangs, the call in hand
    /// fails, its devices are lost, and later plans do without them. Its library is never loaded here.
    pub fn isolate(mut self, plugin: impl Into<String>, helper: Helper) -> Self {
        self.isolated.push((plugin.into(), helper));
        self
    }

    /// Loads the plugins. One that does not load is [skipped](Registry::skipped); a wrong option
    /// is an error.
    pub fn build(self) -> Result<Registry> {
        let registry = self.load_all()?;
        // A file that did not load may have been the plugin that is asked for.
        let require = |name: &str| {
            let skipped =
                |file: &Skipped| format!("; {} was skipped: {}", file.path.display(), file.reason);
            let skipped: String = registry.broken().iter().map(skipped).collect();
            registry.plugin(name).map_err(|error| format!("{error}{skipped}"))
        };
        for (name, _) in &self.options {
            let (plugin, _) = name
                .split_once('.')
                .ok_or_else(|| invalid!("the option {name:?} must be written as plugin.option"))?;
            require(plugin).map_err(|why| invalid!("the option {name:?}: {why}"))?;
        }
        // A misspelt name would leave its plugin loose in this process.
        for (name, _) in &self.isolated {
            require(name).map_err(|why| invalid!("cannot isolate {name:?}: {why}"))?;
        }
        Ok(registry)
    }

    fn load_all(&self) -> Result<Registry> {
        let mut found: Vec<_> = self.paths.iter().flat_map(|path| search::named(path)).collect();
        if self.search {
            found.extend(search::environment().into_iter().chain(search::standard_folders()));
        }
        if self.built_in {
            found.extend(search::built_in());
        }
        let mut registry =
            Registry { plugins: Vec::new(), broken: Vec::new(), shadowed: Vec::new() };
        let mut seen = HashSet::new();
        for candidate in found {
            match candidate {
                Ok(candidate) if seen.insert(identity(&candidate)) => {
                    self.load(&candidate, &mut registry)?
                }
                Ok(_) => {}
                Err(skipped) => registry.broken.push(skipped),
            }
        }
        Ok(registry)
    }

    fn load(&self, candidate: &Candidate, registry: &mut Registry) -> Result<()> {
        let path = &candidate.path;
        let mut skip = |reason| {
            registry.broken.push(Skipped::new(path, reason));
            Ok(())
        };
        let (mut backend, is_isolated) = match self.open(candidate) {
            Ok(opened) => opened,
            Err(reason) => return skip(reason),
        };
        let name = backend.manifest().name.clone();
        if !is_name(&name) {
            return skip(format!("its name, {name:?}, is not lower-case letters, digits, - and _"));
        }
        if let Some(winner) = registry.plugins.iter().find(|plugin| plugin.name() == name) {
            let reason =
                format!("{} is also named {name}, and comes first", winner.path().display());
            registry.shadowed.push(Skipped::new(path, reason));
            return Ok(());
        }
        let options = self.options_for(backend.manifest())?;
        match backend.load(&options) {
            Err(error)
                if error.kind == ErrorKind::InvalidArgument && self.sets_options_of(&name) =>
            {
                return Err(Error::from_plugin(&name, error));
            }
            Err(error) => return skip(error.message),
            Ok(()) => {}
        }
        let backend = Arc::from(backend);
        let own_ops = match OwnOp::all_of(&backend) {
            Ok(ops) => ops,
            Err(reason) => return skip(reason),
        };
        for earlier in &registry.plugins {
            let clashes =
                |op: &&OwnOp| earlier.own_ops().iter().any(|other| op.clashes_with(other));
            if let Some(op) = own_ops.iter().find(clashes) {
                return skip(format!(
                    "the plugin {} declares {op:?} otherwise, and comes first",
                    earlier.name()
                ));
            }
        }
        let instance = Instance {
            own_ops,
            backend,
            options,
            cache_dir: self.cache_dir_of(&name),
            self_test: self.self_test,
            library_bytes: candidate.file.metadata().map_or(0, |file| file.len()),
            is_isolated,
        };
        let helper = self.probe.clone().filter(|_| candidate.is_built_in() && !is_isolated);
        let probe = helper.map(|helper| DriverProbe { helper, library: candidate.file.clone() });
        registry.plugins.push(Plugin::new(instance, candidate, probe));
        Ok(())
    }

    /// The library, and whether it is in a child process; else why it is of no use.
    fn open(&self, candidate: &Candidate) -> Result<(Box<dyn Backend>, bool), String> {
        let file = &candidate.file;
        // Only a library knows its plugin's name, so a stranger's is first opened in a child.
        let helper = self.probe.iter().chain(self.isolated.iter().map(|(_, helper)| helper)).next();
        let helper = helper.filter(|_| !candidate.is_built_in());
        let child = helper.map(|helper| Remote::open(helper, file, false)).transpose()?;
        let name = match &child {
            Some(child) => Some(&*child.manifest().name),
            None => candidate.path.to_str().and_then(|path| path.strip_prefix("builtin:")),
        };
        if let Some((_, helper)) = self.isolated.iter().find(|(other, _)| Some(&**other) == name) {
            return Ok((Box::new(Remote::open(helper, file, true)?), true));
        }
        if let Some(child) = child {
            let options = self.options_for(child.manifest()).unwrap_or_default();
            probe::survives(child, &options)?;
        }
        Ok((Box::new(Local::open(file)?), false))
    }

    fn cache_dir_of(&self, plugin: &str) -> Option<PathBuf> {
        Some(self.cache_dir.as_ref()?.join(plugin))
    }

    fn own_options(&self, plugin: &str) -> impl Iterator<Item = (&str, &str)> {
        self.options.iter().filter_map(move |(name, value)| {
            Some((name.strip_prefix(plugin)?.strip_prefix('.')?, value.as_str()))
        })
    }

    fn sets_options_of(&self, plugin: &str) -> bool {
        self.threads.is_some() || self.own_options(plugin).next().is_some()
    }

    fn options_for(&self, manifest: &Manifest) -> Result<Options> {
        let plugin = &manifest.name;
        let cache_dir =
            self.cache_dir_of(plugin).and_then(|folder| Some(folder.to_str()?.to_owned()));
        let common = [
            ("threads", self.threads.map(|threads| threads.to_string())),
            ("cache_dir", cache_dir),
        ];
        let mut options = Options::default();
        for (name, value) in common.into_iter().filter(|(name, _)| manifest.takes(name)) {
            options.0.extend(value.map(|value| (name.to_owned(), value)));
        }
        for (name, value) in self.own_options(plugin) {
            if !manifest.takes(name) {
                let known: Vec<_> =
                    manifest.options.iter().map(|option| option.name.as_str()).collect();
                let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
                return Err(invalid!("the plugin {plugin} has no option {name:?}; it has {known}"));
            }
            options.0.insert(name.to_owned(), value.to_owned());
        }
        Ok(options)
    }
}

/// Equal for two ways of naming one file.
fn identity(candidate: &Candidate) -> PathBuf {
    candidate.file.canonicalize().unwrap_or_else(|_| candidate.file.clone())
}
