//! The HTTP client for one model on the Hugging Face Hub: resolves a revision, lists the files, and
//! downloads them, resuming with range requests.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use oxiri::{Iri, IriRef};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{HeaderMap, Response, StatusCode, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::id::{ModelId, is_hash};
use super::listing::{Blob, RemoteFiles};
use super::retry::{Failure, with_retries};
use super::settings;
use crate::error::{Error, Result, error};

pub(super) const DENIED: &str = "is not a local path, and on Hugging Face it is unknown, private \
    or gated; check the spelling, or accept the model's terms and set HF_TOKEN";

const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');
/// The most pages of a file listing. The Hub lists a thousand files per page.
const MAX_PAGES: usize = 1000;
const MAX_REDIRECTS: usize = 10;

pub(super) struct Client<'a> {
    id: ModelId<'a>,
    endpoint: String,
    token: Option<String>,
    for_listings: Agent,
    for_files: Agent,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Entry {
    File {
        path: String,
        size: u64,
        oid: String,
        lfs: Option<Lfs>,
        #[serde(rename = "xetHash")]
        xet_hash: Option<String>,
    },
    #[serde(other)]
    Folder,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

struct Page<T> {
    content: T,
    next: Option<String>,
}

impl<'a> Client<'a> {
    pub fn new(id: ModelId<'a>) -> Result<Self> {
        settings::check_proxies()?;
        Ok(Self {
            id,
            endpoint: settings::endpoint(),
            token: settings::token()?,
            for_listings: agent(settings::listing_timeout()?),
            for_files: agent(settings::download_timeout()?),
        })
    }

    /// The commit that the revision resolves to, without retries; `None` if there is no such
    /// revision.
    pub fn commit(&self) -> Result<Option<String>, Failure> {
        let url = self.api("revision", utf8_percent_encode(self.id.revision, SEGMENT));
        let response = self.get(&self.for_listings, &url, 0)?;
        if text(response.headers(), "x-error-code") == Some("RevisionNotFound") {
            return Ok(None);
        }
        let Revision { sha } = page(response)?.content;
        if !is_hash(&sha) {
            return Err(unavailable(format_args!("`{sha}` is not a commit")).into());
        }
        Ok(Some(sha))
    }

    pub fn listing(&self, commit: &str) -> Result<RemoteFiles> {
        let mut url = self.api("tree", format_args!("{commit}?recursive=true&expand=false"));
        let mut files = BTreeMap::new();
        for _ in 0..MAX_PAGES {
            let Page::<Vec<Entry>> { content, next } =
                with_retries(|| page(self.get(&self.for_listings, &url, 0)?))?;
            files.extend(content.into_iter().filter_map(Entry::into_file));
            let Some(next) = next else { return RemoteFiles::new(files) };
            url = next;
        }
        Err(unavailable(format_args!("its list of files has more than {MAX_PAGES} pages")))
    }

    /// Downloads the `size` bytes at `path` into `file`, resuming after what it already holds.
    pub fn download(&self, commit: &str, path: &str, size: u64, file: &mut File) -> Result<()> {
        let Self { endpoint, id: ModelId { owner, name, .. }, .. } = self;
        let encoded = utf8_percent_encode(path, PATH);
        let url = format!("{endpoint}/{owner}/{name}/resolve/{commit}/{encoded}");
        let mut furthest = file.metadata()?.len();
        let completed = with_retries(|| {
            let result = self.append(&url, size, file);
            let len = file.metadata()?.len();
            if len > furthest && matches!(result, Err(Failure::Transient { pause: None, .. })) {
                furthest = len;
                return Err(Failure::Progressed);
            }
            result
        });
        completed.map_err(|error| error.wrap_message("", &format!(" (at `{path}`)")))
    }

    fn append(&self, url: &str, size: u64, file: &mut File) -> Result<(), Failure> {
        let mut len = file.metadata()?.len();
        if len >= size {
            return Ok(());
        }
        let response = successful(self.get(&self.for_files, url, len)?)?;
        let is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
        let start = if is_partial { len } else { 0 };
        let wrong_size = |sent: u64| {
            Failure::transient(unavailable(format_args!("received {sent} bytes instead of {size}")))
        };
        if let Some(sent) = response.body().content_length().filter(|&sent| sent != size - start) {
            return Err(wrong_size(start.saturating_add(sent)));
        }
        len = start;
        file.set_len(len)?;
        let mut body = response.into_body().into_reader().take(size - start);
        let mut buffer = vec![0; 1 << 17];
        while let read @ 1.. =
            body.read(&mut buffer).map_err(|cause| transport_failure(cause.into()))?
        {
            file.write_all(&buffer[..read])?;
            len += read as u64;
        }
        if len == size { Ok(()) } else { Err(wrong_size(len)) }
    }

    fn api(&self, what: &str, argument: impl Display) -> String {
        let Self { endpoint, id: ModelId { owner, name, .. }, .. } = self;
        format!("{endpoint}/api/models/{owner}/{name}/{what}/{argument}")
    }

    /// Sends a GET and follows redirects here, because `ureq` would pass the token to another port.
    fn get(&self, agent: &Agent, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(agent, &url, start)?;
            let is_redirect = response.status().is_redirection();
            url = match text(response.headers(), "location").filter(|_| is_redirect) {
                None => return Ok(response),
                Some(location) => Iri::parse_unchecked(url)
                    .resolve_unchecked(&IriRef::parse_unchecked(location))
                    .into_inner(),
            };
        }
        Err(unavailable(format_args!("there were more than {MAX_REDIRECTS} redirects")).into())
    }

    fn send(&self, agent: &Agent, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        let mut request = agent.get(url);
        if let Some(token) = self.token.as_ref().filter(|_| origin(url) == origin(&self.endpoint)) {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header(header::RANGE, format!("bytes={start}-"));
        }
        request.call().map_err(transport_failure)
    }
}

