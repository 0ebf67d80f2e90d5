//! Checks, from headers alone, that a checkpoint has the layers, tensors and shapes that its config
//! implies.

use std::collections::BTreeSet;

use super::{Finding, FindingCode};
use crate::checkpoint::layout::{Model, Naming};
use crate::checkpoint::{Checkpoint, TensorInfo};
use crate::error::{Error, ErrorKind, Locate, Result, ensure, error};
use crate::family::modules::{without_movable_prefix, wrapper_of};
use crate::family::{Architecture, CONFIG_FILE, Config, Family, View, layer_of};

/// Finds a missing or misshapen part, which engines would refuse or fill with random values.
pub(super) fn missing_part(checkpoint: &Checkpoint) -> Result<Option<Finding>> {
    if let Some(name) = checkpoint.missing_component()? {
        let missing = error!(NotFound, "its component `{name}` is missing, or has no weights");
        return Ok(Some(Finding::about(checkpoint, FindingCode::Incomplete, &missing)));
    }
    let is_empty =
        |tensor: &&TensorInfo| tensor.name().ends_with(".weight") && tensor.shape() == [0];
    if let Some(tensor) = checkpoint.tensors().iter().find(is_empty) {
        let message = "is empty, as after a sharded training whose weights were not gathered";
        return Ok(Some(Finding::new(FindingCode::Incomplete, tensor, message)));
    }
    // Shapes of a scheme that is not decoded are those of its codes.
    if checkpoint.tensors().iter().any(|info| info.check_decodable().is_err()) {
        return Ok(None);
    }

    let views = checkpoint.views();
    let mut model = Model::of(checkpoint, &views).in_file(checkpoint.path())?;
    let is_gguf = model.naming == Naming::Gguf;
    let checked = model.undo_naming(checkpoint, views).and_then(|views| {
        let config = model.config()?;
        if Family::of_text(config).decoder.is_none() {
            return check_layers(config, &views);
        }
        Architecture::check_whole(config, views.clone(), model.sentence_class.is_some())?;
        if is_gguf { Ok(()) } else { Architecture::check_biases(config, views) }
    });
    let Err(error) = checked else { return Ok(None) };
    let is_stated = model.config.as_ref().is_some_and(Architecture::is_stated);
    Ok(match error.kind() {
        ErrorKind::Io => return Err(error),
        ErrorKind::Unsupported => None,
        ErrorKind::InvalidFile if !is_stated => {
            let error = error.wrap_message("", ", so shapes are not checked");
            Some(Finding::about(checkpoint, FindingCode::Unchecked, &error))
        }
        _ => Some(Finding::about(checkpoint, FindingCode::ConfigMismatch, &error)),
    })
}

/// Finds tensors under a wrapper's prefix or past the last layer. Loaders fail on them or skip
/// them, and a conversion for an engine fixes them.
pub(super) fn misplaced_part(checkpoint: &Checkpoint, views: &[View]) -> Option<Finding> {
    let config = checkpoint.config().filter(|config| Family::of(config).is_known())?;
    let mismatch = |error: Error| Finding::about(checkpoint, FindingCode::ConfigMismatch, &error);
    if let Some(wrapper) = wrapper_of(views) {
        return Some(mismatch(error!(
            Shape,
            "its tensors are named under a wrapper's `{wrapper}`, where loaders do not find them"
        )));
    }
    Family::of_text(config).decoder.as_ref()?;
    let layers = config.size("num_hidden_layers", None).ok()?;
    // Some models have extra layers for multi-token prediction (MTP).
    let mtp_layers = config.size("num_nextn_predict_layers", None).unwrap_or(0);
    let extra = views.iter().find(|view| layer(view) >= Some(layers + mtp_layers))?;
    let error = error!(Shape, "is past the {layers} layers that {CONFIG_FILE} implies");
    Some(mismatch(error.in_tensor(&extra.name)))
}

fn layer(view: &View) -> Option<usize> {
    Some(without_movable_prefix(&view.name))
        .filter(|name| name.starts_with("layers."))
        .and_then(layer_of)
}

/// Checks a family whose architecture is not known in detail: each layer must be there, with a norm
/// if the family has norms.
fn check_layers(config: &Config, views: &[View]) -> Result<()> {
    let family = Family::of_text(config);
    let stored: BTreeSet<_> = views.iter().filter_map(layer).collect();
    let Ok(layers) = config.text().size("num_hidden_layers", None) else { return Ok(()) };
    if !family.is_known() || stored.is_empty() {
        return Ok(());
    }
    let is_layer_norm = |view: &&View| {
        without_movable_prefix(&view.name)
            .split('.')
            .nth(2)
            .is_some_and(|part| part.contains("norm"))
    };
    let normed: BTreeSet<_> = views.iter().filter(is_layer_norm).filter_map(layer).collect();
    let has_norms = family.mlx.is_some() && !config.get("rms_norm_eps").is_null();
    for layer in 0..layers {
        ensure!(
            stored.contains(&layer),
            NotFound,
            "layer {layer} is missing, but {CONFIG_FILE} implies it"
        );
        ensure!(
            !has_norms || normed.contains(&layer),
            NotFound,
            "layer {layer} has no norm, such as `input_layernorm`"
        );
    }
    Ok(())
}
