//! Where a config, or a GGUF's keys, contradict the tensors.

use super::{Finding, FindingCode};
use crate::checkpoint::{Checkpoint, Claims, Model};
use crate::error::{ErrorKind, Result};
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
    match check_architecture(checkpoint, views) {
        Err(error) if error.kind() == ErrorKind::Io => return Err(error),
        Err(error) if error.kind() != ErrorKind::Unsupported => findings.push(Finding {
            code: FindingCode::ConfigMismatch,
            file: checkpoint.path().display().to_string(),
            tensor: error.tensor().map(str::to_owned),
            message: error.cause().into(),
        }),
        // Nothing is known of the shapes in other families.
        _ => {}
    }
    Ok(findings)
}

fn check_architecture(checkpoint: &Checkpoint, views: Vec<View>) -> Result<()> {
    let mut model = Model::of(checkpoint, &views)?;
    let views = model.restore(checkpoint, views)?;
    Architecture::check_whole(model.config()?, views)
}
