//! Finds plugins, loads them, and wraps their tables in safe types. All the runtime's calls across
//! the ABI are in here.

mod backend;
mod buffer;
mod builder;
pub(crate) mod cache;
mod child;
mod device;
mod executable;
mod local;
mod log;
mod own_op;
mod plausible;
mod plugin;
mod probe;
mod questions;
mod search;
mod standing;
mod table;

use std::path::{Path, PathBuf};

pub use backend::PluginOption;
pub(crate) use buffer::{Buffer, HostPages, Ticket};
pub use builder::Builder;
pub use child::{Helper, serve_if_asked};
pub use device::Device;
pub(crate) use executable::Executable;
pub use own_op::OwnOp;
pub use plugin::Plugin;
pub use questions::Support;

use opdock_ops::{SCHEMAS, Schema};

use crate::error::invalid;
use crate::{Graph, Plan, Policy, Result, Value, Workspace};

/// A file that gives no device, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The file; `builtin:NAME` for a plugin inside the program.
    pub path: PathBuf,
    /// One line for the user.
    pub reason: String,
}

impl Skipped {
    fn new(path: &Path, reason: impl ToString) -> Self {
        Self { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// The loaded plugins and their devices. A plugin's driver starts when its devices are first
/// asked for.
pub struct Registry {
    plugins: Vec<Plugin>,
    broken: Vec<Skipped>,
    shadowed: Vec<Skipped>,
}

impl Registry {
    /// Loads every plugin in the usual places; [`Builder`] lists them.
    pub fn discover() -> Result<Self> {
        Self::builder().build()
    }

    /// Configures a registry.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The plugins that loaded, in their order of precedence.
    pub fn plugins(&self) -> &[Plugin] {
        &self.plugins
    }

    /// The plugin with this name.
    pub fn plugin(&self, name: &str) -> Result<&Plugin> {
        self.plugins.iter().find(|plugin| plugin.name() == name).ok_or_else(|| {
            let names: Vec<_> = self.plugins.iter().map(Plugin::name).collect();
            match names[..] {
                [] => invalid!("there is no plugin {name:?}, nor any other"),
                _ => invalid!("there is no plugin {name:?}; there are {}", names.join(", ")),
            }
        })
    }

    /// Every device of every plugin.
    pub fn devices(&self) -> Vec<Device> {
        self.plugins
            .iter()
            .flat_map(|plugin| plugin.devices().unwrap_or_default())
            .cloned()
            .collect()
    }

    /// The device with an id such as `vulkan:1`. A bare plugin name is its device 0.
    pub fn device(&self, id: &str) -> Result<Device> {
        let unknown = |why: &dyn std::fmt::Display| invalid!("unknown device {id:?}: {why}");
        let full = full_id(id);
        let name = full.split(':').next().unwrap_or_default();
        let plugin = self.plugin(name).map_err(|error| unknown(&error))?;
        let devices = plugin
            .devices()
            .map_err(|why| unknown(&format_args!("{name} has no devices: {why}")))?;
        devices.iter().find(|device| device.id() == full).cloned().ok_or_else(|| {
            let ids: Vec<_> = devices.iter().map(Device::id).collect();
            unknown(&format_args!("{name} has {}", ids.join(", ")))
        })
    }

    /// The files that did not load. Users should hear of these even when they did not ask.
    pub fn broken(&self) -> &[Skipped] {
        &self.broken
    }

    /// Every file that gives no device: it did not load, another plugin has its name, or it found
    /// none.
    pub fn skipped(&self) -> Vec<Skipped> {
        let idle = |plugin: &Plugin| Some(Skipped::new(plugin.path(), plugin.devices().err()?));
        let unloaded = self.broken.iter().chain(&self.shadowed).cloned();
        unloaded.chain(self.plugins.iter().filter_map(idle)).collect()
    }

    /// The plugins' own ops. Of two with one name, the first plugin's stands.
    pub fn own_ops(&self) -> Vec<OwnOp> {
        let mut names = std::collections::HashSet::new();
        let all = self.plugins.iter().flat_map(Plugin::own_ops);
        all.filter(|op| names.insert(op.schema().name)).cloned().collect()
    }

    /// The declaration of each standard op, then of each plugin's own.
    pub fn schemas(&self) -> Vec<&'static Schema> {
        SCHEMAS.iter().chain(self.own_ops().iter().map(OwnOp::schema)).collect()
    }

    /// The declaration of the op with this name, standard or a plugin's own.
    pub fn schema(&self, op: &str) -> Result<&'static Schema> {
        Ok(Schema::find_among(op, self.schemas().into_iter())?)
    }

    /// An empty graph that takes the plugins' own ops as well as the standard ones.
    pub fn graph(&self) -> Graph {
        Graph::with_own_ops(self.own_ops())
    }

    /// A place for graphs that share weights, state and working memory.
    pub fn workspace(&self, policy: &Policy) -> Result<Workspace> {
        Workspace::new(self, policy)
    }

    /// Plans one graph by itself, on all the devices.
    pub fn plan(&self, graph: &Graph, outputs: impl IntoIterator<Item = Value>) -> Result<Plan> {
        self.workspace(&Policy::default())?.plan(graph, outputs)
    }
}

/// Whether this can name a plugin, or either half of an own op.
fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-_".contains(c);
    !text.is_empty() && text.chars().all(allowed)
}

/// A device id as [`Device::id`] gives it, from one as people write it.
pub(crate) fn full_id(id: &str) -> String {
    let id = id.trim().to_ascii_lowercase();
    if id.contains(':') { id } else { id + ":0" }
}
