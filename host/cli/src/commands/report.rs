//! `opdock report`: what a bug report needs. It takes no prompt, and so can show none.

use std::env::consts::{ARCH, OS};
use std::path::PathBuf;

use anyhow::Result;
use opdock::{Device, Registry};
use serde_json::{Map, json};

use super::calibrate::{self, Figures};
use super::devices;
use super::plan::{self, Planned};
use crate::global::Global;
use crate::model::ModelArgs;
use crate::output;

/// The variables that choose plugins and drivers, or change what those do, start like this.
const VARIABLES: [&str; 7] = ["OPDOCK_", "VK_", "MESA_", "RADV_", "ANV_", "LP_", "MVK_"];

#[derive(clap::Args)]
pub struct Args {
    /// Plan this graph file [default: the model's decode step]
    #[arg(value_name = "GRAPH.json", conflicts_with = "model_flags")]
    graph: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    /// Leave the plan out, and so need no model
    #[arg(long, conflicts_with_all = ["graph", "model_flags"])]
    no_plan: bool,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.quiet_registry()?;
    let devices = global.devices(&registry)?;
    let (version, system) = (env!("CARGO_PKG_VERSION"), format!("{OS} {ARCH}"));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let (flags, variables) = (flags(global), variables());
    let figures = || Figures::of(&devices, Device::calibration);
    if global.json {
        let mut report =
            json!({ "version": version, "system": system, "cores": cores, "flags": flags });
        report["environment"] =
            Map::from_iter(variables.into_iter().map(|(name, value)| (name, json!(value)))).into();
        match args.plan(&registry, global) {
            Some(Ok(planned)) => report["plan"] = plan::json::of(&planned.account()),
            Some(Err(error)) => report["plan_error"] = json!(format!("{error:#}")),
            None => {}
        }
        report["calibration"] = calibrate::to_json(&figures());
        devices::add_json(
            &mut report,
            &registry,
            &devices,
            &Vec::from_iter(devices.iter().map(Device::self_test)),
        );
        return Ok(output::json(&report)?);
    }

    // Each part is written before the next is worked out, so a driver that crashes leaves the most.
    let heading =
        |title: &str| output::line("").and_then(|()| output::line(format_args!("# {title}")));
    output::line(format_args!("opdock {version} on {system}, with {cores} cores"))?;
    output::line(format_args!(
        "flags: {}",
        if flags.is_empty() { "none".to_owned() } else { flags.join(" ") }
    ))?;
    variables.iter().try_for_each(|(name, value)| output::line(format_args!("{name}={value}")))?;
    heading("devices")?;
    devices::show(&registry, &devices, &Vec::from_iter(devices.iter().map(Device::self_test)))?;
    heading("calibration")?;
    calibrate::show(&figures())?;
    let Some(planned) = args.plan(&registry, global) else { return Ok(()) };
    heading("plan")?;
    match planned {
        Ok(planned) => plan::text::write(&planned.account(), false),
        // That may be the very bug.
        Err(error) => Ok(output::line(format_args!("there is none: {error:#}"))?),
    }
}

impl Args {
    fn plan(&self, registry: &Registry, global: &Global) -> Option<Result<Planned>> {
        (!self.no_plan).then(|| match &self.graph {
            Some(path) => Planned::graph_file(path, registry, global),
            None => Planned::model(&self.model, 1, registry, global),
        })
    }
}

/// The flags of every command that were given, as they would be written.
fn flags(global: &Global) -> Vec<String> {
    let Global {
        device,
        plugin,
        memory_limit,
        prefer,
        option,
        isolate,
        isolate_timeout,
        threads,
        no_self_test,
        json: _,
        verbose: _,
    } = global;
    let mut flags =
        Vec::from_iter((!device.is_empty()).then(|| format!("--device {}", device.join(","))));
    flags.extend(plugin.iter().map(|path| format!("--plugin {}", path.display())));
    flags.extend(memory_limit.iter().map(|(id, bytes)| format!("--memory-limit {id}={bytes}")));
    flags.extend(prefer.iter().map(|id| format!("--prefer {id}")));
    flags.extend(option.iter().map(|(name, value)| format!("--option {name}={value}")));
    flags.extend(isolate.iter().map(|name| format!("--isolate {name}")));
    flags.extend(isolate.first().map(|_| format!("--isolate-timeout {isolate_timeout}")));
    flags.extend(threads.map(|threads| format!("--threads {threads}")));
    flags.extend(no_self_test.then(|| "--no-self-test".to_owned()));
    flags
}

fn variables() -> Vec<(String, String)> {
    let all = std::env::vars_os().map(|(name, value)| {
        (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
    });
    let mut ours = Vec::from_iter(
        all.filter(|(name, _)| VARIABLES.iter().any(|start| name.starts_with(start))),
    );
    ours.sort();
    ours
}
