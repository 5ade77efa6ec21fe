//! Fetches the files that a model needs from one repository.

use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Progress;
use super::cache::Cache;
use super::client::Client;
use crate::error::{Error, Result};
use crate::files::folder::{self, CONFIG, INDEX, WEIGHTS};
use crate::files::{Settings, gguf};
use crate::text::folder::{
    CHAT_TEMPLATE, GENERATION_CONFIG, PROCESSOR_TEMPLATE, SPECIAL_TOKENS, TOKENIZER,
    TOKENIZER_CONFIG,
};

/// What a file's name may not hold in an address.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub(super) struct Repository<'a> {
    pub name: &'a str,
    pub cache: Cache,
    pub client: Client<'a>,
    pub progress: &'a mut dyn FnMut(Progress),
}

impl Repository<'_> {
    pub(super) fn fetch_gguf(&mut self, file: &str) -> Result<PathBuf> {
        for part in gguf::part_names(file).unwrap_or_default() {
            self.require(&part)?;
        }
        self.require(file)
    }

    pub(super) fn fetch_folder(&mut self) -> Result<PathBuf> {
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
