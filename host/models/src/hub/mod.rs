//! Turns a model's name into a local path, downloading into Hugging Face's cache when needed.

mod cache;
mod client;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use opdock::Canceller;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use self::cache::Cache;
use self::client::Client;
use crate::error::{Error, Result};
use crate::files::folder::{self, CONFIG, INDEX, WEIGHTS};
use crate::files::{Settings, gguf};
use crate::text::folder::{
    CHAT_TEMPLATE, GENERATION_CONFIG, PROCESSOR_TEMPLATE, SPECIAL_TOKENS, TOKENIZER,
    TOKENIZER_CONFIG,
};

/// What a file's name may not hold in an address.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk, those of an earlier attempt included.
    pub done: u64,
    /// The file's size, if the hub gave it.
    pub total: Option<u64>,
}

/// A Hugging Face hub, and the cache that opdock shares with its other clients.
#[derive(Clone)]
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

struct Repository<'a> {
    name: &'a str,
    cache: Cache,
    client: Client<'a>,
    progress: &'a mut dyn FnMut(Progress),
}

impl Repository<'_> {
    fn fetch_gguf(&mut self, file: &str) -> Result<PathBuf> {
        for part in gguf::part_names(file).unwrap_or_default() {
            self.require(&part)?;
        }
        self.require(file)
    }

    fn fetch_folder(&mut self) -> Result<PathBuf> {
        let config = self.require(CONFIG)?;
        // The small files come first, so a snapshot with weights has them all. One made by another
        // client may lack some with no record that the hub does too, and still serves.
        let cached = |file| self.cache.find(file).is_some();
        let sharded = cached(INDEX) && !cached(WEIGHTS);
        if !(cached(TOKENIZER) && cached(TOKENIZER_CONFIG) && (sharded || cached(WEIGHTS))) {
            for file in
                [TOKENIZER, TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE]
            {
                self.fetch(file)?;
            }
            self.fetch_template()?;
        } else {
            // With no network, the model runs as it is.
            let _ = self.fetch_template();
        }
        if sharded || self.fetch(WEIGHTS)?.is_none() {
            let index = self
                .fetch(INDEX)?
                .ok_or_else(|| self.error("it has no safetensors weights".into()))?;
            for shard in folder::shard_names(&index)? {
                self.require(&shard)?;
            }
        }
        Ok(config.with_file_name(""))
    }

    /// Gets the chat template, unless the tokenizer's settings hold it.
    fn fetch_template(&mut self) -> Result<()> {
        let settings = self.cache.find(TOKENIZER_CONFIG).map(|path| Settings::read(&path));
        let is_inside = settings.transpose()?.is_some_and(|x| x.value("chat_template").is_some());
        if !is_inside && self.fetch(CHAT_TEMPLATE)?.is_none() {
            self.fetch(PROCESSOR_TEMPLATE)?;
        }
        Ok(())
    }

    fn require(&mut self, file: &str) -> Result<PathBuf> {
        let hint = if file == CONFIG { "; name a GGUF file as org/name/file.gguf" } else { "" };
        self.fetch(file)?.ok_or_else(|| {
            self.error(format!(
                "it is no local path, and the hub has no such model or no {file} in it{hint}"
            ))
        })
    }

    /// The file's place in the cache, or `None` if the repository has no such file.
    fn fetch(&mut self, file: &str) -> Result<Option<PathBuf>> {
        if self.cache.find(file).is_none() && !self.cache.is_known_absent(file) {
            self.download(file).map_err(|cause| self.error(cause))?;
        }
        Ok(self.cache.find(file))
    }

    fn download(&mut self, file: &str) -> Result<(), String> {
        let unwritable =
            |error| format!("cannot write to the cache: {error}; set HF_HOME to another folder");
        // Once one file is cached, the others come from the same commit.
        let (commit, encoded) =
            (self.cache.commit().unwrap_or("main"), utf8_percent_encode(file, ESCAPED));
        let path = format!("/{}/resolve/{commit}/{encoded}", self.name);
        let Some(remote) = self.client.look_up(&path)? else {
            return self.cache.mark_absent(file).map_err(unwritable);
        };
        let mut blob = self.cache.lock_blob(&remote.etag).map_err(unwritable)?;
        if let Some(partial) = blob.partial() {
            let mut report = |done, total| (self.progress)(Progress { file, done, total });
            self.client
                .download(&path, remote.size, partial, &mut report)
                .map_err(|cause| format!("{file}: {cause}"))?;
        }
        self.cache.publish(blob, &remote.commit, file).map_err(unwritable)
    }

    fn error(&self, cause: String) -> Error {
        Error::Hub { name: self.name.to_owned(), cause }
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
