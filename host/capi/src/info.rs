//! Read-only trees of results. C may hold a pointer to any node, and frees the root.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use serde_json::Value as Json;

use crate::arguments::{Out, Text, c_string};
use crate::error::Result;
use crate::handle::{Kind, is};

#[repr(C)]
pub struct Info {
    tag: u64,
    is_root: bool,
    content: Content,
    json: OnceLock<CString>,
}

enum Content {
    /// Null, a flag or a number.
    Scalar(Json),
    /// With a NUL after it.
    Text(String),
    List(Vec<Info>),
    Members(Vec<(String, Info)>),
}

impl Kind for Info {
    const NAME: &str = "opdock_info";
}

impl Info {
    fn of(json: Json) -> Self {
        let content = match json {
            Json::String(text) => Content::Text(text + "\0"),
            Json::Array(items) => Content::List(items.into_iter().map(Self::of).collect()),
            Json::Object(members) => {
                let present = members.into_iter().filter(|(_, json)| !json.is_null());
                Content::Members(present.map(|(key, json)| (key, Self::of(json))).collect())
            }
            scalar => Content::Scalar(scalar),
        };
        Self { tag: Self::TAG, is_root: false, content, json: OnceLock::new() }
    }

    fn to_json(&self) -> Json {
        match &self.content {
            Content::Scalar(json) => json.clone(),
            Content::Text(text) => text[..text.len() - 1].into(),
            Content::List(items) => items.iter().map(Self::to_json).collect(),
            Content::Members(all) => all.iter().map(|(key, info)| (key, info.to_json())).collect(),
        }
    }
}

/// `opdock_info **`: where a new root goes.
pub type NewInfo = Out<*mut Info>;

impl NewInfo {
    /// Stores the tree of what `make` gives, without its null members; or else null.
    pub fn describe(&self, make: impl FnOnce() -> Result<Json>) -> Result<()> {
        let root = |json| Box::into_raw(Box::new(Info { is_root: true, ..Info::of(json) }));
        self.store(ptr::null_mut(), || make().map(root))
    }
}

/// `const opdock_info *`: null, a node of a tree that has not been freed, or some other handle.
/// Only C makes one.
#[repr(transparent)]
pub struct ConstInfo(*const Info);

/// The same, where the header has no `const`.
type MutInfo = ConstInfo;

impl ConstInfo {
    fn node(&self) -> Option<&Info> {
        // SAFETY: the type's invariant, and the tag says that it is a node.
        unsafe { is::<Info>(self.0.cast()).then(|| &*self.0) }
    }

    fn member(&self, key: &Text) -> Option<&Info> {
        let node = self.node()?;
        let Some(key) = key.optional("key").ok()? else { return Some(node) };
        let Content::Members(members) = &node.content else { return None };
        members.iter().find(|(name, _)| name == key).map(|(_, info)| info)
    }

    fn content(&self, key: &Text) -> Option<&Content> {
        Some(&self.member(key)?.content)
    }

    fn scalar(&self, key: &Text) -> &Json {
        match self.content(key) {
            Some(Content::Scalar(json)) => json,
            _ => &Json::Null,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_get(info: ConstInfo, key: Text) -> *const Info {
    info.member(&key).map_or(ptr::null(), ptr::from_ref)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_at(info: ConstInfo, index: usize) -> *const Info {
    match info.node().map(|node| &node.content) {
        Some(Content::List(items)) => items.get(index).map_or(ptr::null(), ptr::from_ref),
        _ => ptr::null(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_len(info: ConstInfo, key: Text) -> usize {
    match info.content(&key) {
        Some(Content::List(items)) => items.len(),
        Some(Content::Text(text)) => text.len() - 1,
        _ => 0,
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_text(info: ConstInfo, key: Text) -> *const c_char {
    match info.content(&key) {
        Some(Content::Text(text)) => text.as_ptr().cast(),
        _ => ptr::null(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_bool(info: ConstInfo, key: Text) -> bool {
    info.scalar(&key).as_bool().unwrap_or(false)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_int(info: ConstInfo, key: Text) -> i64 {
    let json = info.scalar(&key);
    // A plugin may say that a size has no limit.
    json.as_i64().unwrap_or(if json.is_u64() { i64::MAX } else { -1 })
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_float(info: ConstInfo, key: Text) -> f64 {
    info.scalar(&key).as_f64().unwrap_or(f64::NAN)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_json(info: ConstInfo) -> *const c_char {
    let json =
        |node: &Info| node.json.get_or_init(|| c_string(&node.to_json().to_string())).as_ptr();
    info.node().map_or(ptr::null(), json)
}

#[unsafe(no_mangle)]
extern "C" fn opdock_info_free(info: MutInfo) {
    if info.node().is_some_and(|node| node.is_root) {
        // SAFETY: a root came from `Box::into_raw`, and C frees it once.
        drop(unsafe { Box::from_raw(info.0.cast_mut()) });
    }
}
