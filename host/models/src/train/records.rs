//! Reads a file of training data: plain text, or JSON records.

use std::io::Read;
use std::path::Path;

use opdock::ops::IGNORED_LABEL;
use serde_json::{Deserializer, Value, json};

use crate::error::{Error, InFile, Result};
use crate::files::limits::{check_count, check_size};
use crate::text::Message;

const MAX_BYTES: usize = 4 << 30;
/// Finding the replies renders a conversation twice for each of them.
const MAX_MESSAGES: usize = 1 << 10;

/// One example.
pub(super) enum Record {
    /// A whole file of plain text.
    Prose(String),
    Text(String),
    /// Each with whether it is scored.
    Tokens(Vec<(u32, bool)>),
    Chat(Vec<Message>),
}

/// Gives each record to `take`. Its complaint, like any other, is reported with the record's line.
pub(super) fn read(path: &Path, mut take: impl FnMut(Record) -> Result<(), String>) -> Result<()> {
    let text = read_bytes(path).and_then(decode).in_file(path)?;
    if !is_json(path, &text) {
        return take(Record::Prose(text)).in_file(path);
    }
    let mut values = Deserializer::from_str(&text).into_iter::<Value>();
    loop {
        let rest = text[values.byte_offset()..].trim_start();
        let fault = |cause: String| {
            let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
            Error::file(path, format!("line {line}: {cause}"))
        };
        match values.next() {
            None => return Ok(()),
            Some(Err(error)) => return Err(fault(format!("bad JSON ({error})"))),
            Some(Ok(Value::Array(list))) => {
                for (number, value) in (1..).zip(&list) {
                    let taken = parse(value).and_then(&mut take);
                    taken.map_err(|cause| fault(format!("item {number} of the list: {cause}")))?;
                }
            }
            Some(Ok(value)) => parse(&value).and_then(&mut take).map_err(fault)?,
        }
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let unreadable = |error: std::io::Error| error.to_string();
    let (file, mut bytes) = (std::fs::File::open(path).map_err(unreadable)?, Vec::new());
    check_size(file.metadata().map_err(unreadable)?.len() as usize, MAX_BYTES, "data")?;
    // A pipe has no size until it is read.
    let len = file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    check_size(len, MAX_BYTES, "data").map(|()| bytes)
}

/// UTF-8, or UTF-16 with a byte-order mark; any line ending. Files that were joined may have a mark
/// before each part.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units = rest.as_chunks().0.iter().map(|&pair| unit(pair));
        char::decode_utf16(units).collect::<Result<String, _>>().map_err(|_| "damaged UTF-16")
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes)?,
        [0x1f, 0x8b, ..] | [b'P', b'A', b'R', b'1', ..] | [b'P', b'K', 3, 4, ..] => {
            return Err("a compressed or Parquet file; the data must be text or JSON Lines".into());
        }
        _ => String::from_utf8(bytes).map_err(|error| {
            let good = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = good.iter().filter(|&&byte| byte == b'\n').count() + 1;
            format!("line {line}: not UTF-8; save the file as UTF-8")
        })?,
    };
    if text.contains('\0') {
        return Err("it holds zero bytes; save it as UTF-8 text".into());
    }
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// By its name, or else by its start.
fn is_json(path: &Path, text: &str) -> bool {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let start = text.trim_start();
    let first = start.strip_prefix('[').unwrap_or(start).trim_start().strip_prefix('{');
    ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known)
        || first.is_some_and(|rest| rest.trim_start().starts_with('"'))
}

/// A table that was saved as JSON has null for the columns that a row lacks.
fn field<'a>(object: &'a Value, names: &[&str]) -> Option<&'a Value> {
    names.iter().find_map(|name| object.get(name).filter(|value| !value.is_null()))
}

fn parse(record: &Value) -> Result<Record, String> {
    // Beside a text, "tokens" is often their count.
    let text = field(record, &["text"]);
    let tokens = field(record, &["input_ids", "tokens"]).filter(|x| x.is_array() || text.is_none());
    if let Some(messages) = field(record, &["messages", "conversations"]) {
        if field(record, &["tools"]).is_some_and(|tools| *tools != json!([])) {
            return Err("\"tools\" are not read; put them in a system message".into());
        }
        let turns = messages.as_array().ok_or("\"messages\" must be a list")?;
        check_count(turns.len(), MAX_MESSAGES, "messages")?;
        let turn =
            |(number, turn)| message(turn).map_err(|cause| format!("message {number} {cause}"));
        (1..).zip(turns).map(turn).collect::<Result<_, _>>().map(Record::Chat)
    } else if let Some(tokens) = tokens {
        marked_tokens(record, tokens.as_array().ok_or("\"tokens\" must be a list of ids")?)
    } else if let Some(text) = text {
        Ok(Record::Text(text.as_str().ok_or("\"text\" must be a string")?.to_owned()))
    } else {
        Err("a record must be an object with \"text\", \"tokens\" or \"messages\"".into())
    }
}

/// With transformers' `labels` and `attention_mask`, where the record has them.
fn marked_tokens(record: &Value, ids: &[Value]) -> Result<Record, String> {
    let beside = |name: &str| match field(record, &[name]).map(Value::as_array) {
        None => Ok(None),
        Some(Some(list)) if list.len() == ids.len() => Ok(Some(list)),
        _ => Err(format!("{name:?} must be a list as long as the tokens")),
    };
    let (labels, mask, mut tokens) = (beside("labels")?, beside("attention_mask")?, Vec::new());
    for (at, value) in ids.iter().enumerate() {
        let id = value.as_f64().filter(|id| id.fract() == 0.0 && (0.0..2e9).contains(id));
        let id = id.ok_or_else(|| format!("{:.40} is no token id", value.to_string()))?;
        let label = labels.map_or(Some(id), |labels| labels[at].as_f64());
        if label != Some(id) && label != Some(IGNORED_LABEL as f64) {
            return Err(format!("label {} must be its token, {id}, or {IGNORED_LABEL}", at + 1));
        }
        if mask.is_none_or(|mask| mask[at].as_f64() != Some(0.0) && mask[at] != false) {
            tokens.push((id as u32, label == Some(id)));
        }
    }
    Ok(Record::Tokens(tokens))
}

/// In OpenAI's form or in ShareGPT's.
fn message(turn: &Value) -> Result<Message, String> {
    let role = field(turn, &["role", "from"]).and_then(Value::as_str).ok_or("has no \"role\"")?;
    let role = match role.trim().to_lowercase().as_str() {
        "human" => "user".to_owned(),
        "gpt" | "model" => "assistant".to_owned(),
        role @ ("system" | "developer" | "user" | "assistant" | "tool") => role.to_owned(),
        _ => return Err(format!("has the unknown role \"{role:.40}\"")),
    };
    let mut extra = turn.as_object().cloned().unwrap_or_default();
    extra.retain(|key, value| {
        !value.is_null() && !["role", "from", "content", "value"].contains(&&**key)
    });
    let content = match field(turn, &["content", "value"]) {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => parts.iter().map(|part| part["text"].as_str()).collect(),
        None if extra.contains_key("tool_calls") => Some(String::new()),
        _ => None,
    };
    Ok(Message { role, content: content.ok_or("has no text as its \"content\"")?, extra })
}
