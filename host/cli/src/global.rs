//! The flags that every command takes, and the registry and workspace that they describe.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use opdock::{Bytes, Device, Helper, Policy, Registry, Workspace};

use crate::output;

const PROBE_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, clap::Args)]
pub struct Global {
    /// Use only these devices; a plugin's name is its device 0 [default: all]
    #[arg(long, global = true, value_name = "cpu,vulkan:0", value_delimiter = ',')]
    pub device: Vec<String>,
    /// Load this plugin, or this folder of plugins, too; also OPDOCK_PLUGIN_PATH
    #[arg(long, global = true, value_name = "PATH")]
    pub plugin: Vec<PathBuf>,
    /// The most that opdock may hold on a device; may be repeated
    #[arg(long, global = true, value_name = "vulkan:0=64MiB", value_parser = parse_limit)]
    pub memory_limit: Vec<(String, usize)>,
    /// Place on this device whatever it takes and has room for, whatever the cost
    #[arg(long, global = true, value_name = "DEVICE")]
    pub prefer: Option<String>,
    /// A plugin's option, as `devices` lists them; may be repeated
    #[arg(long, global = true, value_name = "PLUGIN.NAME=VALUE", value_parser = parse_option)]
    pub option: Vec<(String, String)>,
    /// Run this plugin in a child process, where a crash or a hang is only an error; may be repeated
    #[arg(long, global = true, value_name = "NAME", value_delimiter = ',')]
    pub isolate: Vec<String>,
    /// An isolated plugin has hung if one call takes longer than this
    #[arg(
        long,
        global = true,
        value_name = "SECONDS",
        default_value = "120",
        requires = "isolate"
    )]
    pub isolate_timeout: NonZeroU64,
    /// CPU threads
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Use devices as they are, without comparing them with the CPU on first use
    #[arg(long, global = true)]
    pub no_self_test: bool,
    /// Write one JSON value to standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// Show more of the logs; may be repeated
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
}

impl Global {
    /// Loads the plugins, and warns of each file that did not load.
    pub fn registry(&self) -> Result<Registry> {
        let registry = self.quiet_registry()?;
        for skipped in registry.broken() {
            output::note(format_args!(
                "warning: skipped {}: {}",
                skipped.path.display(),
                skipped.reason
            ));
        }
        Ok(registry)
    }

    /// Loads the plugins, for a command that reports on them itself.
    pub fn quiet_registry(&self) -> Result<Registry> {
        let helper = Helper::new(std::env::current_exe()?);
        let builder = Registry::builder()
            .probe(helper.clone().deadline(PROBE_DEADLINE))
            .self_test(!self.no_self_test);
        let helper = helper.deadline(Duration::from_secs(self.isolate_timeout.get()));
        let builder = self.isolate.iter().fold(builder, |builder, name| {
            builder.isolate(name.trim().to_ascii_lowercase(), helper.clone())
        });
        let builder = self.plugin.iter().fold(builder, |builder, path| builder.plugin(path));
        let builder =
            self.option.iter().fold(builder, |builder, (name, value)| builder.option(name, value));
        Ok(self
            .threads
            .iter()
            .fold(builder, |builder, threads| builder.threads(threads.get()))
            .build()?)
    }

    /// The user's wishes about placement.
    pub fn policy(&self) -> Policy {
        let mut policy = Policy::default().with_devices(&self.device);
        policy.prefer = self.prefer.clone();
        policy.memory_limits = self.memory_limit.clone();
        policy
    }

    /// A workspace on the chosen devices.
    pub fn workspace(&self) -> Result<Workspace> {
        Ok(self.registry()?.workspace(&self.policy())?)
    }

    /// The devices that `--device` names, or else all.
    pub fn devices(&self, registry: &Registry) -> Result<Vec<Device>> {
        if self.device.is_empty() {
            return Ok(registry.devices());
        }
        Ok(self.device.iter().map(|id| registry.device(id)).collect::<Result<_, _>>()?)
    }
}

fn parse_limit(text: &str) -> Result<(String, usize)> {
    let (device, size) = text.split_once('=').context("write it like vulkan:0=64MiB")?;
    Ok((device.to_owned(), size.parse::<Bytes>()?.0))
}

fn parse_option(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it like vulkan.coopmat=off")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}
