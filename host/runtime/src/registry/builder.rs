//! Configures a registry, and loads its plugins.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use opdock_sdk::{ErrorKind, Options};

use super::plugin::Manifest;
use super::probe::Probe;
use super::search::{self, Candidate};
use super::table::Table;
use super::{Plugin, Registry, Skipped};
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
    probe: Option<Probe>,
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

    /// Tries each library from outside the program in a child process first, and skips one that
    /// crashes or outlasts the deadline. `command` must pass the arguments that are added to it to
    /// [`run_probe`](crate::run_probe).
    pub fn probe(
        mut self,
        command: impl IntoIterator<Item: Into<OsString>>,
        deadline: Duration,
    ) -> Self {
        self.probe =
            Some(Probe { command: command.into_iter().map(Into::into).collect(), deadline });
        self
    }

    /// Loads the plugins. One that does not load is [skipped](Registry::skipped); a wrong option
    /// is an error.
    pub fn build(self) -> Result<Registry> {
        let registry = self.load_all()?;
        for (name, _) in &self.options {
            let (plugin, _) = name
                .split_once('.')
                .ok_or_else(|| invalid!("the option {name:?} must be written as plugin.option"))?;
            registry.plugin(plugin).map_err(|error| invalid!("the option {name:?}: {error}"))?;
        }
        Ok(registry)
    }

    pub(super) fn load_all(&self) -> Result<Registry> {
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
        let Candidate { path, file } = candidate;
        let probe = self.probe.as_ref().filter(|_| path == file);
        let probed = probe.map_or(Ok(()), |probe| probe.survives(file, &self.options));
        let manifest = match probed.and_then(|()| Table::open(file)).and_then(Manifest::read) {
            Ok(manifest) => manifest,
            Err(reason) => {
                registry.broken.push(Skipped::new(path, reason));
                return Ok(());
            }
        };
        let name = manifest.name.clone();
        if let Ok(winner) = registry.plugin(&name) {
            let reason =
                format!("{} is also named {name}, and comes first", winner.path().display());
            registry.shadowed.push(Skipped::new(path, reason));
            return Ok(());
        }
        let options = self.options_for(&manifest)?;
        match Plugin::load(manifest, candidate, options, self.cache_dir_of(&name), self.self_test) {
            Ok(plugin) => registry.plugins.push(plugin),
            Err(error)
                if error.kind == ErrorKind::InvalidArgument && self.sets_options_of(&name) =>
            {
                return Err(Error::from_plugin(&name, error));
            }
            Err(error) => registry.broken.push(Skipped::new(path, error)),
        }
        Ok(())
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
