//! The two requests that a download takes: what a file is, and its bytes.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::Hub;
use super::cache::is_plain_name;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RENAMES: usize = 5;

/// What the hub says of a file.
pub(super) struct Remote {
    pub(super) commit: String,
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

pub(super) struct Client<'a> {
    hub: &'a Hub,
    agent: Agent,
}

impl<'a> Client<'a> {
    pub(super) fn new(hub: &'a Hub) -> Self {
        #[allow(deprecated, reason = "the other provider, aws-lc, takes minutes to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("opdock/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(hub.download_timeout));
        Self { hub, agent: config.build().new_agent() }
    }

    /// Asks about the file at `path`; `None` if there is none.
    pub(super) fn look_up(&self, path: &str) -> Result<Option<Remote>, String> {
        if self.hub.offline {
            return Err("it is not all in the cache, and HF_HUB_OFFLINE is set".into());
        }
        let mut path = path.to_owned();
        for _ in 0..MAX_RENAMES {
            // The answer is in the hub's own headers, not in those of the store that it redirects to.
            let request = self.agent.head(self.url(&path)).config().max_redirects(0);
            let response =
                self.send(request.timeout_per_read(Some(self.hub.lookup_timeout)).build())?;
            let status = response.status();
            if status == StatusCode::NOT_FOUND {
                return Ok(None);
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(status));
            }
            match (describe(&response), header(&response, "location")) {
                (Some(remote), _) => return Ok(Some(remote)),
                (None, Some(renamed)) if renamed.starts_with('/') => path = renamed.to_owned(),
                _ => break,
            }
        }
        Err(format!("{} does not answer as a Hugging Face hub does", self.hub.endpoint))
    }

    /// Completes `partial`, which may hold the start of the file, and reports `(done, total)`.
    pub(super) fn download(
        &self,
        path: &str,
        size: Option<u64>,
        partial: &mut File,
        report: &mut dyn FnMut(u64, Option<u64>),
    ) -> Result<(), String> {
        let unwritable = |error| format!("cannot write to the cache: {error}");
        let mut done = partial.metadata().map_err(unwritable)?.len();
        let mut request = self.agent.get(self.url(path));
        if done > 0 && size.is_some_and(|size| done < size) {
            request = request.header("Range", format!("bytes={done}-"));
        }
        let response = self.send(request)?;
        let resumes = header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {done}-")));
        match response.status() {
            StatusCode::PARTIAL_CONTENT if resumes => {}
            StatusCode::OK => {
                partial.set_len(0).map_err(unwritable)?;
                done = 0;
            }
            status => return Err(self.refusal(status)),
        }
        let total = size.or_else(|| response.body().content_length());
        let broke_off = |done| {
            format!("the download was interrupted after {done} bytes; run again to resume it")
        };
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 16];
        loop {
            report(done, total);
            self.heed_canceller()?;
            let len =
                body.read(&mut buffer).map_err(|error| format!("{} ({error})", broke_off(done)))?;
            if len == 0 {
                return if total.is_none_or(|total| done == total) {
                    Ok(())
                } else {
                    Err(broke_off(done))
                };
            }
            done += len as u64;
            if total.is_some_and(|total| done > total) {
                partial.set_len(0).map_err(unwritable)?;
                return Err("the hub sent more bytes than it announced".into());
            }
            partial.write_all(&buffer[..len]).map_err(unwritable)?;
        }
    }

    fn heed_canceller(&self) -> Result<(), String> {
        if self.hub.canceller.is_cancelled() { Err("cancelled".into()) } else { Ok(()) }
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.hub.endpoint)
    }

    fn send(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, String> {
        self.heed_canceller()?;
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // Sizes and ranges must count the file's own bytes.
        let response = request.header("Accept-Encoding", "identity").call();
        response.map_err(|error| format!("cannot reach the hub at {} ({error})", self.hub.endpoint))
    }

    fn refusal(&self, status: StatusCode) -> String {
        let hint = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "; the model does not exist, or it is gated or private and needs HF_TOKEN"
            }
            _ => "",
        };
        format!("the hub at {} answered {status}{hint}", self.hub.endpoint)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn describe(response: &Response<Body>) -> Option<Remote> {
    // A redirect's own etag and length describe the redirect.
    let linked_or = |linked, own| {
        header(response, linked)
            .or(header(response, own).filter(|_| response.status().is_success()))
    };
    let commit = header(response, "x-repo-commit")?;
    let etag = linked_or("x-linked-etag", "etag")?.trim_start_matches("W/").trim_matches('"');
    let size = linked_or("x-linked-size", "content-length").and_then(|size| size.parse().ok());
    (is_plain_name(commit) && is_plain_name(etag)).then(|| Remote {
        commit: commit.into(),
        etag: etag.into(),
        size,
    })
}
