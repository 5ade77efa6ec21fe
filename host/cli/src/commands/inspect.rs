//! `opdock inspect`: a model's metadata, its tensors' types, and what each device needs to run it.

use std::collections::BTreeMap;

use anyhow::Result;
use opdock::{Bytes, Policy, Registry};
use opdock_models::{ContextOptions, Model};
use serde_json::json;

use crate::global::Global;
use crate::model::ModelArgs;
use crate::output;

/// The characters of a value that are shown, unless as JSON.
const SHOWN: usize = 80;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args, global: &Global) -> Result<()> {
    let registry = global.registry()?;
    let devices = global.devices(&registry)?;
    let checkpoint = args.model.open_files()?;
    let metadata = checkpoint.metadata().clone();
    // For each dtype: how many tensors, and their bytes.
    let mut types = BTreeMap::<_, (usize, usize)>::new();
    for tensor in checkpoint.tensors().values() {
        let (count, bytes) = types.entry(tensor.dtype.to_string()).or_default();
        (*count, *bytes) = (*count + 1, *bytes + tensor.size());
    }
    checkpoint
        .foreign_tensors()
        .values()
        .for_each(|kind| types.entry(kind.clone()).or_default().0 += 1);
    // A model that opdock cannot run is still worth a look.
    let model = Model::new(checkpoint).map_err(|error| error.to_string());
    let verdicts = devices.iter().map(|device| {
        let mut policy = global.policy().with_devices([device.id()]);
        policy.prefer = None;
        let alone = |model| {
            memory_needed(model, &args.model, &registry, &policy).map_err(|error| error.to_string())
        };
        (device.id(), model.as_ref().map_err(String::clone).and_then(alone))
    });

    if global.json {
        let types = types.iter().map(
            |(dtype, (count, bytes))| json!({ "dtype": dtype, "tensors": count, "bytes": bytes }),
        );
        let devices = verdicts.map(|(id, verdict)| match verdict {
            Ok((bytes, context)) => {
                json!({ "id": id, "runs": true, "bytes": bytes, "context": context })
            }
            Err(reason) => json!({ "id": id, "runs": false, "reason": reason }),
        });
        let (types, devices): (Vec<_>, Vec<_>) = (types.collect(), devices.collect());
        return Ok(output::json(
            &json!({ "metadata": metadata, "types": types, "devices": devices }),
        )?);
    }
    let settings =
        metadata.iter().map(|(key, value)| [key.clone(), format!("{:.SHOWN$}", value.to_string())]);
    let types = types.iter().map(|(dtype, (count, bytes))| {
        let size = if *bytes > 0 { Bytes(*bytes).to_string() } else { "unread".into() };
        [dtype.clone(), format!("{count} tensors, {size}")]
    });
    let devices = verdicts.map(|(id, verdict)| match verdict {
        Ok((bytes, context)) => {
            [id.to_owned(), format!("runs it in {}, with a context of {context}", Bytes(bytes))]
        }
        Err(reason) => [id.to_owned(), format!("cannot run it alone: {reason}")],
    });
    output::table(&settings.collect::<Vec<_>>())?;
    for section in [types.collect::<Vec<_>>(), devices.collect()] {
        output::line("")?;
        output::table(&section)?;
    }
    Ok(())
}

/// The bytes that the model needs under this policy, and the context that they are for.
fn memory_needed(
    model: &Model,
    args: &ModelArgs,
    registry: &Registry,
    policy: &Policy,
) -> Result<(usize, usize)> {
    let context = model.context(
        registry.workspace(policy)?,
        args.options(model, ContextOptions::DEFAULT_LENGTH),
    )?;
    Ok((context.placement().memory().iter().map(|used| used.total()).sum(), context.length()))
}
