//! Turns each [`Choice`] into the output tensor's storage (dense dtype or block format) and the
//! [`Action`] that writes it.

use std::collections::HashSet;

use super::draft::{Draft, Recast};
use super::selection::Choice;
use crate::checkpoint::layout::{Content, Item};
use crate::container::Dtype;
use crate::convert::DenseType;
use crate::convert::task::{Action, Task};
use crate::error::{Result, error};
use crate::family::decoder::bias_of;
use crate::family::{Source, View, is_bias};

impl Draft<'_> {
    /// An output item and a task for each view. `choices` has one entry per source tensor.
    pub(in crate::convert) fn encode_all(
        &self,
        views: Vec<View>,
        choices: &[Choice],
    ) -> Result<(Vec<Item>, Vec<Task>)> {
        let names = views.iter().map(|view| &view.name);
        let biases: HashSet<_> = names.filter(|name| is_bias(name)).cloned().collect();
        let encode = |(index, view): (usize, View)| {
            let has_bias = !biases.is_empty() && biases.contains(&*bias_of(&view.name));
            let (item, action) = self.encode(&view, &choices[view.first_tensor()], has_bias)?;
            Ok((item, Task::new(view, action, index)))
        };
        views.into_iter().enumerate().map(encode).collect()
    }

    fn encode(&self, view: &View, choice: &Choice, has_bias: bool) -> Result<(Item, Action)> {
        let tensor = self.source.tensor_of(view);
        let (content, action) = tensor.locate_error(self.encoding(view, choice))?;
        if !matches!(action, Action::Copy) {
            tensor.check_decodable()?;
        }
        let extra_file = self.source.extra_file_of(tensor);
        Ok((Item { has_bias, extra_file, ..Item::of(view, content) }, action))
    }

    fn encoding(&self, view: &View, choice: &Choice) -> Result<(Content, Action)> {
        let tensor = self.source.tensor_of(view);
        let copied = tensor.ggml_dtype().filter(|_| self.can_copy_ggml_blocks(tensor));
        if let (Some(dtype), Choice::Keep(_) | Choice::CarryOver) = (copied, choice) {
            return Ok((Content::Dense(dtype), Action::Copy));
        }
        Ok(match choice {
            Choice::Quantize { method, .. } => {
                match method.encoding.format().zip(self.given.global_scales(view)?) {
                    Some((format, global_scales)) => (
                        Content::with_global_scales(format, view.axis, &global_scales),
                        Action::Substitute(global_scales),
                    ),
                    None => {
                        (Content::quantized(method.encoding, view.axis), Action::Quantize(*method))
                    }
                }
            }
            Choice::CarryOver | Choice::KeepFp8(_) => self.carried_over(view)?,
            // A scheme that is no `Format` defines its values only in f32.
            Choice::DecodeExactly if tensor.format().is_none() => {
                (Content::Dense(DenseType::F32.scalar().into()), Action::Decode)
            }
            Choice::DecodeExactly => (self.dense_content(view), Action::DecodeExactly),
            Choice::Dense | Choice::Keep(_) => (self.dense_content(view), Action::Decode),
        })
    }

    fn dense_content(&self, view: &View) -> Content {
        let stored = |source: &Source| self.source.tensors()[source.tensor].unmerged().dtype();
        let mut types = view.sources().iter().map(stored);
        let shared =
            types.next().flatten().filter(|&first| types.all(|other| other == Some(first)));
        let is_float = shared.is_none_or(Dtype::is_dense_float);
        let is_merged = |source: &Source| self.source.tensors()[source.tensor].is_merged();
        let is_recast = match self.recast {
            Recast::None => false,
            Recast::Merged => view.sources().iter().any(is_merged),
            Recast::All => true,
        };
        if is_recast && is_float && self.writable.takes_any_float(&self.model, view) {
            return Content::Dense(self.dense_type.scalar().into());
        }
        let is_plain = |source| stored(source).is_some();
        // Dense tensors of different dtypes are joined in f32, which holds them all.
        let common =
            if view.sources().iter().any(is_plain) { DenseType::F32 } else { self.dense_type };
        Content::Dense(shared.unwrap_or(common.scalar().into()))
    }

    fn carried_over(&self, view: &View) -> Result<(Content, Action)> {
        if let Some(format) = self.source.fp8_format_of(view) {
            return Ok((Content::Fp8(format), Action::Repack(Vec::new())));
        }
        let format = self.source.format_of(view).ok_or_else(|| {
            error!(
                Unsupported,
                "would share `{}` with rows of another format or tile, or have its blocks cut there; quantize it again instead",
                view.name
            )
        })?;
        let global_scales = self.source.read_global_scales(view)?;
        Ok((
            Content::with_global_scales(format, view.axis, &global_scales),
            Action::Repack(global_scales),
        ))
    }
}
