//! Turns a model's name into a local path, downloading into Hugging Face's cache when needed.

mod cache;
mod client;
mod repository;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use opdock::Canceller;

use self::cache::Cache;
use self::client::Client;
use self::repository::Repository;
use crate::error::{Error, Result};

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, those of an earlier attempt included.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

/// A Hugging Face hub, and the cache that opdock shares with its other clients. Start from
/// [`Hub::from_env`], and assign to the fields that differ.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The hub's address.
    pub endpoint: String,
    /// The access token, for gated and private models.
    pub token: Option<String>,
    /// The cache folder; there is none without a home folder.
    pub cache: Option<PathBuf>,
    /// Use the cache alone.
    pub offline: bool,
    /// How long the hub may be silent when asked about a file.
    pub lookup_timeout: Duration,
    /// How long the hub may be silent during a download.
    pub download_timeout: Duration,
    /// What stops a download. The next attempt resumes it.
    pub canceller: Canceller,
}

impl Hub {
    /// Reads the environment variables that Hugging Face's own clients read.
    pub fn from_env() -> Self {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| {
            let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
            let at_home = path.strip_prefix("~").ok().zip(env::home_dir());
            Some(at_home.map(|(rest, home)| home.join(rest)).unwrap_or(path))
        };
        let seconds = |name, default| {
            let seconds = text(name)
                .and_then(|value| value.parse::<u32>().ok())
                .filter(|&seconds| seconds > 0);
            Duration::from_secs(seconds.unwrap_or(default).into())
        };
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let saved_token = || std::fs::read_to_string(home.as_ref()?.join("token")).ok();
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: text("HF_TOKEN").or_else(saved_token).map(|token| token.trim().to_owned()),
            cache: path("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase())),
            lookup_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            canceller: Canceller::new(),
        }
    }

    /// The same hub, whose downloads this canceller stops.
    pub fn with_canceller(self, canceller: Canceller) -> Self {
        Self { canceller, ..self }
    }

    /// The local path of `model`: a path as it stands, or `org/name` or `org/name/file.gguf` from
    /// the cache. Only what the cache lacks is downloaded, so a cached model needs no network.
    pub fn resolve(
        &self,
        model: impl AsRef<Path>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        let model = model.as_ref();
        let Some((name, file)) = hub_name(model) else { return Ok(model.to_owned()) };
        let no_cache = || Error::Hub {
            name: name.into(),
            cause: "there is no home folder; set HF_HOME".into(),
        };
        let cache = Cache::open(self.cache.as_deref().ok_or_else(no_cache)?, name);
        let mut repository = Repository { name, cache, client: Client::new(self), progress };
        let path = match file {
            Some(file) => repository.fetch_gguf(file),
            None => repository.fetch_folder(),
        };
        if self.canceller.is_cancelled() { Err(opdock::Error::Cancelled.into()) } else { path }
    }
}

/// Splits a hub name into its repository and its file. `None` for what is meant as a local path.
fn hub_name(model: &Path) -> Option<(&str, Option<&str>)> {
    let text = model.to_str().filter(|_| model.symlink_metadata().is_err())?;
    let is_word = |part: &str| {
        part.starts_with(|first| first != '.')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte))
    };
    let is_name = |part: &str| part.starts_with(|first| first != '.');
    if !(text.split('/').take(2).all(is_word) && text.split('/').all(is_name)) {
        return None;
    }
    let names_file = [".gguf", ".safetensors"].iter().any(|end| text.ends_with(end));
    let mut slashes = text.match_indices('/').map(|(at, _)| at);
    match (slashes.next()?, slashes.next()) {
        (_, None) if !names_file => Some((text, None)),
        (_, Some(at)) if text.ends_with(".gguf") && !model.parent()?.is_dir() => {
            Some((&text[..at], Some(&text[at + 1..])))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_names_are_told_from_paths() {
        let split = |text| hub_name(Path::new(text));
        assert_eq!(split("org/name-1.5B"), Some(("org/name-1.5B", None)));
        assert_eq!(split("org/name/sub/file.gguf"), Some(("org/name", Some("sub/file.gguf"))));
        for path in [
            "name",
            "models/lost.gguf",
            "./org/name",
            "/org/name",
            "org/../name",
            "a/b/c",
            "src/hub",
        ] {
            assert_eq!(split(path), None, "{path}");
        }
        assert_eq!(split("src/hub/lost.gguf"), None, "its folder exists");
    }
}
