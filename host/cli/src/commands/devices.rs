//! `opdock devices`: what each device is and can do, and why any plugin gives none.

use anyhow::Result;
use opdock::{BufferInfo, Bytes, Device, DeviceInfo, DeviceKind, Heap, Plugin, PluginOption};
use opdock::{Registry, SelfTest, Skipped};
use serde_json::{Value as Json, json};

use crate::global::Global;
use crate::output;
use crate::units::time;

#[derive(clap::Args)]
pub struct Args {
    /// Compare each device's kernels with the CPU's now, and replace the remembered verdict
    #[arg(long, conflicts_with = "no_self_test")]
    self_test: bool,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.quiet_registry()?;
    let devices = global.devices(&registry)?;
    let verdict = |device: &Device| match device.info().kind {
        DeviceKind::Cpu => Ok(None),
        _ if args.self_test => registry.retest(device).map(Some),
        _ => Ok(device.self_test()),
    };
    let verdicts = devices.iter().map(verdict).collect::<Result<Vec<_>, _>>()?;
    if !global.json {
        return show(&registry, &devices, &verdicts);
    }
    let mut listing = json!({});
    add_json(&mut listing, &registry, &devices, &verdicts);
    Ok(output::json(&listing)?)
}

/// Adds the keys `devices`, `plugins` and `skipped`. Each device has its self-test's verdict.
pub fn add_json(
    object: &mut Json,
    registry: &Registry,
    devices: &[Device],
    verdicts: &[Option<SelfTest>],
) {
    let skip =
        |skip: &Skipped| json!({ "path": skip.path.to_string_lossy(), "reason": skip.reason });
    object["devices"] = devices
        .iter()
        .zip(verdicts)
        .map(|(device, verdict)| device_json(device, verdict.as_ref()))
        .collect();
    object["plugins"] = registry.plugins().iter().map(plugin_json).collect();
    object["skipped"] = registry.skipped().iter().map(skip).collect();
}

pub fn show(registry: &Registry, devices: &[Device], verdicts: &[Option<SelfTest>]) -> Result<()> {
    for (device, verdict) in devices.iter().zip(verdicts) {
        show_device(device, verdict.as_ref())?;
    }
    for plugin in registry.plugins() {
        let name = plugin.name();
        output::line(format_args!(
            "plugin {name} {}, from {}",
            plugin.version(),
            plugin.path().display()
        ))?;
        let row =
            |option: &PluginOption| [format!("  {name}.{}", option.name), option.help.clone()];
        output::table(&plugin.options().iter().map(row).collect::<Vec<_>>())?;
    }
    Ok(registry.skipped().iter().try_for_each(|skip| {
        output::line(format_args!("skipped {}: {}", skip.path.display(), skip.reason))
    })?)
}

fn show_device(device: &Device, verdict: Option<&SelfTest>) -> Result<()> {
    let DeviceInfo { name, kind, driver, features, heaps, buffers, .. } = device.info();
    let heap = |heap: &Heap| {
        format!(
            "{} free of {}{}",
            Bytes(heap.free),
            Bytes(heap.size),
            if heap.is_host_ram { " (host RAM)" } else { "" }
        )
    };
    let import = match buffers.host_import {
        None => "no".to_owned(),
        Some(import) => {
            let files =
                if import.file_mappings { "file mappings too" } else { "but not file mappings" };
            format!("aligned to {}, {files}", import.alignment)
        }
    };
    let visible = if buffers.host_visible { ", host-visible" } else { "" };
    let self_test = match verdict {
        Some(verdict) if verdict.fault.is_none() => {
            format!("{verdict}, in {}", time(verdict.seconds))
        }
        Some(verdict) => verdict.to_string(),
        None if *kind == DeviceKind::Cpu => {
            "none: other devices are compared with a CPU".to_owned()
        }
        None => "not run; it runs when a plan first uses the device".to_owned(),
    };
    output::line(format_args!("{device}  {name} ({kind})"))?;
    let rows = [
        ("driver", driver.clone()),
        ("features", features.join(" ")),
        ("memory", heaps.iter().map(heap).collect::<Vec<_>>().join("; ")),
        (
            "buffers",
            format!("up to {}, aligned to {}{visible}", Bytes(buffers.max_size), buffers.alignment),
        ),
        ("host import", import),
        ("self-test", self_test),
    ];
    Ok(output::table(&rows.map(|(key, value)| [format!("  {key}"), value]))?)
}

fn device_json(device: &Device, verdict: Option<&SelfTest>) -> Json {
    let DeviceInfo { name, kind, uuid, driver, features, heaps, buffers, .. } = device.info();
    let BufferInfo { alignment, max_size, host_visible, host_import, .. } = buffers;
    let import = host_import.map(
        |import| json!({ "alignment": import.alignment, "file_mappings": import.file_mappings }),
    );
    let heap =
        |heap: &Heap| json!({ "size": heap.size, "free": heap.free, "host_ram": heap.is_host_ram });
    let self_test = verdict.map(|verdict| {
        let mut json = json!(verdict);
        json["usable"] = json!(verdict.is_usable());
        json
    });
    json!({
        "id": device.id(),
        "name": name,
        "kind": kind.to_string(),
        "plugin": device.plugin(),
        "uuid": uuid.map(|uuid| format!("{:032x}", u128::from_be_bytes(uuid))),
        "driver": driver,
        "features": features,
        "heaps": heaps.iter().map(heap).collect::<Vec<_>>(),
        "buffers": { "alignment": alignment, "max_size": max_size, "host_visible": host_visible, "host_import": import },
        "self_test": self_test,
    })
}

fn plugin_json(plugin: &Plugin) -> Json {
    let option = |option: &PluginOption| json!({ "name": option.name, "help": option.help });
    json!({
        "name": plugin.name(),
        "version": plugin.version(),
        "path": plugin.path().to_string_lossy(),
        "options": plugin.options().iter().map(option).collect::<Vec<_>>(),
    })
}
