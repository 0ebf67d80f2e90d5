//! Checks that a layout can write a given model to a given target, made before any shard is
//! planned, and the wording of a layout's errors.

use super::target::Target;
use crate::checkpoint::layout::{Activations, Container, KvCache, Layout, Model, Writable};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::family::{CONFIG_FILE, View};
use crate::tensor::Format;

impl Layout {
    /// Refuses a target or a model that this layout cannot serve, whatever is quantized.
    pub(crate) fn check_model(self, target: &Target, model: &Model, views: &[View]) -> Result<()> {
        let writable = self.writable()?;
        ensure!(
            model.components.is_empty() || holds_pipelines(writable) && !target.is_file(),
            InvalidArgument,
            "is a diffusers pipeline, which can only be written to a folder, in layout torchao or native; name one of its components' folders instead"
        );
        self.check_container(writable.container(), target)?;
        self.explain(writable.check_model(model, views))
    }

    fn check_container(self, container: Container, target: &Target) -> Result<()> {
        ensure!(
            target.is_gguf() == (container == Container::Gguf),
            InvalidArgument,
            "the output path does not match layout {self}: it must end in .gguf for layout gguf, and for no other"
        );
        match container {
            Container::Folder if target.is_file() => Err(error!(
                InvalidArgument,
                "layout {self} needs a {CONFIG_FILE} beside its weights; write to a folder"
            )),
            Container::File if !target.is_file() => Err(error!(
                InvalidArgument,
                "layout {self} is one file, so the output must end in .safetensors"
            )),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_activations(self, activations: Activations, cache: KvCache) -> Result<()> {
        ensure!(
            cache == KvCache::Dense || self.writable()?.is_for_servers(),
            Unsupported,
            "layout {self} cannot declare a quantized KV cache; compressed-tensors can"
        );
        ensure!(
            activations == Activations::Dense || self.writable()?.declares_activations(),
            Unsupported,
            "layout {self} cannot declare quantized activations; compressed-tensors can"
        );
        Ok(())
    }

    /// Adds to an error which layout raised it, and which layout would work instead.
    pub(crate) fn explain<T>(self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            // A damaged or missing file is the source's fault, not the layout's.
            if matches!(error.kind(), ErrorKind::InvalidFile | ErrorKind::NotFound | ErrorKind::Io)
            {
                return error.wrap_message("", &format!(" (needed for layout {self})"));
            }
            let refusal =
                error.wrap_message(&format!("layout {self} cannot hold this model: "), "");
            let holds_all = Format::ALL.iter().all(|&format| self.can_write(format));
            if holds_all {
                refusal
            } else {
                refusal.wrap_message("", "; `Layout::NATIVE` holds any model")
            }
        })
    }
}

/// Whether a layout can hold a diffusers pipeline, whose components each need a folder and their
/// original tensor names.
fn holds_pipelines(layout: &dyn Writable) -> bool {
    layout.naming().is_none() && layout.container() != Container::File
}
