//! Where a config, or a GGUF's keys, contradict the tensors.

use super::{Finding, FindingCode};
use crate::checkpoint::{Checkpoint, Claims, Model};
use crate::error::{ErrorKind, Locate, Result};
use crate::family::{Architecture, View};

pub(super) fn contradictions(checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let views = checkpoint.views();
    let claims = Claims::of(checkpoint, &views)?;
    let contradiction = |view: &View| {
        let message = claims.contradiction(view)?;
        Some(Finding::new(FindingCode::ConfigMismatch, checkpoint.behind(view), message))
    };
    let mut findings: Vec<_> = views.iter().filter_map(contradiction).collect();

    // Shapes of a scheme that is not decoded are those of its codes.
    if checkpoint.tensors().iter().any(|info| info.check_decodable().is_err()) {
        return Ok(findings);
    }
    findings.extend(misshapen(checkpoint, views)?);
    Ok(findings)
}

/// The first tensor that a known family would have in another shape, or not at all.
fn misshapen(checkpoint: &Checkpoint, views: Vec<View>) -> Result<Option<Finding>> {
    let mut model = Model::of(checkpoint, &views).in_file(checkpoint.path())?;
    let views = model.undo_naming(checkpoint, views);
    let Err(error) = views.and_then(|views| Architecture::check_whole(model.config()?, views))
    else {
        return Ok(None);
    };
    let is_stated = model.config.as_ref().is_some_and(Architecture::is_stated);
    let code = match error.kind() {
        ErrorKind::Io => return Err(error),
        ErrorKind::Unsupported => return Ok(None),
        ErrorKind::InvalidFile if !is_stated => FindingCode::Unchecked,
        _ => FindingCode::ConfigMismatch,
    };
    let outcome = if code.is_damage() { "" } else { ", so shapes are not checked" };
    Ok(Some(Finding {
        code,
        file: checkpoint.path().display().to_string(),
        tensor: error.tensor().map(str::to_owned),
        message: format!("{}{outcome}", error.cause()),
    }))
}
