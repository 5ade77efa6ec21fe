//! Discovers plugins, and describes them and their devices.

use std::time::Duration;

use opdock::ops::Schema;
use opdock::{Attr, Device, Heap, Helper, Plugin, PluginOption, Precision, Registry, Skipped};
use opdock::{Support, TensorType};
use serde_json::{Value as Json, json};

use crate::arguments::{Text, array};
use crate::error::{Error, Result, Status, guard};
use crate::handle::{Const, New, handle};
use crate::info::NewInfo;
use crate::options::{self, Options, Reader};

handle!(Registry, "opdock_registry", opdock_registry_free(registry));

fn discover(mut options: Reader) -> Result<Registry> {
    let paths = options.paths("plugins")?.into_iter();
    let mut builder = paths
        .fold(Registry::builder(), |builder, path| builder.plugin(path))
        .search(options.flag("search")?.unwrap_or(true))
        .built_in(options.flag("built_in")?.unwrap_or(true))
        .self_test(options.flag("self_test")?.unwrap_or(true));
    if let Some(threads) = options.count("threads", 1)? {
        builder = builder.threads(threads);
    }
    if let Some(folder) = options.path("cache_dir")? {
        builder = builder.cache_dir(Some(folder).filter(|folder| !folder.as_os_str().is_empty()));
    }
    let mut helper = Helper::new(options.path("helper")?.unwrap_or("opdock".into()));
    if let Some(seconds) = options.count("deadline", 1)? {
        helper = helper.deadline(Duration::from_secs(seconds as u64));
    }
    for name in options.texts("isolate")? {
        builder = builder.isolate(name, helper.clone());
    }
    if options.flag("probe")?.unwrap_or(false) {
        builder = builder.probe(helper);
    }
    for (name, setting) in options.matching("PLUGIN.NAME", |name| name.contains('.')) {
        let value = match setting.attr(&name)? {
            Attr::Text(text) => text,
            Attr::Bool(flag) => if flag { "on" } else { "off" }.to_owned(),
            other => other.to_string(),
        };
        builder = builder.option(name, value);
    }
    options.finish()?;
    Ok(builder.build()?)
}

fn device(device: &Device) -> Json {
    let (info, buffers) = (device.info(), device.info().buffers);
    let heap =
        |heap: &Heap| json!({ "size": heap.size, "free": heap.free, "host_ram": heap.is_host_ram });
    let import = (buffers.host_import)
        .map(|terms| json!({ "alignment": terms.alignment, "file_mappings": terms.file_mappings }));
    let self_test = device.self_test().map(|verdict| {
        json!({ "usable": verdict.is_usable(), "fault": verdict.fault, "tiers_off": verdict.tiers_off })
    });
    json!({
        "id": device.id(),
        "name": info.name,
        "kind": info.kind.to_string(),
        "plugin": device.plugin(),
        "uuid": info.uuid.map(|uuid| format!("{:032x}", u128::from_be_bytes(uuid))),
        "driver": info.driver,
        "features": info.features,
        "heaps": Json::from_iter(info.heaps.iter().map(heap)),
        "buffers": {
            "alignment": buffers.alignment,
            "max_size": buffers.max_size,
            "host_visible": buffers.host_visible,
            "host_import": import,
        },
        "self_test": self_test,
    })
}

fn plugin(plugin: &Plugin) -> Json {
    let option = |option: &PluginOption| json!({ "name": option.name, "help": option.help });
    json!({
        "name": plugin.name(),
        "version": plugin.version(),
        "path": plugin.path().to_string_lossy(),
        "isolated": plugin.is_isolated(),
        "options": Json::from_iter(plugin.options().iter().map(option)),
    })
}

fn skipped(file: &Skipped) -> Json {
    json!({ "path": file.path.to_string_lossy(), "reason": file.reason })
}

fn op(schema: &Schema) -> Json {
    let inputs = schema.inputs.iter().map(|x| json!({ "name": x.name, "optional": x.optional }));
    let attrs = (schema.attrs.iter())
        .map(|x| json!({ "name": x.name, "kind": x.kind.to_string(), "required": x.required }));
    json!({
        "name": schema.name,
        "meaning": schema.meaning.trim(),
        "own": schema.family == Schema::OWN,
        "inputs": Json::from_iter(inputs),
        "attrs": Json::from_iter(attrs),
    })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_serve_if_asked(last_argument: Text) {
    opdock::serve_if_asked(last_argument.optional("last_argument").ok().flatten());
}

#[unsafe(no_mangle)]
extern "C" fn opdock_registry_new(
    options: Const<Options>,
    out: New<Registry>,
    error: New<Error>,
) -> Status {
    guard(error, || out.make(|| discover(Reader::new(&options)?)))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_registry_describe(
    registry: Const<Registry>,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let describe = || {
        let registry = registry.get("registry")?;
        Ok(json!({
            "devices": Json::from_iter(registry.devices().iter().map(device)),
            "plugins": Json::from_iter(registry.plugins().iter().map(plugin)),
            "skipped": Json::from_iter(registry.skipped().iter().map(skipped)),
            "ops": Json::from_iter(registry.schemas().into_iter().map(op)),
        }))
    };
    guard(error, || out.describe(describe))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn opdock_registry_supports(
    registry: Const<Registry>,
    device: Text,
    op: Text,
    inputs: *const Text,
    count: usize,
    attrs: Const<Options>,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let ty = |input: &Text| -> Result<Option<TensorType>> {
        Ok(input.optional("inputs")?.map(str::parse).transpose()?)
    };
    let ask = || {
        let registry = registry.get("registry")?;
        let (device, op) = (registry.device(device.get("device")?)?, op.get("op")?);
        // A device would refuse a misspelt own op as just another that it lacks.
        registry.schema(op)?;
        // SAFETY: C gives `count` texts.
        let inputs = unsafe { array(inputs, count, "inputs") }?;
        let inputs = inputs.iter().map(ty).collect::<Result<Vec<_>>>()?;
        Ok(match device.supports(op, &inputs, &options::attrs(&attrs)?)? {
            Support::Yes(precision) => {
                json!({ "supported": true, "reduced_precision": precision == Precision::Reduced })
            }
            Support::No(why) => {
                json!({ "supported": false, "reduced_precision": false, "reason": why })
            }
        })
    };
    guard(error, || out.describe(ask))
}
