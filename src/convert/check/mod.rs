//! `microscale check`: validates a checkpoint with no original to compare it with. Looks for NaNs,
//! implausible scales, incomplete downloads, and a config that contradicts the tensors.

mod claims;
mod files;
mod scan;
mod settings;
mod statistics;
mod structure;
mod text;

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::error::{Error, Printable, Result};
use crate::family::fused_name;
use crate::progress::{Monitor, Progress};

/// What [`check`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// The number of tensors.
    pub tensors: usize,
    /// What makes the checkpoint compute something else than it was made to.
    pub damage: Vec<Finding>,
    /// What is unusual, and may be intended.
    pub warnings: Vec<Finding>,
}

/// One fault of a checkpoint. It displays as a line for people.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The kind of fault.
    pub code: FindingCode,
    /// The path of the file or folder with the fault, as text.
    pub file: String,
    /// The tensor with the fault, unless it is the config's alone.
    pub tensor: Option<String>,
    /// What is wrong, in words that may change.
    pub message: String,
}

/// The kind of a [`Finding`]. In JSON it is the variant's name in kebab case, such as `nan-scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FindingCode {
    /// A block's scale is NaN.
    NanScale,
    /// A scale is negative, or gives values that no weight has.
    AbsurdScale,
    /// NVFP4's global scale, or an activation scale, is not a positive number of a plausible size.
    AbsurdFactor,
    /// A value is NaN or infinite.
    NonFinite,
    /// A code is not one of its format's.
    InvalidCode,
    /// The config says something else than the stored tensors do.
    ConfigMismatch,
    /// A download or a save has left out a component, a tensor's values or a file's contents.
    Incomplete,
    /// A warning: every value is zero.
    AllZero,
    /// A warning: most elements have their format's largest magnitude.
    Saturated,
    /// A warning: weights that engines fuse have different NVFP4 global scales.
    FusedFactorsDiffer,
    /// A warning: a scheme is not decoded, or the config lacks sizes, so not all was checked.
    Unchecked,
}

/// Reads all of a checkpoint in bounded memory, and looks for what no sound model has.
///
/// What the headers alone give away, such as a truncated file, is refused by
/// [`Checkpoint::open`] already. Codes have no checksum, so a few wrong ones go unnoticed.
///
/// ```
/// use microscale::{Checkpoint, check};
///
/// let health = check(&Checkpoint::open("fixtures/layouts/ct-mxfp4/model")?)?;
/// assert!(health.is_sound() && health.warnings.is_empty());
/// # Ok::<(), microscale::Error>(())
/// ```
///
/// # Errors
///
/// If a file cannot be read, or has changed since it was opened.
pub fn check(checkpoint: &Checkpoint) -> Result<Health> {
    check_with(checkpoint, |_| ControlFlow::Continue(()))
}

/// Like [`check`], with an observer that is told the [`Progress`] and can cancel.
///
/// # Errors
///
/// As [`check`], or if it is cancelled.
pub fn check_with(
    checkpoint: &Checkpoint,
    observer: impl FnMut(Progress) -> ControlFlow<()> + Send,
) -> Result<Health> {
    let findings = findings(checkpoint, &Monitor::new(observer));
    let findings = checkpoint.stamps().check().and(findings)?;
    let (damage, warnings) = findings.into_iter().partition(|finding| finding.code.is_damage());
    Ok(Health { tensors: checkpoint.tensors().len(), damage, warnings })
}

/// The first damage that shows without reading all weights. A conversion's output inherits it.
pub(super) fn evident_damage(checkpoint: &Checkpoint) -> Result<Option<Finding>> {
    let missing = structure::missing_part(checkpoint)?.filter(|finding| finding.code.is_damage());
    let of_files = [files::broken_side_files(checkpoint)?, files::unfilled_files(checkpoint)?];
    Ok(missing.or(of_files.into_iter().flatten().next()))
}

fn findings(checkpoint: &Checkpoint, monitor: &Monitor<'_>) -> Result<Vec<Finding>> {
    let mut findings = settings::contradictions(checkpoint)?;
    findings.extend(files::broken_side_files(checkpoint)?);
    findings.extend(files::unfilled_files(checkpoint)?);
    findings.extend(scan::tensors(checkpoint, monitor)?);
    findings.extend(scan::activation_scales(checkpoint)?);
    findings.extend(uneven_global_scales(checkpoint));
    Ok(findings)
}

fn uneven_global_scales(checkpoint: &Checkpoint) -> Vec<Finding> {
    let mut firsts = HashMap::new();
    let mut findings = Vec::new();
    for info in checkpoint.tensors() {
        let Some((blocks, fused)) = info.blocks().zip(fused_name(info.name())) else { continue };
        // Global scales that cannot be read have been reported by now.
        let Ok(global_scales) = blocks.global_scales(info.geometry(), 0..info.geometry().rows())
        else {
            continue;
        };
        if !blocks.format.has_global_scale() {
            continue;
        }
        let (first, usual) =
            firsts.entry(fused).or_insert_with(|| (info.name(), global_scales.clone()));
        if *usual != global_scales {
            let message = format!(
                "has a different nvfp4 global scale factor than `{first}`; an engine that fuses the two, as vLLM does, takes one for both"
            );
            findings.push(Finding::new(FindingCode::FusedFactorsDiffer, info, message));
        }
    }
    findings
}

impl Health {
    /// Whether there is no damage.
    pub fn is_sound(&self) -> bool {
        self.damage.is_empty()
    }
}

impl Finding {
    fn new(code: FindingCode, info: &TensorInfo, message: impl Into<String>) -> Self {
        let file = info.path().display().to_string();
        Self { code, file, tensor: Some(info.name().into()), message: message.into() }
    }

    fn about(checkpoint: &Checkpoint, code: FindingCode, error: &Error) -> Self {
        let file = error.file().unwrap_or(checkpoint.path()).display().to_string();
        Self {
            code,
            file,
            tensor: error.tensor().map(str::to_owned),
            message: error.cause().into(),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", Printable(&self.file))?;
        self.tensor.iter().try_for_each(|name| write!(f, "tensor `{}`: ", Printable(name)))?;
        Printable(&self.message).fmt(f)
    }
}

impl FindingCode {
    pub(super) fn is_damage(self) -> bool {
        !matches!(
            self,
            Self::AllZero | Self::Saturated | Self::FusedFactorsDiffer | Self::Unchecked
        )
    }
}
