//! Collects the findings of `check` where config.json or GGUF metadata contradicts the tensors.

use super::claims::Claims;
use super::structure::{misplaced_part, missing_part};
use super::{Finding, FindingCode};
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::family::View;

pub(super) fn contradictions(checkpoint: &Checkpoint) -> Result<Vec<Finding>> {
    let views = checkpoint.views();
    let claims = Claims::of(checkpoint, &views)?;
    let contradiction = |view: &View| {
        let message = claims.contradiction(view)?;
        Some(Finding::new(FindingCode::ConfigMismatch, checkpoint.tensor_of(view), message))
    };
    let mut findings: Vec<_> = views.iter().filter_map(contradiction).collect();
    findings.extend(misplaced_part(checkpoint, &views));
    findings.extend(missing_part(checkpoint)?);
    Ok(findings)
}
