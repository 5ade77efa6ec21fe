//! Opens a language model, from a path or the hub.

use std::path::Path;
use std::sync::Arc;

use opdock_models::{Checkpoint, Hub, Tokenizer};
use serde_json::json;

use crate::arguments::Text;
use crate::error::{Error, Result, Status, guard};
use crate::handle::{Const, New, handle};
use crate::info::NewInfo;
use crate::monitor::{Monitor, Stage};
use crate::options::{Options, Reader};

pub struct Model {
    pub inner: opdock_models::Model,
    pub tokenizer: Arc<Tokenizer>,
}

handle!(Model, "opdock_model", opdock_model_free(model));

fn hub(options: &mut Reader, monitor: &Monitor) -> Result<Hub> {
    let mut hub = Hub::from_env().with_canceller(monitor.canceller.clone());
    hub.offline = options.flag("offline")?.unwrap_or(hub.offline);
    hub.cache = options.path("hub_cache")?.or(hub.cache);
    let endpoint = options.text("hub_endpoint")?.unwrap_or(hub.endpoint);
    hub.endpoint = endpoint.trim_end_matches('/').to_owned();
    hub.token = options.text("hub_token")?.or(hub.token).filter(|token| !token.is_empty());
    Ok(hub)
}

fn open(name: &Path, mut options: Reader, monitor: &Monitor) -> Result<Model> {
    let (adapter, hub) = (options.path("lora")?, hub(&mut options, monitor)?);
    options.finish()?;
    monitor.check()?;
    let path = hub.resolve(name, &mut |progress| {
        monitor.report(Stage::DOWNLOAD, progress.file, progress.done, progress.total.unwrap_or(0));
    })?;
    let inner = opdock_models::Model::new(Checkpoint::open(path)?)?;
    let inner = adapter.into_iter().try_fold(inner, opdock_models::Model::with_adapter)?;
    monitor.check()?;
    Ok(Model { tokenizer: Tokenizer::load(inner.checkpoint())?.into(), inner })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_model_open(
    name: Text,
    options: Const<Options>,
    monitor: Const<Monitor>,
    out: New<Model>,
    error: New<Error>,
) -> Status {
    let open = || open(name.path("name")?, Reader::new(&options)?, &Monitor::of(&monitor)?);
    guard(error, || out.make(open))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_model_describe(
    model: Const<Model>,
    out: NewInfo,
    error: New<Error>,
) -> Status {
    let describe = || {
        let model = model.get("model")?;
        let config = model.inner.config();
        Ok(json!({
            "path": model.inner.checkpoint().path().to_string_lossy(),
            "architecture": model.inner.architecture(),
            "layers": config.layers,
            "width": config.width,
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "trained_context": config.trained_context,
            "has_chat_template": model.tokenizer.has_chat_template(),
        }))
    };
    guard(error, || out.describe(describe))
}
