//! `opdock devices`: what each device is and can do, and why any plugin gives none.

use anyhow::Result;
use opdock::{BufferInfo, Bytes, Device, DeviceInfo, Heap, Plugin, PluginOption, Skipped};
use serde_json::{Value as Json, json};

use crate::global::Global;
use crate::output;

pub fn run(global: &Global) -> Result<()> {
    let registry = global.quiet_registry()?;
    let devices = global.devices(&registry)?;
    let skipped = registry.skipped();
    if global.json {
        let skip =
            |skip: &Skipped| json!({ "path": skip.path.to_string_lossy(), "reason": skip.reason });
        return Ok(output::json(&json!({
            "devices": devices.iter().map(device_json).collect::<Vec<_>>(),
            "plugins": registry.plugins().iter().map(plugin_json).collect::<Vec<_>>(),
            "skipped": skipped.iter().map(skip).collect::<Vec<_>>(),
        }))?);
    }
    for device in &devices {
        show_device(device)?;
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
    Ok(skipped.iter().try_for_each(|skip| {
        output::line(format_args!("skipped {}: {}", skip.path.display(), skip.reason))
    })?)
}

fn show_device(device: &Device) -> Result<()> {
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
    ];
    Ok(output::table(&rows.map(|(key, value)| [format!("  {key}"), value]))?)
}

fn device_json(device: &Device) -> Json {
    let DeviceInfo { name, kind, uuid, driver, features, heaps, buffers } = device.info();
    let BufferInfo { alignment, max_size, host_visible, host_import } = buffers;
    let import = host_import.map(
        |import| json!({ "alignment": import.alignment, "file_mappings": import.file_mappings }),
    );
    let heap =
        |heap: &Heap| json!({ "size": heap.size, "free": heap.free, "host_ram": heap.is_host_ram });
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
