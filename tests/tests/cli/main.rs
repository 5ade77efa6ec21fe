//! The commands, as their users and their users' scripts see them. None of these needs a download.

mod chat;
mod explaining;
mod frozen;
mod graph_files;
mod inspection;
mod model_commands;

use serde_json::Value;

/// One field of each entry in a JSON list.
fn column<'a>(list: &'a Value, key: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|entry| &entry[key]).collect()
}
