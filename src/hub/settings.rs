//! Hub settings (endpoint, cache folder, token, timeouts, offline mode), read from environment
//! variables such as `HF_HOME` and `HF_TOKEN` as `huggingface_hub` reads them.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use crate::error::{Locate, Result, ensure, error};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn endpoint() -> String {
    let endpoint = first_of(&["HF_ENDPOINT"]);
    endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned()
}

pub(super) fn cache_folder() -> PathBuf {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    named.unwrap_or_else(|| home().join("hub"))
}

pub(super) fn is_offline() -> bool {
    is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub(super) fn allows_symlinks() -> bool {
    !is_true(&["HF_HUB_DISABLE_SYMLINKS"])
}

/// How long to wait for an answer about a model.
pub(super) fn listing_timeout() -> Result<Duration> {
    timeout("HF_HUB_ETAG_TIMEOUT")
}

/// How long to wait for the next bytes of a file.
pub(super) fn download_timeout() -> Result<Duration> {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT")
}

pub(super) fn token() -> Result<Option<String>> {
    if is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let clean = |text: String| {
        Some(text.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
    };
    if let Some(token) = first_of(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean) {
        return Ok(Some(token));
    }
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    match fs::read_to_string(&file) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(clean).in_file(&file),
    }
}

fn home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache".as_ref()));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

fn path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(|value| expand(value.as_ref()))
}

/// Expands `~` and `$NAME` in a path.
fn expand(path: &Path) -> PathBuf {
    let Some(text) = path.to_str() else { return path.to_owned() };
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(text, home, |name| env::var(name).ok()).as_ref().into()
}

fn timeout(name: &str) -> Result<Duration> {
    let Some(text) = first_of(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
    match text.trim().parse::<u32>() {
        Ok(0) => Ok(DEFAULT_TIMEOUT),
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => Err(error!(InvalidArgument, "{name} must be whole seconds, not `{text}`")),
    }
}

fn is_true(names: &[&str]) -> bool {
    first_of(names).is_some_and(|text| ["1", "ON", "YES", "TRUE"].contains(&&*text.to_uppercase()))
}

fn first_of(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|text| !text.is_empty()))
}

/// Refuses a proxy that `ureq` cannot use, since it would connect without one.
pub(super) fn check_proxies() -> Result<()> {
    for name in ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"]
    {
        // The URL may hold a password, so it is not shown.
        let is_usable = first_of(&[name]).is_none_or(|url| ureq::Proxy::new(&url).is_ok());
        ensure!(is_usable, InvalidArgument, "{name} is not the URL of an HTTP or SOCKS proxy");
    }
    Ok(())
}
