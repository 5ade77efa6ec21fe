//! The tokenizer of a folder in Hugging Face's layout.

use std::path::Path;

use serde_json::{Value, json};

use super::chat::MAX_TEMPLATE;
use super::{ChatTemplate, Tokenizer, contained};
use crate::error::{Error, InFile, Result};
use crate::files::limits::JsonLimit;
use crate::files::{Settings, disk};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where older folders keep the start and end tokens, and a processor's template.
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

const MAX_GROWTH: usize = 1 << 10;

pub(super) fn load(config: &Settings, folder: &Path) -> Result<Tokenizer> {
    let path = folder.join(TOKENIZER);
    if !path.exists() {
        return Err(Error::file(
            folder,
            format!("no {TOKENIZER} here, so the model takes only token ids"),
        ));
    }
    let mut inner = disk::parse_json(&path, JsonLimit::TOKENIZER, |json| {
        contained(|| json.parse::<tokenizers::Tokenizer>())
            .map_err(|error| match error.to_string() {
                // The library tries each kind in turn, and keeps none of their errors.
                cause if cause.contains("ModelUntagged") => {
                    "its \"model\" is no sound BPE, Unigram, WordPiece or WordLevel".into()
                }
                cause => cause,
            })
            .map_err(|cause| format!("not a usable tokenizer: {cause}"))
    })?;
    let reading = json!([inner.get_normalizer(), inner.get_pre_tokenizer()]);
    if growth(&reading).max(growth(&json!(inner.get_decoder()))) > MAX_GROWTH {
        let cause = format!("its steps could make a text more than {MAX_GROWTH} times as long");
        return Err(Error::file(&path, cause));
    }
    inner.with_padding(None).with_truncation(None).in_file(&path)?;

    let options = Settings::read_if_present(&folder.join(TOKENIZER_CONFIG))?;
    let roles = Settings::read_if_present(&folder.join(SPECIAL_TOKENS))?;
    let [bos_token, eos_token] = ["bos_token", "eos_token"]
        .map(|key| special_token(&options, key).or(special_token(&roles, key)).unwrap_or_default());
    let generation = Settings::read_if_present(&folder.join(GENERATION_CONFIG))?;
    let mut ends = [end_ids(config)?, end_ids(&generation)?].concat();
    let [bos, eos] = [&bos_token, &eos_token].map(|token| inner.token_to_id(token));
    let bos = bos.or(config.get("bos_token_id").ok().flatten().map(|id: usize| id as u32));
    ends.extend(eos);
    let template = template_source(folder, &options)?.map(|source| ChatTemplate {
        source,
        bos_token,
        eos_token,
    });
    Ok(Tokenizer { inner, start: None, bos, eos, ends, template })
}

/// The most that these steps, one after another, can multiply a text's length by.
fn growth(steps: &Value) -> usize {
    let each =
        |steps: &mut dyn Iterator<Item = &Value>| steps.map(growth).fold(1, usize::saturating_mul);
    match steps["type"].as_str() {
        // A pattern may match between any two characters.
        Some("Replace") => 1 + steps["content"].as_str().map_or(0, str::len),
        Some("ByteLevel") => 2,
        Some("Metaspace") => 4,
        _ => match steps {
            Value::Array(list) => each(&mut list.iter()),
            Value::Object(fields) => each(&mut fields.values()),
            _ => 1,
        },
    }
}

/// A token is given as its text, or as an object that holds it.
fn special_token(options: &Settings, key: &str) -> Option<String> {
    let value = options.value(&format!("{key}/content")).or_else(|| options.value(key));
    value.and_then(Value::as_str).map(str::to_owned)
}

fn end_ids(settings: &Settings) -> Result<Vec<u32>> {
    let ids = settings.get("eos_token_id")?.or(settings.get("text_config/eos_token_id")?);
    Ok(ids.unwrap_or_default())
}

/// The template is a file of its own, a setting, or one of a list of named ones.
fn template_source(folder: &Path, options: &Settings) -> Result<Option<String>> {
    let path = folder.join(CHAT_TEMPLATE);
    if path.exists() {
        return disk::read_text(&path, MAX_TEMPLATE).map(Some);
    }
    let Some(Value::Array(named)) = options.value("chat_template") else {
        let processor = Settings::read_if_present(&folder.join(PROCESSOR_TEMPLATE))?;
        return Ok(options.get("chat_template")?.or(processor.get("chat_template")?));
    };
    let default = named.iter().find(|entry| entry["name"] == "default");
    Ok(default.and_then(|entry| entry["template"].as_str()).map(str::to_owned))
}