impl Entry {
    fn into_file(self) -> Option<(String, Blob)> {
        let Self::File { path, size, oid, lfs, xet_hash } = self else { return None };
        let lfs_size = lfs.is_some().then_some(size);
        let lfs_sha256 = lfs.map(|lfs| lfs.oid);
        Some((path, Blob { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash }))
    }
}

/// An HTTP agent whose timeout is per step, so that a slow download lasts as long as bytes arrive.
fn agent(timeout: Duration) -> Agent {
    #[expect(deprecated, reason = "the other provider is a C library that takes minutes to build")]
    let cryptography = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(cryptography);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("microscale/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_per_read(Some(timeout))
        .timeout_per_write(Some(timeout));
    config.build().into()
}

/// The scheme, host and port of a URL.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?).to_ascii_lowercase())
}

fn successful(response: Response<Body>) -> Result<Response<Body>, Failure> {
    let status = response.status();
    let refusal = || unavailable(format_args!("the server answered {status}"));
    match status.as_u16() {
        200 | 206 => Ok(response),
        401 | 403 | 404 => Err(error!(NotFound, "{DENIED}").into()),
        408 | 429 | 500.. => {
            Err(Failure::Transient { error: refusal(), pause: pause(response.headers()) })
        }
        _ => Err(refusal().into()),
    }
}

/// How long the server asks us to wait. The Hub gives the seconds `t` until a quota with `r`
/// requests left is renewed, as in `RateLimit: "resolvers";r=0;t=55`.
fn pause(headers: &HeaderMap) -> Option<Duration> {
    let quotas = headers.get_all("ratelimit").iter().flat_map(|value| value.to_str());
    let until_renewed = quotas.flat_map(|value| value.split(',')).filter_map(|quota| {
        let number = |key| {
            quota.split(';').find_map(|field| field.trim().strip_prefix(key)?.parse::<u64>().ok())
        };
        // The seconds are rounded down.
        number("t=").filter(|_| number("r=") == Some(0)).map(|seconds| seconds.saturating_add(1))
    });
    let asked = text(headers, "retry-after").and_then(|seconds| seconds.parse().ok());
    until_renewed.chain(asked).max().map(Duration::from_secs)
}

fn page<T: DeserializeOwned>(response: Response<Body>) -> Result<Page<T>, Failure> {
    let (head, mut body) = successful(response)?.into_parts();
    let bytes = body.read_to_vec().map_err(transport_failure)?;
    let content = serde_json::from_slice(&bytes)
        .map_err(|cause| unavailable(format_args!("unexpected JSON response: {cause}")))?;
    let mut links = text(&head.headers, "link").unwrap_or_default().split('<');
    let next = links.find_map(|link| link.split_once('>').filter(|(_, how)| how.contains("next")));
    Ok(Page { content, next: next.map(|(url, _)| url.to_owned()) })
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn transport_failure(cause: ureq::Error) -> Failure {
    use ureq::Error::{ConnectionFailed, Io, Protocol, Timeout};
    match cause {
        ConnectionFailed | Io(_) | Protocol(_) | Timeout(_) => {
            Failure::transient(unavailable(cause))
        }
        _ => unavailable(cause).into(),
    }
}

pub(super) fn unavailable(cause: impl Display) -> Error {
    error!(
        Io,
        "is not a local path nor cached, and cannot be downloaded from Hugging Face: {cause}"
    )
}
